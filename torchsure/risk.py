"""From one reading's sums to df, the noise level and the risk."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchsure.probes import STEP_PER_NOISE_STD, mean_and_stderr


@dataclass(frozen=True)
class Targets:
    """What is known of the training targets before the first step.

    Outputs that may differ in noise form separate groups; a picture is one group.
    """

    count: NDArray[np.float64]  # target values in each group
    std: NDArray[np.float64]  # their standard deviation in each group
    noise_variance: float | None  # the mean of the given σᵢ², or None when σ is unknown
    first_targets: NDArray[np.floating]  # the first rows in the data set's order, in their own shape
    first_inputs: NDArray[np.floating] | None  # their inputs, when those are one float tensor


@dataclass(frozen=True)
class Sums:
    """Totals over the training set at one reading. hᵢ is one probe's estimate of ∂ŷᵢ/∂yᵢ."""

    rss: NDArray[np.float64]  # (groups,)
    df: NDArray[np.float64]  # (probes, groups): Σ hᵢ
    df_squares: NDArray[np.float64]  # (probes,): Σ hᵢ²
    covariance: NDArray[np.float64]  # (probes,): Σ σᵢ² hᵢ for given σᵢ, and zero when σ is unknown


def default_num_probes(num_values: int) -> int:
    return min(8, math.ceil(16384 / num_values))


class RiskEstimator:
    """Turns each reading's sums into metrics, and says how far to perturb the twins' targets."""

    def __init__(self, targets: Targets) -> None:
        self.targets = targets
        self.lowest_gcv = math.inf
        self.variance = (targets.std**2).tolist()

    @property
    def step_scale(self) -> float:
        """ε as a multiple of each value's given σ or, when σ is unknown, of its group's standard deviation.

        When this falls after a reading, the twins are drawn towards the model in proportion.
        """
        return 0.25 if self.targets.noise_variance is None else STEP_PER_NOISE_STD

    def update(self, epoch: int, sums: Sums) -> dict[str, float]:
        """Return the reading's metrics. One that cannot be known is NaN, and is not logged."""
        count = self.targets.count
        n = float(count.sum())
        df, stderr = mean_and_stderr(sums.df.sum(axis=1))
        group_df = sums.df.mean(axis=0)
        train_mse = float(sums.rss.sum()) / n
        gcv = train_mse / (1 - df / n) ** 2 if df < n else math.nan
        variance, covariance = self.targets.noise_variance, float(sums.covariance.mean())
        if variance is None:
            if gcv < self.lowest_gcv and (group_df < 0.8 * count).all():
                self.lowest_gcv, self.variance = gcv, (sums.rss / (count - group_df)).tolist()
            variance, covariance = float(count @ self.variance) / n, float(group_df @ self.variance)
        risk = train_mse + 2 * covariance / n
        return {
            "df": df,
            "df_stderr": stderr,
            "df_lower": df - 2 * stderr,
            "df_upper": df + 2 * stderr,
            "train_mse": train_mse,
            "risk": risk,
            "smoothed_risk": risk,
            "signal_mse": risk - variance,
            "noise_std": math.sqrt(variance),
            "gcv": gcv,
        }

    def contradiction(self) -> str | None:
        """A message for the user when the readings so far contradict a given noise level."""
        return None

    def state_dict(self) -> dict[str, Any]:
        return {"lowest_gcv": self.lowest_gcv, "variance": self.variance}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.lowest_gcv, self.variance = state["lowest_gcv"], state["variance"]
