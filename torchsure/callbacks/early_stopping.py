"""The callback that stops on SURE."""

import math
from typing import Any

from torchsure.callbacks.monitor import SUREMonitor
from torchsure.callbacks.summary import describe
from torchsure.history import Leverages
from torchsure.run import Run
from torchsure.settings import whole_number
from torchsure.stopping import StopRule
from torchsure.twins import snapshots


class SUREEarlyStopping(SUREMonitor):
    """Stops training when the estimated risk no longer falls, and keeps the best epoch's weights.

    It needs no validation split, and takes every argument of :class:`SUREMonitor` too.

    Args:
        patience: Stop after this many readings without improvement. None waits longer the longer the run.
        restore_best: Put the best epoch's weights back when training ends, for whatever reason but an error.
        min_delta: The fall in ``sure/smoothed_risk`` that counts as an improvement.
    """

    def __init__(
        self, patience: int | None = None, restore_best: bool = True, *, min_delta: float = 0.0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.patience = None if patience is None else whole_number("patience", patience, 1)
        if not 0 <= min_delta < math.inf:
            raise ValueError(f"min_delta must be zero or positive, not {min_delta!r}.")
        self.restore_best, self.min_delta = restore_best, float(min_delta)
        self._stop_reason: str | None = None

    @property
    def best_epoch(self) -> int | None:
        """The epoch with the lowest estimated risk so far, counted from 0 as Lightning does."""
        return self.history.best_epoch

    @property
    def stopped_epoch(self) -> int | None:
        """The epoch after which this callback stopped training, or None if it did not."""
        return self._latest().stopped_epoch

    def _on_start(self, run: Run) -> None:
        self.rule = StopRule(run.size, self.patience, self.min_delta)
        if self._results.rule is not None:
            self.rule.load_state_dict(self._results.rule)
        self._results.stopped_epoch = self._stop_reason = None

    def _on_reading(self, trainer: Any, run: Run, leverages: Leverages | None) -> None:
        epoch, results = trainer.current_epoch, self._results
        reading, reason = results.history.at(epoch), None
        if math.isnan(reading["train_mse"]):
            reason = "the model's predictions are no longer finite"
        elif not math.isnan(reading["df"]):
            if self.rule.observe(epoch, reading):
                results.history.best_epoch, results.leverages = epoch, leverages
                results.best_weights = snapshots.weights_of(run.lockstep) if self.restore_best else None
            results.rule, reason = self.rule.state_dict(), self.rule.reason_to_stop()
        # Lightning would remember an earlier request, and stop at min_epochs even after an improvement.
        allowed = epoch + 1 >= (trainer.min_epochs or 0) and trainer.global_step >= (trainer.min_steps or 0)
        if reason and allowed:
            trainer.should_stop = True
            results.stopped_epoch, self._stop_reason = epoch, reason

    def _conclude(self, run: Run) -> list[str | None]:
        history, weights = self._results.history, self._results.best_weights
        best, last = history.best_epoch, int(history["epoch"][-1])
        # With no twin left, later epochs may well have been better.
        blind = math.isnan(history["df"][-1]) and not math.isnan(history["train_mse"][-1])
        if best is None or blind:
            history.best_epoch = None
            return [*super()._conclude(run), "No epoch could be chosen, so the last weights are kept."]
        ending = (
            f"Training ended after epoch {last}{', with the risk still falling' if best == last else ''}."
        )
        if self._stop_reason:
            ending = f"Stopped after epoch {last} because {self._stop_reason}."
        choice = f"The best epoch was {best}, but the last weights are kept."
        if self.restore_best and weights is not None:
            snapshots.go_back(run.lockstep, weights)
            choice = f"Kept the weights of the best epoch, {best}."
        return [ending, choice, describe(history.at(best), run.estimator.targets), self.rule.doubt()]
