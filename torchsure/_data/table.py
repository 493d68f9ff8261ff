"""A small training set as plain arrays, in which repeats and pictures can be recognised."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from torchsure._data.alignment import Alignment, Array
from torchsure._data.layout import Rows, RowShapes, to_numpy
from torchsure._data.trees import Path

_SKETCH_WIDTH = 64


@dataclass
class Table:
    """One entry for each row of the training set, over all ranks."""

    shapes: RowShapes
    values: Array
    observed: NDArray[np.bool_]
    gain: Array
    error_bars: Array
    inputs: Array
    """The row's inputs or, if there are many, a random projection of them."""

    @classmethod
    def of(
        cls, rows: Rows, alignment: Alignment, inputs: tuple[Path, ...], own: NDArray[np.bool_]
    ) -> "Table":
        """The ``own`` rows of one batch."""
        ones = np.ones(alignment.values.shape)
        gain = ones if alignment.gain is None else alignment.gain
        bars = ones if rows.error_bars is None else np.where(alignment.observed, to_numpy(rows.error_bars), 1)
        columns = alignment.values, alignment.observed, gain, bars, _sketch(rows, inputs)
        return cls(rows.shapes, *(column[own] for column in columns))  # type: ignore[arg-type]

    @classmethod
    def joined(cls, parts: list["Table"]) -> "Table | None":
        """None if rows differ in shape."""
        if any(part.shapes != parts[0].shapes for part in parts):
            return None
        width = min(part.inputs.shape[1] for part in parts)
        columns: list[Any] = [
            (p.values, p.observed, p.gain, p.error_bars, p.inputs[:, :width]) for p in parts
        ]
        return cls(parts[0].shapes, *map(np.concatenate, zip(*columns, strict=True)))


def _sketch(rows: Rows, inputs: tuple[Path, ...]) -> Array:
    identity, parts = rows.layout.identity, [np.zeros((len(rows), 0))]
    for column in identity.columns if len(rows) > 1 or not identity.one_row else ():
        entry = identity.entry(column, rows.leaves, len(rows))
        if column.path in inputs and isinstance(entry, torch.Tensor) and not entry.is_complex():
            flat = np.nan_to_num(to_numpy(entry).reshape(len(rows), -1))
            if flat.shape[1] > 4 * _SKETCH_WIDTH:
                # Signed sums of every 64th value keep distances as a dense projection does, at far less cost.
                signs = np.random.default_rng(0).choice([-1.0, 1.0], flat.shape[1])
                padded = np.pad(flat * signs, [(0, 0), (0, -flat.shape[1] % _SKETCH_WIDTH)])
                flat = padded.reshape(len(rows), -1, _SKETCH_WIDTH).sum(axis=1)
            parts.append(flat)
    return np.concatenate(parts, axis=1)
