"""The mean of the k nearest neighbours."""

import math
from bisect import bisect_left
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.spatial import KDTree

from torchsure._arrays import MAX_ENTRIES, Array, as_count, check_fits, group_means, pool_rows
from torchsure._inputs import read_inputs
from torchsure.smoothers._base import leave_one_out
from torchsure.smoothers._ties import Tolerance, tie_tolerance
from torchsure.smoothers._tuning import Evaluate, TunableSmoother

# A table of this many neighbours takes about a millisecond to average.
_CHEAP = 50_000
# Weighing ties holds several arrays of the table's size at once.
_MAX_NEIGHBOURS = MAX_ENTRIES // 8


class KNeighbors(TunableSmoother):
    """Averages the targets of the k rows nearest in Euclidean distance, the row itself included: df = n/k.

    Rows tied at the k-th distance share the last places equally, so the order of rows never matters. More
    than k equal rows are therefore averaged and spend one degree of freedom together. Give ``k`` (5 by
    default), or a target ``df`` for the k that comes nearest to it.

    >>> KNeighbors(np.arange(12), k=4).df
    3.0
    """

    _parameter = "k"
    _whole_numbers = True

    def __init__(self, X: Any, k: int | None = None, *, df: float | None = None) -> None:
        inputs = read_inputs(X, "X", shift=True)
        super().__init__(inputs)
        self._points, self._group, self._counts = pool_rows(inputs.values)
        self._tree = KDTree(self._points)
        self._tolerance = tie_tolerance(inputs.values, inputs.rounding)
        self._neighbourhoods = _Neighbourhoods(self._tree, self._counts, self._tolerance, self._points)
        self._choose(k, df, default=min(5, self.n))

    @property
    def k(self) -> int:
        return int(self._value)

    @property
    def leverages(self) -> Array:
        return 1 / np.maximum(self.k, self._neighbourhoods.coincident)[self._group]

    def _choose(self, value: float | None, df: float | None, default: float | None = None) -> None:
        super()._choose(value, df, default)
        self._weights: csr_array | None = None

    def _fit(self, y: Array) -> Array:
        if self._weights is None:
            self._weights = self._neighbourhoods.weights(self.k)
        return (self._weights @ group_means(y, self._group, self._counts))[self._group]

    def _predict(self, inputs: Array, y: Array) -> Array:
        means = group_means(y, self._group, self._counts)
        slices = np.array_split(inputs, min(len(inputs), math.ceil(len(inputs) * self.k / 2**20)))
        around = (_Neighbourhoods(self._tree, self._counts, self._tolerance, rows) for rows in slices)
        return np.concatenate([neighbourhoods.weights(self.k) @ means for neighbourhoods in around])

    def _loo(self, y: Array) -> float:
        # Without its own row, a point averages k others: those of its k + 1 neighbours that remain.
        wider = self.at(min(self.k + 1, self.n))
        return leave_one_out(wider._residuals(y), wider._slack())

    def _checked(self, value: float) -> int:
        return as_count(value, "k", 1, self.n)

    def _df_range(self) -> tuple[float, float]:
        return 1, self.at(1).df

    def _value_for_df(self, df: float) -> float:
        k = 1 + bisect_left(range(1, self.n), -df, key=lambda k: -self.at(k).df)
        return min(max(k - 1, 1), k, key=lambda k: abs(self.at(k).df - df))

    def _grid(self) -> list[float]:
        # Every k while that is cheap, and then steps of up to an eighth.
        ks = [1]
        while (k := ks[-1]) < self.n:
            ks.append(min(self.n, k + 1 + min(k // 8, k * self.n // _CHEAP)))
        return [*reversed(ks)]

    def _search(self, evaluate: Evaluate) -> list[float]:
        # The cost grows with k, so go up from the roughest fit and stop well past the best.
        best = 1.0
        for k in reversed(self._grid()):
            if k > max(4 * best, 32) and k * self.n > 5 * _CHEAP:
                break
            if k > 1.5 * best and (k + 2) * len(self._points) > _MAX_NEIGHBOURS:
                break
            best = min(k, best, key=lambda k: evaluate(k)[0])
        return [best]


class _Neighbourhoods:
    """The distinct training points nearest to each query, searched again only when a larger k needs more."""

    def __init__(self, tree: KDTree, counts: Array, tolerance: Tolerance, queries: Array) -> None:
        self._tree, self._counts, self._tolerance, self._queries = tree, counts, tolerance, queries
        self._table = np.empty((0, 0)), np.empty((0, 0), dtype=np.intp)

    @cached_property
    def coincident(self) -> Array:
        """The number of rows at the smallest distance from each query."""
        return self.weights(1).sign() @ self._counts

    def weights(self, k: int) -> csr_array:
        """A row for each query, with the weight of each distinct point's mean target."""
        width = min(k + 1, self._tree.n)
        if self._table[0].shape[1] < width:
            # Tuning asks for ever larger k, so leave room when a search is outgrown.
            roomy = min(2 * self._table[0].shape[1], _MAX_NEIGHBOURS // len(self._queries))
            self._table = self._query(self._queries, max(width, roomy))
        distances, neighbours = self._table[0][:, :width], self._table[1][:, :width]
        untied = np.diff(distances[:, -2:]) > 2 * self._tolerance(distances[:, -1:])
        if k < width and self._counts.max() == 1 and untied.all():
            starts = np.arange(0, k * len(distances) + 1, k)
            entries = np.full(starts[-1], 1 / k), neighbours[:, :k].flatten(), starts
            return csr_array(entries, shape=(len(distances), self._tree.n))
        return self._weights_with_ties(k, distances, neighbours)

    def _weights_with_ties(self, k: int, distances: Array, neighbours: NDArray[np.intp]) -> csr_array:
        pending, parts = np.arange(len(self._queries)), []
        while True:
            counts = self._counts[neighbours]
            edge = np.take_along_axis(distances, (counts.cumsum(axis=1) >= k).argmax(axis=1)[:, None], axis=1)
            tolerance = self._tolerance(edge)
            edge[edge <= tolerance] = 0
            inside = counts * (distances < edge - tolerance)
            tied = counts * (distances <= edge + tolerance) - inside
            weights = (inside + tied * ((k - inside.sum(axis=1)) / tied.sum(axis=1))[:, None]) / k
            # A tie that reaches the last column may go on beyond it.
            unfinished = (tied[:, -1] > 0) & (distances.shape[1] < self._tree.n)
            kept = (weights > 0) & ~unfinished[:, None]
            parts.append((weights[kept], pending.repeat(kept.sum(axis=1)), neighbours[kept]))
            pending = pending[unfinished]
            if not pending.size:
                values, rows, columns = map(np.concatenate, zip(*parts, strict=True))
                return csr_array((values, (rows, columns)), shape=(len(self._queries), self._tree.n))
            distances, neighbours = self._query(self._queries[pending], 2 * distances.shape[1])

    def _query(self, queries: Array, width: int) -> tuple[Array, NDArray[np.intp]]:
        width = min(width, self._tree.n)
        remedy = "Use a smaller k or fewer rows; to tune, pass a grid of smaller k."
        check_fits(len(queries), width, "The table of neighbours", remedy, _MAX_NEIGHBOURS)
        distances, neighbours = self._tree.query(queries, width)
        return distances.reshape(len(queries), width), neighbours.reshape(len(queries), width)
