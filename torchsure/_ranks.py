"""The few collectives that DDP needs. With one process each does nothing."""

from collections.abc import Callable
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
            dist.all_gather_object(items, item)
        return items

    def all_or_none(self, action: Callable[[], Any]) -> None:
        """If the action fails on one rank it fails on all, so that none is left waiting for the others."""
        if self.size == 1:
            action()
            return
        failure = None
        try:
            action()
        except Exception as error:
            failure = error
        failed = torch.tensor(float(failure is not None), device=self.device)
        dist.all_reduce(failed)
        if failed:
            # The user's own exception may not survive pickling.
            ours = failure is None or type(failure).__module__.startswith("torchsure")
            first = next(filter(None, self.gather(failure if ours else UnsupportedSetupError(repr(failure)))))
            raise first from failure

    def sum_each(self, arrays: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        """An array that is narrower on some ranks is padded with zeros there."""
        if self.size == 1:
            return arrays
        totals: dict[str, NDArray[Any]] = {}
        for name, array in (item for shard in self.gather(arrays) for item in shard.items()):
            total = totals.get(name, np.zeros_like(array))
            shape = np.maximum(total.shape, array.shape)
            totals[name] = np.add(*(np.pad(a, [(0, n) for n in shape - a.shape]) for a in (total, array)))
        return totals

    def average_(self, tensors: list[Tensor]) -> None:
        if self.size > 1:
            flat = torch.cat([tensor.reshape(-1) for tensor in tensors]) / self.size
            dist.all_reduce(flat)
            for tensor, part in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
                tensor.copy_(part.view_as(tensor))

    def take_first_(self, tensors: list[Tensor]) -> None:
        """Give every rank the first rank's values."""
        for tensor in tensors if self.size > 1 else ():
            dist.broadcast(tensor, src=0)
