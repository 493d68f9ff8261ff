"""The list of the training set's rows: which there are, over all ranks, and how to find one by its key."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchsure._data.hashing import RowHasher
from torchsure._data.identity import Column
from torchsure._data.layout import Rows
from torchsure._data.reuse import merge_copies, target_marks
from torchsure._ranks import Ranks
from torchsure.errors import UnsupportedSetupError


class Picked:
    """What the batches so far have picked from targets that are held elsewhere."""

    def __init__(self) -> None:
        self._so_far: NDArray[np.bool_] | None = None

    def rows(self, observed: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """The rows that one more batch picks. A row counts once, so it must be picked whole."""
        before = np.zeros_like(observed) if self._so_far is None else self._so_far
        if (observed & ~before)[before.any(axis=1)].any():
            raise UnsupportedSetupError(
                "The batches pick different parts of one held sample, as patches of a picture do. Let the "
                "loader yield the parts themselves, with their targets."
            )
        self._so_far = before | observed
        return np.asarray(observed.any(axis=1))


@dataclass
class RowsMet:
    """What one pass over this rank's batches has shown, with an entry for each batch."""

    origins: list[NDArray[np.int64]] = field(default_factory=list)
    keys: list[NDArray[np.uint64]] = field(default_factory=list)
    marks: list[NDArray[np.uint64]] = field(default_factory=list)
    groups: list[NDArray[np.uint64]] = field(default_factory=list)
    count: int = 0
    _hash: RowHasher = field(default_factory=RowHasher)

    def add(self, rows: Rows, indices: Any, present: NDArray[np.bool_] | None = None) -> None:
        """``present`` marks the rows that a batch picks from targets that are held elsewhere."""
        if present is not None:
            origin = np.where(present, np.arange(len(rows)), -1)
        elif indices is not None and indices.size == len(rows):
            origin = np.ravel(indices)
        else:
            origin = np.arange(self.count, self.count + len(rows))
        self.origins.append(origin)
        self.keys.append(rows.keys)
        self.marks.append(target_marks(rows, self._hash) * (origin >= 0))
        self.groups.append(self._groups(rows))
        self.count += len(rows)

    def _groups(self, rows: Rows) -> NDArray[np.uint64]:
        layout = rows.layout
        if layout.groups is None:
            return np.zeros(0, dtype=np.uint64)
        ways = (
            layout.identity.entry(Column(layout.groups, a), rows.leaves, len(rows)) for a in (layout.axis, 0)
        )
        if layout.one_row or (labels := next((way for way in ways if way is not None), None)) is None:
            raise UnsupportedSetupError(
                f"groups={layout.fields.groups!r} must hold one number or name for each row of the batch."
            )
        return self._hash([labels], len(rows))


class Roll:
    """Rows are numbered by their *place*, the order in which the ranks first met them."""

    def __init__(self, met: RowsMet, ranks: Ranks, has_ids: bool) -> None:
        self._has_ids = has_ids
        columns = (met.origins, met.keys, met.marks, met.groups)
        shards = ranks.gather([np.concatenate(column) for column in columns])
        origin, key, mark, group = (np.concatenate(column) for column in zip(*shards, strict=True))
        samples = len(np.unique(origin[origin >= 0]))
        origin = merge_copies(origin, key, mark)
        # A sample that a sampler repeats, or DDP pads with, has the same index and content each time.
        order = np.lexsort((key, origin))
        is_new = np.append(True, (np.diff(origin[order]) != 0) | (np.diff(key[order]) != 0))
        counted = np.sort(order[is_new & (origin[order] >= 0)])
        places = np.full(len(key), -1)
        places[counted] = np.arange(len(counted))
        start = sum(len(shard[0]) for shard in shards[: ranks.rank])
        self.own_places: NDArray[np.int64] = places[start : start + met.count]
        """For each row that this rank met, its place, or -1 if it is counted elsewhere."""
        self.indices: NDArray[np.int64] = origin[counted]
        self.keys: NDArray[np.uint64] = key[counted]
        self.groups = group[counted] if len(group) else None
        self.listings = max(samples // max(len(counted), 1), 1)
        """How many times the data set lists each of its samples."""
        detailed = mark[counted][mark[counted] != 0]
        self.shares_targets = len(np.unique(detailed)) < len(detailed)
        self._sorted, self._first = np.unique(np.concatenate([self.keys, key[origin < 0]]), return_index=True)
        self.has_equal_rows = len(np.unique(self.keys)) < len(self.keys)
        self._first[self._first >= len(counted)] = 0  # held rows that no batch picks

    def find(self, keys: NDArray[np.uint64]) -> NDArray[np.intp]:
        """The place of the first row with each key."""
        found = self._sorted.searchsorted(keys)
        if not (self._sorted.take(found, mode="clip") == keys).all():
            raise UnsupportedSetupError(
                "A training batch holds a sample_id that is new, or whose targets have changed. SURE needs "
                "fixed targets: augment only the inputs, and mark padding with mask=<field>."
                if self._has_ids
                else "A training batch holds a row that is not in the training set as first read: the data change "
                "between epochs. SURE needs fixed data. If inputs are augmented or padded, return an id with "
                "each sample and name it with sample_id=<field>. The targets themselves must stay as they are. "
                "In a plain loop, transform the batch inside loss_fn."
            )
        return self._first[found]
