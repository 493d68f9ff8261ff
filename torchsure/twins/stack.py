"""The vectorised path: all lanes' weights stacked, stepped by one tape and one optimiser.

Each twin's tensors become views of the stack, so everything but the step itself is the same on both
paths. Lane 0 is the control. Its gradient must match the model's at every step before any twin moves,
which is what makes a recorded step safe.
"""

import math
import textwrap
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchsure.data import trees
from torchsure.randomness import TorchState, isolated
from torchsure.twins import audit
from torchsure.twins.following import Follower
from torchsure.twins.stacked_optimizer import StackedOptimizer
from torchsure.twins.steps import ModelStep
from torchsure.twins.tape import Tape
from torchsure.twins.tracing import Leaves, trace
from torchsure.twins.twin import Twin, backstage

_MAX_TAPES = 16
_MAX_ROUNDING = 0.05  # rounding can tip one ReLU, which moves a small network's gradient by this much


class NotTheSameStep(Exception):
    """The twins have not moved, and must take this step one by one."""


@dataclass
class _Program:
    tape: Tape
    inputs: list[Tensor]


class Stack:
    def __init__(self, follower: Follower) -> None:
        self.follower, self.lanes, self.trainer = follower, follower.lanes, follower.trainer
        self.ranks = self.lanes[0].ranks
        self.tolerance = audit.tolerance(self.trainer)
        self.lanes[0].take_training_state(self.trainer, follower.weights)
        columns = zip(*(lane.weights.all() for lane in self.lanes), strict=True)
        self.weights = [torch.stack(column).detach().contiguous() for column in columns]
        self.buffers = self.weights[len(follower.weights.parameter_names) :]
        self.bind()
        self.optimizer = StackedOptimizer(self.trainer, follower.weights, self.lanes, self.weights)
        for lane in self.lanes:
            lane.module.zero_grad()
        self.accumulated: dict[int, Tensor] = {}
        self._programs: dict[Any, _Program] = {}
        self._steps = self._traces = 0
        self._largest_gradient = 0.0

    @torch.no_grad()
    def bind(self) -> None:
        """Make each lane's tensors views of the stack, again if a hook has replaced their data."""
        for number, lane in enumerate(self.lanes):
            for stacked, tensor in zip(self.weights, lane.weights.all(), strict=True):
                if tensor.data_ptr() != (view := stacked[number]).data_ptr():
                    tensor.data = view.copy_(tensor)

    def release(self) -> None:
        """Hand weights, gradients and optimiser state back to the lanes."""
        self.optimizer.release()
        for number, lane in enumerate(self.lanes):
            for index, tensor in enumerate(lane.weights.all()):
                tensor.data = tensor.data.clone()
                tensor.grad = self.accumulated[index][number].clone() if index in self.accumulated else None

    @torch.no_grad()
    def take(self, step: ModelStep, is_latest: bool) -> None:
        """``is_latest`` says that the model's buffers are as this step left them."""
        if not step.gradients:
            raise NotTheSameStep("the step skips some batches")
        per_lane = step.perturbation.census.layout.target_leaves(step.leaves, step.targets)
        shared = {
            p: leaf for p, leaf in step.leaves.items() if isinstance(leaf, Tensor) and p not in per_lane
        }
        self._saved_buffers = [buffer.clone() for buffer in self.buffers]
        self._steps += 1
        gradients, error = self._attempt(step, shared, per_lane, is_latest)
        if not error <= self.tolerance:
            # A tape freezes Python's choices, such as a loss weight that depends on the epoch.
            self._restore_buffers()
            self._programs.clear()
            gradients, error = self._attempt(step, shared, per_lane, is_latest)
        if not error <= _MAX_ROUNDING:
            self._restore_buffers()
            raise NotTheSameStep(self._cause)
        if step.optimizes:
            self._optimize(step, gradients)
        else:
            self.accumulated = {n: g.clone() for n, g in zip(step.gradients, gradients, strict=False)}

    def _attempt(
        self, step: ModelStep, shared: Leaves, per_lane: Leaves, is_latest: bool
    ) -> tuple[list[Tensor], float]:
        """The stacked gradients followed by their first lanes, and how far those are from the model's."""
        real, count = step.gradients, len(step.gradients)
        self._cause = "stacked, the step gives another gradient, as with other dropout masks or Python state"
        try:
            gradients = self._run(step, shared, per_lane)
            if is_latest and self.buffers and not self.ranks.rank:
                own = self.lanes[0].weights.buffers()
                if not audit.same_buffers(own, self.follower.weights, self.tolerance):
                    raise NotTheSameStep("it sets a buffer in a way that cannot be stacked")
        except Exception as error:
            self._cause = f"the step cannot be vectorised: {textwrap.shorten(str(error), 160)}"
            # NaN tells the other ranks too, through the average that they are waiting for.
            gradients = _with_first_lanes([torch.full_like(self.weights[n], math.nan) for n in real])
        if self.accumulated:
            sums = [g + self.accumulated.get(n, 0) for n, g in zip(real, gradients, strict=False)]
            gradients = _with_first_lanes(sums)
        if step.optimizes:
            self.ranks.average_(gradients[:count])
            if self.trainer.gradient_clip_val:
                clipped = self.optimizer.clipped(dict(zip(real, gradients, strict=False)))
                gradients = _with_first_lanes(clipped)
        difference, size = audit.distance(gradients[count:], list(real.values()))
        # Near a minimum the gradient is what is left after large terms cancel, and so is mostly rounding.
        self._largest_gradient = max(self._largest_gradient, size)
        return gradients, difference / max(size, self._largest_gradient / 100, 1e-30)

    def _run(self, step: ModelStep, shared: Leaves, per_lane: Leaves) -> list[Tensor]:
        inputs = [*shared.values(), *per_lane.values()]
        key = (step.accumulate, *step.gradients, *[leaf.shape for leaf in inputs])
        if key not in self._programs:
            self._programs[key] = self._record(step, shared, per_lane)
        program = self._programs[key]
        torch._foreach_copy_(program.inputs, inputs)
        if program.tape.is_random:
            with isolated(self.ranks.device, torch_only=True):
                TorchState.restore(step.moment.random)
                program.tape.run()
        else:
            program.tape.run()
        return program.tape.outputs

    def _record(self, step: ModelStep, shared: Leaves, per_lane: Leaves) -> _Program:
        self._traces += 1
        if self._traces > _MAX_TAPES + self._steps / 4:
            raise NotTheSameStep("it changes too often for a recording to pay")
        if len(self._programs) == _MAX_TAPES:
            self._programs.clear()
        shared, per_lane = trees.cloned((shared, per_lane))
        with backstage(self.ranks.device):
            template = Twin(self.trainer, self.ranks, self.lanes[0])
            tape = trace(template, step, self.weights, shared, per_lane, self.follower.set_in_step)
        self._restore_buffers()
        return _Program(tape, [*shared.values(), *per_lane.values()])

    def _restore_buffers(self) -> None:
        for buffer, saved in zip(self.buffers, self._saved_buffers, strict=True):
            buffer.copy_(saved)

    def _optimize(self, step: ModelStep, gradients: list[Tensor]) -> None:
        control, real = self.lanes[0], step.gradients
        before = [p.clone() for p in control.weights.parameters()] if step.audited else []
        # With the model's own gradient, the control's update must be the model's to the last digits.
        torch._foreach_copy_(gradients[len(real) :], list(real.values()))
        self.optimizer.step(dict(zip(real, gradients, strict=False)))
        self.accumulated = {}
        if step.audited:
            audit.check_same_step(control, self.follower.weights, before, self.tolerance)


def _with_first_lanes(gradients: list[Tensor]) -> list[Tensor]:
    return gradients + [gradient[0] for gradient in gradients]
