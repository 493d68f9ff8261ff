"""Smoothers that shrink y along fixed orthonormal directions: S = 11ᵀ/n + U diag(g) Uᵀ."""

import math
from abc import abstractmethod
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from torchsure._arrays import Array, as_matrix, precision
from torchsure.smoothers._base import LinearSmoother
from torchsure.smoothers._spectrum import Spectrum, decompose
from torchsure.smoothers._tuning import TunableSmoother


class SpectralSmoother(LinearSmoother):
    _spectrum: Spectrum

    @abstractmethod
    def _shares(self) -> tuple[Array, Array]:
        """The share g of each direction that the fit keeps, and 1 − g computed without cancellation."""

    @property
    def df(self) -> float:
        return self._spectrum.intercept + float(self._shares()[0].sum())

    @property
    def leverages(self) -> Array:
        return self._spectrum.intercept / self.n + self._spectrum.squares @ self._shares()[0]

    def _fit(self, y: Array) -> Array:
        mean, coordinates = self._spectrum.project(y)
        return mean + self._spectrum.basis @ (self._shares()[0][:, None] * coordinates)

    def _residuals(self, y: Array) -> Array:
        return self._residuals_from(*self._spectrum.split(y))

    def _residuals_from(self, coordinates: Array, remainder: Array) -> Array:
        return remainder + self._spectrum.basis @ (self._shares()[1][:, None] * coordinates)

    def _slack(self) -> Array:
        return self._spectrum.unreached + self._spectrum.squares @ self._shares()[1]

    def _residual_df(self) -> float:
        left = self._shares()[1]
        return self.n - self._spectrum.intercept - len(left) + float(left.sum())


class SpectralFamily(SpectralSmoother, TunableSmoother):
    """A spectral smoother with a parameter. Unless a subclass says otherwise, it is a ridge penalty."""

    _parameter = "alpha"

    def _shares(self) -> tuple[Array, Array]:
        eigenvalues, alpha = self._spectrum.eigenvalues, self._value
        total = eigenvalues + alpha
        return eigenvalues / total, alpha / total if alpha < math.inf else np.ones_like(total)

    def _df_range(self) -> tuple[float, float]:
        return int(self._spectrum.intercept), self._spectrum.intercept + len(self._spectrum.eigenvalues)

    def _grid(self) -> list[float]:
        eigenvalues = self._spectrum.eigenvalues[self._spectrum.eigenvalues > 0]
        if not eigenvalues.size:
            return [1.0]
        return (
            10 ** np.arange(np.log10(eigenvalues.max()) + 5, np.log10(eigenvalues.min()) - 9, -0.25)
        ).tolist()

    def _scorers(self, y: Array) -> tuple[Callable[[Any], float], Callable[[Any], float]]:
        # y is projected once, after which a member's training error costs O(rank).
        coordinates, remainder = self._spectrum.split(y)
        energy, floor = (coordinates**2).sum(axis=1), float((remainder**2).sum())
        return (
            lambda member: (floor + float(member._shares()[1] ** 2 @ energy)) / y.size,
            lambda member: member._loo_from(member._residuals_from(coordinates, remainder)),
        )


class LinearModel(SpectralSmoother):
    """A spectral smoother whose fit is linear in the inputs as well."""

    def __init__(self, X: Any, intercept: bool) -> None:
        inputs = as_matrix(X, "X")
        super().__init__(inputs)
        self._decompose(inputs, bool(intercept), precision(X))

    def coefficients(self, y: Any) -> tuple[Array, Any]:
        """The slopes, one row an input, and the intercept. Of equally good slopes these are the shortest."""
        slopes, intercept = self._coefficients(self._targets(y))
        return (slopes[:, 0], float(intercept[0])) if np.ndim(y) == 1 else (slopes, intercept)

    def _decompose(self, inputs: Array, intercept: bool, rounding: float) -> None:
        self._centre = inputs.mean(axis=0) * intercept
        self._spectrum, self._factors = decompose(inputs, intercept, rounding)

    def _coefficients(self, y: Array) -> tuple[Array, Array]:
        mean, coordinates = self._spectrum.project(y)
        kept = self._shares()[0][:, None] * coordinates
        slopes = reduce(lambda product, factor: factor @ product, reversed(self._factors), kept)
        return slopes, mean - self._centre @ slopes

    def _predict(self, inputs: Array, y: Array) -> Array:
        slopes, intercept = self._coefficients(y)
        return inputs @ slopes + intercept
