"""The few collectives that DDP needs. With one process each does nothing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from torchsure.errors import UnsupportedSetupError


@dataclass(frozen=True)
class Ranks:
    rank: int
    size: int
    device: torch.device

    def gather(self, item: Any) -> list[Any]:
        items = [item] * self.size
        if self.size > 1:
            self._meet()
            dist.all_gather_object(items, item)
        return items

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block fails on one rank it fails on all, so that none is left waiting for the others."""
        try:
            yield
        except Exception as error:
            if not _is_known_to_all(error):
                self._meet(error)
            raise
        self._meet()

    def all_or_none(self, action: Callable[[], Any]) -> None:
        with self.together():
            action()

    def sum_each(self, arrays: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        """An array that is narrower on some ranks is padded with zeros there."""
        if self.size == 1:
            return arrays
        totals: dict[str, NDArray[Any]] = {}
        for name, array in (item for shard in self.gather(arrays) for item in shard.items()):
            total = totals.get(name, np.zeros_like(array))
            shape = np.maximum(total.shape, array.shape)
            total, array = (np.pad(part, [(0, n) for n in shape - part.shape]) for part in (total, array))
            totals[name] = total + array
        return totals

    def average_(self, tensors: list[Tensor]) -> None:
        if self.size > 1:
            flat = torch.cat([tensor.reshape(-1) for tensor in tensors]) / self.size
            self._meet()
            dist.all_reduce(flat)
            for tensor, part in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
                tensor.copy_(part.view_as(tensor))

    def take_first_(self, tensors: list[Tensor]) -> None:
        """Give every rank the first rank's values."""
        if self.size > 1 and tensors:
            self._meet()
            for tensor in tensors:
                dist.broadcast(tensor, src=0)

    def _meet(self, failure: Exception | None = None) -> None:
        """Raise on every rank if any comes with a failure.

        Each collective starts with this, so a rank that has failed finds the others wherever they wait.
        """
        if self.size == 1:
            return
        failed = torch.tensor(float(failure is not None), device=self.device)
        dist.all_reduce(failed)
        if not failed:
            return
        # The user's own exception may not survive pickling.
        is_ours = failure is None or type(failure).__module__.startswith("torchsure")
        failures: list[Any] = [None] * self.size
        dist.all_gather_object(failures, failure if is_ours else UnsupportedSetupError(repr(failure)))
        first = next(filter(None, failures))
        first.is_known_to_all_ranks = True
        raise first from failure


def _is_known_to_all(error: BaseException | None) -> bool:
    return error is not None and (
        hasattr(error, "is_known_to_all_ranks") or _is_known_to_all(error.__cause__)
    )
