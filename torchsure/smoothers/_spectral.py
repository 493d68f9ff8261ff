"""Smoothers that shrink y along fixed orthonormal directions: S = 11ᵀ/n + U diag(g) Uᵀ."""

import math
from abc import abstractmethod
from typing import Any

import numpy as np

from torchsure._arrays import Array
from torchsure._inputs import read_inputs
from torchsure.smoothers._base import LinearSmoother, leave_one_out
from torchsure.smoothers._spectrum import Spectrum, decompose
from torchsure.smoothers._tuning import Scorers, TunableSmoother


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
        coordinates, remainder = self._spectrum.split(y)
        return remainder + self._spectrum.basis @ (self._shares()[1][:, None] * coordinates)

    def _slack(self) -> Array:
        return self._spectrum.unreached + self._spectrum.squares @ self._shares()[1]

    def _residual_df(self) -> float:
        left = self._shares()[1]
        return self.n - self._spectrum.intercept - len(left) + float(left.sum())


class SpectralFamily(SpectralSmoother, TunableSmoother):
    """A spectral smoother with a parameter. Unless a subclass says otherwise, it is a ridge penalty."""

    _parameter = "alpha"
    _values_at_once = 2**20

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

    def _scorers(self, y: Array) -> Scorers:
        # y is projected once, after which a member's training error costs O(rank).
        spectrum = self._spectrum
        coordinates, remainder = spectrum.split(y)
        energy, floor = (coordinates**2).sum(axis=1), float((remainder**2).sum())

        def loo(members: list[Any]) -> list[float]:
            # One matrix product for several members takes little longer than one for a single member.
            left = np.array([member._shares()[1] for member in members])
            missed = (left[:, None] * coordinates.T).reshape(len(members) * y.shape[1], len(energy))
            residuals = remainder.T + (missed @ spectrum.basis.T).reshape(len(members), *y.T.shape)
            slacks = spectrum.unreached + left @ spectrum.squares.T
            return [leave_one_out(own.T, slack) for own, slack in zip(residuals, slacks, strict=True)]

        return lambda member: (floor + float(member._shares()[1] ** 2 @ energy)) / y.size, loo


class LinearModel(SpectralSmoother):
    """A spectral smoother whose fit is linear in the inputs as well."""

    _centres_inputs = True
    """Whether an intercept absorbs any shift of the inputs."""

    def __init__(self, X: Any, intercept: bool) -> None:
        inputs = read_inputs(X, "X", shift=bool(intercept) and self._centres_inputs)
        super().__init__(inputs)
        self._decompose(inputs.values, bool(intercept), inputs.rounding)

    def coefficients(self, y: Any) -> tuple[Array, Any]:
        """The slopes, one row an input, and the intercept. Of equally good slopes these are the shortest."""
        slopes, intercept = self._coefficients(self._targets(y))
        intercept = intercept - np.array(self._layout.origins, dtype=np.float64) @ slopes
        return (slopes[:, 0], float(intercept[0])) if np.ndim(y) == 1 else (slopes, intercept)

    def _decompose(self, inputs: Array, intercept: bool, rounding: Array) -> None:
        self._centre = inputs.mean(axis=0) * intercept
        self._spectrum, self._to_slopes = decompose(inputs, intercept, rounding)

    def _coefficients(self, y: Array) -> tuple[Array, Array]:
        mean, coordinates = self._spectrum.project(y)
        slopes = self._to_slopes(self._shares()[0][:, None] * coordinates)
        return slopes, mean - self._centre @ slopes

    def _predict(self, inputs: Array, y: Array) -> Array:
        slopes, intercept = self._coefficients(y)
        return inputs @ slopes + intercept
