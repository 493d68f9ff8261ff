"""The examples, their YAML files, and the code in the README and the manual."""

import importlib
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from torch import nn

from torchsure import SUREEarlyStopping, SUREMonitor

ROOT = Path(__file__).parents[1]

# Each example, a line that it prints, and the picture that it leaves.
EXAMPLES = {
    "denoise": (r"chosen by SURE, step \d+: [\d.]+ dB", "denoise.png"),
    "inpaint": (r"(?s)on [23]\d\d\s+target.*chosen by SURE, step \d+: [\d.]+ dB", "inpaint.png"),
    "error_bars": (r"estimated as -?[\d.]+", "error_bars.png"),
    "tune": (r"[1-4] of 5 trials were pruned", None),
    "smoothers": (r"SmoothingSpline.* ± ", None),
    "covariance_formula": (r"±", None),
}


@pytest.fixture(autouse=True)
def _examples_on_the_path(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr("sys.argv", ["example"])
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # so that what seed_everything sets is undone


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, capsys):
    line, picture = EXAMPLES[name]
    importlib.import_module(name).main(["--quick"])
    assert re.search(line, capsys.readouterr().out)
    assert picture is None or Path("results", picture).exists()


def test_ddp_example(capsys):
    with mock.patch.dict(os.environ):  # Lightning leaves its port there
        importlib.import_module("ddp").main(["--quick"])
    assert "Epoch 2 was kept" in capsys.readouterr().out


def run_cli(*configs, more=()):
    arguments = [
        word for config in configs for word in ("--config", str(ROOT / "configs" / f"{config}.yaml"))
    ]
    cli = importlib.import_module("cli").main(["fit", *arguments, "--trainer.max_epochs=2", *more])
    return next(callback for callback in cli.trainer.callbacks if isinstance(callback, SUREMonitor))


@pytest.mark.parametrize(
    "configs", [["diabetes"], ["denoise"], ["error_bars"], ["diabetes", "monitor"]], ids=str
)
def test_config(configs):
    callback = run_cli(*configs)
    assert callback.history["epoch"].tolist() == [0, 1]
    assert isinstance(callback, SUREEarlyStopping) == (len(configs) == 1)


LOAD_AND_SCORE = """
import sys
import torch
rows = torch.load("rows.pt")
for path in sys.argv[1:]:
    weights, x = torch.load(path, map_location="cpu")["state_dict"], rows[:, :-1]
    for layer in (0, 2, 4):
        x = (x.relu() if layer else x) @ weights[f"layers.{layer}.weight"].T + weights[f"layers.{layer}.bias"]
    print((x - rows[:, -1:]).square().mean().item())
"""


def test_the_demo_and_the_cli_leave_the_chosen_model_on_disk(capsys):
    diabetes = importlib.import_module("diabetes")
    diabetes.main(["--quick"])
    torch.save(diabetes.Diabetes().train, "rows.pt")
    printed = capsys.readouterr()
    assert len((printed.out + printed.err).splitlines()) < 25
    assert re.search(
        r"new_risk.*\n.*\nchosen by torchsure +\d+ +[\d.]+ +[\d.]+ ± [\d.]+ +[\d.]+\n$", printed.out
    )
    assert Path("results/diabetes.png").exists()
    run_cli("diabetes", more=["--trainer.max_epochs=24"])

    paths = list(Path("results").resolve().rglob("best-epoch=*.ckpt"))
    command = [sys.executable, "-c", LOAD_AND_SCORE, *paths]
    errors = subprocess.check_output(command, text=True, timeout=240).split()
    assert len(paths) == 2
    for path, error in zip(paths, map(float, errors), strict=True):
        events = EventAccumulator(str(path.parents[1])).Reload()
        logged = {scalar.step: scalar.value for scalar in events.Scalars("sure/train_mse")}
        chosen = int(events.Scalars("sure/best_epoch")[-1].value)
        assert path.name == f"best-epoch={chosen}.ckpt"
        assert error == pytest.approx(logged[chosen], rel=1e-4)
        assert error > 1.1 * logged[max(logged)]
        assert_score_is_shaded_up_to(chosen, events)


def assert_score_is_shaded_up_to(chosen, events):
    layout = Layout.FromString(events.Tensors("custom_scalars__config__")[-1].tensor_proto.string_val[0])
    curve, shade = layout.category[0].chart[0].margin.series
    scores = [scalar.value for scalar in events.Scalars(curve.value)]
    lower, upper = (events.Scalars(tag) for tag in (shade.lower, shade.upper))
    assert [scalar.step for scalar in lower] == [scalar.step for scalar in upper] == [0, chosen]
    assert lower[0].value == scores[chosen] < upper[0].value < max(scores)


def test_the_monitor_config_shows_every_default():
    shown = yaml.safe_load((ROOT / "configs/monitor.yaml").read_text())["trainer"]["callbacks"][0][
        "init_args"
    ]
    assert shown == {
        name: parameter.default for name, parameter in inspect.signature(SUREMonitor).parameters.items()
    }


def test_arguments_reach_the_stop_from_yaml():
    arguments = (
        "{patience: 7, noise_std: [5e-1], target: 1, inputs: [0], missing_value: .nan, vectorize: false}"
    )
    Path("more.yaml").write_text(
        f"trainer: {{callbacks: [{{class_path: torchsure.SUREEarlyStopping, init_args: {arguments}}}]}}"
    )
    stop = run_cli("diabetes", more=["--config", "more.yaml"])
    assert (stop.patience, stop.path, stop.history["noise_std"][0]) == (7, "general", 0.5)


@pytest.mark.parametrize("mistake", ["patiense=3", "num_probes=many", "predict_mode=test"])
def test_a_mistyped_argument_is_named(mistake, capsys):
    with pytest.raises(SystemExit):
        run_cli("diabetes", more=[f"--trainer.callbacks.init_args.{mistake}"])
    assert mistake.partition("=")[0] in capsys.readouterr().err.partition("error:")[2]


MANUAL = [page for page in sorted(ROOT.glob("docs/*.md")) if not page.name.startswith("benchmarks-")]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL]


def readers_own():
    """What the pages take the reader to have."""
    torch.manual_seed(0)
    diabetes = importlib.import_module("diabetes")
    model = diabetes.Network(lr=0.02)
    return {
        "model": model,
        "train_loader": diabetes.Diabetes(batch_size=128).train_dataloader(),
        "optimizer": model.configure_optimizers(),
        "loss_fn": lambda model, batch: nn.functional.mse_loss(model(batch[0]), batch[1]),
        "network": nn.Conv2d(128, 1, 1),
        "code": torch.randn(1, 128, 48, 48),
        "operator": nn.AvgPool2d(2),
        "measured": 0.1 * torch.randn(1, 1, 24, 24),
    }


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text()], ids=lambda page: page.name
)
def test_the_code_on_a_page_runs(page):
    names = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        names |= readers_own()
        exec(compile(block, str(page), "exec"), names)
    assert any(str(getattr(value, "__module__", "")).startswith("torchsure") for value in names.values())
    assert all(names[name].best_epoch is not None for name in names.keys() & {"stop", "sure"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_on_a_page_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
