"""One look at the whole training set: which rows it has, how often each, and how its targets spread."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchsure.data.groups import Moments, OutputGroups
from torchsure.data.hashing import RowHasher
from torchsure.data.layout import Layout, Rows, to_numpy
from torchsure.data.loading import TrainingSet
from torchsure.data.reuse import check_no_overlap, merge_copies, target_marks
from torchsure.data.targets import check_inputs_are_not_targets, check_targets
from torchsure.errors import UnsupportedSetupError
from torchsure.ranks import Ranks

MAX_CACHED_BYTES = 128 * 2**20
"""A training set that needs more than this is read from its loader again at each reading."""

_READOUT_BYTES_PER_VALUE = 48


@dataclass
class Chunk:
    """A part of the training set, as the readout takes it."""

    rows: Rows
    places: NDArray[np.int64]  # each row's place among the rows of all ranks; -1 if it is counted elsewhere
    counted: NDArray[np.bool_]  # (rows, width)
    values: NDArray[np.float64]  # the targets, and zero where they are not counted


class Census:
    def __init__(self, data: TrainingSet, layout: Layout, merge: int, ranks: Ranks) -> None:
        self.data, self.layout, self.merge, self.ranks = data, layout, merge, ranks
        self.cached: list[Chunk] | None = None
        kept = self._identify_rows()
        if kept is not None:
            self.cached = list(self._as_chunks(iter(kept)))
        self._measure_targets()

    def chunks(self) -> Iterator[Chunk]:
        if self.cached is not None:
            return iter(self.cached)
        return self._as_chunks(self.layout.read(batch) for _, batch in self.data.batches(self.merge))

    def find(self, keys: NDArray[np.uint64]) -> NDArray[np.intp]:
        """Where each key stands in ``keys`` and ``repeats``."""
        found = self.keys.searchsorted(keys)
        if not (self.keys.take(found, mode="clip") == keys).all():
            raise UnsupportedSetupError(
                "A training batch holds a row that is not in the training set as first read: the data change "
                "between epochs. SURE needs fixed data. If inputs are augmented or padded, return an id with "
                "each sample and name it with sample_id=<field>. The targets themselves must stay as they are."
                if self.layout.sample_id is None
                else "A training batch holds a sample_id that is new, or whose targets have changed. SURE needs "
                "fixed targets: augment only the inputs, and mark padding with mask=<field>."
            )
        return found

    def _identify_rows(self) -> list[Rows] | None:
        """Count equal rows across ranks. Returns the rows themselves if they are few enough to keep."""
        kept: list[Rows] | None = []
        hasher = RowHasher()
        keys, origins, marks, size, position = [], [], [], 0, 0
        for indices, batch in self.data.batches(self.merge):
            rows = self.layout.read(batch)
            check_targets(self.layout, rows)
            count = len(rows.keys)
            known = indices is not None and indices.size == count
            origins.append(np.ravel(cast(Any, indices)) if known else np.arange(position, position + count))
            marks.append(target_marks(rows, hasher))
            keys.append(rows.keys)
            position += count
            size += sum(leaf.nbytes for leaf in rows.leaves.values() if _is_dense(leaf))
            size += rows.targets.numel() * _READOUT_BYTES_PER_VALUE
            if kept is not None and (size <= MAX_CACHED_BYTES or not kept):
                kept.append(rows)
            else:
                kept = None
        shards = self.ranks.gather([np.concatenate(column) for column in (origins, keys, marks)])
        origin, key, mark = (np.concatenate(column) for column in zip(*shards, strict=True))
        origin = merge_copies(origin, key, mark)
        # A sample that a sampler repeats, or DDP pads with, has the same index and content each time.
        order = np.lexsort((key, origin))
        is_new = np.append(True, (np.diff(origin[order]) != 0) | (np.diff(key[order]) != 0))
        counted = order[is_new]
        places = np.full(len(key), -1)
        places[counted] = np.arange(len(counted))
        start = sum(len(shard[0]) for shard in shards[: self.ranks.rank])
        self._places = places[start : start + position]
        self.indices: NDArray[np.int64] = origin[counted]
        self.keys, repeats = np.unique(key[counted], return_counts=True)
        self.repeats = repeats.astype(np.int32)
        self.has_repeats = len(self.keys) < len(counted)
        return kept

    def _as_chunks(self, batches: Iterator[Rows]) -> Iterator[Chunk]:
        start = 0
        for rows in batches:
            places = self._places[start : start + len(rows.keys)]
            start += len(rows.keys)
            counted = np.broadcast_to(places[:, None] >= 0, rows.targets.shape)
            if rows.observed is not None:
                counted = counted & rows.observed.cpu().numpy()
            yield Chunk(rows, places, counted, np.where(counted, to_numpy(rows.targets), 0))

    def _measure_targets(self) -> None:
        first = next(self.chunks())
        check_inputs_are_not_targets(self.layout, first.rows)
        check_no_overlap(first.values)
        # Sums of squares about a far-off centre would lose the spread to rounding.
        centre = self.ranks.gather(float(first.values.flat[first.counted.argmax()]))[0]
        own: Moments = {}
        only_zero_one, bar_squares = True, 0.0
        for chunk in self.chunks():
            centred = (chunk.values - centre) * chunk.counted
            table = np.stack([chunk.counted.sum(axis=0), centred.sum(axis=0), (centred**2).sum(axis=0)])
            own[chunk.rows.shapes] = own.get(chunk.rows.shapes, 0) + table
            only_zero_one = only_zero_one and bool(np.isin(chunk.values, (0, 1)).all())
            if chunk.rows.error_bars is not None:
                bar_squares += float((to_numpy(chunk.rows.error_bars)[chunk.counted] ** 2).sum())
        shards = self.ranks.gather((own, only_zero_one, bar_squares))
        self.moments: Moments = {}
        for shard, _, _ in shards:
            for shapes, table in shard.items():
                self.moments[shapes] = self.moments.get(shapes, 0) + table
        self.size = int(sum(table[0].sum() for table in self.moments.values()))
        self._check_values(all(shard[1] for shard in shards), masked=first.rows.observed is not None)
        self.mean_squared_error_bar = sum(shard[2] for shard in shards) / self.size
        self.groups = OutputGroups(self.moments, centre)

    def _check_values(self, only_zero_one: bool, masked: bool) -> None:
        if self.size < 2:
            raise UnsupportedSetupError(
                f"The training set has {self.size} observed target values, and SURE needs at least two. "
                "mask= must be true where a target is observed."
            )
        if only_zero_one:
            raise UnsupportedSetupError(
                "Every target is 0 or 1, like class labels, and SURE is for regression. Stop a classifier "
                "with a validation split."
            )
        if (
            len(self.moments) > 1
            and not masked
            and self.layout.sample_id is not None
            and not self.layout.one_row
        ):
            raise UnsupportedSetupError(
                "The targets' shape changes from batch to batch, as with padding, which would count as data. "
                "Mark the real values with mask=<field> or missing_value=<padding value>."
            )


def _is_dense(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.layout == torch.strided
