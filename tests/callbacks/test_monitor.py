import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.nn import functional as F

from tests.cases import Hook, Regressor, fit, loader, mlp, same_weights, table, trainer, with_step
from tests.oracles import assert_same_curves, own_warnings, twin_tensors
from torchsure import SUREEarlyStopping, SUREMonitor

CURVES = ("df", "df_stderr", "train_mse", "risk", "noise_std", "gcv")


def noisy_module():
    def step(self, x, y):
        loss = F.mse_loss(self(x + 0.01 * (random.random() + np.random.rand())), y)  # noqa: NPY002
        self.log("loss", loss, on_epoch=True)
        return loss

    random.seed(0)
    np.random.seed(0)  # noqa: NPY002
    return with_step(step)(lambda: mlp(nn.BatchNorm1d(16), nn.Dropout(0.3)))


def next_draws():
    return random.random(), np.random.rand(), torch.rand(1).item()  # noqa: NPY002


@pytest.mark.parametrize("make", [noisy_module, lambda: Regressor(lambda: mlp(nn.Dropout(0.3)))])
def test_the_users_run_is_bit_identical(make, vectorize):
    outcomes = []
    for callbacks in ([], [SUREMonitor(vectorize=vectorize)]):
        noisy_module()
        module = make()
        fitter = fit(module, loader(), *callbacks, epochs=4)
        metrics = {
            name: value.item() for name, value in fitter.callback_metrics.items() if "sure/" not in name
        }
        outcomes.append((module, metrics, next_draws()))
        assert fitter.callbacks == callbacks
    assert same_weights(outcomes[0][0], outcomes[1][0])
    assert outcomes[0][1:] == outcomes[1][1:]


