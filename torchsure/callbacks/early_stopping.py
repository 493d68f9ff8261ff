"""The callback that stops on SURE."""

import math
from typing import Any

from torchsure.callbacks.monitor import SUREMonitor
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

    @property
    def best_epoch(self) -> int | None:
        """The epoch with the lowest estimated risk so far, counted from 0 as Lightning does."""
        return self.history.best_epoch

    @property
    def stopped_epoch(self) -> int | None:
        """The epoch after which this callback stopped training, or None if it did not."""
        return self._results()._stopped_epoch

    def _state(self) -> dict[str, Any]:
        own = {
            "rule": self._rule_state(),
            "best_weights": self._best_weights,
            "stopped_epoch": self._stopped_epoch,
        }
        return super()._state() | own

    def _load_state(self, state: dict[str, Any]) -> None:
        super()._load_state(state)
        self.rule, self._saved_rule = None, state["rule"]
        self._best_weights, self._stopped_epoch = state["best_weights"], state["stopped_epoch"]

    def _rule_state(self) -> dict[str, Any] | None:
        return self._saved_rule if self.rule is None else self.rule.state_dict()

    def _clear_results(self) -> None:
        super()._clear_results()
        self.rule: StopRule | None = None
        self._saved_rule: dict[str, Any] | None = None
        self._best_weights: dict[str, Any] | None = None
        self._stopped_epoch: int | None = None
        self._stop_reason: str | None = None

    def _on_start(self, run: Run) -> None:
        saved = self._rule_state()
        self.rule = StopRule(run.size, self.patience, self.min_delta)
        if saved is not None:
            self.rule.load_state_dict(saved)
        self._stopped_epoch = self._stop_reason = None

    def _on_reading(
        self, trainer: Any, run: Run, metrics: dict[str, float], leverages: Leverages | None
    ) -> None:
        assert self.rule is not None
        epoch = trainer.current_epoch
        if "train_mse" not in metrics:
            reason = "the model's predictions are no longer finite"
        elif "df" not in metrics:
            return
        else:
            if self.rule.observe(epoch, self._history.at(epoch)):
                self._history.best_epoch, self._leverages = epoch, leverages
                self._best_weights = snapshots.weights_of(run.lockstep) if self.restore_best else None
            reason = self.rule.reason_to_stop()
        # Lightning would remember an earlier request, and stop at min_epochs even after an improvement.
        allowed = epoch + 1 >= (trainer.min_epochs or 0) and trainer.global_step >= (trainer.min_steps or 0)
        if reason and allowed:
            trainer.should_stop = True
            self._stopped_epoch, self._stop_reason = epoch, reason

    def _conclude(self, trainer: Any, run: Run) -> list[str | None]:
        best, last = self._history.best_epoch, int(self._history["epoch"][-1])
        reading = self._history.at(last)
        # With no twin left, later epochs may well have been better.
        blind = math.isnan(reading["df"]) and not math.isnan(reading["train_mse"])
        if best is None or blind or self.rule is None:
            self._history.best_epoch = None
            return [
                *super()._conclude(trainer, run),
                "No epoch could be chosen, so the last weights are kept.",
            ]
        if self._stop_reason:
            ending = f"Stopped after epoch {last} because {self._stop_reason}."
        else:
            ending = f"Training ended after epoch {last}" + (
                ", with the risk still falling." if best == last else "."
            )
        choice = f"The best epoch was {best}, but the last weights are kept."
        if self.restore_best and self._best_weights is not None:
            snapshots.go_back(run.lockstep, self._best_weights)
            choice = f"Kept the weights of the best epoch, {best}."
        return [ending, choice, self._describe(run, best), self.rule.doubt()]
