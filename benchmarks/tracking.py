"""One fit under a real Trainer that gives both the default stop and the whole curve of true errors."""

import copy
import logging
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import lightning as L
import numpy as np
from torch.utils.data import DataLoader

from torchsure import SUREEarlyStopping

# The default patience waits as many epochs as it took to reach the best, and this many more.
_GRACE_EPOCHS = 20


class Tracker(L.Callback):
    """Measures the true error after each epoch, and notes the choice when the default patience runs out."""

    def __init__(
        self, stop: SUREEarlyStopping, error: Callable[[Any], float], enough: Callable[[list[float]], bool]
    ) -> None:
        self.stop, self.error, self.enough = stop, error, enough
        self.errors: list[float] = []
        self.chosen: int | None = None
        self.epochs_run, self.stopped = 0, False
        self.held_out: Any = None

    def on_train_epoch_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        # By now the last epoch's reading has been taken, in whatever order the callbacks ran.
        self.note_choice()

    def on_train_epoch_end(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        self.errors.append(self.error(module))
        if self.stopped and self.enough(self.errors):
            trainer.fit_loop.min_epochs, trainer.should_stop = 0, True

    def note_choice(self) -> None:
        if not self.stopped:
            self.chosen, self.epochs_run = self.stop.best_epoch, len(self.errors)
            if self.chosen is not None and self.epochs_run >= 2 * (self.chosen + 1) + _GRACE_EPOCHS:
                # A later and better epoch would replace the held-out predictions.
                self.stopped, self.held_out = True, copy.deepcopy(self.stop.held_out)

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
    callbacks: Sequence[L.Callback] = (),
    **arguments: Any,
) -> Tracker:
    """Train past the stop, for ``epochs`` or until ``enough(errors)``. The stop takes ``arguments``."""
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    stop = SUREEarlyStopping(verbose=False, **arguments)
    tracker = Tracker(stop, error, enough)
    trainer = L.Trainer(
        min_epochs=epochs,
        max_epochs=epochs,
        callbacks=[*callbacks, stop, tracker],
        accelerator=device,
        devices=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    with warnings.catch_warnings(record=True) as caught:
        trainer.fit(module, loader)
    if stop.best_epoch is None:
        causes = [str(warning.message) for warning in caught if str(warning.message).startswith("torchsure:")]
        raise RuntimeError(" ".join(["No epoch was chosen, so this run cannot be scored.", *causes]))
    tracker.note_choice()
    if tracker.chosen == stop.best_epoch:
        tracker.held_out = stop.held_out
    return tracker
