"""Ways to know df that owe nothing to the twins, and what a refusal and a withdrawal must look like."""

import warnings
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from tests.cases import ACCELERATOR, Hook, Regressor, fit, loader, table, trainer
from torchsure import SUREMonitor, UnsupportedSetupError

CURVES = ("epoch", "step", "df", "df_stderr", "train_mse", "risk", "smoothed_risk", "noise_std", "new_risk")


def sgd_smoother(x, batches, lr):
    """The exact S of a linear model with no bias, trained on the mean squared error of these batches of rows."""
    x = x.double().numpy()
    weights, identity = np.zeros(x.T.shape), np.eye(len(x))
    for rows, rate in zip(batches, np.broadcast_to(lr, len(batches)), strict=True):
        weights -= rate * 2 / len(rows) * x[rows].T @ (x[rows] @ weights - identity[rows])
    return x @ weights


def experiment_of(watcher):
    """The one door to the engine, open while a callback or a tracker is training."""
    return (watcher._fit.run if hasattr(watcher, "_fit") else watcher._run).experiment


def probe_offsets(watcher):
    """How far the first twin's targets are moved, as (rows, width). No public name tells."""
    return experiment_of(watcher).probes.offsets()[0].clone()


def twin_tensors(watcher):
    """Each tensor that twins own, by name, with a leading axis: the control, then probes, then folds."""
    return experiment_of(watcher).twins.tensors


def refitted_df(offsets, plain, refitted):
    """Ye's df from the predictions after training on the targets, and on the targets plus ``offsets``."""
    moved = offsets != 0
    return float((offsets * (refitted - plain))[moved].sum() / offsets[moved].square().mean())


def refit(
    make,
    vectorize,
    data=table,
    batches=loader,
    extra=list,
    monitor=None,
    denoises=False,
    train=fit,
    predict=lambda module, x: module(x),
    observed=None,
    **options,
):
    """Train with a monitor of one probe, and afresh with no callback on the model's and the twin's targets.

    Returns the monitor, and the df and training error that it should show. ``predict`` answers in the batch's
    units, and ``observed`` marks the targets that are data. The watched model must equal the plain one.
    """
    x, y = data()
    options.setdefault("epochs", 3)
    arguments = {"noise_std": 0.5, "num_probes": 1, "vectorize": vectorize} | (monitor or {})
    monitor, noted = SUREMonitor(**arguments), []
    observed = torch.ones(y.shape, dtype=torch.bool) if observed is None else observed

    def note(trainer, module):
        # A given noise level fixes the offsets, so the first reading's serve for the run.
        if not noted and len(monitor.history["df"]):
            noted.append(probe_offsets(monitor))

    def predictions(targets, *callbacks):
        module = make()
        train(module, batches(x, targets), *extra(), *callbacks, **options)
        module.train(arguments.get("predict_mode") == "train")
        with torch.no_grad():
            return predict(module, (targets if denoises else x).to(module.dtype)).double()

    watched = predictions(y, monitor, Hook(on_train_epoch_end=note, on_train_end=note))
    offsets = torch.where(observed, noted[0].reshape(y.shape).to(y), 0)
    plain, refitted = predictions(y), predictions(y + offsets)
    assert ACCELERATOR != "cpu" or torch.equal(watched, plain)
    assert (offsets != 0).equal(observed)
    return monitor, refitted_df(offsets, plain, refitted), float((plain - y)[observed].square().mean())


def assert_last_reading(monitor, df, train_mse, rel=2e-3):
    rel = rel if ACCELERATOR == "cpu" else max(rel, 0.03)
    assert abs(df) > 0.2
    assert monitor.history["df"][-1] == pytest.approx(df, rel=rel)
    assert monitor.history["train_mse"][-1] == pytest.approx(train_mse, rel=rel)


def assert_path(watcher, stacked):
    assert watcher.path == ("vectorized" if stacked else "general"), watcher.path_reason


def assert_df_matches_refit(make, vectorize, *args, rel=2e-3, stacks=None, **options):
    """The last reading is that of ``refit``. ``stacks`` says whether these twins can be stacked."""
    monitor, df, train_mse = refit(make, vectorize, *args, **options)
    assert_last_reading(monitor, df, train_mse, rel)
    if stacks is not None:
        assert_path(monitor, stacks and vectorize is not False)
    return monitor


def assert_same_curves(history, expected, rel=1e-4, abs=1e-6):
    for name in CURVES:
        assert history[name] == pytest.approx(expected[name], rel=rel, abs=abs, nan_ok=True), name


def refused(match, module=None, batches=None, callbacks=(), steps=0, options=None, **arguments):
    """Check the refusal, and that it came within ``steps`` optimiser steps and before any reading."""
    monitor = SUREMonitor(**{"num_probes": 2} | arguments)
    fitter = trainer(*callbacks, monitor, **{"epochs": 4} | (options or {}))
    with pytest.raises(UnsupportedSetupError, match=match):
        fitter.fit(module or Regressor(), loader() if batches is None else batches)
    assert fitter.global_step <= steps
    assert len(monitor.history["df"]) == 0


@contextmanager
def own_warnings():
    """A list that holds the text of torchsure's warnings once the block has ended."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    ours = [warning for warning in caught if str(warning.message).startswith("torchsure:")]
    assert all(issubclass(warning.category, UserWarning) for warning in ours)
    texts.extend(str(warning.message) for warning in ours)


def assert_right_or_withdrawn(make, vectorize, **options):
    """For a change that twins may be unable to follow: the df of refitting, or one warning and no number."""
    with own_warnings() as warned:
        monitor, df, train_mse = refit(make, vectorize, **options)
    if warned:
        assert len(warned) == 1, warned
        assert np.isnan([monitor.history["df"][-1], monitor.history["risk"][-1]]).all()
    else:
        assert_last_reading(monitor, df, train_mse)
