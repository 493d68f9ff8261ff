"""What is noted of the model's step, so that the twins can take it a little later."""

import warnings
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
from torchsure._engine.twins import Lane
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
        batches = [step.rows for step in steps]
        joined = _joined(batches) if len(steps) > 1 and self.census.source.data.can_merge else None
        # A look-up has a fixed cost, and off the CPU waits for the device, so do one for all these batches.
        tasks = map(self.tasks, batches) if joined is None else self.tasks(joined).split([*map(len, batches)])
        for step, own in zip(steps, tasks, strict=True):
            step.tasks = own

    def lesson(
        self, step: Step, lane: int
    ) -> tuple[Any, list[tuple[Tensor, Tensor]], AbstractContextManager[Any]]:
        """One lane's batch, its values for held tensors, and the context in which it computes its loss."""
        layout, tasks = self.census.layout, step.tasks
        batch, held = layout.with_targets(step.rows, tasks.targets[lane])
        if tasks.held_out is None or not self.holds_out(lane):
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

    def retire(self, lanes: list[Lane], causes: dict[int, str], epoch: int) -> None:
        """Drop the twins of these numbers, with one warning."""
        if not causes:
            return
        outcomes = []
        for number in causes:
            lanes[number].alive = False
        for estimator in self.estimators:
            own = self.lanes[estimator.name]
            if any(own.start <= number < own.stop for number in causes):
                left, result = sum(lane.alive for lane in lanes[own]), estimator.estimates
                outcomes.append(
                    f"{result} now rests on the other {left}" if left else f"no twin is left for {result}"
                )
        who = "a twin" if len(causes) == 1 else f"{len(causes)} twins"
        warnings.warn(
            f"torchsure: {who} {next(iter(causes.values()))} in epoch {epoch}; {', and '.join(outcomes)}. If "
            "training is close to unstable, lower the learning rate or clip the gradients.",
            stacklevel=1,
        )

    def holds_out(self, lane: int) -> bool:
        return any(
            e.holds_out and lane in range(*self.lanes[e.name].indices(1 + self.num_twins))
            for e in self.estimators
        )

    def hold_out(
        self, leaves: trees.Leaves, masks: trees.Leaves, scale: Tensor, weights: Iterable[Tensor] = ()
    ) -> HoldOut:
        pairs = [
            (leaves[path], mask[..., 0] if leaves[path].is_complex() else mask)
            for path, mask in masks.items()
        ]
        return HoldOut(
            pairs, scale, [term.site for term in self.objective.terms if not term.uses_target], [*weights]
        )

    def tasks(self, rows: Rows) -> Tasks:
        parts = [Tasks(rows.targets[None]), *(estimator.tasks(rows) for estimator in self.estimators)]
        targets = torch.cat([part.targets for part in parts])
        cases = next((part.cases for part in parts if part.cases is not None), None)
        if cases is None:
            return Tasks(targets)
        masks = [
            cases.new_zeros(part.targets.shape) if part.held_out is None else part.held_out for part in parts
        ]
        return Tasks(targets, torch.cat(masks), cases)


def _joined(batches: list[Rows]) -> Rows | None:
    layout = batches[0].layout
    columns = {path: [rows.leaves[path] for rows in batches] for path in batches[0].leaves}
    for column in columns.values():
        if not all(
            type(leaf) is Tensor and leaf.ndim and leaf.shape[1:] == column[0].shape[1:] for leaf in column
        ):
            return None
    if layout.identity.by_position or layout.held:
        return None
    return layout.read(trees.rebuild(batches[0].batch, {path: torch.cat(c) for path, c in columns.items()}))
