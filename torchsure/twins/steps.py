"""What is noted of the model's step, so that the twins can take it a little later."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torchsure.data import trees
from torchsure.data.layout import Rows
from torchsure.data.perturbation import Perturbation
from torchsure.randomness import RandomState, TorchState
from torchsure.twins.attributes import Changes


@dataclass
class Moment:
    """The trainer's counters and random streams at one time."""

    current_epoch: int
    global_step: int
    random: TorchState

    @classmethod
    def of(cls, trainer: Any, streams: type[TorchState] = RandomState) -> "Moment":
        return cls(trainer.current_epoch, trainer.global_step, streams(trainer.strategy.root_device))


@dataclass
class Step:
    """A place in Lightning's training loop."""

    moment: Moment
    batch_idx: int = 0
    accumulate: int = 1
    optimizes: bool = True

    @property
    def starts_accumulation(self) -> bool:
        return self.batch_idx % self.accumulate == 0


@dataclass(kw_only=True)
class ModelStep(Step):
    """A step of the real model: its batch and then, once taken, what came of it."""

    batch: Any
    perturbation: Perturbation
    audited: bool
    output: Any = None
    gradients: dict[int, Tensor] = field(default_factory=dict)  # by the parameter's number
    changes: Changes = field(default_factory=dict)

    @cached_property
    def leaves(self) -> dict[trees.Path, Any]:
        return trees.flatten(self.batch)

    @cached_property
    def rows(self) -> Rows:
        return self.perturbation.census.layout.read(self.batch)

    @cached_property
    def targets(self) -> Tensor:
        """Every lane's targets. Raises for a row that is not in the training set."""
        return self.perturbation.targets(self.rows)

    def batch_for(self, lane: int) -> Any:
        return self.perturbation.census.layout.with_targets(self.rows, self.targets[lane])


def look_up_together(steps: list[ModelStep]) -> None:
    """Find several steps' targets at once, where their batches can be joined: each look-up has a fixed cost."""
    perturbation = steps[0].perturbation
    if len(steps) < 2 or not perturbation.census.data.can_merge:
        return
    columns = {path: [step.leaves[path] for step in steps] for path in steps[0].leaves}
    if not all(
        isinstance(c[0], Tensor) and len({leaf.shape[1:] for leaf in c}) == 1 for c in columns.values()
    ):
        return
    layout = perturbation.census.layout
    joined = layout.read(trees.rebuild(steps[0].batch, {path: torch.cat(c) for path, c in columns.items()}))
    sizes = [len(leaf) for leaf in columns[layout.targets[0]]]
    for step, targets in zip(steps, perturbation.targets(joined).split(sizes, dim=1), strict=True):
        step.targets = targets
