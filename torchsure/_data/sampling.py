"""Which samples a loader trains on, found without moving its sampler."""

import copy
import math
from collections.abc import Sized
from itertools import islice
from operator import length_hint
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    WeightedRandomSampler,
)

from torchsure.errors import UnsupportedSetupError

Indices = NDArray[np.int64]

_MAX_PASSES = 200
_IDLE_PASSES = 5


def reachable_batches(loader: DataLoader[Any], limit: float) -> list[Indices]:
    """Batches of indices that hold every sample this rank can meet in epochs of ``limit`` batches.

    The samples of a loader that does no batching come back as arrays of no dimension.
    """
    batcher = loader.batch_sampler
    if batcher is not None and type(batcher) is not BatchSampler:
        return _observe(batcher, loader, limit)
    sampler: Any = loader.sampler if batcher is None else batcher.sampler
    if type(sampler) is RandomSampler:
        indices = np.arange(len(sampler.data_source))
    elif type(sampler) is WeightedRandomSampler:
        indices = np.flatnonzero(sampler.weights.cpu())
    elif type(sampler) is DistributedSampler and sampler.shuffle:
        everything = np.arange(len(sampler.dataset))  # type: ignore[arg-type]
        indices = _filled(everything, sampler.num_replicas)[sampler.rank :: sampler.num_replicas]
    elif batcher is None:
        return _observe(sampler, loader, limit)
    else:
        indices = np.sort(np.concatenate(_observe(batcher, loader, limit)))
    if batcher is None:
        return [np.asarray(index) for index in indices]
    # A model trained with drop_last may take only full batches. The census counts the repeats once.
    indices = _filled(indices, batcher.batch_size) if batcher.drop_last else indices
    return [
        indices[start : start + batcher.batch_size] for start in range(0, len(indices), batcher.batch_size)
    ]


def _filled(indices: Indices, multiple: int) -> Indices:
    return np.resize(indices, math.ceil(len(indices) / multiple) * multiple)


def _observe(sampler: Any, loader: DataLoader[Any], limit: float) -> list[Indices]:
    """Run a copy of an unknown sampler until it shows no more samples."""
    dataset: Any = loader.dataset
    sampler = copy.deepcopy(sampler, {id(dataset): dataset})
    length = length_hint(sampler)
    if not length and math.isinf(limit):
        raise UnsupportedSetupError(
            "The sampler has no length, so an epoch may never end. Give it a __len__, or set limit_train_batches."
        )
    length = length or int(limit)

    def one_pass(epoch: int) -> list[Indices]:
        for part in (sampler, getattr(sampler, "sampler", sampler)):
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
        batches = [np.asarray(batch) for batch in islice(sampler, length)]
        if any(batch.dtype.kind not in "iu" for batch in batches):
            raise UnsupportedSetupError(
                "The sampler yields keys that are not integers. Index the data by position."
            )
        return batches

    first = one_pass(0)
    if np.array_equal(np.hstack(first), np.hstack(one_pass(1))):
        return first[: int(min(limit, length))]
    seen: set[int] = set()
    found, idle = [], 0
    for epoch in range(_MAX_PASSES):
        idle += 1
        for batch in one_pass(epoch):
            if new := [index for index in batch.ravel().tolist() if index not in seen]:
                seen.update(new)
                found.append(np.array(new) if batch.ndim else batch)
                idle = 0
        if idle == _IDLE_PASSES or (isinstance(dataset, Sized) and len(seen) == len(dataset)):
            break
    return found
