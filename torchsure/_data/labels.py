"""Numbering things so that equal or linked ones share a number."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

Floats = NDArray[np.float64]
Hashes = NDArray[np.uint64]
Labels = NDArray[np.int64]


def scramble(bits: Hashes) -> Hashes:
    """SplitMix64's finaliser: one to one, and every bit of the result depends on every bit given."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def hash_values(values: NDArray[Any]) -> Hashes:
    """A hash of each value. All NaNs count as equal, and so do 0 and -0."""
    return scramble(np.where(np.isnan(values), np.nan, values + 0.0).view(np.uint64) + np.uint64(1))


def position_weights(count: int) -> Hashes:
    """Odd multipliers that make a sum of hashes depend on their order."""
    return scramble(np.arange(1, count + 1, dtype=np.uint64)) | np.uint64(1)


def hash_rows(table: Floats) -> Hashes:
    return hash_values(table) @ position_weights(table.shape[1])


def number(keys: NDArray[Any]) -> Labels:
    """Each key's rank among the distinct keys."""
    return np.unique(keys, return_inverse=True)[1].astype(np.int64)


def first_of_each(labels: Labels) -> Labels:
    return np.unique(labels, return_index=True)[1].astype(np.int64)


def connect(count: int, first: Labels, second: Labels) -> Labels:
    """Number ``count`` things so that ``first[i]`` and ``second[i]`` share a number, for every i."""
    graph = coo_array((np.ones(len(first), dtype=bool), (first, second)), shape=(count, count))
    return connected_components(graph, directed=False)[1].astype(np.int64)
