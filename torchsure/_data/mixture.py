"""Targets that the step combines before the loss sees them, as y.mean(dim=1), y.diff() or a projection does."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Mixture:
    """A row's combined targets are ``row @ matrix + offset``, and those are the ones that twins perturb."""

    matrix: Tensor
    offset: Tensor
    inverse: Tensor
    """The matrix's pseudo-inverse."""

    def mixed(self, table: Tensor) -> Tensor:
        return (table[..., None] * self.matrix.to(table)).sum(dim=-2) + self.offset.to(table)

    def unmixed(self, table: Tensor, wanted: Tensor) -> Tensor:
        """The rows nearest to ``table`` whose combined targets are those ``wanted``."""
        with torch.autocast(table.device.type, enabled=False):
            return table + (wanted - self.mixed(table)) @ self.inverse.to(table)
