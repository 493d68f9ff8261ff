"""What is noted of the model's step, so that the twins can take it a little later."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsure._data import trees
from torchsure._data.alignment import Array
from torchsure._data.census import Census
from torchsure._data.layout import Rows, to_numpy
from torchsure._engine.learner import Moment
from torchsure._estimators.base import Estimator, Tasks
from torchsure._isolation.randomness import RandomState
from torchsure._isolation.state import Changes, Snapshot
from torchsure._step.holding_out import HoldOut
from torchsure._step.objective import Objective


@dataclass
class Step:
    moment: Moment
    batch: Any
    random: RandomState
    state: Snapshot
    audited: bool = False
    # The rest is known once the model has taken the step.
    optimizes: bool = True
    output: Any = None
    gradients: dict[str, Tensor] = field(default_factory=dict)
    settings: list[dict[str, Any]] = field(default_factory=list)
    """The first optimiser's groups, without their parameters, as the step found them."""
    assigned: Changes = field(default_factory=dict)
    averaged: list[int] = field(default_factory=list)
    """For each update of the weights' average that followed, the count before it."""
    rows: Rows = field(init=False)
    tasks: Tasks = field(init=False)
    """For all lanes, the control first."""


class Curriculum:
    """What every lane trains on, put together from the estimators."""

    def __init__(self, census: Census, estimators: list[Estimator], objective: Objective) -> None:
        self.census, self.estimators, self.objective = census, estimators, objective
        self.lanes: dict[str, slice] = {}
        start = 1
        for estimator in estimators:
            self.lanes[estimator.name] = slice(start, start := start + estimator.num_twins)
        self.num_twins = start - 1

    def assign(self, steps: list[Step]) -> None:
        """Give steps their rows and tasks. Raises for a row that is not in the training set."""
        steps = [step for step in steps if not hasattr(step, "tasks")]
        for step in steps:
            step.rows = self.census.layout.read(step.batch)
        if len(steps) > 1 and self.census.source.data.can_merge:
            _hash_together([step.rows for step in steps])
        for step in steps:
            step.tasks = self.tasks(step.rows)

    def lesson(
        self, step: Step, lane: int
    ) -> tuple[Any, list[tuple[Tensor, Tensor]], AbstractContextManager[Any]]:
        """One lane's batch, its values for held tensors, and the context in which it computes its loss."""
        layout, tasks = self.census.layout, step.tasks
        batch, held = layout.with_targets(step.rows, tasks.targets[lane])
        if tasks.held_out is None or tasks.scale is None or not self.holds_out(lane):
            return batch, held, nullcontext()
        leaves = trees.flatten(batch) | layout.held
        return (
            batch,
            held,
            self.hold_out(leaves, layout.split(step.rows.leaves, tasks.held_out[lane]), tasks.scale[lane]),
        )

    def held(self, lane: int) -> list[tuple[Tensor, Tensor]]:
        """A lane's values for the targets that are not in the batch."""
        if not self.census.layout.held:
            return []
        rows = next(self.census.chunks()).rows
        return rows.layout.with_targets(rows, self.tasks(rows).targets[lane])[1]

    def target_values(self) -> Array:
        """The true targets, or those of the first chunk if there are too many to hold."""
        chunks = self.census.cached or [next(self.census.chunks())]
        return np.concatenate([to_numpy(chunk.rows.targets).ravel() for chunk in chunks])

    def holds_out(self, lane: int) -> bool:
        return "folds" in self.lanes and lane >= self.lanes["folds"].start

    def hold_out(
        self, leaves: trees.Leaves, masks: trees.Leaves, scale: Tensor, weights: Iterable[Tensor] = ()
    ) -> HoldOut:
        pairs = [
            (leaves[path], mask[..., 0] if leaves[path].is_complex() else mask)
            for path, mask in masks.items()
        ]
        heads = [term.site for term in self.objective.terms if not term.uses_target]
        return HoldOut(pairs, scale, heads, [*weights], self.census.layout.input_slices)

    def tasks(self, rows: Rows) -> Tasks:
        parts = [Tasks(rows.targets[None]), *(estimator.tasks(rows) for estimator in self.estimators)]
        targets, last = torch.cat([part.targets for part in parts]), parts[-1]
        if last.held_out is None or last.scale is None:
            return Tasks(targets)
        others = len(targets) - len(last.targets)
        pad = torch.nn.functional.pad
        return Tasks(
            targets, pad(last.held_out, (0, 0, 0, 0, others, 0)), pad(last.scale, (others, 0), value=1.0)
        )


def _hash_together(batches: list[Rows]) -> None:
    """Hashing has a fixed cost, and off the CPU waits for the device, so do it once for all these batches."""
    layout = batches[0].layout
    columns = {path: [rows.leaves[path] for rows in batches] for path in batches[0].leaves}
    alike = all(
        type(c[0]) is Tensor and c[0].ndim and len({t.shape[1:] for t in c}) == 1 for c in columns.values()
    )
    if alike and not layout.identity.by_position:
        joined = layout.read(
            trees.rebuild(batches[0].batch, {path: torch.cat(c) for path, c in columns.items()})
        )
        start = 0
        for rows in batches:
            rows.keys = joined.keys[start : (start := start + len(rows))]
