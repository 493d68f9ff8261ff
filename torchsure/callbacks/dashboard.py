"""Sending a reading to the loggers, ``callback_metrics`` and the progress bar.

``self.log`` is not used: it plots against steps, and would add to the user's own logging.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from tensorboard.compat.proto.summary_pb2 import Summary

from torchsure.history import METRICS, History
from torchsure.packages import is_lightning

# Filed apart, so that TensorBoard's first page shows the curves that are read by themselves.
_BAND_TAGS = {"sure/df_lower": "sure_charts/df_lower", "sure/df_upper": "sure_charts/df_upper"}
_CHOSEN_TAG = "sure_charts/chosen_epoch"
_CHARTS = {
    "torchsure, by epoch. The level line ends at the chosen epoch.": {
        "SURE (above) and training error": ["Multiline", ["^sure/(risk|train_mse)$", f"^{_CHOSEN_TAG}$"]],
        "Degrees of freedom, with 95% interval": ["Margin", ["sure/df", *_BAND_TAGS.values()]],
    }
}


def show(trainer: Any, metrics: Mapping[str, float]) -> None:
    """Put a reading where other callbacks and the progress bar look."""
    # NaN replaces the last reading's value, which stock callbacks would otherwise take for this one's.
    values = torch.tensor([metrics.get(name, math.nan) for name in METRICS], dtype=torch.float64)
    trainer.callback_metrics.update(
        {f"sure/{name}": value for name, value in zip(METRICS, values.unbind(), strict=True)}
    )
    trainer.progress_bar_metrics.update(
        {f"sure/{name}": metrics.get(name, math.nan) for name in ("df", "risk")}
    )


def own_metrics(trainer: Any) -> dict[str, torch.Tensor]:
    """A copy of what the user's code has logged."""
    return {
        name: value.detach().to("cpu", copy=True)
        for name, value in trainer.callback_metrics.items()
        if isinstance(value, torch.Tensor) and not name.startswith("sure/")
    }


def publish(trainer: Any, epoch: int, metrics: Mapping[str, float], first: bool) -> None:
    show(trainer, metrics)
    named = {f"sure/{name}": value for name, value in metrics.items()}
    for logger in trainer.loggers if trainer.is_global_zero else ():
        if is_lightning(logger, "TensorBoardLogger"):
            if first:
                logger.experiment.add_custom_scalars(_CHARTS)
            # One event for all tags: writing an event costs more than a small network's step.
            summary = Summary(
                value=[
                    Summary.Value(tag=_BAND_TAGS.get(tag, tag), simple_value=value)
                    for tag, value in named.items()
                ]
            )
            logger.experiment.file_writer.add_summary(summary, epoch)
        else:
            # Other loggers have one axis for everything, and some refuse a step that goes back.
            logger.log_metrics(named | {"epoch": epoch}, step=max(trainer.global_step - 1, 0))


def conclude(trainer: Any, history: History, summary: str) -> None:
    """Mark the chosen epoch in TensorBoard with a level line that ends there, and leave the summary there."""
    for logger in trainer.loggers if trainer.is_global_zero else ():
        if is_lightning(logger, "TensorBoardLogger"):
            logger.experiment.add_text("sure/summary", summary, int(history["epoch"][-1]))
            if (best := history.best_epoch) is not None:
                # TensorBoard keeps one point a step, and smooths any line but a level one.
                for epoch in sorted({0, best}):
                    logger.experiment.add_scalar(_CHOSEN_TAG, history.at(best)["risk"], epoch)
