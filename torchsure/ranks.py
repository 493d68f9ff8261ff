"""The few collectives that DDP needs. With one process each does nothing."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor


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

    def sum(self, values: NDArray[Any]) -> NDArray[Any]:
        if self.size == 1:
            return values
        total = torch.tensor(values, device=self.device)
        dist.all_reduce(total)
        return total.cpu().numpy()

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
