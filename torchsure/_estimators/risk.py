"""From one reading's sums to df, the noise level and the risk.

The formulas of `torchsure.criteria` are written out here on plain numbers, because its checks of a user's
arrays cost more than the whole of a reading's arithmetic.
"""

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import chdtri, ndtri, stdtrit

from torchsure._estimators.trend import Clock, Trend
from torchsure._signs import STEP_PER_NOISE_STD, mean_and_stderr

INTERPOLATING = 0.8
"""Beyond this df/n, too little is left in the residuals to estimate σ from."""

_MAX_GCV_SHARE = 0.9  # beyond this df/n, GCV divides one small noisy number by another
_PROBES_FOR_SPREAD = 4  # the spread of fewer gives an interval too wide to use
_STEP_SLACK = 1.25  # how far ε may exceed its aim, since each change moves every twin
_MIN_STEP_SCALE = 0.003
_MIN_PILOT_STEP_SCALE = 0.015  # a clean picture shows no noise, yet the fit's own jitter must be outweighed


@dataclass(frozen=True)
class Targets:
    """What is known of the training targets before the first step.

    Outputs that may differ in noise form separate groups; a picture's channel is one group.
    """

    count: NDArray[np.float64]  # target values in each group
    std: NDArray[np.float64]  # their standard deviation in each group
    noise_variance: float | None  # the mean of the given σᵢ², or None when σ is unknown
    pilot_variance: list[float] | None = None  # each group's σ² from a picture's detail; it errs high
    noise_evenness: float = 1.0  # mean(σᵢ²)² / mean(σᵢ⁴) of the given σᵢ


@dataclass(frozen=True)
class Sums:
    """Totals over the training set at one reading. hᵢ is one probe's estimate of ∂ŷᵢ/∂yᵢ."""

    rss: NDArray[np.float64]  # (groups,)
    df: NDArray[np.float64]  # (probes, groups): Σ hᵢ
    df_squares: NDArray[np.float64]  # (probes,): Σ hᵢ²
    covariance: NDArray[np.float64]  # (probes,): Σ σᵢ² hᵢ for given σᵢ, and zero when σ is unknown


def default_num_probes(num_values: int) -> int:
    """The error of df/n falls with probes × values, so a large problem needs only one."""
    return min(8, math.ceil(16384 / num_values))


def gcv(mse: float, share: float) -> float:
    """GCV for ``share`` = df/n, or NaN when no residual freedom is left."""
    return mse / (1 - share) ** 2 if share < 1 else math.nan


def df_interval(per_probe: NDArray[np.float64], squares: float, n: float) -> tuple[float, float, float]:
    """df, its standard error, and half the width of its 95% interval. ``squares`` is the mean Σ hᵢ²."""
    df, stderr = mean_and_stderr(per_probe)
    count = len(per_probe)
    if count >= _PROBES_FOR_SPREAD:
        return df, stderr, float(stdtrit(count - 1, 0.975)) * stderr
    # One probe's variance is tr(JJᵀ) + tr(J²) − 2 Σ Jᵢᵢ². Σ hᵢ² estimates the first term and bounds the
    # second, as df does for a fit that shrinks. The last is at least 2 df²/n.
    variance = squares + min(squares, abs(df)) - 2 * df**2 / n
    stderr = math.sqrt(variance / count) if variance > 1e-9 * squares else math.nan
    return df, stderr, float(ndtri(0.975)) * stderr


@dataclass
class _BestFit:
    """The reading with the lowest GCV so far, whose residuals hold the least signal."""

    gcv: float | None = None
    share: float = 0.0
    milestone: float | None = None  # GCV when it last fell by a twentieth
    milestone_age: int = 0

    def offer(self, mse: float, share: float, age: int) -> None:
        score = gcv(mse, share)
        if share < INTERPOLATING and (self.gcv is None or score < self.gcv):
            self.gcv, self.share = score, share
            if self.milestone is None or score < 0.95 * self.milestone:
                self.milestone, self.milestone_age = score, age

    @property
    def variance(self) -> float:
        """RSS/(n − df), or infinity before any reading has qualified."""
        return math.inf if self.gcv is None else self.gcv * (1 - self.share)


