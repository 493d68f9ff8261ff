"""The vectorised path: all lanes' weights stacked, stepped by one tape and one optimiser.

Each twin's tensors become views of the stack, so everything but the step itself is the same on both
paths. Lane 0 is the control. Its gradient must match the model's at every step before any twin moves,
which is what makes a recorded step safe.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchsure.data.trees import Path
from torchsure.errors import UnsupportedSetupError
from torchsure.randomness import TorchState, isolated
from torchsure.twins import audit
from torchsure.twins.following import Follower
from torchsure.twins.stacked_optimizer import StackedOptimizer
from torchsure.twins.tape import Tape
from torchsure.twins.tracing import trace
from torchsure.twins.twin import Step, Twin, backstage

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
        self.weights = [torch.stack(column).detach() for column in columns]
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
        self.optimizer.share_state()
        for number, lane in enumerate(self.lanes):
            for index, tensor in enumerate(lane.weights.all()):
                tensor.data = tensor.data.clone()
                tensor.grad = self.accumulated[index][number].clone() if index in self.accumulated else None
            for state in lane.optimizers[0].state.values():
                state.update({key: value.clone() for key, value in state.items()})

    @torch.no_grad()
    def take(self, step: Step, targets: Tensor, audited: bool) -> None:
        real = {n: p.grad for n, p in enumerate(self.follower.weights.parameters()) if p.grad is not None}
        if not real:
            raise NotTheSameStep("the step skips some batches")
        per_lane = self.follower.layout.target_leaves(step.rows, targets)
        shared = {
            p: leaf for p, leaf in step.rows.leaves.items() if isinstance(leaf, Tensor) and p not in per_lane
        }
        key = (step.accumulate, *real, *(leaf.shape for leaf in (*shared.values(), *per_lane.values())))
        buffers = [buffer.clone() for buffer in self.buffers]
        self._steps += 1
        gradients, error, cause = self._attempt(step, key, shared, per_lane, real, buffers)
        if not error <= self.tolerance:
            # A tape freezes Python's choices, such as a loss weight that depends on the epoch.
            self._restore(buffers)
            self._programs.clear()
            gradients, error, cause = self._attempt(step, key, shared, per_lane, real, buffers)
        if not error <= _MAX_ROUNDING:
            self._restore(buffers)
            raise NotTheSameStep(cause)
        if step.optimizes:
            self._optimize(gradients, real, audited)
        else:
            self.accumulated = {n: gradient.clone() for n, gradient in zip(real, gradients, strict=False)}

    def _attempt(
        self,
        step: Step,
        key: Any,
        shared: dict[Path, Tensor],
        per_lane: dict[Path, Tensor],
        real: dict[int, Tensor],
        buffers: list[Tensor],
    ) -> tuple[list[Tensor], float, str]:
        """The stacked gradients and their first lanes, how far those are from the model's, and a likely cause."""
        cause = (
            "under vmap the step gives another gradient, as it does with other dropout masks or Python state"
        )
        try:
            if key not in self._programs:
                self._record(step, key, shared, per_lane, list(real))
                self._restore(buffers)
            gradients = self._run(self._programs[key], step, [*shared.values(), *per_lane.values()])
            control = self.lanes[0].weights.buffers()
            if (
                buffers
                and not self.ranks.rank
                and not audit.same_buffers(control, self.follower.weights, self.tolerance)
            ):
                raise NotTheSameStep("the step sets a buffer in a way that cannot be stacked")
        except Exception as error:
            cause = f"the step cannot be vectorised ({str(error).strip().splitlines()[0][:160]})"
            # NaN tells the other ranks too, through the average that they are waiting for.
            gradients = _with_first_lanes([torch.full_like(self.weights[n], math.nan) for n in real])
        count = len(real)
        if self.accumulated:
            gradients = _with_first_lanes(
                [g + self.accumulated.get(n, 0) for n, g in zip(real, gradients, strict=False)]
            )
        if step.optimizes:
            self.ranks.average_(gradients[:count])
            if self.trainer.gradient_clip_val:
                gradients = _with_first_lanes(
                    self.optimizer.clipped(dict(zip(real, gradients, strict=False)))
                )
        error, size = audit.distance(gradients[count:], list(real.values()))
        # Near a minimum the gradient is what is left after large terms cancel, and so is mostly rounding.
        self._largest_gradient = max(self._largest_gradient, size)
        return gradients, error / max(size, self._largest_gradient / 100, 1e-30), cause

    def _record(
        self,
        step: Step,
        key: Any,
        shared: dict[Path, Tensor],
        per_lane: dict[Path, Tensor],
        trained: list[int],
    ) -> None:
        self._traces += 1
        if self._traces > _MAX_TAPES + self._steps / 4:
            raise NotTheSameStep("it changes too often for a recording to pay")
        if len(self._programs) == _MAX_TAPES:
            self._programs.clear()
        shared, per_lane = (
            {path: leaf.clone() for path, leaf in part.items()} for part in (shared, per_lane)
        )
        with backstage(self.ranks.device):
            template = Twin(self.trainer, self.ranks, self.lanes[0])
            tape = trace(template, step, self.weights, trained, shared, per_lane, self.follower.set_in_step)
        self._programs[key] = _Program(tape, [*shared.values(), *per_lane.values()])

    def _run(self, program: _Program, step: Step, inputs: list[Tensor]) -> list[Tensor]:
        torch._foreach_copy_(program.inputs, inputs)
        if program.tape.is_random:
            with isolated(self.ranks.device, torch_only=True):
                TorchState.restore(step.moment.random)
                program.tape.run()
        else:
            program.tape.run()
        return program.tape.outputs

    def _restore(self, buffers: list[Tensor]) -> None:
        for buffer, saved in zip(self.buffers, buffers, strict=True):
            buffer.copy_(saved)

    def _optimize(self, gradients: list[Tensor], real: dict[int, Tensor], audited: bool) -> None:
        control = self.lanes[0]
        before = [p.detach().clone() for p in control.weights.parameters()] if audited else []
        # With the model's own gradient, the control's update must be the model's to the last digits.
        torch._foreach_copy_(gradients[len(real) :], list(real.values()))
        self.optimizer.step(dict(zip(real, gradients, strict=False)))
        self.accumulated = {}
        if audited and (
            mismatch := audit.step_mismatch(control, self.follower.weights, before, self.tolerance)
        ):
            raise UnsupportedSetupError(audit.DIFFERENT_STEP.format(mismatch))


def _with_first_lanes(gradients: list[Tensor]) -> list[Tensor]:
    return gradients + [gradient[0] for gradient in gradients]
