"""The vectorised path: all lanes' weights stacked, stepped by one tape and one optimiser.

Lane 0 is the control. Its gradient must match the model's at every step before any twin moves, which is what
makes a recorded step safe.
"""

import math
import textwrap
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchsure._data.trees import Leaves
from torchsure._engine import audit
from torchsure._engine.stacked.batching import hide_state, over_lanes
from torchsure._engine.stacked.optimizer import StackedOptimizer
from torchsure._engine.stacked.tape import Recorder, Tape
from torchsure._engine.steps import Curriculum, Step
from torchsure._engine.twins import Lane, Twins
from torchsure._isolation.places import Generator
from torchsure._isolation.randomness import TorchState
from torchsure._isolation.state import Changes
from torchsure._step.calls import map_tensors, tensors_in

_MAX_TAPES = 16
_MAX_ROUNDING = 0.05  # rounding can tip one ReLU, which moves a small network's gradient by this much


class NotTheSameStep(Exception):
    """The twins have not moved, and must take this step in turn."""


@dataclass
class _Program:
    tape: Tape
    inputs: list[Tensor]
    controls: list[Tensor]
    """The first lane of each gradient."""


class Stack:
    def __init__(self, twins: Twins, curriculum: Curriculum) -> None:
        """The control must have the model's optimiser state."""
        self._twins, self._curriculum, self._learner = twins, curriculum, twins.learner
        self._tolerance = audit.tolerance(self._learner)
        self.optimizer = StackedOptimizer(twins)
        self._buffers = [name for name, tensor in twins.model_tensors().items() if not tensor.requires_grad]
        self._accumulated: dict[str, Tensor] = {}
        self._assigned: Changes = {}
        self._programs: dict[Any, _Program] = {}
        self._steps = self._recordings = 0
        self._largest_gradient = 0.0
        self._cause = ""
        for lane in twins.lanes:
            lane.gradients = {}

    def release(self) -> None:
        """Hand gradients and optimiser state back to the lanes."""
        self.optimizer.release()
        for number, lane in enumerate(self._twins.lanes):
            lane.gradients = {name: gradient[number].clone() for name, gradient in self._accumulated.items()}

    @torch.no_grad()
    def take(self, step: Step, model_after: dict[str, Tensor] | None) -> None:
        """``model_after`` is the model's tensors as this step left them, where those are known."""
        twins = self._twins
        if any(isinstance(place, Generator) for place, _ in step.assigned):
            raise NotTheSameStep("the step draws from a generator of its own")
        if not step.gradients:
            if step.moment.accumulate > 1 or self._buffers:
                raise NotTheSameStep("the step skips some batches")
            return
        self._assigned |= step.assigned
        self._steps += 1
        buffers = [twins.tensors[name] for name in self._buffers]
        saved = [buffer.clone() for buffer in buffers]
        # Where a callback can reach the gradients, a small difference may be its edit and not rounding.
        is_exposed = step.audited and self._learner.is_disturbed_within_steps()
        for limit in (self._tolerance, 10 * self._tolerance if is_exposed else _MAX_ROUNDING):
            gradients, controls, error = self._attempt(step, saved, model_after)
            if error <= limit:
                break
            # A tape freezes Python's choices, such as a loss weight that depends on the epoch.
            self._programs.clear()
            self._restore_buffers(saved)
        else:
            raise NotTheSameStep(self._cause)
        if not step.optimizes:
            self._accumulated = {name: gradient.clone() for name, gradient in gradients.items()}
            return
        before = {name: tensor.clone() for name, tensor in twins.of_lane(0).items()} if step.audited else {}
        # With the model's own gradient, the control's update must be the model's to the last digits.
        torch._foreach_copy_(controls, list(step.gradients.values()))
        self.optimizer.step(gradients, step.settings)
        self._accumulated = {}
        if step.audited:
            audit.check_same_step(twins, {}, before)

    def _attempt(
        self, step: Step, saved: list[Tensor], model_after: dict[str, Tensor] | None
    ) -> tuple[dict[str, Tensor], list[Tensor], float]:
        """The stacked gradients, their first lanes, and how far those are from the model's."""
        twins, real, ranks = self._twins, step.gradients, self._learner.ranks
        self._cause = "stacked, the step gives another gradient, as with other dropout masks or Python state"
        try:
            program = self._run(step, saved)
            gradients, controls = dict(zip(real, program.tape.outputs, strict=True)), program.controls
            if model_after is not None and self._buffers and not ranks.rank:
                own, model = (
                    [tensors[n] for n in self._buffers] for tensors in (twins.of_lane(0), model_after)
                )
                if not audit.agree(own, model, 10 * self._tolerance):
                    raise NotTheSameStep("it sets a buffer in a way that cannot be stacked")
        except Exception as error:
            self._cause = f"the step cannot be vectorised: {textwrap.shorten(str(error), 160)}"
            # NaN tells the other ranks too, through the average that they are waiting for.
            gradients = {name: torch.full_like(twins.tensors[name], math.nan) for name in real}
            controls = []
        if self._accumulated:
            gradients = {
                name: gradient + self._accumulated.get(name, 0) for name, gradient in gradients.items()
            }
        if step.optimizes:
            ranks.average_(list(gradients.values()))
            gradients = self._clipped(gradients)
        if not controls or self._accumulated or self._learner.clipping is not None:
            controls = [gradient[0] for gradient in gradients.values()]
        difference, size = audit.distance(controls, list(real.values()))
        # Near a minimum the gradient is what is left after large terms cancel, and so is mostly rounding.
        self._largest_gradient = max(self._largest_gradient, size)
        return gradients, controls, difference / max(size, self._largest_gradient / 100, 1e-30)

    def _clipped(self, gradients: dict[str, Tensor]) -> dict[str, Tensor]:
        """Each lane's by itself."""
        if (clipping := self._learner.clipping) is None:
            return gradients
        if not clipping.by_norm:
            return {
                name: gradient.clamp(-clipping.limit, clipping.limit) for name, gradient in gradients.items()
            }
        norms = torch.stack([g.reshape(len(g), -1).norm(dim=1) for g in gradients.values()]).norm(dim=0)
        factor = (clipping.limit / (norms + 1e-6)).clamp(max=1)
        return {name: g * factor.view(-1, *[1] * (g.ndim - 1)) for name, g in gradients.items()}

    def _run(self, step: Step, saved: list[Tensor]) -> _Program:
        rows, tasks = step.rows, step.tasks
        layout = rows.layout
        per_lane: dict[str, Any] = {"targets": layout.target_leaves(rows.leaves, tasks.targets)}
        if tasks.held_out is not None:
            per_lane |= {"masks": layout.split(rows.leaves, tasks.held_out), "scale": tasks.scale}
        shared = {
            p: v for p, v in rows.leaves.items() if isinstance(v, Tensor) and p not in per_lane["targets"]
        }
        inputs = tensors_in(shared, per_lane)
        key = (step.moment.accumulate, *step.gradients, *[tensor.shape for tensor in inputs])
        if key not in self._programs:
            self._programs[key] = self._record(step, *map_tensors((shared, per_lane), torch.clone))
            self._restore_buffers(saved)
        program = self._programs[key]
        torch._foreach_copy_(program.inputs, inputs)
        present = TorchState(self._twins.device) if program.tape.is_random else None
        try:
            if present is not None:
                step.random.restore_torch()
            program.tape.run()
        finally:
            if present is not None:
                present.restore_torch()
        return program

    def _record(self, step: Step, shared: Leaves, per_lane: dict[str, Any]) -> _Program:
        twins, learner = self._twins, self._learner
        self._recordings += 1
        if self._recordings > _MAX_TAPES + self._steps / 4:
            raise NotTheSameStep("it changes too often for a recording to pay")
        if len(self._programs) == _MAX_TAPES:
            self._programs.clear()

        model = twins.model_tensors()
        weights = [model[name] for name in step.gradients]

        def loss(batch: Any, leaves: Leaves, own: dict[str, Any]) -> Any:
            if "masks" not in own:
                return learner.loss(batch, step.moment)
            with self._curriculum.hold_out(leaves, own["masks"], own["scale"], weights) as hold_out:
                result = learner.loss(batch, step.moment)
            if not hold_out.has_met:
                raise NotTheSameStep("the held-out targets could not be followed to the loss")
            return result

        stacks = {
            name: stack.detach().requires_grad_(name in step.gradients)
            for name, stack in twins.tensors.items()
        }
        trained = [stacks[name] for name in step.gradients]
        # Made beforehand, so that the loss itself, which no gradient needs, drops off the tape.
        seed = trained[0].new_full(trained[0].shape[:1], 1 / step.moment.accumulate)
        with twins.backstage():
            twins.enter(Lane([{}]), map_tensors(twins.of_lane(0), torch.clone), step.moment, step.state)
            hide_state(learner.module, self._assigned)
            step.random.restore()
            with torch.enable_grad(), Recorder() as recorder:
                losses = over_lanes(twins, stacks, step.rows, shared, per_lane, loss)
                gradients = torch.autograd.grad(
                    losses.reshape(seed.shape), trained, seed, materialize_grads=True
                )
                outputs = [recorder.contiguous(gradient) for gradient in gradients]
            if step.random.others_have_moved():
                raise NotTheSameStep("it draws from Python's or NumPy's random stream")
        inputs = tensors_in(shared, per_lane)
        state = [*inputs, *(twins.tensors[name] for name in self._buffers)]
        tape = Tape(recorder.operations, outputs, state)
        return _Program(tape, inputs, [output[0] for output in tape.outputs])

    def _restore_buffers(self, saved: list[Tensor]) -> None:
        for name, value in zip(self._buffers, saved, strict=True):
            self._twins.tensors[name].copy_(value)
