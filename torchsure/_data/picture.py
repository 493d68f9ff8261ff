"""Recognising a training set that is one whole picture."""

import numpy as np
import torch
from numpy.typing import NDArray

from torchsure._data.alignment import Array
from torchsure._data.layout import to_numpy
from torchsure._data.planes import MIN_SIDE, as_planes
from torchsure._data.table import Table


def find_picture(table: Table, inputs: list[torch.Tensor]) -> NDArray[np.intp] | None:
    """Each pixel's flat position in the table, as (channels, height, width), or None if there is no picture.

    ``inputs`` are the network's, for all rows in the table's order.
    """
    if len(table.shapes) > 1:
        return None
    positions = np.arange(table.values.size)
    pairs = [tensor for tensor in inputs if tensor.shape[-1:] == (2,) and tensor.is_floating_point()]
    planes = _on_grid(positions, to_numpy(pairs[0]).reshape(-1, 2), table) if pairs else None
    if planes is None and len(table.values) == 1 and sum(size > 1 for size in table.shapes[0]) > 1:
        planes = as_planes(positions.reshape(table.shapes[0]))[0]
    return planes if planes is not None and min(planes.shape[1:]) >= MIN_SIDE else None


def _on_grid(positions: NDArray[np.intp], coordinates: Array, table: Table) -> NDArray[np.intp] | None:
    """Pixels in any order, whose inputs are two coordinates that fill a grid."""
    row, column = (np.unique(axis, return_inverse=True)[1] for axis in coordinates.T)
    height, width = int(row.max()) + 1, int(column.max()) + 1
    cells, channels = row * width + column, len(positions) // len(coordinates)
    if height * width != len(coordinates) or len(np.unique(cells)) != len(coordinates):
        return None
    if channels * len(coordinates) != len(positions) or (
        channels > 1 and table.shapes[0][-1:] != (channels,)
    ):
        return None
    return positions.reshape(-1, channels)[cells.argsort()].T.reshape(channels, height, width)
