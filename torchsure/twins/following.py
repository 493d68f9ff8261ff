"""Keeping the twins in step with what happens to the model between its steps.

The control is an unperturbed twin that takes the model's weights after each step. If the two differ
before the next, something else changed the model: one of its own hooks, which the twins can run too,
or an outsider, which they cannot follow.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchsure.errors import UnsupportedSetupError, changed_outside_step
from torchsure.packages import overrides
from torchsure.twins import attributes, outsiders
from torchsure.twins.attributes import AttributeWatch, Changes
from torchsure.twins.steps import ModelStep, Moment
from torchsure.twins.twin import Twin, Weights, backstage

_BETWEEN_STEP_HOOKS = ("on_train_batch_end", "on_train_epoch_end", "on_train_epoch_start")


@dataclass
class _HookCall:
    name: str
    moment: Moment
    step: ModelStep | None


class Follower:
    """``lanes`` is the control, then the twins."""

    def __init__(self, trainer: Any, lanes: list[Twin]) -> None:
        self.trainer, self.lanes = trainer, lanes
        self.model = trainer.lightning_module
        self.weights = Weights(self.model)
        self.hooks_move_weights = False
        self.unfollowed_changes = 0
        """How often a tensor or an object was replaced between steps. That is harmless only if nothing uses it."""
        self.set_in_step: Changes = {}
        self._hooks = [name for name in _BETWEEN_STEP_HOOKS if overrides(self.model, name)]
        self.can_be_disturbed = outsiders.run_between_steps(trainer)
        self._pending: list[_HookCall] = []
        self._watch = AttributeWatch(self.model)

    def announce(self, hook: str, step: ModelStep | None = None) -> None:
        """Note a module hook that Lightning is about to call.

        Twins run it only if it proves to move weights, since most such hooks only log, print or save.
        """
        if hook in self._hooks:
            self._pending.append(_HookCall(hook, Moment.of(self.trainer), step))

    def step_changes(self) -> Changes:
        """What the model's step assigned, for the lanes that do not run its Python."""
        found = self._watch.changes().items()
        changes = {
            key: value for key, value in found if attributes.is_setting(value) or isinstance(value, Tensor)
        }
        self.set_in_step |= changes
        return changes

    def settle(self) -> bool:
        """Bring the twins up to date with the model. Returns whether they ran hooks."""
        changed = self.changed_weights()
        replayed = bool(self._pending) and (self.hooks_move_weights or bool(changed))
        if replayed:
            self.replay()
            self.hooks_move_weights = True
            changed = self.changed_weights(exact=False)
        self._pending.clear()
        for number in changed:
            self._follow_scalar_buffer(number)
        if changes := self._watch.changes():
            settings = {key: value for key, value in changes.items() if attributes.is_setting(value)}
            for lane in self.lanes:
                attributes.assign(lane.namespaces, settings)
            self.set_in_step |= {key: settings[key] for key in settings.keys() & self.set_in_step.keys()}
            self.unfollowed_changes += any(
                _may_matter(changes[key]) for key in changes.keys() - settings.keys()
            )
        return replayed

    def replay(self) -> None:
        with backstage(self.lanes[0].ranks.device):
            for call in self._pending:
                for number, lane in enumerate(self.lanes):
                    step = call.step
                    arguments = () if step is None else (lane.output, step.batch_for(number), step.batch_idx)
                    lane.go_to(call.moment)
                    try:
                        getattr(lane.module, call.name)(*arguments)
                    except Exception as error:
                        if lane.alive:
                            raise UnsupportedSetupError(
                                f"The weights changed between steps, and {call.name} failed on a twin ({error!r}). "
                                "Keep weight constraints in a hook that does nothing else."
                            ) from error
        self._pending.clear()

    def changed_weights(self, exact: bool = True) -> list[int]:
        """The numbers of the tensors in which the model differs from the control."""
        control = self.lanes[0]
        try:
            # DDP overwrites the other ranks' buffers whenever it likes.
            model = self.weights.parameters() if control.ranks.rank else self.weights.all()
        except KeyError as error:
            raise changed_outside_step(f"the parameter {error}") from None
        pairs = enumerate(zip(model, control.weights.all(), strict=False))
        return [number for number, (a, b) in pairs if not _same(a, b, exact)]

    def check_structure(self) -> None:
        if [name for name, _ in self.model.named_parameters()] != self.weights.parameter_names:
            raise changed_outside_step("which parameters the module has")

    def _follow_scalar_buffer(self, number: int) -> None:
        """A one-value buffer that all twins agree on is a setting. Any other change is refused."""
        value = self.weights.all()[number]
        copies = [lane.weights.all()[number] for lane in self.lanes]
        is_buffer = number >= len(self.weights.parameter_names)
        if not (is_buffer and value.numel() == 1 and all(_same(copy, copies[0], True) for copy in copies)):
            raise changed_outside_step(repr(self.weights.names[number]))
        for copy in copies:
            copy.copy_(value.reshape(copy.shape))


def _may_matter(value: Any) -> bool:
    """An emptied list is an epoch's outputs being dropped."""
    return not (isinstance(value, list | dict) and not value)


def _same(a: Tensor, b: Tensor, exact: bool) -> bool:
    if a.is_sparse or torch.equal(a, b):
        return True
    rtol = 0.0 if exact else 1e-4
    return a.shape == b.shape and torch.allclose(a, b, rtol=rtol, atol=rtol / 100, equal_nan=True)
