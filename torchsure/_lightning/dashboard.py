"""Sending a reading to the loggers, ``callback_metrics`` and the progress bar.

``self.log`` is not used: it plots against steps, and would add to the user's own logging.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch

from torchsure._lightning.packages import is_lightning
from torchsure._tensorboard import Board
from torchsure.history import METRICS, History


def show(trainer: Any, metrics: Mapping[str, float]) -> None:
    """Put a reading where other callbacks and the progress bar look."""
    # NaN replaces the last reading's value, which stock callbacks would otherwise take for this one's.
    dtype = torch.float32 if trainer.strategy.root_device.type == "mps" else torch.float64
    values = torch.tensor([metrics.get(name, math.nan) for name in METRICS], dtype=dtype)
    trainer.callback_metrics.update(
        {f"sure/{name}": value for name, value in zip(METRICS, values.unbind(), strict=True)}
    )
    bar = trainer.progress_bar_metrics
    for name in ("df", "risk", "new_risk"):
        if not math.isnan(metrics[name]) or f"sure/{name}" in bar:
            bar[f"sure/{name}"] = metrics[name]


def own_metrics(trainer: Any) -> dict[str, torch.Tensor]:
    """A copy of what the user's code has logged."""
    return {
        name: value.detach().to("cpu", copy=True)
        for name, value in trainer.callback_metrics.items()
        if isinstance(value, torch.Tensor) and not name.startswith("sure/")
    }


class Dashboard:
    """``unit`` is what TensorBoard's curves are drawn against."""

    def __init__(self, trainer: Any, unit: str) -> None:
        self._trainer, self._unit = trainer, unit
        loggers = trainer.loggers if trainer.is_global_zero else []
        self._others = [logger for logger in loggers if not is_lightning(logger, "TensorBoardLogger")]
        self._boards = [
            Board(logger.experiment, unit, logger._prefix and logger._prefix + logger.LOGGER_JOIN_CHAR)
            for logger in loggers
            if logger not in self._others
        ]

    def publish(self, history: History) -> None:
        """The latest reading."""
        metrics, (epoch, *_, step) = history.reading(-1), history.table[-1]
        for board in self._boards:
            board.add(metrics, int(epoch if self._unit == "epoch" else step))
        named = {f"sure/{name}": value for name, value in metrics.items() if not math.isnan(value)}
        # Other loggers have one axis for everything, and some refuse a step that goes back.
        batches = self._trainer.fit_loop.epoch_loop._batches_that_stepped
        within_step = self._trainer.lightning_module._current_fx_name == "on_train_batch_end"
        for logger in self._others:
            logger.log_metrics(named | {"epoch": int(epoch)}, step=max(batches - (not within_step), 0))

    def conclude(self, history: History, summary: str) -> None:
        for board in self._boards:
            board.conclude(history, summary)
