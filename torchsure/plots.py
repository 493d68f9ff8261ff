"""The risk and df curves on matplotlib axes."""

from collections.abc import Mapping
from typing import Any

from torchsure.extras import require


def plot_history(history: Mapping[str, Any], best_epoch: int | None, axes: Any = None) -> Any:
    if axes is None:
        _, axes = require("matplotlib.pyplot", "plot").subplots(1, 2, figsize=(9, 3.2), layout="constrained")
    errors, freedom = axes
    epochs = history["epoch"]
    errors.plot(epochs, history["risk"], label="SURE: error on fresh targets")
    errors.plot(epochs, history["train_mse"], label="training error")
    errors.set(xlabel="epoch", ylabel="mean squared error")
    (line,) = freedom.plot(epochs, history["df"], label="df")
    band = (history["df_lower"], history["df_upper"])
    freedom.fill_between(epochs, *band, color=line.get_color(), alpha=0.25, linewidth=0, label="95% interval")
    freedom.set(xlabel="epoch", ylabel="degrees of freedom")
    for ax in axes:
        if best_epoch is not None:
            ax.axvline(
                best_epoch, color="0.3", linestyle="--", linewidth=1, label=f"chosen epoch, {best_epoch}"
            )
        ax.legend(frameon=False)
    return axes
