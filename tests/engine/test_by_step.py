"""Readings within an epoch."""

import numpy as np
import pytest
from torch.nn import functional as F
from torch.utils.data import DataLoader

from tests.cases import Regressor, fit, loader, table
from tests.linear import X, line, smoother
from tests.oracles import assert_df_matches_refit
from torchsure import SUREEarlyStopping, SUREMonitor

NOISE_STD = 3.0
NOISY = table(rows=100, columns=60, noise=NOISE_STD)[1]
LR = 0.02


def test_a_reading_by_step_is_that_of_a_run_that_ends_there(vectorize):
    monitor = SUREMonitor(0.5, 1, every_n_steps=2, vectorize=vectorize)
    fit(Regressor(), loader(batch_size=8), monitor, epochs=2)
    assert monitor.history["step"].tolist() == [2, 4, 6, 8, 10, 12]
    assert monitor.history["epoch"].tolist() == [0, 0, 0, 1, 1, 1]
    assert monitor.history.at(0)["df"] == monitor.history.at(step=6)["df"]
    short = assert_df_matches_refit(
        Regressor, vectorize, batches=lambda x, y: loader(x, y, batch_size=8), max_steps=8, stacks=True
    )
    for name in ("df", "train_mse", "risk"):
        assert monitor.history.at(step=8)[name] == pytest.approx(short.history[name][-1], rel=1e-3)
    with pytest.raises(KeyError):
        monitor.history.at(step=7)


def test_steps_are_the_optimisers():
    monitor = SUREMonitor(0.5, 2, every_n_steps=2)
    fit(Regressor(), loader(batch_size=4), monitor, epochs=1, accumulate_grad_batches=3)
    assert monitor.history["step"].tolist() == [2, 4]


def test_readings_by_epoch_say_their_step():
    stop = SUREEarlyStopping(noise_std=0.5)
    fit(Regressor(), loader(), stop, epochs=3)
    assert stop.history["step"].tolist() == [3, 6, 9]
    assert stop.best_step == 3 * (stop.best_epoch + 1)
    assert stop.best_score == stop.history.at(stop.best_epoch)["smoothed_risk"]


def listed(times):
    return DataLoader([(X, NOISY)] * times, batch_size=None)


def exact_risk(steps):
    matrix, y = smoother(steps=steps, lr=LR), NOISY.double().numpy()
    return np.mean((matrix @ y - y) ** 2) + 2 * NOISE_STD**2 * np.trace(matrix) / 100


@pytest.mark.parametrize("arguments", [{}, {"every_n_steps": 3, "patience": 3}], ids=["default", "given"])
def test_one_long_epoch_is_read_often_and_stopped_within(arguments):
    stop, module = SUREEarlyStopping(noise_std=NOISE_STD, num_probes=32, **arguments), line(lr=LR)
    fitter = fit(module, listed(400), stop, epochs=1, max_steps=400)
    assert stop.best_epoch == stop.stopped_epoch == 0
    assert stop.best_step < fitter.global_step < 400
    lowest = min(exact_risk(steps) for steps in range(1, 60))
    assert exact_risk(stop.best_step) - lowest < 0.15 * (exact_risk(400) - lowest)
    chosen = stop.history.at(step=stop.best_step)
    assert F.mse_loss(module(X), NOISY).item() == pytest.approx(chosen["train_mse"], rel=1e-4)
