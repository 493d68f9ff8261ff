"""Catching the initial weights of lazy layers, which come into being during the first step."""

from typing import Any

from torch import Tensor, nn

from torchsure._engine.learner import Learner
from torchsure._engine.weights import has_lazy_weights
from torchsure._isolation.randomness import RandomState
from torchsure.errors import UnsupportedSetupError


class LazyStart:
    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self._values: dict[int, Tensor] = {}
        self.random = RandomState(learner.ranks.device)
        """The streams once the last layer has drawn its weights, which is as near as twins can come."""
        self._handles = []
        for part in learner.module.modules():
            if any(map(nn.parameter.is_lazy, _own_tensors(part))):
                self._handles.append(part.register_forward_pre_hook(self._note))
            else:
                self._note(part)

    def initial_values(self) -> dict[int, Tensor]:
        """By the id of each tensor. Call it after the first step."""
        for handle in self._handles:
            handle.remove()
        if has_lazy_weights(self._learner.module):
            raise UnsupportedSetupError(
                "A lazy layer still has no weights after the first step. Remove it if it is unused, or run "
                "it once before training."
            )
        return self._values

    def _note(self, part: nn.Module, *_: Any) -> None:
        if new := [tensor for tensor in _own_tensors(part) if id(tensor) not in self._values]:
            self._values |= {id(tensor): tensor.detach().clone() for tensor in new}
            self.random = RandomState(self._learner.ranks.device)


def _own_tensors(part: nn.Module) -> list[Tensor]:
    return [*part.parameters(recurse=False), *part.buffers(recurse=False)]