class RiskEstimator:
    """Turns each reading's sums into metrics, and says how far to perturb the twins' targets."""

    def __init__(self, targets: Targets) -> None:
        self.targets = targets
        self._counts: list[float] = targets.count.tolist()
        self._n = sum(self._counts)
        self._spread = self._pooled((targets.std**2).tolist())
        self._pilots = targets.pilot_variance or [math.inf] * len(self._counts)
        # Given σᵢ weigh all the groups into one sum.
        curves = len(self._counts) if targets.noise_variance is None else 1
        self._trends = [Trend() for _ in range(curves)]
        self._fits = [_BestFit() for _ in range(curves)]
        self._clock = Clock()
        self.step_scale = STEP_PER_NOISE_STD
        """ε as a multiple of each value's given σ or, when σ is unknown, of its group's standard deviation.

        When this falls after a reading, the twins are drawn towards the model in proportion.
        """
        if targets.noise_variance is None:
            self._aim_step(self._pooled(self._pilots), _MIN_PILOT_STEP_SCALE)

    def update(self, epoch: int, sums: Sums) -> dict[str, float]:
        """Return the reading's metrics. One that cannot be known is NaN, and is not logged."""
        n, gap = self._n, self._clock.advance(epoch)
        fade = self._clock.fade(gap, len(sums.df))
        df, stderr, margin = df_interval(sums.df.sum(axis=1), float(sums.df_squares.mean()), n)
        train_mse = float(sums.rss.sum()) / n
        if (variance := self.targets.noise_variance) is None:
            variance, optimism, smoothed_risk = self._with_estimated_noise(sums, fade, gap)
        else:
            optimism = 2 * float(sums.covariance.mean()) / n
            share = self._follow(0, train_mse, optimism / (2 * variance), fade, gap)
            smoothed_risk = train_mse + 2 * variance * share
        return {
            "df": df,
            "df_stderr": stderr,
            "df_lower": df - margin,
            "df_upper": df + margin,
            "train_mse": train_mse,
            "risk": train_mse + optimism,
            "smoothed_risk": smoothed_risk,
            "signal_mse": train_mse + optimism - variance,
            "noise_std": math.sqrt(variance),
            "gcv": gcv(train_mse, df / n),
        }

    def contradiction(self) -> str | None:
        """A message for the user when the readings so far contradict a given noise level."""
        given, fit = self.targets.noise_variance, self._fits[0]
        if given is None or fit.gcv is None:
            return None
        found = min(fit.variance, self._pooled(self._pilots))
        levels = f"The given noise_std is {math.sqrt(given):.3g}, but the data suggest {math.sqrt(found):.3g}"
        # By Cauchy–Schwarz no fit has a GCV below the noise's own mean square. Allow for that mean's spread.
        freedom = max(self._n * self.targets.noise_evenness * (1 - fit.share) ** 2, 1)
        if fit.gcv < 0.8 * given * chdtri(freedom, 1 - 1e-4) / freedom:
            return (
                f"{levels}. The residuals are smaller than that much noise could leave, so the risk is too "
                "high, the error against the clean signal can come out negative, and the best epoch is too "
                "early. Lower noise_std, or leave it out to have it estimated."
            )
        settled = self._clock.age >= 2 * fit.milestone_age + 10 and fit.share < 0.5
        if settled and found > 4 * given:
            return (
                f"{levels}, and the fit has stopped improving. Unless the network misses that much of the "
                "signal, noise_std is too small, so the risk is too low and the best epoch too late. "
                "Raise it, or leave it out to have it estimated."
            )
        return None

    def state_dict(self) -> dict[str, Any]:
        return {
            "step_scale": self.step_scale,
            "clock": asdict(self._clock),
            "trends": [asdict(trend) for trend in self._trends],
            "fits": [asdict(fit) for fit in self._fits],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step_scale, self._clock = state["step_scale"], Clock(**state["clock"])
        self._trends = [Trend(**trend) for trend in state["trends"]]
        self._fits = [_BestFit(**fit) for fit in state["fits"]]

    def _with_estimated_noise(self, sums: Sums, fade: float, gap: int) -> tuple[float, float, float]:
        """The mean σ², the optimism and the score to stop on, with each group at its own noise level."""
        mses = (sums.rss / self.targets.count).tolist()
        shares = (sums.df.mean(axis=0) / self.targets.count).tolist()
        variances, optimisms, scores = [], [], []
        for group, (mse, share, pilot) in enumerate(zip(mses, shares, self._pilots, strict=True)):
            steady = self._follow(group, mse, share, fade, gap)
            variances.append(min(self._fits[group].variance, pilot))
            optimisms.append(2 * variances[-1] * share)
            # Neither score uses the running σ̂, so all readings are compared on the same terms. Both err high.
            by_gcv = gcv(mse, steady) if steady < _MAX_GCV_SHARE else math.inf
            scores.append(min(by_gcv, mse + 2 * pilot * steady if pilot < math.inf else math.inf))
        self._aim_step(self._pooled([fit.variance for fit in self._fits]), _MIN_STEP_SCALE)
        variance, optimism, score = (self._pooled(values) for values in (variances, optimisms, scores))
        return _or_nan(variance), _or_nan(optimism), _or_nan(score)

    def _follow(self, curve: int, mse: float, share: float, fade: float, gap: int) -> float:
        """Record a reading of df/n, and return its steadied value. A negative one earns no credit."""
        steady = max(self._trends[curve].add(share, fade, gap), 0.0)
        self._fits[curve].offer(mse, steady, self._clock.age)
        return steady

    def _aim_step(self, variance: float, floor: float) -> None:
        aim = (
            max(STEP_PER_NOISE_STD * math.sqrt(variance / self._spread), floor) if self._spread else math.inf
        )
        if self.step_scale > _STEP_SLACK * aim:
            self.step_scale = aim

    def _pooled(self, by_group: list[float]) -> float:
        return sum(count * value for count, value in zip(self._counts, by_group, strict=True)) / self._n


def _or_nan(value: float) -> float:
    return value if math.isfinite(value) else math.nan
