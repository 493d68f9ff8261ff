"""Recognising one detailed sample, such as a picture, that the data set lists many times."""

import numpy as np
from numpy.typing import NDArray

from torchsure._data.hashing import RowHasher
from torchsure._data.layout import Rows

_MIN_DETAIL = 16  # distinct values, beyond which two rows of targets are not equal by chance


def target_marks(rows: Rows, hasher: RowHasher) -> NDArray[np.uint64]:
    """A hash of each row's targets if they are too detailed to recur by chance, and zero otherwise."""
    count, width = rows.targets.shape
    if width < _MIN_DETAIL:
        return np.zeros(count, dtype=np.uint64)
    tensors = rows.layout.hashed_targets(rows)
    sample = np.sort(rows.targets[:, :: -(-width // 1024) | 1].float().nan_to_num().cpu().numpy(), axis=1)
    # Photon counts take few values, but a thousand of them that vary do not recur either.
    least = 2 if width >= 1024 else _MIN_DETAIL - 1
    return hasher(tensors, count) * ((np.diff(sample, axis=1) != 0).sum(axis=1) >= least)


def merge_copies(
    origin: NDArray[np.int64], key: NDArray[np.uint64], mark: NDArray[np.uint64]
) -> NDArray[np.int64]:
    """Give the copies of one detailed sample the first's index."""
    marked = np.flatnonzero(mark)
    _, first, group = np.unique(key[marked], return_index=True, return_inverse=True)
    origin[marked] = origin[marked[first]][group]
    return origin
