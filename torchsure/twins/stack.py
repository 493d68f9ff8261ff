"""The vectorised path: all lanes' weights stacked, stepped by one tape and one optimiser.

Each twin's tensors become views of the stack, so everything but the step itself is the same on both
paths. Lane 0 is the control. Its gradient must match the model's at every step before any twin moves,
which is what makes a recorded step safe.
"""

import inspect
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchsure.data.trees import Path
from torchsure.errors import UnsupportedSetupError
from torchsure.randomness import isolated
from torchsure.twins import audit
from torchsure.twins.following import Follower
from torchsure.twins.tape import Tape
from torchsure.twins.tracing import trace
from torchsure.twins.twin import Step, Twin, backstage, settings_of

_FUSED = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)
_COUNTERS = ("step", "mu_product", "eta", "mu")  # optimiser state that is the same in every lane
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
        columns = list(zip(*(lane.weights.all() for lane in self.lanes), strict=True))
        self.weights = [torch.stack(column).detach() for column in columns]
        self.buffers = self.weights[len(follower.weights.parameter_names) :]
        self.bind()
        self.optimizer = self._stacked_optimizer(columns)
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

    def share_state(self) -> None:
        """Let each lane's own optimiser see its part of the stacked state."""
        reference = self.trainer.optimizers[0].state
        columns = zip(
            self.follower.weights.parameters(),
            *(lane.weights.parameters() for lane in self.lanes),
            strict=True,
        )
        for stacked, (real, *parameters) in zip(self.weights, columns, strict=False):
            if state := self.optimizer.state.get(stacked):
                parts = {
                    key: value.unbind()
                    if key not in _COUNTERS
                    else value.to(reference[real][key]).repeat(len(self.lanes)).unbind()
                    for key, value in state.items()
                }
                for number, (lane, parameter) in enumerate(zip(self.lanes, parameters, strict=True)):
                    lane.optimizers[0].state[parameter] = {key: part[number] for key, part in parts.items()}

    def release(self) -> None:
        """Hand weights, gradients and optimiser state back to the lanes."""
        self.share_state()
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
                gradients = _with_first_lanes(self._clipped(gradients[:count], list(real)))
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
                step.moment.random.torch.restore()
                program.tape.run()
        else:
            program.tape.run()
        return program.tape.outputs

    def _restore(self, buffers: list[Tensor]) -> None:
        for buffer, saved in zip(self.buffers, buffers, strict=True):
            buffer.copy_(saved)

    def _clipped(self, gradients: list[Tensor], numbers: list[int]) -> list[Tensor]:
        """Lightning's clipping, for each lane by itself."""
        limit = self.trainer.gradient_clip_val
        optimized = {id(p) for group in self.optimizer.param_groups for p in group["params"]}
        inside = [id(self.weights[number]) in optimized for number in numbers]
        pairs = list(zip(gradients, inside, strict=True))
        if self.trainer.gradient_clip_algorithm == "value":
            return [g.clamp(-limit, limit) if clip else g for g, clip in pairs]
        norms = torch.stack([g.reshape(len(g), -1).norm(dim=1) for g, clip in pairs if clip]).norm(dim=0)
        factor = (limit / (norms + 1e-6)).clamp(max=1)
        return [g * factor.view(-1, *[1] * (g.ndim - 1)) if clip else g for g, clip in pairs]

    def _optimize(self, gradients: list[Tensor], real: dict[int, Tensor], audited: bool) -> None:
        control = self.lanes[0]
        before = [p.detach().clone() for p in control.weights.parameters()] if audited else []
        # With the model's own gradient, the control's update must be the model's to the last digits.
        torch._foreach_copy_(gradients[len(real) :], list(real.values()))
        for number, gradient in zip(real, gradients, strict=False):
            self.weights[number].grad = gradient
        for source, group in zip(
            control.optimizers[0].param_groups, self.optimizer.param_groups, strict=True
        ):
            group.update(settings_of(source), **self._implementation)
        self.optimizer.step()
        for number in real:
            self.weights[number].grad = None
        self.accumulated = {}
        if audited and (
            mismatch := audit.step_mismatch(control, self.follower.weights, before, self.tolerance)
        ):
            raise UnsupportedSetupError(audit.DIFFERENT_STEP.format(mismatch))

    def _stacked_optimizer(self, columns: list[tuple[Tensor, ...]]) -> torch.optim.Optimizer:
        sources = [lane.optimizers[0] for lane in self.lanes]
        kind = type(sources[0])
        fused = kind in _FUSED and all(
            weight.is_floating_point() for weight in self.weights if weight.requires_grad
        )
        self._implementation = {"fused": True, "foreach": False} if fused else {}
        stacked = {column[0]: weight for column, weight in zip(columns, self.weights, strict=True)}
        groups = [g | {"params": [stacked[p] for p in g["params"]]} for g in sources[0].param_groups]
        groups = [{k: v for k, v in group.items() if k != "param_names"} for group in groups]
        accepted = inspect.signature(kind).parameters
        optimizer = kind(
            groups, **{key: value for key, value in sources[0].defaults.items() if key in accepted}
        )
        for column, weight in zip(columns, self.weights, strict=True):
            states = [source.state.get(p, {}) for source, p in zip(sources, column, strict=True)]
            for key, value in states[0].items():
                if key in _COUNTERS:
                    optimizer.state[weight][key] = value.to(
                        weight.device if fused else value.device, copy=True
                    )
                else:
                    optimizer.state[weight][key] = torch.stack([state[key] for state in states])
        for lane in self.lanes:
            lane.module.zero_grad()
        return optimizer


def _with_first_lanes(gradients: list[Tensor]) -> list[Tensor]:
    return gradients + [gradient[0] for gradient in gradients]
