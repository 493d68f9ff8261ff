"""One fit under a real Trainer that gives both the default stop and the whole curve of true errors."""

import logging
import warnings
from collections.abc import Callable
from typing import Any

import lightning as L
import numpy as np
from torch.utils.data import DataLoader

from torchsure import SUREEarlyStopping


class Tracker(L.Callback):
    """Measures the true error after each epoch, and notes the choice when the rule first asks to stop."""

    def __init__(
        self, stop: SUREEarlyStopping, error: Callable[[Any], float], enough: Callable[[list[float]], bool]
    ) -> None:
        self.stop, self.error, self.enough = stop, error, enough
        self.errors: list[float] = []
        self.stopped = False

    def on_train_epoch_end(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        self.errors.append(self.error(module))
        if not self.stopped:
            self.chosen, self.doubted = self.stop.best_epoch, self.stop.rule.doubt() is not None
            self.epochs_run, self.stopped = len(self.errors), self.stop.rule.reason_to_stop() is not None
        if self.stopped and self.enough(self.errors):
            trainer.fit_loop.min_epochs, trainer.should_stop = 0, True

    @property
    def reading(self) -> dict[str, float]:
        """The metrics at the chosen epoch."""
        return self.stop.history.at(self.chosen)


def track(
    module: L.LightningModule,
    loader: DataLoader,
    epochs: int,
    error: Callable[[Any], float] = lambda module: np.nan,
    enough: Callable[[list[float]], bool] = lambda errors: False,
    device: str = "cpu",
    **arguments: Any,
) -> Tracker:
    """Train past the stop, for ``epochs`` or until ``enough(errors)``. The stop takes ``arguments``."""
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    stop = SUREEarlyStopping(verbose=False, **arguments)
    tracker = Tracker(stop, error, enough)
    trainer = L.Trainer(
        min_epochs=epochs,
        max_epochs=epochs,
        callbacks=[stop, tracker],
        accelerator=device,
        devices=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    with warnings.catch_warnings(action="ignore"):
        trainer.fit(module, loader)
    return tracker
