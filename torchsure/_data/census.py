"""One look at the whole training set: its rows, which values are data, and which are one measurement."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from torchsure._data.alignment import Alignment, Array
from torchsure._data.layout import Layout, Rows, is_copy, is_held, to_numpy
from torchsure._data.loading import TrainingSet
from torchsure._data.outputs import Moments, OutputGroups
from torchsure._data.picture import find_picture
from torchsure._data.repeats import Repeats, find_repeats
from torchsure._data.roll import Picked, Roll, RowsMet
from torchsure._data.table import Table
from torchsure._data.trees import Path
from torchsure._ranks import Ranks
from torchsure.errors import UnsupportedSetupError

MAX_CACHED_BYTES = 128 * 2**20
"""A training set that needs more than this is read from its loader again at each reading."""

_READOUT_BYTES_PER_VALUE = 48
_MAX_TABLE_VALUES = 2**21
_MAX_SEARCHED_ROWS = 50_000


@dataclass(eq=False)
class Chunk:
    """A part of the training set, as a reading takes it."""

    rows: Rows
    places: NDArray[np.int64]  # each row's place in the roll; -1 if it is counted elsewhere
    alignment: Alignment
    weights: Array  # each value's share of one measurement, and zero if it is not counted


@dataclass(frozen=True)
class Source:
    """The batches that make up the training set, and how the step reads one."""

    data: TrainingSet
    layout: Layout
    align: Callable[[Rows], Alignment]
    inputs: tuple[Path, ...]
    merge: int
    limit: int | None
    is_complex: bool

    def batches(self) -> Iterator[tuple[NDArray[np.int64] | None, Rows]]:
        for number, (indices, batch) in enumerate(self.data.batches(self.merge, self.limit)):
            yield indices, self.layout.read(batch, number if self.layout.is_picked_by_batch else None)


class Census:
    def __init__(self, source: Source, ranks: Ranks, ties_repeats: bool) -> None:
        self.source, self.layout, self.ranks = source, source.layout, ranks
        self.cached: list[Chunk] | None = None
        self.table: Table | None = None
        self.picture: NDArray[np.intp] | None = None
        self.repeats: Repeats | None = None
        self._shares: Array | None = None
        self._regular: dict[int, tuple[bool, float]] = {}
        kept = self._take_roll()
        self.cached = None if kept is None else list(self._as_chunks(iter(kept)))
        self._tabulate(ties_repeats)
        self._measure_targets()
        if self.cached is not None:
            source.data.close()

    def chunks(self) -> Iterator[Chunk]:
        if self.cached is not None:
            return iter(self.cached)
        return self._as_chunks(rows for _, rows in self.source.batches())

    def realign(self) -> None:
        """Read the step afresh, after it has changed. It must still train on the same values."""
        self._regular.clear()
        for chunk in self.cached or ():
            alignment = self.source.align(chunk.rows)
            if not np.array_equal(alignment.observed, chunk.alignment.observed):
                raise UnsupportedSetupError(
                    "The loss now uses other target values than it did at first, and SURE needs one fixed "
                    "training set. Weigh values down in place of masking them out."
                )
            chunk.alignment = alignment

    def _take_roll(self) -> list[Rows] | None:
        """Returns the rows themselves if they are few enough to keep."""
        layout, met = self.layout, RowsMet()
        kept: list[Rows] | None = []
        size = 0
        listed: set[int] = set()
        picked = Picked()
        self._repeated: set[int] = set()
        for number, (indices, rows) in enumerate(self.source.batches()):
            layout.copies = {
                p: t for p, t in layout.copies.items() if is_copy(rows.leaves[p], rows.leaves[t])
            }
            present = picked.rows(self.source.align(rows).observed) if layout.holds_targets else None
            met.add(rows, indices, present)
            detailed = set(rows.keys[met.marks[-1] != 0].tolist())
            if met.marks[-1].all() and detailed <= listed:
                rows = replace(rows, batch=None, leaves={}, targets=rows.targets[:, :0].clone())
                self._repeated.add(number)
            listed |= detailed
            dense = [
                v for p, v in rows.leaves.items() if torch.is_tensor(v) and not v.is_sparse and not is_held(p)
            ]
            size += sum(leaf.nbytes for leaf in dense) + rows.targets.numel() * _READOUT_BYTES_PER_VALUE
            if kept is not None and (size <= MAX_CACHED_BYTES or not kept):
                kept.append(rows)
            else:
                kept = None
        self.roll = Roll(met, self.ranks, layout.sample_id is not None)
        return kept

    def _as_chunks(self, batches: Iterator[Rows]) -> Iterator[Chunk]:
        start = 0
        for number, rows in enumerate(batches):
            places = self.roll.own_places[start : start + len(rows)]
            start += len(rows)
            if number not in self._repeated:
                alignment = self._aligned(number, rows)
                yield Chunk(rows, places, alignment, self._weights(places, alignment))

    def _aligned(self, number: int, rows: Rows) -> Alignment:
        """A streamed batch whose step only compares its targets in order is not traced again."""
        if (known := self._regular.get(number)) is not None:
            (is_residual, factor), values = known, to_numpy(rows.targets)
            return Alignment(
                np.ones(values.shape, dtype=bool), values, values.ravel() if is_residual else 0.0, factor
            )
        alignment = self.source.align(rows)
        extras = (alignment.position, alignment.gain, alignment.loss_position, rows.objective)
        if (
            all(extra is None for extra in extras)
            and alignment.observed.all()
            and isinstance(alignment.factor, float)
        ):
            self._regular[number] = alignment.is_residual, alignment.factor
        return alignment

    def _weights(self, places: NDArray[np.int64], alignment: Alignment) -> Array:
        counted = alignment.observed & (places[:, None] >= 0)
        return counted.astype(np.float64) if self._shares is None else counted * self._shares[places]

    def _tabulate(self, ties_repeats: bool) -> None:
        chunks, inputs = self.cached or [], self.source.inputs
        fits = bool(chunks) and sum(chunk.weights.size for chunk in chunks) <= _MAX_TABLE_VALUES
        if all(self.ranks.gather(fits)):
            own = [Table.of(chunk.rows, chunk.alignment, inputs, chunk.places >= 0) for chunk in chunks]
            self.table = Table.joined([part for parts in self.ranks.gather(own) for part in parts])
        if (table := self.table) is not None:
            self.picture = find_picture(table, self._whole_inputs(table))
            if ties_repeats and self.picture is None and len(table.values) <= _MAX_SEARCHED_ROWS:
                targets = np.where(table.observed, table.values, np.nan)
                shape = table.shapes[0] if len(table.shapes) == 1 else (-1,)
                self.repeats = find_repeats(targets.reshape(len(targets), *shape), table.inputs)
        if self.repeats is not None:
            measurement = self.repeats.measurement
            self._shares = 1 / np.bincount(measurement.ravel())[measurement]
            if self.repeats.time is not None and table is not None:
                # Windows weigh alike, as they do in the user's own loss. That differs only at a series' ends.
                self._shares.fill(self._shares[table.observed].mean())
            for chunk in chunks:
                chunk.weights = self._weights(chunk.places, chunk.alignment)
        elif self.roll.shares_targets and table is None:
            raise UnsupportedSetupError(
                "Rows with different inputs or ids have the very same noisy targets, so their noise is not "
                "independent, and the training set is too large to tie them together. List each measurement once."
            )
        # Equal rows cannot be told apart in a batch. Unless they are copies, each is a measurement of its own.
        first = self.roll.find(self.roll.keys)
        own_measurement = np.arange(len(first)) if self.repeats is None else self.repeats.measurement[:, 0]
        distinct = np.unique(first * (own_measurement.max() + 1) + own_measurement) // (
            own_measurement.max() + 1
        )
        self.equals: NDArray[np.int64] = np.bincount(distinct, minlength=len(first))[first]
        """For each place, how many independent measurements have that row's key."""

    def _whole_inputs(self, table: Table) -> list[torch.Tensor]:
        """The inputs in the table's order: of the one batch that there is, or else as they identify rows."""
        chunks = self.cached or []
        if len(chunks) == 1 and (chunks[0].places == np.arange(len(chunks[0].places))).all():
            leaves = (chunks[0].rows.leaves.get(path) for path in self.source.inputs)
            return [leaf for leaf in leaves if torch.is_tensor(leaf) and not leaf.is_sparse]
        return [torch.from_numpy(table.inputs)]

    def _measure_targets(self) -> None:
        own: Moments = {}
        centre, bar_squares, rescaled = None, 0.0, False
        for chunk in self.chunks():
            values, weights = chunk.alignment.values, chunk.weights
            if centre is None:
                # Sums of squares about a far-off centre would lose the spread to rounding.
                centre = self.ranks.gather(float(values.flat[weights.argmax()]))[0]
            table = np.stack([(weights * (values - centre) ** power).sum(axis=0) for power in range(3)])
            own[chunk.rows.shapes] = own.get(chunk.rows.shapes, 0) + table
            rescaled |= chunk.alignment.gain is not None
            if chunk.rows.error_bars is not None:
                bars = to_numpy(chunk.rows.error_bars)[weights > 0]
                if not (np.isfinite(bars) & (bars > 0)).all():
                    raise UnsupportedSetupError(
                        "error_bars must be positive and finite for every observed target. Correct or mask those rows."
                    )
                bar_squares += float(weights[weights > 0] @ bars**2)
        shards = self.ranks.gather((own, bar_squares))
        self.moments: Moments = {}
        for shapes, table in (item for shard, _ in shards for item in shard.items()):
            self.moments[shapes] = self.moments.get(shapes, 0) + table
        self.size = round(sum(table[0].sum() for table in self.moments.values()))
        """n, the number of measured values."""
        if self.size < 2:
            raise UnsupportedSetupError(
                f"The training set has {self.size} observed target values, and SURE needs at least two. "
                "mask= must be true where a target is observed."
            )
        if rescaled and self.table is None:
            raise UnsupportedSetupError(
                "The step transforms its targets other than by a fixed scale and shift, which can be followed "
                "only in a small training set with rows of one shape. Transform them in the data set."
            )
        self.mean_squared_error_bar = sum(squares for _, squares in shards) / self.size
        self.outputs = OutputGroups(self.moments, centre or 0.0)
