"""Least squares by gradient descent, stopped early."""

import math
from bisect import bisect_left
from typing import Any

import numpy as np

from torchsure._arrays import EPS, Array, as_count, as_positive
from torchsure.smoothers._spectral import LinearModel, SpectralFamily

_MAX_STEPS = 2**53


class GradientDescent(LinearModel, SpectralFamily):
    """``steps`` of full-batch gradient descent from zero on the mean squared error of a linear model.

    This is ``nn.Linear`` with one output under ``mse_loss`` and ``SGD(lr)``, so the intercept is a weight
    that is learnt step by step. df = Σ 1 − (1 − lr·λⱼ)^steps over the eigenvalues λⱼ of the Hessian
    2XᵀX/n, with a column of ones in X. Other starting weights shift the fit and leave df as it is.

    ``lr`` defaults to 1/max λⱼ. A target ``df`` gives the number of steps that comes nearest to it.

    >>> round(GradientDescent([-1, 1], lr=0.25, steps=2).df, 9)
    1.5
    """

    _parameter = "steps"
    _whole_numbers = True
    _centres_inputs = False

    def __init__(
        self,
        X: Any,
        lr: float | None = None,
        steps: int | None = None,
        *,
        df: float | None = None,
        intercept: bool = True,
    ) -> None:
        super().__init__(X, intercept)
        curvatures = 2 * self._spectrum.eigenvalues / self.n
        largest = float(curvatures.max()) if curvatures.size else 0.0
        self._lr = 1 / (largest or 1) if lr is None else as_positive(lr, "lr")
        if self._lr * largest >= 2:
            raise ValueError(
                f"Gradient descent diverges at lr={lr}. On these inputs lr must be below {2 / largest:.6g}; "
                "lower it, or standardise X."
            )
        self._rates = self._lr * curvatures
        self._choose(steps, df)

    @property
    def lr(self) -> float:
        return self._lr

    @property
    def steps(self) -> int:
        return int(self._value)

    def _decompose(self, inputs: Array, intercept: bool, rounding: Array) -> None:
        if intercept:
            inputs, rounding = np.column_stack([inputs, np.ones(self.n)]), np.append(rounding, EPS)
        super()._decompose(inputs, False, rounding)

    def _coefficients(self, y: Array) -> tuple[Array, Array]:
        weights, zero = super()._coefficients(y)
        return (weights[:-1], weights[-1]) if len(weights) > self._num_inputs else (weights, zero)

    def _shares(self) -> tuple[Array, Array]:
        # In logarithms where 1 − rate would round, since a slow direction is raised to a huge power.
        slow = self._rates < 0.5
        logarithm = self._value * np.log1p(-np.where(slow, self._rates, 0))
        left = np.where(slow, np.exp(logarithm), (1 - self._rates) ** float(self._value))
        return np.where(slow, -np.expm1(logarithm), 1 - left), left

    def _checked(self, value: float) -> int:
        return as_count(value, "steps", 0, _MAX_STEPS)

    def _grid(self) -> list[float]:
        slowest = float(np.minimum(self._rates, 2 - self._rates).min(initial=1))
        last = min(40 / slowest, _MAX_STEPS / 2)
        return np.unique(np.geomspace(1, last, 8 * math.ceil(math.log10(last))).round()).tolist()

    def _search(self, evaluate: Any) -> list[float]:
        return [0, *super()._search(evaluate)]

    def _value_for_df(self, df: float) -> float:
        # A large lr overshoots on odd steps, but df rises steadily over the even ones.
        evens = range(0, int(self._grid()[-1]) + 2, 2)
        even = 2 * bisect_left(evens, df - 1e-9, key=lambda steps: self.at(steps).df)
        if even > evens[-1]:
            raise ValueError(f"df={df} takes more than {evens[-1]:.3g} steps. Standardise X, or raise lr.")
        return min(range(max(even - 2, 0), even + 1), key=lambda steps: abs(self.at(steps).df - df))
