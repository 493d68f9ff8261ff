"""The callback that stops on SURE."""

import math
from typing import Any

import numpy as np

from torchsure.callbacks import checkpoints, dashboard, stock, summary
from torchsure.callbacks.monitor import SUREMonitor
from torchsure.history import Leverages
from torchsure.run import Run
from torchsure.settings import flag, non_negative, whole_number
from torchsure.stopping import StopRule
from torchsure.twins import snapshots


class SUREEarlyStopping(SUREMonitor):
    """Stops training when the estimated risk no longer falls, and keeps the best epoch's weights.

    It needs no validation split, and takes every argument of :class:`SUREMonitor` too.

    Args:
        patience: Stop after this many readings without improvement. None waits longer the longer the run.
        restore_best: Put the best epoch's weights back when training ends, for whatever reason but an error,
            and save them as the best file of any ``ModelCheckpoint`` that has no ``monitor``.
        min_delta: The fall in ``sure/smoothed_risk`` that counts as an improvement.
    """

    def __init__(
        self, patience: int | None = None, restore_best: bool = True, *, min_delta: float = 0.0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.patience = None if patience is None else whole_number("patience", patience, 1)
        self.restore_best = flag("restore_best", restore_best)
        self.min_delta = non_negative("min_delta", min_delta)
        self._stop_reason: str | None = None

    @property
    def best_epoch(self) -> int | None:
        """The epoch with the lowest estimated risk so far, counted from 0 as Lightning does."""
        return self.history.best_epoch

    @property
    def best_score(self) -> float | None:
        """``sure/smoothed_risk``, the curve that the stop follows, at the best epoch."""
        best = self.best_epoch
        return None if best is None else self.history.at(best)["smoothed_risk"]

    @property
    def best_model_path(self) -> str | None:
        """The checkpoint that holds the restored weights, or None if none was written."""
        return self._latest().best_model_path

    @property
    def stopped_epoch(self) -> int | None:
        """The epoch after which this callback stopped training, or None if it did not."""
        return self._latest().stopped_epoch

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit" and self.stopped_epoch is not None:
            trainer.should_stop = False  # Lightning 2.4 would carry our request over to a second fit

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        super().on_train_epoch_start(trainer, pl_module)
        self._complete_best_metrics(trainer)

    def _on_start(self, run: Run) -> None:
        self.rule = StopRule(run.size, self.patience, self.min_delta)
        if self._results.rule is not None:
            self.rule.load_state_dict(self._results.rule)
        self._results.stopped_epoch = self._stop_reason = None

    def _on_reading(self, trainer: Any, run: Run, epoch: int, leverages: Leverages | None) -> None:
        results = self._results
        reading = results.history.at(epoch)
        if math.isnan(reading["df"]):
            return
        if self.rule.observe(epoch, reading):
            results.history.best_epoch, results.leverages = epoch, leverages
            results.best_weights = snapshots.weights_of(run.lockstep) if self.restore_best else None
            results.best_metrics = dashboard.own_metrics(trainer)
        results.rule = self.rule.state_dict()

    def _complete_best_metrics(self, trainer: Any) -> None:
        """The module's ``on_train_epoch_end`` logs after the reading, so look again before the next step."""
        results = self._results
        if self._run is not None and results.history.best_epoch == trainer.current_epoch - 1:
            results.best_metrics |= dashboard.own_metrics(trainer)

    def _consider_stopping(self, trainer: Any) -> None:
        reading, reason = self.history.at(trainer.current_epoch), None
        if math.isnan(reading["train_mse"]):
            reason = "the model's predictions are no longer finite"
        elif not math.isnan(reading["df"]):
            reason = self.rule.reason_to_stop()
        # Lightning would remember an earlier request, and stop at min_epochs even after an improvement.
        if reason and stock.may_stop(trainer):
            trainer.should_stop = True
            self._results.stopped_epoch, self._stop_reason = trainer.current_epoch, reason

    def _conclude(self, trainer: Any, run: Run) -> list[str | None]:
        results, history = self._results, self._results.history
        best, last = history.best_epoch, int(history["epoch"][-1])
        ending, diverged = summary.ending(last, self._stop_reason), math.isnan(history["train_mse"][-1])
        scored = history["epoch"][np.isfinite(history["smoothed_risk"])].tolist()
        # With no twin left, later epochs may well have been better.
        if best is None or (math.isnan(history["df"][-1]) and not diverged):
            history.best_epoch = None
            return [ending, self._describe(run, last), summary.choice(None, scored, restored=False)]
        restored = self._restore(trainer, run, best)
        return [
            ending,
            summary.choice(best, scored, restored),
            summary.advice(best, scored, last, self._stop_reason is not None, diverged),
            self._describe(run, best if restored else last),
            self.rule.doubt(),
            summary.files(results.best_model_path, checkpoints.monitors(trainer)) if restored else None,
        ]

    def _restore(self, trainer: Any, run: Run, best: int) -> bool:
        """Go back to the best epoch, if that was asked for."""
        results = self._results
        if not self.restore_best or results.best_weights is None:
            return False
        self._complete_best_metrics(trainer)
        checkpoints.let_savers_finish(trainer)
        snapshots.go_back(run.lockstep, results.best_weights)
        self.rule.go_back()
        results.rule = self.rule.state_dict()
        trainer.callback_metrics.update(results.best_metrics)
        dashboard.show(trainer, results.history.at(best))
        results.best_model_path = checkpoints.path_for(trainer, best)
        return True
