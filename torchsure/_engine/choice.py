"""Keeping the best reading so far, and saying when to stop."""

import math
from typing import Any

from torchsure._engine.results import Results
from torchsure._estimators.base import Reading
from torchsure._estimators.stopping import StopRule
from torchsure._settings import StopSettings
from torchsure.history import METRICS


class Choice:
    """All that it decides is written into ``results``, so that a checkpoint holds it."""

    def __init__(self, settings: StopSettings, results: Results, num_values: int, unit: str) -> None:
        self.settings, self._results, self._num_values, self._unit = settings, results, num_values, unit
        self.reload()

    def reload(self) -> None:
        waits_in = "epochs" if self._unit == "epoch" else "readings"
        self.rule = StopRule(self._num_values, self.settings.patience, self.settings.min_delta, waits_in)
        if self._results.rule is not None:
            self.rule.load_state_dict(self._results.rule)

    def observe(self, reading: Reading, epoch: int, step: int, weights: Any) -> bool:
        """Returns whether the reading is the best so far. ``weights`` gives a snapshot when called."""
        results = self._results
        if not is_scored(reading.metrics):
            return False
        if improved := self.rule.observe(results.tick, dict.fromkeys(METRICS, math.nan) | reading.metrics):
            results.history.best_epoch, results.history.best_step = epoch, step
            results.details = reading.details
            results.best_weights = weights() if self.settings.restore_best else None
        results.rule = self.rule.state_dict()
        return improved

    def start_over(self) -> None:
        """The loss has changed, so earlier scores cannot be compared with later ones."""
        self.rule.best_score = None

    def reason_to_stop(self, latest: dict[str, float]) -> str | None:
        if has_diverged(latest):
            return "the model's predictions are no longer finite"
        return self.rule.reason_to_stop() if is_scored(latest) else None

    def go_back(self) -> None:
        self.rule.go_back()
        self._results.rule = self.rule.state_dict()


def has_diverged(metrics: dict[str, float]) -> bool:
    return math.isnan(metrics.get("train_loss", math.nan))


def is_scored(metrics: dict[str, float]) -> bool:
    """Whether any twin was left to take this reading with."""
    return any(not math.isnan(metrics.get(name, math.nan)) for name in ("df", "new_risk"))
