"""Finding one noisy measurement in several rows. SURE would take each for a fresh one, and penalise too little."""

import numpy as np
import torch
from numpy.typing import NDArray

from torchsure.data.hashing import RowHasher
from torchsure.data.layout import Rows
from torchsure.errors import UnsupportedSetupError

_MIN_DETAIL = 16  # distinct values, beyond which two rows of targets are not equal by chance
_MAX_SHIFT = 256


def target_marks(rows: Rows, hasher: RowHasher) -> NDArray[np.uint64]:
    """A hash of each row's targets if they are too detailed to recur by chance, and zero otherwise."""
    count, width = rows.targets.shape
    if width < _MIN_DETAIL:
        return np.zeros(count, dtype=np.uint64)
    targets = rows.targets if rows.observed is None else torch.where(rows.observed, rows.targets, 0)
    sample = targets[:, :: -(-width // 1024)].sort(dim=1).values
    detailed = (sample.diff(dim=1) != 0).sum(dim=1) >= _MIN_DETAIL - 1
    return hasher([targets], count) * detailed.cpu().numpy()


def merge_copies(
    origin: NDArray[np.int64], key: NDArray[np.uint64], mark: NDArray[np.uint64]
) -> NDArray[np.int64]:
    """Give copies of one detailed sample, such as a picture listed once for each step, the first's index."""
    marked = np.flatnonzero(mark)
    _, first, group = np.unique(mark[marked], return_index=True, return_inverse=True)
    if (key[marked] != key[marked[first]][group]).any():
        raise UnsupportedSetupError(
            "Rows with different inputs or ids have the very same noisy targets, so their noise is not "
            "independent. List each measurement once."
        )
    origin[marked] = origin[marked[first]][group]
    return origin


def check_no_overlap(targets: NDArray[np.float64]) -> None:
    """``targets`` are consecutive rows of the data set."""
    rows = targets[:64]
    for shift in range(1, min(rows.shape[1], _MAX_SHIFT)):
        later, earlier = rows[1:, :-shift], rows[:-1, shift:]
        overlaps = np.array_equal(later[:1], earlier[:1]) and np.array_equal(later, earlier)
        if overlaps and len(np.unique(later)) >= _MIN_DETAIL:
            raise UnsupportedSetupError(
                "The targets are windows that overlap, so each measurement counts several times. Use target "
                "windows that do not overlap."
            )
