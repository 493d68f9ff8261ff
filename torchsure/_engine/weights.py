"""Naming a model's parameters and buffers, and telling which of them training can change."""

from dataclasses import dataclass
from operator import is_
from types import CellType
from typing import Any

import torch
from torch import Tensor, nn

from torchsure._engine.learner import Learner
from torchsure.errors import changed_outside_step


@dataclass(frozen=True)
class Slot:
    """Where a tensor is kept: a dict, or a closure's cell. A step may put a new one there."""

    store: Any
    key: str

    @property
    def tensor(self) -> Tensor:
        return self.store.cell_contents if isinstance(self.store, CellType) else self.store[self.key]


def all_slots(learner: Learner) -> dict[str, Slot]:
    """Every dense parameter and buffer, and any tensor outside the module that an optimiser trains."""
    slots, seen = {}, set()
    for kind in ("_parameters", "_buffers"):
        for prefix, part in learner.module.named_modules():
            for key, tensor in (store := vars(part)[kind]).items():
                if tensor is not None and tensor.layout == torch.strided and id(tensor) not in seen:
                    seen.add(id(tensor))
                    slots[f"{prefix}.{key}".lstrip(".")] = Slot(store, key)
    for number, tensor in enumerate(optimized(learner)):
        if id(tensor) not in seen:
            slots[f"optimized[{number}]"] = Slot({"tensor": tensor}, "tensor")
    return slots


def optimized(learner: Learner) -> list[Tensor]:
    return [
        p for optimizer in learner.optimizers for group in optimizer.param_groups for p in group["params"]
    ]


def trained_slots(learner: Learner) -> dict[str, Slot]:
    """The tensors that are sure to differ between twins. Others become a twin's own once they are seen to change."""
    trained = {id(parameter) for parameter in optimized(learner) if parameter.requires_grad}
    # Batch norm changes its statistics without moving their version counters.
    normalising = (
        part for part in learner.module.modules() if part.training and hasattr(part, "running_mean")
    )
    trained |= {id(buffer) for part in normalising for buffer in part.buffers(recurse=False)}
    return {name: slot for name, slot in all_slots(learner).items() if id(slot.tensor) in trained}


def has_lazy_weights(module: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers())))


class OptimizerWatch:
    """Sees what is done to the model's optimisers between steps."""

    def __init__(self, learner: Learner) -> None:
        self._learner, self._optimizers = learner, list(learner.optimizers)
        self._plan = self._current_plan()
        self.note_state()

    def note_state(self) -> None:
        self._states = self._current_states()
        self._tensors = [
            (state, key, value, value._version)
            for state in self._states
            for key, value in state.items()
            if isinstance(value, Tensor)
        ]

    def check_state(self, may_be_edited: bool = False) -> None:
        """``may_be_edited`` says that the twins run the hooks too, and so repeat what those do to its tensors."""
        states = self._current_states()
        # Merely looking up a parameter's state adds an empty entry.
        kept = len(states) >= len(self._states) and all(map(is_, states, self._states))
        kept &= may_be_edited or all(
            state.get(key) is tensor and tensor._version == version
            for state, key, tensor, version in self._tensors
        )
        if self._learner.optimizers != self._optimizers or not kept:
            raise changed_outside_step("the optimiser or its state")

    def plan_has_changed(self) -> bool:
        """Whether parameters were frozen, thawed or given to an optimiser, as fine-tuning does."""
        return self._current_plan() != self._plan

    def note_plan(self) -> bool:
        changed, self._plan = self.plan_has_changed(), self._current_plan()
        return changed

    def settings(self) -> list[dict[str, Any]]:
        """The first optimiser's groups, as values that do not change afterwards."""
        return [
            {
                key: value.item() if isinstance(value, Tensor) else value
                for key, value in group.items()
                if key != "params"
            }
            for group in self._optimizers[0].param_groups
        ]

    def _current_states(self) -> list[dict[str, Any]]:
        return [
            state
            for optimizer in self._optimizers
            for state in optimizer.state.values()
            if isinstance(state, dict)
        ]

    def _current_plan(self) -> list[list[bool]]:
        return [
            [p.requires_grad for p in group["params"]]
            for own in self._optimizers
            for group in own.param_groups
        ]