def test_event_files_hold_the_curves_against_epochs():
    for batch_size in (4, 48):
        stop, logger = SUREEarlyStopping(), TensorBoardLogger(".")
        fit(Regressor(), loader(batch_size=batch_size), stop, logger=logger, epochs=5, log_every_n_steps=1)
        events = EventAccumulator(logger.log_dir).Reload()
        for name in CURVES:
            scalars = events.Scalars(f"sure/{name}")
            assert [scalar.step for scalar in scalars] == [0, 1, 2, 3, 4]
            assert [scalar.value for scalar in scalars] == pytest.approx(stop.history[name], rel=1e-6)
        assert [scalar.step for scalar in events.Scalars("loss")] == list(range(5 * 48 // batch_size))
        assert events.Scalars("sure_charts/chosen_epoch")[-1].step == stop.best_epoch
        assert "custom_scalars__config__" in events.Tags()["tensors"]


def test_other_loggers_callback_metrics_and_progress_bar():
    monitor, logger, bar = SUREMonitor(), CSVLogger("."), TQDMProgressBar()
    fitter = fit(Regressor(), loader(), monitor, bar, logger=logger, enable_progress_bar=True, epochs=3)
    rows = np.genfromtxt(f"{logger.log_dir}/metrics.csv", delimiter=",", names=True, deletechars="")
    assert rows["epoch"].tolist() == [0, 1, 2]
    for name in CURVES:
        assert rows[f"sure/{name}"] == pytest.approx(monitor.history[name])
        assert fitter.callback_metrics[f"sure/{name}"] == monitor.history[name][-1]
    assert bar.get_metrics(fitter, fitter.lightning_module)["sure/df"] == monitor.history["df"][-1]


@settings(max_examples=8, deadline=None, derandomize=True, database=None)
@given(st.sampled_from([None, 0.3, 2.0]), st.integers(1, 5), st.integers(0, 2**40), st.integers(5, 48))
def test_logged_values_obey_the_formulas(noise_std, num_probes, seed, batch_size):
    monitor, module = SUREMonitor(noise_std, num_probes, seed), Regressor()
    fit(module, loader(batch_size=batch_size), monitor, epochs=3)
    history = monitor.history
    x, y = table()
    assert history["train_mse"][-1] == pytest.approx(F.mse_loss(module(x), y).item(), rel=1e-4)
    assert history["risk"] == pytest.approx(
        history["train_mse"] + 2 * history["noise_std"] ** 2 * history["df"] / 48
    )
    assert history["gcv"] == pytest.approx(history["train_mse"] / (1 - history["df"] / 48) ** 2)
    assert not (history["df_stderr"] <= 0).any()


def test_column_and_flat_targets_give_the_same_numbers():
    x, y = table()
    flat, column = SUREMonitor(), SUREMonitor()
    fit(Regressor(), loader(x, y), flat)
    fit(with_step(lambda self, x, y: F.mse_loss(self(x), y[:, 0]))(), loader(x, y[:, None]), column)
    assert_same_curves(column.history, flat.history)


def test_both_paths_give_the_same_history():
    stacked, general = (SUREMonitor(num_probes=2, folds=2, vectorize=way) for way in (True, False))
    for monitor in (stacked, general):
        fit(Regressor(), loader(*table(noise=0.1)), monitor, epochs=25)
    assert (stacked.path, general.path) == ("vectorized", "general")
    assert_same_curves(stacked.history, general.history, rel=5e-3, abs=1e-4)


def test_the_default_path_depends_on_the_size_of_the_network():
    small, large = SUREMonitor(), SUREMonitor(num_probes=1, folds=0)
    fit(Regressor(), loader(), small, epochs=1)
    fit(
        Regressor(lambda: mlp(nn.Linear(1500, 1500), width=1500)),
        loader(batch_size=48),
        large,
        epochs=1,
        accelerator="cpu",
    )
    assert (small.path, large.path) == ("vectorized", "general")
    assert large.path_reason


def test_readings_every_few_epochs():
    sparse, dense = SUREMonitor(0.5, every_n_epochs=5), SUREMonitor(0.5)
    for monitor in (sparse, dense):
        fit(Regressor(), loader(), monitor, epochs=12)
    assert sparse.history["epoch"].tolist() == [0, 4, 9, 11]
    assert sparse.history["df"] == pytest.approx(dense.history["df"][[0, 4, 9, 11]])


def test_a_noise_level_that_contradicts_the_data_is_explained():
    monitor = SUREMonitor(1.5)
    with pytest.warns(UserWarning, match="noise_std"):
        fit(Regressor(), loader(*table(rows=200)), monitor, epochs=10)
    assert monitor.history["signal_mse"][-1] < 0
    assert "noise_std" in monitor.summary


def poison(monitor, lanes):
    def hook(trainer, module):
        if trainer.current_epoch == 2:
            for tensor in twin_tensors(monitor).values():
                tensor.data[lanes] = float("nan")

    return Hook(on_train_epoch_start=hook)


def test_a_twin_that_goes_to_nan_is_dropped(vectorize):
    damaged, three = SUREMonitor(0.5, 4, vectorize=vectorize), SUREMonitor(0.5, 3, vectorize=vectorize)
    with pytest.warns(UserWarning, match="^torchsure:.*NaN"):
        fit(Regressor(), loader(), damaged, poison(damaged, slice(4, 5)), epochs=4)
    fit(Regressor(), loader(), three, epochs=4)
    assert damaged.history["df"][2:] == pytest.approx(three.history["df"][2:], rel=1e-3)


def test_with_no_twin_left_training_goes_on_and_no_risk_is_shown(vectorize):
    def checked(self, x, y):
        loss = F.mse_loss(self(x), y)
        assert vectorize or loss.isfinite()
        return loss

    stop, module = SUREEarlyStopping(patience=3, vectorize=vectorize), with_step(checked)()
    with own_warnings() as warned:
        fit(module, loader(), stop, poison(stop, slice(1, None)), epochs=5)
    assert len(warned) == 1, warned
    assert np.isnan(stop.history["risk"][[2, 3, 4]]).all()
    assert np.isfinite(stop.history["train_mse"]).all()
    assert stop.best_epoch is None
    assert "twin" in stop.summary
    assert F.mse_loss(module(table()[0]), table()[1]).item() == pytest.approx(
        stop.history["train_mse"][-1], rel=1e-4
    )


@pytest.mark.parametrize(
    "arguments",
    [
        {"noise_std": 0},
        {"noise_std": -1.0},
        {"noise_std": float("nan")},
        {"noise_std": [1.0, 0.0]},
        {"noise_std": "sigma"},
        {"noise_std": 1.0, "error_bars": 2},
        {"num_probes": 0},
        {"num_probes": 2.5},
        {"num_probes": 10**6},
        {"seed": -1},
        {"every_n_epochs": 0},
        {"every_n_steps": 0},
        {"every_n_steps": 5, "every_n_epochs": 2},
        {"noise_gain": -1},
        {"noise_correlation": 1.0},
        {"noise_correlation": [[1.0], [0.5, 0.2]]},
        {"folds": 0, "groups": 2},
        {"folds": 1},
        {"folds": -2},
        {"folds": 2.5},
        {"predict_mode": "test"},
        {"patience": 0},
        {"min_delta": -1},
        {"min_delta": "1e-3"},
        {"min_delta": True},
        {"patience": "3"},
        {"restore_best": "false"},
        {"verbose": "no"},
        {"vectorize": "auto"},
        {"missing_value": "nan"},
        {"noise_std": [1.0, [2.0, 3.0]]},
        {"predict_fn": "forward"},
        {"target": 1.0},
        {"target": []},
        {"inputs": [0, None]},
        {"mask": torch.ones(3)},
        {"error_bars": 0.5},
        {"sample_id": True},
    ],
    ids=str,
)
def test_bad_arguments_are_named(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        SUREEarlyStopping(**arguments)


def test_numpy_scalars_serve_as_arguments():
    plain = SUREEarlyStopping(3, True, min_delta=0.5, target=1, missing_value=-999.0)
    scalars = SUREEarlyStopping(
        np.int64(3), np.True_, min_delta=np.float32(0.5), target=np.int64(1), missing_value=np.float32(-999)
    )
    for stop in (plain, scalars):
        fit(Regressor(), loader(), stop)
    assert scalars.history == plain.history


def test_a_monitor_and_a_stop_share_one_set_of_twins():
    monitor, stop, alone = (
        SUREMonitor(0.5),
        SUREEarlyStopping(patience=2),
        SUREEarlyStopping(patience=2, noise_std=0.5),
    )
    trainer(monitor, stop, epochs=60).fit(Regressor(), loader())
    trainer(alone, epochs=60).fit(Regressor(), loader())
    assert monitor.history == stop.history == alone.history


def test_importing_leaves_lightnings_logger_alone():
    lines = "import lightning, torchsure; from lightning_utilities.core import rank_zero; print(rank_zero.log.name)"
    assert subprocess.check_output([sys.executable, "-c", lines], text=True).startswith("lightning.")
