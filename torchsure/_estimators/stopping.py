"""Which reading is the best, and when to stop looking for a better one."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from torchsure._estimators.risk import INTERPOLATING
from torchsure._estimators.trend import Clock

_GRACE_EPOCHS = 20
_MIN_READINGS = 3
_MAX_RISK_ERROR = 0.2  # the relative standard error that df's own gives to the score


class StopRule:
    """Follows the readings. ``patience`` counts readings.

    None waits as many epochs as it took to reach the best, and 20 more, because a run that improves slowly
    also rests longer between gains.
    """

    def __init__(
        self, num_values: int, patience: int | None = None, min_delta: float = 0.0, unit: str = "epochs"
    ) -> None:
        self._unit = unit
        self.num_values, self.patience, self.min_delta = num_values, patience, min_delta
        self.best_score: float | None = None
        self.wait_count = 0
        self._clock = Clock()
        self._best_age = 0
        self._best_df, self._best_stderr = 0.0, 0.0

    def observe(self, epoch: int, metrics: Mapping[str, float]) -> bool:
        """Take in a reading, and return whether it is the best so far. One without a score never is."""
        self._clock.advance(epoch)
        score = metrics["smoothed_risk"]
        improved = score < (math.inf if self.best_score is None else self.best_score - self.min_delta)
        self.wait_count = 0 if improved else self.wait_count + 1
        if improved:
            self.best_score, self._best_age, self._best_df = (
                float(score),
                self._clock.age,
                0.0 if math.isnan(metrics["df"]) else float(metrics["df"]),
            )
            self._best_stderr = 0.0 if math.isnan(metrics["df_stderr"]) else float(metrics["df_stderr"])
        return bool(improved)

    def go_back(self) -> None:
        """The best weights are restored, so training that goes on from them has its whole patience again."""
        self.wait_count, self._clock.age = 0, self._best_age

    def is_nearly_out_of_patience(self, gap: int) -> bool:
        """Whether one more reading without improvement, ``gap`` epochs on, would end the run."""
        if self.patience is not None:
            return self.wait_count + 1 >= self.patience
        return self._clock.age + gap >= 2 * self._best_age + _GRACE_EPOCHS

    def reason_to_stop(self) -> str | None:
        """Why training should stop now, as a clause in plain words, or None to go on."""
        if self.best_score is None:
            return None
        if self.patience is not None:
            over, waited = self.wait_count >= self.patience, f"{self.wait_count} readings"
        else:
            epochs = self._clock.age - self._best_age
            over = epochs >= self._best_age + _GRACE_EPOCHS and self.wait_count >= _MIN_READINGS
            waited = f"{epochs} {self._unit}"
        return f"the estimated risk has not improved for {waited}" if over else None

    def doubt(self) -> str | None:
        """A sentence for the summary when the best reading should not be trusted."""
        df, stderr, n = self._best_df, self._best_stderr, self.num_values
        if self.best_score is None:
            return None
        if df >= INTERPOLATING * n:
            return (
                f"Do not rely on this choice: with df at {df / n:.0%} of the target values the network "
                "nearly interpolates, and its error there says little about new inputs. Use held-out rows."
            )
        if 2 * stderr > _MAX_RISK_ERROR * (n - max(df, 0)) or df < -1 - 3 * stderr:
            return (
                "Do not rely on this choice: df is too noisy to rank the epochs, so the best may be a lucky "
                "dip. Raise num_probes, or lower the learning rate."
            )
        return None

    def state_dict(self) -> dict[str, Any]:
        return {
            "best_score": self.best_score,
            "wait_count": self.wait_count,
            "clock": asdict(self._clock),
            "best": [self._best_age, self._best_df, self._best_stderr],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best_score, self.wait_count = state["best_score"], state["wait_count"]
        self._clock = Clock(**state["clock"])
        self._best_age, self._best_df, self._best_stderr = state["best"]
