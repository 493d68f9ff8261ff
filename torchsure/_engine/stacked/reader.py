"""Predicting a chunk with all lanes at once, by a tape that leaves out whatever their weights do not affect."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchsure._data.census import Chunk
from torchsure._engine.learner import Moment
from torchsure._engine.stacked.batching import hide_state, over_lanes
from torchsure._engine.stacked.tape import Recorder, Tape
from torchsure._engine.twins import Twins
from torchsure._step.calls import map_tensors, tensors_in


class StackedReader:
    """A frozen backbone's features are therefore computed once for the whole run."""

    def __init__(self, twins: Twins) -> None:
        self._twins = twins
        self._stacks: dict[str, Tensor] = {}
        self._tapes: dict[Chunk, tuple[Tape, list[Tensor]]] = {}

    def load(self, tensors: dict[str, Tensor]) -> None:
        """Take the weights to read. They are copied, because predicting may change them."""
        if tensors.keys() != self._stacks.keys():
            self._stacks, self._tapes = map_tensors(tensors, torch.clone), {}
        for name, tensor in tensors.items():
            self._stacks[name].copy_(tensor)

    def forget(self) -> None:
        self._tapes = {}

    def outputs(
        self, chunk: Chunk, targets: Tensor | None, moment: Moment, predict: Callable[[Any], Tensor]
    ) -> Tensor:
        """``targets`` are each lane's, if the network sees them. ``predict`` is called backstage, as lane 0."""
        twins, rows = self._twins, chunk.rows
        per_lane = {"targets": {} if targets is None else rows.layout.target_leaves(rows.leaves, targets)}
        if chunk in self._tapes:
            tape, inputs = self._tapes[chunk]
            for own, tensor in zip(inputs, tensors_in(per_lane), strict=True):
                own.copy_(tensor)
            tape.run()
            return tape.outputs[0]
        per_lane = map_tensors(per_lane, torch.clone)
        inputs = tensors_in(per_lane)
        twins.try_out(0, moment, self._stacks)
        hide_state(twins.learner.module, {})
        with Recorder() as recorder:
            shared = {
                p: v.clone()
                for p, v in rows.leaves.items()
                if isinstance(v, Tensor) and p not in rows.layout.held
            }
            outputs = over_lanes(
                twins, self._stacks, rows, shared, per_lane, lambda batch, *_: predict(batch)
            )
        variables = [*self._stacks.values(), *inputs]
        self._tapes[chunk] = Tape(recorder.operations, [outputs], variables, variables), inputs
        return outputs
