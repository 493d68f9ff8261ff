"""How far apart two distances can be and still be a tie that rounding has split."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from torchsure._arrays import EPS, Array


@dataclass(frozen=True)
class Tolerance:
    """The rounding error of a distance between rows, as on a grid with a step of 0.1."""

    largest: float
    """The error when the rows differ only in the roughest columns."""
    squared: float
    """Half the error of a squared distance. A narrow column barely moves a long distance."""

    def __call__(self, distances: Any) -> Any:
        with np.errstate(over="ignore"):
            bound = self.squared / np.maximum(distances, np.finfo(np.float64).tiny)
        return np.minimum(self.largest, bound) + 8 * EPS * distances


def tie_tolerance(inputs: Array, rounding: Array) -> Tolerance:
    """``rounding`` is each column's relative error."""
    sizes, spans = np.abs(inputs).max(axis=0), np.ptp(inputs, axis=0)
    # Whole numbers, such as Unix seconds, subtract exactly.
    exact = (spans == 0) | ((inputs % 1 == 0).all(axis=0) & (sizes <= 2**53))
    errors = np.where(exact, 0, 10 * EPS * sizes)
    for column in np.flatnonzero((rounding > EPS) & (spans > 0)):
        if _is_grid(inputs[:, column], rounding[column] * sizes[column]):
            errors[column] += 2 * rounding[column] * sizes[column]
    return Tolerance(float(np.linalg.norm(errors)), float(errors @ spans))


def _is_grid(column: Array, error: float) -> bool:
    """Whether the values stand well clear of their rounding error.

    If they do not, as in float32 with a large offset, true gaps would pass for ties. They are taken as given.
    """
    gaps = np.diff(np.unique(column))
    clear = gaps > 16 * error
    return bool((clear | (gaps <= 2 * error)).all() and clear.mean() >= 0.5)
