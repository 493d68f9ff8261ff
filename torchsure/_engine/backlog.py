"""Letting the model's steps wait. Small stacked steps run faster in a row, with their code still in the caches."""

import torch
from torch import Tensor

from torchsure._data import trees
from torchsure._engine.steps import Step
from torchsure._engine.twins import Twins

_MAX_STEPS = 32
_MAX_BYTES = 2**22


class Backlog:
    def __init__(self, twins: Twins) -> None:
        self._twins = twins
        self.steps: list[Step] = []
        self._room = 0
        self._after: dict[str, Tensor] = {}

    @property
    def is_full(self) -> bool:
        return len(self.steps) > self._room

    @property
    def model_after(self) -> dict[str, Tensor]:
        """The model's tensors as its latest step left them. Other code may have changed the real ones since."""
        return self._after or self._twins.model_tensors()

    def allow_waiting(self, example: Step | None) -> None:
        """For as many steps like this one as take little memory, or for none."""
        twins, self._room = self._twins, 0
        if example is not None and twins.learner.ranks.size == 1:
            held = [
                *twins.model_tensors().values(),
                *filter(torch.is_tensor, trees.flatten(example.batch).values()),
            ]
            self._room = min(_MAX_STEPS, _MAX_BYTES // sum(t.numel() * t.element_size() for t in held))
        self._after = (
            {name: tensor.clone() for name, tensor in twins.of_lane(0).items()} if self._room else {}
        )

    def add(self, step: Step, is_disturbed: bool) -> None:
        self.note_model()
        if self._room and is_disturbed:  # whatever runs next may zero the gradients in place
            step.gradients = {name: gradient.clone() for name, gradient in step.gradients.items()}
        self.steps.append(step)

    def note_model(self) -> None:
        if self._after:
            slots = self._twins.slots
            with torch.no_grad():
                torch._foreach_copy_(list(self._after.values()), [slots[name].tensor for name in self._after])

    def take_all(self) -> list[Step]:
        steps, self.steps = self.steps, []
        return steps
