"""What an estimator is: it says what its twins train on, and turns their predictions into metrics."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from torchsure._data.alignment import Array
from torchsure._data.census import Chunk
from torchsure._data.layout import Rows


@dataclass
class Tasks:
    """What some twins train on in one batch. Each tensor has shape ``(twins, rows, width)``."""

    targets: Tensor
    held_out: Tensor | None = None
    cases: Tensor | None = None
    """With ``held_out``: which of the ``(rows, width)`` values belong to a case that some fold holds."""

    @cached_property
    def scale(self) -> Tensor:
        """For each twin, the factor by which the rows that it keeps make up for those held out."""
        assert self.held_out is not None
        assert self.cases is not None
        count = self.cases.sum()
        return count.clamp(min=1) / (count - self.held_out.sum(dim=(1, 2))).clamp(min=1)

    def split(self, sizes: list[int]) -> list["Tasks"]:
        """Into batches of these numbers of rows."""
        parts = [
            tensor.split(sizes, dim=-2)
            for tensor in (self.targets, self.held_out, self.cases)
            if tensor is not None
        ]
        return [Tasks(*own) for own in zip(*parts, strict=True)]


@dataclass
class Fits:
    """What some lanes make of one chunk. Each array has the lanes along its first axis."""

    outputs: Array
    """As the step gave them, for the chunk's ``Alignment`` to interpret."""
    fitted: Array | None
    """The prediction of each target, if the loss has one."""
    losses: Array
    """At each target: the squared error, or the user's own loss."""

    def __getitem__(self, lanes: Any) -> "Fits":
        return Fits(
            self.outputs[lanes], None if self.fitted is None else self.fitted[lanes], self.losses[lanes]
        )


@dataclass
class Reading:
    metrics: dict[str, float] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    """Results for each row, by the name of the attribute under which the user finds them."""


Tally = dict[str, Array]
"""Sums over chunks, and then over ranks."""


class Estimator(Protocol):
    name: str
    estimates: str
    """What it estimates, in plain words."""
    holds_out: bool
    """Whether its tasks hold rows out."""
    num_twins: int

    def tasks(self, rows: Rows) -> Tasks:
        """What each twin trains on in place of these rows."""

    def new_tally(self) -> Tally: ...

    def add(self, tally: Tally, chunk: Chunk, model: Fits, twins: Fits) -> None:
        """Count one chunk. A dead twin's numbers may be anything."""

    def read(self, tally: Tally, alive: NDArray[np.bool_], tick: int) -> Reading:
        """``tick`` counts epochs, or readings where those are taken by step."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...
