"""Ordinary least squares."""

from typing import Any

import numpy as np

from torchsure._arrays import Array
from torchsure.smoothers._spectral import LinearModel


class LeastSquares(LinearModel):
    """The projection onto the columns of X and a constant. df is the rank, whatever the columns' units.

    >>> LeastSquares([[0, 0], [1, 2], [2, 4], [3, 6]]).df  # the second column repeats the first
    2.0
    """

    def __init__(self, X: Any, *, intercept: bool = True) -> None:
        super().__init__(X, intercept)

    def __repr__(self) -> str:
        return f"LeastSquares(n={self.n}, df={self.df:g})"

    def _shares(self) -> tuple[Array, Array]:
        return np.ones_like(self._spectrum.eigenvalues), np.zeros_like(self._spectrum.eigenvalues)
