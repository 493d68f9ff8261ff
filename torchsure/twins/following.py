"""Keeping the twins in step with what happens to the model between its steps.

The control is an unperturbed twin that takes the model's weights after each step. If the two differ
before the next, something else changed the model: one of its own hooks, which the twins can run too,
or an outsider, which they cannot follow.
"""

from dataclasses import dataclass
from operator import is_
from typing import Any

import torch
from torch import Tensor

from torchsure.data.loading import TRANSFER_HOOKS
from torchsure.errors import UnsupportedSetupError
from torchsure.packages import overrides
from torchsure.twins import attributes
from torchsure.twins.attributes import AttributeWatch, Changes
from torchsure.twins.steps import ModelStep, Moment
from torchsure.twins.twin import Twin, Weights, backstage, settings_of

_BETWEEN_STEP_HOOKS = ("on_train_batch_end", "on_train_epoch_end", "on_train_epoch_start")

_CALLBACK_STEP_HOOKS = (
    "on_train_batch_start",
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_train_batch_end",
)
_HARMLESS_CALLBACKS = ("TQDMProgressBar", "RichProgressBar", "ModelCheckpoint", "LearningRateMonitor")

CHANGED_OUTSIDE_STEP = (
    "Something other than the optimiser and the module's training hooks changed {}, as pruning, weight "
    "averaging or a callback that edits weights would. The twins cannot follow that, so df would be wrong. "
    "Remove it, or move a constraint into the module's on_train_batch_end."
)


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
        self.can_be_disturbed = _can_be_disturbed(trainer)
        self._pending: list[_HookCall] = []
        self._watch = AttributeWatch(self.model)
        self._optimizers = list(trainer.optimizers)
        self._settings = [[_frozen(group) for group in opt.param_groups] for opt in self._optimizers]
        self._trained = [p.requires_grad for p in self.weights.parameters()]
        self._optimizer_states = self._states()

    def announce(self, hook: str, step: ModelStep | None = None) -> None:
        """Note a module hook that Lightning is about to call. Twins run it only if it proves to move weights,
        since most such hooks only log, print or save."""
        if hook in self._hooks:
            self._pending.append(_HookCall(hook, Moment.of(self.trainer), step))

    def step_changes(self) -> Changes:
        """What the model's step assigned, for the lanes that do not run its Python."""
        self._optimizer_states = self._states()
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
            raise UnsupportedSetupError(CHANGED_OUTSIDE_STEP.format(f"the parameter {error}")) from None
        pairs = enumerate(zip(model, control.weights.all(), strict=False))
        return [number for number, (a, b) in pairs if not _same(a, b, exact)]

    def check_structure(self) -> None:
        if [name for name, _ in self.model.named_parameters()] != self.weights.parameter_names:
            raise UnsupportedSetupError(CHANGED_OUTSIDE_STEP.format("which parameters the module has"))

    def check_optimizer_state(self) -> None:
        if self.trainer.optimizers != self._optimizers or not _identical(
            self._states(), self._optimizer_states
        ):
            raise UnsupportedSetupError(CHANGED_OUTSIDE_STEP.format("the optimiser or its state"))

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

    def _follow_scalar_buffer(self, number: int) -> None:
        """A one-value buffer that all twins agree on is a setting. Any other change is refused."""
        value = self.weights.all()[number]
        copies = [lane.weights.all()[number] for lane in self.lanes]
        is_buffer = number >= len(self.weights.parameter_names)
        if not (is_buffer and value.numel() == 1 and all(_same(copy, copies[0], True) for copy in copies)):
            raise UnsupportedSetupError(CHANGED_OUTSIDE_STEP.format(repr(self.weights.names[number])))
        for copy in copies:
            copy.copy_(value.reshape(copy.shape))


def _can_be_disturbed(trainer: Any) -> bool:
    """Whether any code that could change the model runs within an epoch, outside the step itself."""
    module = trainer.lightning_module
    if trainer.enable_validation or any(
        overrides(module, hook) for hook in ("on_train_batch_end", *TRANSFER_HOOKS)
    ):
        return True
    return any(
        getattr(getattr(callback, hook), "__qualname__", "") != f"Callback.{hook}"
        for callback in trainer.callbacks
        if not type(callback).__module__.startswith("torchsure.")
        and type(callback).__name__ not in _HARMLESS_CALLBACKS
        for hook in _CALLBACK_STEP_HOOKS
    )


def _may_matter(value: Any) -> bool:
    """An emptied list is an epoch's outputs being dropped."""
    return not (isinstance(value, list | dict) and not value)


def _frozen(group: dict[str, Any]) -> dict[str, Any]:
    """A group's settings as values that compare simply and do not change afterwards."""
    return {k: v.tolist() if isinstance(v, Tensor) else v for k, v in settings_of(group).items()}


def _identical(these: list[Any], those: list[Any]) -> bool:
    # Merely looking up a parameter's state adds an empty entry.
    return len(these) >= len(those) and all(map(is_, these, those))


def _same(a: Tensor, b: Tensor, exact: bool) -> bool:
    if a.is_sparse or torch.equal(a, b):
        return True
    rtol = 0.0 if exact else 1e-4
    return a.shape == b.shape and torch.allclose(a, b, rtol=rtol, atol=rtol / 100, equal_nan=True)
