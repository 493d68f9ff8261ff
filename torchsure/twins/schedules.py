"""Passing on to the twins what schedulers and fine-tuning do to the model's optimisers."""

from operator import is_
from typing import Any

from torch import Tensor

from torchsure.errors import changed_outside_step
from torchsure.twins.twin import Twin, Weights, settings_of


class Schedules:
    def __init__(self, trainer: Any, weights: Weights, lanes: list[Twin]) -> None:
        self.trainer, self.weights, self.lanes = trainer, weights, lanes
        self._optimizers = list(trainer.optimizers)
        self._settings = [[_frozen(group) for group in opt.param_groups] for opt in self._optimizers]
        self._trained = [p.requires_grad for p in self.weights.parameters()]
        self._optimizer_states = self._states()

    def note_step(self) -> None:
        self._optimizer_states = self._states()

    def check_optimizer_state(self) -> None:
        if self.trainer.optimizers != self._optimizers or not _identical(
            self._states(), self._optimizer_states
        ):
            raise changed_outside_step("the optimiser or its state")

    def training_plan_changed(self) -> bool:
        """Whether parameters were frozen, thawed or given to an optimiser, as fine-tuning does."""
        return [p.requires_grad for p in self.weights.parameters()] != self._trained or any(
            len(opt.param_groups) != len(seen)
            for opt, seen in zip(self._optimizers, self._settings, strict=True)
        )

    def follow_training_plan(self) -> None:
        parameters = self.weights.parameters()
        self._trained = [p.requires_grad for p in parameters]
        for lane in self.lanes:
            own = dict(zip(parameters, lane.weights.parameters(), strict=True))
            for original, parameter in own.items():
                parameter.requires_grad_(original.requires_grad)
            for source, optimizer in zip(self._optimizers, lane.optimizers, strict=True):
                for group in source.param_groups[len(optimizer.param_groups) :]:
                    optimizer.add_param_group(_frozen(group) | {"params": [own[p] for p in group["params"]]})
        for optimizer, seen in zip(self._optimizers, self._settings, strict=True):
            seen += [_frozen(group) for group in optimizer.param_groups[len(seen) :]]

    def settings_changed(self) -> bool:
        return [[_frozen(group) for group in opt.param_groups] for opt in self._optimizers] != self._settings

    def follow_settings(self) -> None:
        """Pass on new learning rates and the like, but not what an adaptive optimiser keeps in its groups."""
        for index, (optimizer, seen) in enumerate(zip(self._optimizers, self._settings, strict=True)):
            for number, group in enumerate(optimizer.param_groups):
                before, now = seen[number], _frozen(group)
                for lane in self.lanes:
                    own = lane.optimizers[index].param_groups[number]
                    current = _frozen(own)
                    own.update({k: v for k, v in now.items() if k == "lr" or current.get(k) == before.get(k)})
                seen[number] = now

    def _states(self) -> list[Any]:
        return [state for optimizer in self._optimizers for state in optimizer.state.values()]


def _frozen(group: dict[str, Any]) -> dict[str, Any]:
    """A group's settings as values that compare simply and do not change afterwards."""
    return {k: v.tolist() if isinstance(v, Tensor) else v for k, v in settings_of(group).items()}


def _identical(these: list[Any], those: list[Any]) -> bool:
    # Merely looking up a parameter's state adds an empty entry.
    return len(these) >= len(those) and all(map(is_, these, those))
