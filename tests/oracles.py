"""Two ways to know df that owe nothing to the twins."""

import numpy as np
import pytest
import torch

from tests.cases import ACCELERATOR, Hook, fit, loader, table
from torchsure import SUREMonitor


def sgd_smoother(x, batches, lr):
    """The exact S of a linear model with no bias, trained on the mean squared error of these batches of rows."""
    x = x.double().numpy()
    weights, identity = np.zeros(x.T.shape), np.eye(len(x))
    for rows, rate in zip(batches, np.broadcast_to(lr, len(batches)), strict=True):
        weights -= rate * 2 / len(rows) * x[rows].T @ (x[rows] @ weights - identity[rows])
    return x @ weights


def probe_offsets(monitor, store):
    """A callback that notes how far the first twin's targets were moved, row by row."""

    def note(trainer, module):
        perturbation = monitor._run.lockstep.perturbation
        moved = [perturbation.targets(chunk.rows) for chunk in perturbation.census.chunks()]
        store["offsets"] = torch.cat([targets[1] - targets[0] for targets in moved]).cpu()

    return Hook(on_train_epoch_end=note)


def assert_df_matches_refit(
    make,
    vectorize,
    data=table,
    batches=loader,
    extra=list,
    rel=2e-3,
    monitor=None,
    denoises=False,
    train=fit,
    **options,
):
    """Ye's df: the model trained afresh, with no callback, on the twin's targets. Returns the monitor.

    The model trained beside the monitor must also equal the one trained alone, bit for bit.
    """
    x, y = data()
    options.setdefault("epochs", 3)
    monitor = SUREMonitor(0.5, 1, vectorize=vectorize, **(monitor or {}))

    def predictions(targets, *callbacks):
        module = make()
        train(module, batches(x, targets), *extra(), *callbacks, **options)
        module.train(monitor.settings.predict_mode == "train")
        with torch.no_grad():
            return module((targets if denoises else x).to(module.dtype)).double()

    store = {}
    watched = predictions(y, monitor, probe_offsets(monitor, store))
    offsets = store["offsets"].reshape(y.shape).to(y)
    plain, refitted = predictions(y), predictions(y + offsets)
    if ACCELERATOR == "cpu":
        assert torch.equal(watched, plain)
    else:
        rel = max(rel, 0.03)
    df = float((offsets * (refitted - plain)).sum() / offsets.square().mean())
    assert abs(df) > 0.2
    assert monitor.history["df"][-1] == pytest.approx(df, rel=rel)
    assert monitor.history["train_mse"][-1] == pytest.approx(float((plain - y).square().mean()), rel=rel)
    return monitor
