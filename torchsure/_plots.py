"""The curves of a run, and its held-out predictions, on matplotlib axes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from torchsure._extras import require

_MAX_COLOURS = 10


def plot_history(history: Mapping[str, Any], axis: str, chosen: int | None, axes: Any = None) -> Any:
    """``axis`` is ``"epoch"`` or ``"step"``."""
    if axes is None:
        _, axes = require("matplotlib.pyplot", "plot").subplots(1, 2, figsize=(9, 3.2), layout="constrained")
    errors, freedom = axes
    times = history[axis]
    is_squared = np.allclose(history["train_loss"], history["train_mse"], equal_nan=True)
    curves = {
        "new_risk": "new rows, by folds",
        "risk": "fresh targets, by SURE",
        "train_loss": "training rows",
    }
    for number, (name, label) in enumerate(curves.items()):
        if np.isfinite(history[name]).any() and (is_squared or name != "risk"):
            errors.plot(times, history[name], label=label, color=f"C{number}")
    errors.set(xlabel=axis, ylabel="mean squared error" if is_squared else "loss")
    (line,) = freedom.plot(times, history["df"], label="df")
    band = (history["df_lower"], history["df_upper"])
    freedom.fill_between(times, *band, color=line.get_color(), alpha=0.25, linewidth=0, label="95% interval")
    freedom.set(xlabel=axis, ylabel="degrees of freedom")
    if np.isnan(history["df"]).all():
        freedom.set_title("This run has no df", fontsize="medium")
    for ax in axes:
        if chosen is not None:
            ax.axvline(chosen, color="0.3", linestyle="--", linewidth=1, label=f"chosen {axis}, {chosen}")
        ax.legend(frameon=False, fontsize="small")
    return axes


def plot_parity(targets: Any, predictions: Any, ax: Any = None) -> Any:
    if ax is None:
        _, ax = require("matplotlib.pyplot", "plot").subplots(figsize=(4, 4), layout="constrained")
    if targets.shape[1] > _MAX_COLOURS:
        targets, predictions = targets.reshape(-1, 1), predictions.reshape(-1, 1)
    for number, (target, prediction) in enumerate(zip(targets.T, predictions.T, strict=True)):
        ax.scatter(target, prediction, s=12, alpha=0.6, linewidths=0, label=f"output {number}")
    middle = float(np.nanmean(targets))
    ax.axline((middle, middle), slope=1, color="0.3", linestyle="--", linewidth=1)
    ax.set(xlabel="target", ylabel="held-out prediction")
    if targets.shape[1] > 1:
        ax.legend(frameon=False)
    return ax
