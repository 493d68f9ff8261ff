"""Which reading is the best, and when to stop looking for a better one."""

import math
from collections.abc import Mapping
from typing import Any


class StopRule:
    """Follows the readings. ``patience`` counts readings; None chooses it from the run."""

    def __init__(self, num_values: int, patience: int | None = None, min_delta: float = 0.0) -> None:
        self.num_values, self.patience, self.min_delta = num_values, patience, min_delta
        self.best_score = math.inf
        self.wait_count = 0

    def observe(self, epoch: int, metrics: Mapping[str, float]) -> bool:
        """Take in a reading, and return whether it is the best so far."""
        improved = metrics["smoothed_risk"] < self.best_score - self.min_delta
        if improved:
            self.best_score = metrics["smoothed_risk"]
        self.wait_count = 0 if improved else self.wait_count + 1
        return improved

    def reason_to_stop(self) -> str | None:
        """Why training should stop now, as a clause in plain words, or None to go on."""
        if self.wait_count >= (self.patience or 30):
            return f"the estimated risk has not improved for {self.wait_count} readings"
        return None

    def doubt(self) -> str | None:
        """A sentence for the summary when the best reading should not be trusted."""
        return None

    def state_dict(self) -> dict[str, Any]:
        return {"best_score": self.best_score, "wait_count": self.wait_count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best_score, self.wait_count = state["best_score"], state["wait_count"]
