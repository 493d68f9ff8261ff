"""The examples, their YAML files, and the code in the README and the manual."""

import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from torchsure import SUREEarlyStopping, SUREMonitor

ROOT = Path(__file__).parents[1]

# Each example, a line that it prints, and the picture that it leaves.
EXAMPLES = {
    "diabetes": (r"stopped by SURE +\d+ +[\d.]+ +[\d.]+ +[\d.]+\nleft to overfit", "diabetes.png"),
    "denoise": (r"stopped by SURE, step \d+: [\d.]+ dB", "denoise.png"),
    "error_bars": (r"estimated as -?[\d.]+", "error_bars.png"),
    "choose_hyperparameters": (r"SURE chooses width 8", None),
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


def test_ddp_example():
    command = [sys.executable, ROOT / "examples/ddp.py", "--quick"]
    assert (
        "Epoch 2 was kept"
        in subprocess.run(command, capture_output=True, text=True, check=True, timeout=240).stdout
    )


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
from diabetes import Diabetes, Network
rows = Diabetes().train
network = Network.load_from_checkpoint(sys.argv[1], map_location="cpu")
print((network(rows[:, :-1]) - rows[:, -1:]).square().mean().item())
"""


@pytest.mark.parametrize("example", ["demo", "cli"])
def test_the_chosen_model_is_left_on_disk(example):
    if example == "demo":
        importlib.import_module("diabetes").main(["--quick"])
    else:
        run_cli("diabetes", more=["--trainer.max_epochs=300"])
    (path,) = Path("results").resolve().rglob("best-epoch=*.ckpt")
    events = EventAccumulator(str(path.parents[1])).Reload()
    logged = {scalar.step: scalar.value for scalar in events.Scalars("sure/train_mse")}
    chosen = events.Scalars("sure_charts/chosen_epoch")[-1].step
    command = [sys.executable, "-c", LOAD_AND_SCORE, path]
    error = float(subprocess.check_output(command, cwd=ROOT / "examples", text=True, timeout=240))
    assert path.name == f"best-epoch={chosen}.ckpt"
    assert error == pytest.approx(logged[chosen], rel=1e-4)
    assert error > 1.1 * logged[max(logged)]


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


PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page):
    """The pages take ``model`` and ``train_loader`` to be the reader's own."""
    diabetes = importlib.import_module("diabetes")
    names = {"model": diabetes.Network(), "train_loader": diabetes.Diabetes().train_dataloader()}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(compile(block, str(page), "exec"), names)
    assert any(getattr(value, "__module__", "").startswith("torchsure") for value in names.values())
