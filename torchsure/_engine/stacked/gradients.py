"""All lanes' gradients for one step: replayed from a recording or, where no two steps are alike, run afresh."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchsure._data.trees import Leaves
from torchsure._engine.stacked.batching import hide_state, over_lanes
from torchsure._engine.stacked.tape import Recorder, Tape
from torchsure._engine.steps import Curriculum, Step
from torchsure._engine.twins import Lane, Twins
from torchsure._isolation.randomness import TorchState
from torchsure._isolation.state import Changes
from torchsure._step.calls import map_tensors, tensors_in

_MAX_TAPES = 16
_FREE_RECORDINGS = 4  # beyond these, one step in sixteen may be recorded


@dataclass
class _Program:
    tape: Tape
    inputs: list[Tensor]
    controls: list[Tensor]


class StackedGradients:
    def __init__(self, twins: Twins, curriculum: Curriculum, buffers: list[Tensor]) -> None:
        """``buffers`` are the stacks that a step may change."""
        self._twins, self._curriculum, self._buffers = twins, curriculum, buffers
        self._programs: dict[Any, _Program] = {}
        self._assigned: Changes = {}
        self._calls = self._recordings = 0

    def forget(self) -> None:
        """A tape freezes Python's choices, such as a loss weight that depends on the epoch."""
        self._programs.clear()

    def __call__(self, step: Step) -> tuple[list[Tensor], list[Tensor]]:
        """The counterparts of the step's own gradients, and the first lane of each."""
        rows, tasks, layout = step.rows, step.tasks, step.rows.layout
        self._assigned |= step.assigned
        self._calls += 1
        per_lane: dict[str, Any] = {"targets": layout.target_leaves(rows.leaves, tasks.targets)}
        if tasks.held_out is not None:
            per_lane |= {"masks": layout.split(rows.leaves, tasks.held_out), "scale": tasks.scale}
        shared = {
            p: v for p, v in rows.leaves.items() if isinstance(v, Tensor) and p not in per_lane["targets"]
        }
        inputs = tensors_in(shared, per_lane)
        key = (step.moment.accumulate, *step.gradients, *[tensor.shape for tensor in inputs])
        if key not in self._programs:
            shared, per_lane = map_tensors((shared, per_lane), torch.clone)
            # Batches of graphs all differ in size, and a recording that is used once only costs time.
            if self._recordings >= _FREE_RECORDINGS + self._calls / 16:
                gradients = self._run(step, shared, per_lane, None)
                return gradients, [gradient[0] for gradient in gradients]
            if len(self._programs) == _MAX_TAPES:
                self._programs.clear()
            self._programs[key] = self._record(step, shared, per_lane)
        program = self._programs[key]
        torch._foreach_copy_(program.inputs, inputs)
        self._replay(program.tape, step)
        return program.tape.outputs, program.controls

    def _replay(self, tape: Tape, step: Step) -> None:
        if not tape.is_random:
            tape.run()
            return
        present = TorchState(self._twins.device)
        try:
            step.random.restore_torch()
            tape.run()
        finally:
            present.restore_torch()

    def _record(self, step: Step, shared: Leaves, per_lane: dict[str, Any]) -> _Program:
        self._recordings += 1
        recorder, saved = Recorder(), [buffer.clone() for buffer in self._buffers]
        gradients = self._run(step, shared, per_lane, recorder)
        for buffer, value in zip(self._buffers, saved, strict=True):
            buffer.copy_(value)
        inputs = tensors_in(shared, per_lane)
        tape = Tape(recorder.operations, gradients, [*inputs, *self._buffers])
        return _Program(tape, inputs, [output[0] for output in tape.outputs])

    def _run(
        self, step: Step, shared: Leaves, per_lane: dict[str, Any], recorder: Recorder | None
    ) -> list[Tensor]:
        twins, learner = self._twins, self._twins.learner
        weights = [twins.slots[name].tensor for name in step.gradients]

        def loss(batch: Any, leaves: Leaves, own: dict[str, Any]) -> Any:
            if "masks" not in own:
                return learner.loss(batch, step.moment)
            with self._curriculum.hold_out(leaves, own["masks"], own["scale"], weights) as hold_out:
                result = learner.loss(batch, step.moment)
            if not hold_out.has_met:
                raise RuntimeError("the held-out targets could not be followed to the loss")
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
            with torch.enable_grad(), recorder or nullcontext():
                losses = over_lanes(twins, stacks, step.rows, shared, per_lane, loss)
                gradients = torch.autograd.grad(
                    losses.reshape(seed.shape), trained, seed, materialize_grads=True
                )
                outputs = [*map(recorder.contiguous if recorder else Tensor.contiguous, gradients)]
            if recorder and step.random.others_have_moved():
                raise RuntimeError("it draws from Python's or NumPy's random stream")
        return outputs
