"""Sorting the outputs into groups that each get their own noise level.

Each target tensor, each column of a table and each channel of a picture may have its own units.
"""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from torchsure._data.layout import RowShapes

_MAX_COLUMNS = 32
_MAX_CHANNELS = 8
_MIN_SIZE = 16

Moments = dict[RowShapes, NDArray[np.float64]]
"""For each shape of row: the count, sum and sum of squares at each position, about a common centre."""


class OutputGroups:
    def __init__(self, moments: Moments, centre: float) -> None:
        self._rules: list[tuple[int | None, NDArray[np.intp]]] = []
        first, table = next(iter(moments.items()))
        tables = np.split(table, np.cumsum([math.prod(shape) for shape in first])[:-1], axis=1)
        total = 0
        for variants, own in zip(zip(*moments, strict=True), tables, strict=True):
            axis, labels = _split(list(set(variants)), own)
            self._rules.append((axis, labels + total))
            total += labels.max() + 1
        count = self._totals(moments, total)[0]
        # A group too small to stand alone joins the largest.
        merged = np.where(count < _MIN_SIZE, count.argmax(), np.arange(total))
        merged = np.unique(merged, return_inverse=True)[1]
        self._rules = [(axis, merged[labels]) for axis, labels in self._rules]
        self.of = lru_cache(maxsize=64)(self._of)
        totals = self._totals(moments, merged.max() + 1)
        self.count, self.std = totals[0], _std(totals)
        self.magnitude = np.abs(centre + totals[1] / totals[0]) + self.std

    def _of(self, shapes: RowShapes) -> NDArray[np.intp]:
        """The group of each position in a row."""
        return np.concatenate(
            [
                labels.repeat(math.prod(shape)) if axis is None else labels[np.indices(shape)[axis].ravel()]
                for shape, (axis, labels) in zip(shapes, self._rules, strict=True)
            ]
        )

    def _totals(self, moments: Moments, size: int) -> NDArray[np.float64]:
        parts = [
            [np.bincount(self._of(shapes), row, size) for row in table] for shapes, table in moments.items()
        ]
        return np.sum(parts, axis=0)


def _split(
    variants: list[tuple[int, ...]], table: NDArray[np.float64]
) -> tuple[int | None, NDArray[np.intp]]:
    """The axis along which one target tensor splits, if any, and the group of each step along it."""
    shape = variants[0]
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    if len(axes) == 1 and len(variants) == 1:
        if shape[axes[0]] <= _MAX_COLUMNS:
            return axes[0], np.arange(shape[axes[0]])
        if table[0].min() >= _MIN_SIZE:
            # Many columns: pool those whose spreads are within a factor of ten.
            spread = np.log10(np.maximum(_std(table), np.finfo(float).tiny))
            return axes[0], np.unique(np.round(spread - np.median(spread)), return_inverse=True)[1]
    for axis in axes[:1] + axes[-1:]:
        if shape[axis] <= _MAX_CHANNELS and all(
            other[axis : axis + 1] == (shape[axis],) for other in variants
        ):
            return axis, np.arange(shape[axis])
    return None, np.zeros(1, dtype=np.intp)


def _std(table: NDArray[np.float64]) -> NDArray[np.float64]:
    count, total, squares = table
    with np.errstate(invalid="ignore"):
        variance = squares / count - (total / count) ** 2
        # Rounding leaves a constant a little variance.
        return np.sqrt(np.where(variance > 1e-12 * squares / count, variance, 0))
