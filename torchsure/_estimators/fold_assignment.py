"""Dealing the training set into folds.

What is held out is a *case*: a row or, where the whole training set is one sample, a part of that sample.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from torchsure._data.census import Census


@dataclass(frozen=True)
class Cases:
    """Each array has one entry a case."""

    per_row: int
    cluster: NDArray[np.int64]
    """Cases that must be held out together share a number, counted from 0. One with nothing observed has -1."""
    in_time: bool
    """Whether the clusters follow one another in a series, so that a fold must be a stretch of them."""
    are_new_inputs: bool
    """False for parts of a picture, where all the inputs that matter are already in the training set."""

    @property
    def num_clusters(self) -> int:
        return int(self.cluster.max()) + 1

    def folds(self, count: int, seed: int) -> NDArray[np.int64]:
        """Each case's fold. It depends on the rows' order in the data set, and never on their targets."""
        sizes = np.bincount(self.cluster[self.cluster >= 0])
        order = np.arange(len(sizes)) if self.in_time else np.random.default_rng(seed).permutation(len(sizes))
        middles = (np.cumsum(sizes[order]) - sizes[order] / 2) / sizes.sum()
        # Cut where the folds come out most nearly equal, but leave none empty.
        cuts = np.searchsorted(middles, np.arange(1, count) / count)
        for number in range(count - 1):
            lowest = cuts[number - 1] + 1 if number else 1
            cuts[number] = min(max(cuts[number], lowest), len(sizes) - count + number + 1)
        fold = np.empty(len(sizes), dtype=np.int64)
        fold[order] = np.searchsorted(cuts, np.arange(len(sizes)), side="right")
        return np.where(self.cluster >= 0, fold[self.cluster], -1)


def find_cases(census: Census, input_shapes: list[tuple[int, ...]]) -> Cases:
    roll, table, repeats = census.roll, census.table, census.repeats
    if len(roll.indices) == 1 and table is not None:
        length = next((size for size in table.shapes[0] if size > 1), 1)
        leading = [next((size for size in shape if size > 1), 1) for shape in input_shapes]
        is_table = length in leading and len(table.shapes) == 1 and table.values.size <= 8 * length
        # The two parts of a complex value are held out together.
        per_row = length if is_table else table.values.size // (2 if census.source.is_complex else 1)
        observed = table.observed.reshape(per_row, -1).any(axis=1)
        return Cases(
            per_row, _numbered(np.arange(per_row), observed), False, is_table and census.picture is None
        )
    in_time = roll.groups is None and repeats is not None and repeats.time is not None
    if in_time and repeats is not None and repeats.time is not None:
        label = repeats.time
    else:
        together = (
            roll.groups if roll.groups is not None else roll.keys if repeats is None else repeats.cluster
        )
        cluster = np.unique(together, return_inverse=True)[1]
        label = np.full(cluster.max() + 1, np.iinfo(np.int64).max)
        np.minimum.at(label, cluster, roll.indices)
        label = label[cluster]
    observed = np.ones(len(label), dtype=bool) if table is None else table.observed.any(axis=1)
    # Rows with one key look the same in a batch, so they go where the first does.
    return Cases(1, _numbered(label[roll.find(roll.keys)], observed), in_time, census.picture is None)


def _numbered(labels: NDArray[np.int64], observed: ArrayLike) -> NDArray[np.int64]:
    numbers, observed = np.full(len(labels), -1), np.asarray(observed)
    numbers[observed] = np.unique(labels[observed], return_inverse=True)[1]
    return numbers
