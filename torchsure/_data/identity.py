"""Telling rows apart by their content, since a batch is shuffled and carries no index."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchsure._data.hashing import RowHasher
from torchsure._data.trees import Leaves, Path
from torchsure._signs import scramble


@dataclass(frozen=True)
class Column:
    """A field that says something of each row."""

    path: Path
    axis: int = 0
    owners: Path | None = None
    """For a field with several entries a row, such as a graph's nodes: the field that gives each entry's row."""


@dataclass
class RowIdentity:
    """A row's key is a hash of its targets and of these columns."""

    columns: list[Column]
    one_row: bool
    by_position: bool = False
    """Whether a row always stands in the same place, as in one graph or in targets that the module holds."""
    _hash: RowHasher = field(default_factory=RowHasher)

    def keys(self, targets: list[Tensor], leaves: Leaves, count: int) -> NDArray[np.uint64]:
        places = [torch.arange(count)] if self.by_position else []
        return self._hash([*targets, *self.entries(leaves, count), *places], count)

    def entries(self, leaves: Leaves, count: int) -> list[Any]:
        """Each column as a tensor or a list, with one entry for each row."""
        return [entry for column in self.columns if (entry := self.entry(column, leaves, count)) is not None]

    def entry(self, column: Column, leaves: Leaves, count: int) -> Any:
        leaf = leaves.get(column.path)
        if self.one_row and isinstance(leaf, str | int | list | tuple):
            leaf = [leaf]
        if isinstance(leaf, np.ndarray):
            leaf = torch.tensor(leaf) if leaf.dtype.kind in "biuf" else leaf.tolist()
        if not isinstance(leaf, Tensor):
            return leaf if isinstance(leaf, list | tuple) and len(leaf) == count else None
        if leaf.layout != torch.strided or not leaf.numel():
            return None
        if column.owners is not None:
            totals = np.zeros(count, dtype=np.uint64)
            np.add.at(totals, leaves[column.owners].cpu().numpy(), scramble(self._hash([leaf], len(leaf))))
            return torch.from_numpy(totals.view(np.int64))
        if self.one_row:
            return leaf
        fits = leaf.shape[column.axis : column.axis + 1] == (count,)
        return None if not fits else leaf.movedim(column.axis, 0) if column.axis else leaf


def possible_columns(leaves: Leaves, count: int, one_row: bool) -> list[list[Column]]:
    """For each field, the ways in which it might line up with ``count`` rows."""
    owners = [path for path, leaf in leaves.items() if not one_row and _assigns_to_rows(leaf, count)]
    ways = []
    for path, leaf in leaves.items():
        shape = leaf.shape if isinstance(leaf, Tensor) and not one_row else (count,)
        by_axis = [Column(path, axis) for axis, size in enumerate(shape) if size == count]
        ways.append(by_axis + [Column(path, 0, own) for own in owners if shape[:1] == leaves[own].shape])
    return ways


def _assigns_to_rows(leaf: Any, count: int) -> bool:
    """Whether a field reads 0, 0, 1, 1, 1, 2, … up to the last row."""
    if not (isinstance(leaf, Tensor) and leaf.ndim == 1 and leaf.dtype == torch.int64 and len(leaf) > count):
        return False
    return bool(leaf[0] == 0 and leaf[-1] == count - 1 and (leaf.diff() >= 0).all())
