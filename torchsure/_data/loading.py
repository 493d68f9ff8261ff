"""Passes over the training set that leave the user's loader, shuffle and generators as they are."""

import copy
from collections.abc import Callable, Generator, Iterator, Mapping, Sized
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    SequentialSampler,
    TensorDataset,
    default_collate,
)

from torchsure._data import trees
from torchsure._data.sampling import Indices, reachable_batches
from torchsure._isolation.state import state_kept
from torchsure.errors import UnsupportedSetupError

MAX_UNSIZED_SAMPLES = 200_000
"""A stream with no ``__len__`` that yields more than this is taken to be endless."""

_SHARED_BYTES = 2**20

Batches = Generator[tuple[Indices | None, Any], None, None]


class TrainingSet:
    """Yields batches as the step would get them, each with its indices in the data set if known."""

    def __init__(
        self, loader: Any, limit: float, transfer: Callable[[Any], Any], plain_transfer: bool
    ) -> None:
        """``transfer`` is what the loop does to a batch. A plain one only moves and casts it."""
        if isinstance(loader, Mapping) or hasattr(loader, "flattened") or _is_list_of_loaders(loader):
            raise UnsupportedSetupError(
                "Training uses a collection of loaders, so a batch is not a set of rows from one data set. "
                "Use one DataLoader: over a ConcatDataset for several sets, or with batch_size=None over a "
                "list of ready batches."
            )
        self.loader, self._transfer = loader, transfer
        indexed = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
        self.index_batches = reachable_batches(loader, limit) if indexed else None
        self.single_samples = self.index_batches is not None and self.index_batches[0].ndim == 0
        self._plain = indexed and type(loader).__iter__ is DataLoader.__iter__
        self.can_merge = (
            self._plain
            and plain_transfer
            and type(loader.batch_sampler) is BatchSampler
            and loader.collate_fn is default_collate
        )
        self._wanted: list[Any] = []
        self._reader: Any = None

    @property
    def has_one_sample(self) -> bool:
        return self.index_batches is not None and sum(batch.size for batch in self.index_batches) == 1

    def first(self, merge: int = 1) -> Any:
        batches = list(self.batches(merge, limit=1))
        if not batches:
            raise UnsupportedSetupError(
                "The training loader yields no batch. Check the data set and its filters."
            )
        return batches[0][1]

    def first_regrouped(self) -> Any:
        """Some samples of the first batch, read again in another order. None if they cannot be asked for."""
        if self.index_batches is None:
            return None
        indices = self.index_batches[0]
        if indices.ndim:
            indices = indices[::-1][: max(len(indices) - 1, 2)]
        try:
            return list(self._pass([indices], None))[0][1]  # noqa: RUF015 (the pass must run to its end)
        except Exception:
            return None  # its collate function wants batches of one size

    def batches(self, merge: int, limit: int | None = None) -> Batches:
        """One pass, with ``merge`` of the user's batches in each of ours."""
        groups = self.index_batches and self.index_batches[: limit and limit * merge]
        if groups and merge > 1:
            groups = [np.concatenate(groups[i : i + merge]) for i in range(0, len(groups), merge)]
        return self._pass(groups, limit)

    def close(self) -> None:
        """End our workers."""
        self._reader = None

    def _pass(self, groups: list[Indices] | None, limit: int | None) -> Batches:
        roots = {name: getattr(self.loader, name, None) for name in ("dataset", "collate_fn", "__class__")}
        if not isinstance(self.loader, DataLoader):
            roots["loader"] = self.loader
        with state_kept(roots, stand_ins=groups is not None):
            source = islice(self._stream(), limit) if groups is None else self._fetch(groups)
            for number, batch in enumerate(source):
                if batch is not None:
                    known = groups is not None and number < len(groups)
                    yield groups[number] if groups and known else None, trees.cloned(self._transfer(batch))

    def _fetch(self, groups: list[Indices]) -> Iterator[Any]:
        loader = self.loader
        if self.can_merge and type(loader.dataset) is TensorDataset:
            return (list(loader.dataset[torch.from_numpy(group.copy())]) for group in groups)
        self._wanted[:] = [group.tolist() for group in groups]
        if self._reader is None:
            sampler = "sampler" if loader.batch_sampler is None else "batch_sampler"
            # Workers that persist start once for all our passes.
            self._reader = _altered(
                loader, **{sampler: self._wanted}, persistent_workers=loader.num_workers > 0
            )
        return iter(self._reader)

    def _stream(self) -> Iterator[Any]:
        wrapped = isinstance(self.loader, DataLoader)
        source = self.loader.dataset if wrapped else self.loader
        large = {
            id(v): v
            for v in trees.flatten(source).values()
            if torch.is_tensor(v) and v.nbytes > _SHARED_BYTES
        }
        try:
            # Iterating can change a stream, for instance by counting epochs or shuffling in place.
            stream = copy.deepcopy(source, large)
        except (TypeError, RuntimeError) as error:
            if not wrapped and not isinstance(source, Generator):
                yield from islice(source, len(source) if isinstance(source, Sized) else MAX_UNSIZED_SAMPLES)
                return
            raise UnsupportedSetupError(
                f"The training stream cannot be copied for a second reading ({error}). Use a data set that "
                "opens its files and generators inside __iter__."
            ) from error
        most = len(stream) if isinstance(stream, Sized) else MAX_UNSIZED_SAMPLES
        size = (self.loader.batch_size if wrapped else None) or 1
        if wrapped:
            # One worker sees each sample once, whether or not the stream shards itself.
            workers = min(self.loader.num_workers, 1)
            stream = _altered(self.loader, dataset=stream, num_workers=workers, persistent_workers=False)
        for number, batch in enumerate(stream):
            if number * size > most:
                raise UnsupportedSetupError(
                    f"The training stream went on past {most:,} samples. SURE needs one fixed, finite training "
                    "set. If the stream does end, give it a __len__; if not, draw a sample once and train on that."
                )
            yield batch


def _altered(loader: DataLoader[Any], **attributes: Any) -> Any:
    """A loader of the user's own class, so that an ``__iter__`` of theirs does to our batches what it does to all."""
    altered = object.__new__(type(loader))
    own = {"_iterator": None, "generator": None, "pin_memory": False, "in_order": True}
    if "batch_sampler" in attributes:
        own["sampler"] = SequentialSampler(loader.dataset)  # type: ignore[arg-type, assignment]
    vars(altered).update(vars(loader) | own | attributes)
    return altered


def _is_list_of_loaders(loader: Any) -> bool:
    return isinstance(loader, list | tuple) and any(isinstance(part, DataLoader) for part in loader)
