"""Sending a reading to the loggers, ``callback_metrics`` and the progress bar.

``self.log`` is not used: it plots against steps, and would add to the user's own logging.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensorboard.compat.proto.summary_pb2 import Summary

from torchsure.history import METRICS, History
from torchsure.packages import is_lightning

_CHARTS = {
    "torchsure": {
        "Training error and SURE, by epoch": [
            "Multiline",
            ["^sure/(train_mse|risk)$", "^sure_chosen_epoch/risk$"],
        ],
        "Degrees of freedom with 95% interval, by epoch": [
            "Margin",
            ["sure/df", "sure/df_lower", "sure/df_upper"],
        ],
    }
}


def publish(trainer: Any, metrics: Mapping[str, float], first: bool) -> None:
    # NaN replaces the last reading's value, which stock callbacks would otherwise take for this one's.
    values = torch.tensor([metrics.get(name, math.nan) for name in METRICS], dtype=torch.float64)
    trainer.callback_metrics.update(
        {f"sure/{name}": value for name, value in zip(METRICS, values.unbind(), strict=True)}
    )
    trainer.progress_bar_metrics.update(
        {f"sure/{name}": metrics.get(name, math.nan) for name in ("df", "risk")}
    )
    epoch = trainer.current_epoch
    named = {f"sure/{name}": value for name, value in metrics.items()}
    for logger in trainer.loggers if trainer.is_global_zero else ():
        if is_lightning(logger, "TensorBoardLogger"):
            if first:
                logger.experiment.add_custom_scalars(_CHARTS)
            # One event for all tags: writing an event costs more than a small network's step.
            summary = Summary(
                value=[Summary.Value(tag=tag, simple_value=value) for tag, value in named.items()]
            )
            logger.experiment.file_writer.add_summary(summary, epoch)
        else:
            # Other loggers have one axis for everything, and some refuse a step that goes back.
            logger.log_metrics(named | {"epoch": epoch}, step=max(trainer.global_step - 1, 0))


def conclude(trainer: Any, history: History, summary: str) -> None:
    """Mark the chosen epoch in TensorBoard with an upright line, and leave the summary there."""
    for logger in trainer.loggers if trainer.is_global_zero else ():
        if is_lightning(logger, "TensorBoardLogger"):
            logger.experiment.add_text("sure/summary", summary, int(history["epoch"][-1]))
            if history.best_epoch is not None:
                for height in (np.nanmin(history["train_mse"]), np.nanmax(history["risk"])):
                    logger.experiment.add_scalar("sure_chosen_epoch/risk", height, history.best_epoch)
