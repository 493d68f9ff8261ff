"""Passes over the training set that leave the user's loader, shuffle and generators as they are."""

import copy
from collections.abc import Iterator, Mapping, Sized
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, TensorDataset, default_collate

from torchsure.data import trees
from torchsure.data.sampling import Indices, reachable_batches
from torchsure.errors import UnsupportedSetupError
from torchsure.packages import overrides
from torchsure.randomness import generators_kept, generators_within

MAX_UNSIZED_SAMPLES = 200_000
"""A stream with no ``__len__`` that yields more than this is taken to be endless."""

TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


class TrainingSet:
    """Yields batches as ``training_step`` would get them, each with its indices in the data set if known."""

    def __init__(self, trainer: Any, loader: Any, limit: float) -> None:
        if isinstance(loader, list | tuple | Mapping) or hasattr(loader, "flattened"):
            raise UnsupportedSetupError(
                "Training uses a collection of loaders, so a batch is not a set of rows from one data set. "
                "Use one DataLoader: over a ConcatDataset for several sets, or with batch_size=None over a "
                "list of ready batches."
            )
        self.trainer, self.loader = trainer, loader
        indexed = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
        self.index_batches = reachable_batches(loader, limit) if indexed else None
        self.single_samples = self.index_batches is not None and self.index_batches[0].ndim == 0
        hook_owners = [trainer.lightning_module, trainer.datamodule]
        self.can_merge = (
            indexed
            and type(loader.batch_sampler) is BatchSampler
            and loader.collate_fn is default_collate
            and not any(overrides(owner, hook) for owner in hook_owners for hook in TRANSFER_HOOKS)
        )

    def first(self, merge: int = 1) -> Any:
        batches = list(self.batches(merge, limit=1))
        if not batches:
            raise UnsupportedSetupError(
                "The training loader yields no batch. Check the data set and its filters."
            )
        return batches[0][1]

    def batches(self, merge: int, limit: int | None = None) -> Iterator[tuple[Indices | None, Any]]:
        """One pass, with ``merge`` of the user's batches in each of ours."""
        source: Iterator[tuple[Indices | None, Any]]
        if self.index_batches is None:
            source = ((None, batch) for batch in islice(self._stream(), limit))
        else:
            groups = self.index_batches[: limit and limit * merge]
            if merge > 1:
                groups = [np.concatenate(groups[i : i + merge]) for i in range(0, len(groups), merge)]
            source = zip(groups, self._fetch(groups), strict=True)
        owners = [getattr(self.loader, name, None) for name in ("dataset", "collate_fn")]
        with generators_kept(generators_within(owners, depth=7)):
            for indices, batch in source:
                if batch is not None:
                    yield indices, self._transfer(batch)

    def _fetch(self, groups: list[Indices]) -> Iterator[Any]:
        loader = self.loader
        if self.can_merge and type(loader.dataset) is TensorDataset:
            return (list(loader.dataset[torch.from_numpy(group)]) for group in groups)
        indices = (group.tolist() for group in groups)
        batched = loader.batch_sampler is not None
        sampling = {"batch_sampler": indices} if batched else {"sampler": indices, "batch_size": None}
        return self._fresh_loader(loader.dataset, min(loader.num_workers, len(groups)), **sampling)

    def _fresh_loader(self, dataset: Any, workers: int, **sampling: Any) -> Iterator[Any]:
        loader = self.loader
        yield from DataLoader(
            dataset,
            num_workers=workers,
            collate_fn=loader.collate_fn,
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context,
            **sampling,
        )

    def _stream(self) -> Iterator[Any]:
        wrapped = isinstance(self.loader, DataLoader)
        try:
            # Iterating can change a stream, for instance by counting epochs or shuffling in place.
            stream = copy.deepcopy(self.loader.dataset if wrapped else self.loader)
        except TypeError as error:
            raise UnsupportedSetupError(
                f"The training stream cannot be copied for a second reading ({error}). Use a data set that "
                "opens its files and generators inside __iter__."
            ) from error
        most = len(stream) if isinstance(stream, Sized) else MAX_UNSIZED_SAMPLES
        size = (self.loader.batch_size if wrapped else None) or 1
        if wrapped:
            # One worker sees each sample once, whether or not the stream shards itself.
            stream = self._fresh_loader(
                stream, min(self.loader.num_workers, 1), batch_size=self.loader.batch_size
            )
        for number, batch in enumerate(stream):
            if number * size > most:
                raise UnsupportedSetupError(
                    f"The training stream went on past {most:,} samples. SURE needs one fixed, finite training "
                    "set. If the stream does end, give it a __len__; if not, draw a sample once and train on that."
                )
            yield batch

    def _transfer(self, batch: Any) -> Any:
        trainer = self.trainer
        hook = "on_before_batch_transfer"
        owner = trainer.datamodule if overrides(trainer.datamodule, hook) else trainer.lightning_module
        batch = owner.on_before_batch_transfer(trainer.precision_plugin.convert_input(batch), 0)
        return trees.cloned(trainer.strategy.batch_to_device(batch, dataloader_idx=0))
