"""Recognising a training set that is one whole picture."""

import numpy as np
import torch
from numpy.typing import NDArray

from torchsure.data import trees
from torchsure.data.census import Census, Chunk
from torchsure.data.layout import to_numpy
from torchsure.pilot import MIN_SIDE, picture_variance


def picture_variances(census: Census) -> list[float] | None:
    """Each output group's σ² as the picture's own detail shows it, or None if the data are no picture."""
    chunks = census.cached
    if not chunks or len(census.layout.targets) > 1:
        return None
    if sum(chunk.values.size for chunk in chunks) != census.size or not all(c.counted.all() for c in chunks):
        return None
    planes = _from_positions(census, chunks)
    if planes is None and len(census.indices) == 1:
        planes = _from_shape(chunks[0])
    groups = len(census.groups.count)
    if planes is None or min(planes.shape[1:]) < MIN_SIDE or groups not in (1, len(planes)):
        return None
    return np.reshape([picture_variance(plane) for plane in planes], (groups, -1)).mean(axis=1).tolist()


def _from_shape(chunk: Chunk) -> NDArray[np.float64] | None:
    """One sample of shape (height, width), with any channels first or last, as (channels, height, width)."""
    values = chunk.values.reshape(chunk.rows.shapes[0]).squeeze()
    if values.ndim == 3:
        return np.moveaxis(values, -1, 0) if values.shape[-1] < MIN_SIDE else values
    return values[None] if values.ndim == 2 else None


def _from_positions(census: Census, chunks: list[Chunk]) -> NDArray[np.float64] | None:
    """Pixels in any order, whose inputs are two coordinates that fill a grid."""
    inputs = [trees.fetch(chunk.rows.batch, path) for chunk in chunks for path in census.layout.inputs]
    pairs = all(torch.is_tensor(x) and not x.is_sparse and x.shape[-1:] == (2,) for x in inputs)
    if len(census.layout.inputs) != 1 or not pairs:
        return None
    positions = np.concatenate([to_numpy(part).reshape(-1, 2) for part in inputs])
    row, column = (np.unique(axis, return_inverse=True)[1] for axis in positions.T)
    height, width = int(row.max()) + 1, int(column.max()) + 1
    cells, channels = row * width + column, census.size // len(positions)
    if height * width != len(positions) or len(np.unique(cells)) != len(positions):
        return None
    if channels * len(positions) != census.size or (
        channels > 1 and chunks[0].rows.shapes[0][-1:] != (channels,)
    ):
        return None
    values = np.concatenate([chunk.values.ravel() for chunk in chunks]).reshape(-1, channels)
    return values[cells.argsort()].T.reshape(channels, height, width)
