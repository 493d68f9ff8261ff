"""Recognising a step that applies one linear map to each row of its targets."""

import numpy as np
import torch

from torchsure._data.alignment import Array
from torchsure._data.layout import Rows, to_numpy
from torchsure._data.mixture import Mixture
from torchsure._step.locating import TargetMap
from torchsure._step.meetings import Meeting
from torchsure._step.trace import Trace
from torchsure.errors import UnsupportedSetupError

_MAX_WIDTH = 256  # each column costs one replay
_TOLERANCE = 1e-3


def find_mixture(trace: Trace, meetings: list[Meeting], rows: Rows) -> Mixture | None:
    """None unless the map is the same for every row, and each of its results can be moved alone."""
    layout, targets, (count, width) = rows.layout, rows.targets, rows.targets.shape
    meeting, leaf = meetings[0], rows.leaves[layout.targets[0]]
    is_simple = (
        len(meetings) == len(layout.targets) == 1 and rows.observed is None and layout.error_bars is None
    )
    if not is_simple or not leaf.is_floating_point() or meeting.shape[:1] != (count,) or width > _MAX_WIDTH:
        return None
    target_map = TargetMap(trace, rows, meeting.target)
    is_input = not {*layout.targets, *layout.copies}.isdisjoint(meeting.prediction.fields)
    if is_input or meeting.target.trained or len(target_map.value) % count:
        return None

    def mixed(table: torch.Tensor) -> Array:
        return target_map.at(table, whole=True).reshape(count, -1)

    size = float(targets.abs().mean()) or 1.0
    offset = mixed(torch.zeros_like(targets))[0]
    units = size * torch.eye(width).to(targets)
    matrix = np.stack([(mixed(unit.expand(count, -1).contiguous())[0] - offset) / size for unit in units])
    for table in (targets, targets.roll(1, dims=0) * 0.7):
        error = np.abs(to_numpy(table) @ matrix + offset - mixed(table))
        if not (error <= _TOLERANCE * size * np.abs(matrix).sum(axis=0)).all():
            return None
    if np.linalg.matrix_rank(matrix, tol=_TOLERANCE * np.abs(matrix).max()) < matrix.shape[1]:
        return None
    return Mixture(*map(torch.from_numpy, (matrix, offset, np.linalg.pinv(matrix))))


def check_mixture(compared: Array, rows: Rows) -> None:
    """``compared`` is what the loss got as its targets, in a batch or at a time other than the first."""
    expected = to_numpy(rows.targets).ravel()
    is_same = compared.shape == expected.shape
    if not is_same or np.linalg.norm(compared - expected) > 10 * _TOLERANCE * np.linalg.norm(expected):
        raise UnsupportedSetupError(
            "The step combines its targets in a way that changes between batches or epochs. Combine them "
            "beforehand, in the data set."
        )
