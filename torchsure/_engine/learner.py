"""What the engine needs from a training loop. Lightning is one learner, and a plain loop another."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer

from torchsure._data.loading import TrainingSet
from torchsure._ranks import Ranks


@dataclass(frozen=True)
class Moment:
    """A place in the training loop."""

    epoch: int
    global_step: int
    batch_idx: int = 0
    accumulate: int = 1

    @property
    def starts_accumulation(self) -> bool:
        return self.batch_idx % self.accumulate == 0


@dataclass(frozen=True)
class Clipping:
    limit: float
    by_norm: bool


@dataclass(frozen=True)
class Average:
    """An average of the weights that the loop keeps, and will hand to the user."""

    tensors: dict[str, Tensor]
    count: int
    update: Callable[[Tensor, Tensor, Tensor], Tensor]
    """From the average, the present value and the count so far, to the next average."""
    is_delivered: bool
    """Whether it would replace the model's weights if training ended now."""
    copied: frozenset[str] = field(default_factory=frozenset)
    """Tensors that are taken as they are at each update."""


class Learner(Protocol):
    module: nn.Module
    ranks: Ranks
    private_names: frozenset[str]
    """Attributes that the loop sets on the module for its own use."""
    rounds_coarsely: bool
    """Whether two runs of one step may differ by much more than float32 rounds, as in half precision."""

    @property
    def optimizers(self) -> list[Optimizer]: ...

    @property
    def clipping(self) -> Clipping | None: ...

    def roots(self) -> dict[str, Any]:
        """The objects from which a step's Python state can be reached."""

    def training_set(self) -> TrainingSet: ...

    def planned_steps(self, batches: float) -> tuple[float, float]:
        """The optimiser steps in an epoch and in the whole run, or infinity. ``batches`` serves for a stream."""

    def disguise(self, moment: Moment) -> None:
        """Make the module see this moment, and log and save nothing. The engine undoes it."""

    def loss(self, batch: Any, moment: Moment) -> Tensor | None:
        """The forward half of a step, in the step's precision."""

    def forward_context(self) -> AbstractContextManager[Any]: ...

    def step(
        self, batch: Any, moment: Moment, optimizes: bool, around_loss: AbstractContextManager[Any]
    ) -> Any:
        """A whole step, with the loss computed inside ``around_loss``. Returns the step's output."""

    def obstacle(self) -> str | None:
        """Why the loop does more than zero_grad, backward, clip and step, if it does."""

    def is_disturbed_between_steps(self) -> bool:
        """Whether code that twins do not run may be called between two steps of an epoch."""

    def is_disturbed_within_steps(self) -> bool: ...

    def average(self) -> Average | None: ...

    def earlier_state(self, is_wanted: Callable[[dict[str, Any]], bool]) -> dict[str, Any] | None:
        """Our state from a checkpoint that the module's weights were loaded from, if one can be found."""
