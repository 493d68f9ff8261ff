"""The cubic smoothing spline."""

from typing import Any

import numpy as np
from scipy.interpolate import CubicHermiteSpline

from torchsure._arrays import EPS, Array, as_vector, group_means, pool_rows
from torchsure._inputs import read_inputs
from torchsure.smoothers._spline_filter import SplineFilter
from torchsure.smoothers._tuning import TunableSmoother


class SmoothingSpline(TunableSmoother):
    """Minimises Σ (yᵢ − f(xᵢ))² + λ∫f″², with a knot at every distinct x, in O(n) time and memory.

    As in R's ``smooth.spline``, x is scaled to [0, 1], so λ does not depend on its units; SciPy's ``lam`` is
    λ·(max x − min x)³. x may be unsorted and tied, and may be dates or durations. Beyond the data f is a
    straight line. Give ``lam``, or a ``df`` from 2 (a line) to the number of distinct x (interpolation), or
    neither and call `tune`.

    >>> round(SmoothingSpline(np.arange(100), df=7).df, 6)
    7.0
    """

    _parameter = "lam"

    def __init__(self, x: Any, lam: float | None = None, *, df: float | None = None) -> None:
        inputs = read_inputs(x, "x", shift=True)
        super().__init__(inputs)
        distinct, group, _ = pool_rows(as_vector(inputs.values, "x")[:, None])
        # Values that differ only by rounding, like 0.3 and 0.1 + 0.2, are one knot.
        starts = np.diff(distinct[:, 0], prepend=-np.inf) > 2 * EPS * np.abs(distinct).max()
        self._knots, self._group = distinct[starts, 0], (np.cumsum(starts) - 1)[group]
        if len(self._knots) < 3:
            raise ValueError(f"A spline needs 3 distinct x, not {len(self._knots)}. Use LeastSquares.")
        self._counts = np.bincount(self._group).astype(np.float64)
        self._span = self._knots[-1] - self._knots[0]
        self._gaps = np.diff(self._knots) / self._span
        # Below this the spline interpolates to the last digit, and the filter cannot divide by λ = 0.
        self._least_lam = float(1e-20 * self._gaps.min() ** 3)
        self._choose(lam, df)

    @property
    def lam(self) -> float:
        return self._value

    @property
    def df(self) -> float:
        return float((self._counts / (self._filter().precision + self._counts)).sum())

    @property
    def leverages(self) -> Array:
        return (1 / (self._filter().precision + self._counts))[self._group]

    def _choose(self, value: float | None, df: float | None, default: float | None = None) -> None:
        super()._choose(value, df, default)
        self._passes: SplineFilter | None = None

    def _filter(self) -> SplineFilter:
        if self._passes is None:
            self._passes = SplineFilter(self._gaps, self._counts, max(self._value, self._least_lam))
        return self._passes

    def _smooth(self, y: Array) -> tuple[Array, Array, Array]:
        """Each knot's mean target, that mean's residual, and the slope there in the units of x."""
        means = group_means(y, self._group, self._counts)
        residuals, slopes = self._filter().smooth(means - means.mean(axis=0))
        return means, residuals, slopes / self._span

    def _fit(self, y: Array) -> Array:
        means, residuals, _ = self._smooth(y)
        return (means - residuals)[self._group]

    def _residuals(self, y: Array) -> Array:
        means, residuals, _ = self._smooth(y)
        return y - means[self._group] + residuals[self._group]

    def _slack(self) -> Array:
        precision = self._filter().precision * (self._value > 0)
        return ((precision + (self._counts - 1)) / (precision + self._counts))[self._group]

    def _predict(self, inputs: Array, y: Array) -> Array:
        means, residuals, slopes = self._smooth(y)
        inside = np.clip(inputs, self._knots[0], self._knots[-1])
        curve = CubicHermiteSpline(self._knots, means - residuals, slopes)
        return curve(inside[:, 0]) + (inputs - inside) * np.where(inputs < inside, slopes[0], slopes[-1])

    def _df_range(self) -> tuple[float, float]:
        return 2, len(self._knots)

    def _grid(self) -> list[float]:
        # A factor of ten in λ is less than a factor of two in df.
        return (10 ** np.arange(np.log10(self.n) + 2, np.log10(self._least_lam), -1)).tolist()
