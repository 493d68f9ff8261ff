"""Throwaway runs of the user's step on the model's weights, from which the engine learns how it is built."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchsure._data import trees
from torchsure._data.layout import HELD
from torchsure._data.trees import Leaves
from torchsure._engine.learner import Moment
from torchsure._engine.twins import Twins
from torchsure._isolation.places import Generator
from torchsure._isolation.randomness import RandomState, seeded
from torchsure._isolation.tensors import HeldTensor
from torchsure._step.predictor import Mode
from torchsure._step.trace import Trace

TRAINING = Mode(evaluates=False)


class Trials:
    """All of its methods must be called backstage."""

    def __init__(self, twins: Twins, moment: Moment, seed: int) -> None:
        self.twins, self.learner, self.moment = twins, twins.learner, moment
        self.random: RandomState = seeded(twins.device, seed)
        """The same draw at every trial and reading, for data that are augmented as they are read."""
        self.held: Leaves = {}
        self._generators: list[tuple[Generator, Any]] = []

    def look_around(self) -> None:
        """Note the tensors that the step could take from elsewhere than its batch."""
        known = {id(tensor) for tensor in self.held.values()}
        snapshot, names = self.twins.present, self.twins.state.names
        self._generators = [(place, was) for place, was in snapshot.items() if isinstance(place, Generator)]
        for place in snapshot:
            tensor = place.holder
            if type(place) is not HeldTensor or isinstance(tensor, nn.Parameter):
                continue
            if tensor.numel() > 1 and id(tensor) not in known:
                self.held[HELD, names.get(place, ""), f"_{len(self.held)}"] = tensor

    def enter(self, mode: Mode) -> None:
        """Start afresh from the model's weights and the fixed draw."""
        self.twins.try_out(0, self.moment)
        mode.set(self.learner.module)
        self.random.restore()

    def trace(
        self, batch: Any, mode: Mode, again: bool = False, context: Any = None, batch_idx: int | None = None
    ) -> Trace:
        """``again`` goes on from the last trial, and so with other random numbers."""
        if not again:
            self.enter(mode)
        batch = trees.cloned(batch)
        sources = {path: leaf for path, leaf in trees.flatten(batch).items() if isinstance(leaf, Tensor)}
        weights = [*self.twins.model_tensors().values(), *self.learner.module.parameters()]
        trace = Trace(sources | self.held, weights)
        with torch.compiler.set_stance("force_eager"), context or mode.context() or nullcontext():
            return trace.record(partial(self.step, batch_idx=batch_idx), batch)

    def step(self, batch: Any, batch_idx: int | None = None) -> Tensor | None:
        moment = self.moment if batch_idx is None else replace(self.moment, batch_idx=batch_idx)
        return self.learner.loss(batch, moment)

    def drew_outside_torch(self) -> bool:
        """Since the last ``enter``."""
        return self.random.others_have_moved() or any(not place.holds(was) for place, was in self._generators)

    def drew(self) -> bool:
        return self.random.torch_has_moved() or self.drew_outside_torch()
