"""Keeping the twins in step with what happens to the model between its steps.

Twins share the model's Python state, so most changes reach them by themselves. What is left is a change that
depends on the weights. If one of the module's own hooks made it, the twins run that hook too. If anything
else did, they cannot follow.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torchsure._engine import audit
from torchsure._engine.learner import Moment
from torchsure._engine.steps import Curriculum, Step
from torchsure._engine.survey import Survey
from torchsure._engine.target_watch import TargetWatch
from torchsure._engine.trials import TRAINING
from torchsure._engine.twins import Twins
from torchsure._engine.weights import Slot, all_slots, trained_slots
from torchsure._isolation.places import MISSING, Namespace
from torchsure._isolation.randomness import RandomState
from torchsure._isolation.state import Changes, Snapshot, differences
from torchsure._isolation.tensors import HeldTensor
from torchsure.errors import UnsupportedSetupError, changed_outside_step


@dataclass
class HookCall:
    """A call that the loop is about to make on the module. ``run`` takes a lane's latest output and batch."""

    name: str
    run: Callable[[Any, Any], Any]
    moment: Moment
    random: RandomState
    state: Snapshot
    step: Step | None


class Follower:
    def __init__(self, twins: Twins) -> None:
        self._twins, self._learner = twins, twins.learner
        self.pending: list[HookCall] = []
        self.hooks_move_weights = False
        """Most hooks only log, print or save, so twins run none until one has been seen to matter."""
        self.last_seen = twins.state.capture()
        self._unused: set[Any] = set()
        self.survey_weights()

    def survey_weights(self) -> None:
        """Note the weights that twins share. Those that have been thawed or given to an optimiser become their own."""
        twins = self._twins
        self._shared = {
            name: slot for name, slot in all_slots(self._learner).items() if name not in twins.slots
        }
        self._unused.clear()
        trained = trained_slots(self._learner)
        if thawed := {name: (slot, slot.tensor) for name, slot in trained.items() if name not in twins.slots}:
            self._adopt(thawed)

    def adopt_changed(self, changes: Changes, before: Snapshot) -> bool:
        """Give each twin its own copy, as it was ``before``, of every shared weight among the changes."""
        if not any(
            isinstance(place, HeldTensor) or isinstance(value, Tensor)
            for (place, _), value in changes.items()
        ):
            return False
        in_place = {
            id(place.holder): before[place].copy for place, _ in changes if isinstance(place, HeldTensor)
        }
        replaced = {(id(p.holder), key): before[p].get(key) for p, key in changes if isinstance(p, Namespace)}
        found = {}
        for name, slot in self._shared.items():
            now = slot.store.get(slot.key)
            was = replaced.get((id(slot.store), slot.key), now if id(now) in in_place else None)
            if isinstance(now, Tensor) and isinstance(was, Tensor) and was.shape == now.shape:
                earlier = in_place.get(id(was))
                found[name] = slot, was if earlier is None else earlier
        if found:
            self._adopt(found)
        return bool(found)

    def changes(self) -> Changes:
        """What has changed since this was last asked. Twins drop their own values for those names."""
        state = self._twins.state
        now = state.capture()
        if self.pending and now is not self.last_seen:
            with state.thoroughly():
                now = state.capture()
        changes = self._twins.own_changes(differences(self.last_seen, now))
        self.before, self.last_seen = self.last_seen, now
        return changes

    def moved(self, reference: dict[str, Tensor], limit: float = 0.0) -> list[str]:
        """The names of the tensors in which the model differs from the reference."""
        try:
            model = self._twins.model_tensors()
        except KeyError as error:
            raise changed_outside_step(f"the parameter {error}") from None
        # DDP overwrites the other ranks' buffers whenever it likes.
        names = [
            name for name, tensor in model.items() if tensor.requires_grad or not self._learner.ranks.rank
        ]
        equal = _are_equal([(model[name], reference[name]) for name in names])
        suspects = [name for name, is_equal in zip(names, equal, strict=True) if not is_equal]
        return [
            name for name in suspects if not audit.agree([reference[name]], [model[name].detach()], limit)
        ]

    def follow(self, changes: Changes, survey: Survey, curriculum: Curriculum, moment: Moment) -> bool:
        """The twins must have taken all the model's steps. Returns whether they have moved."""
        twins, pending = self._twins, self.pending
        self.adopt_changed(changes, self.before)
        moved = self.moved(twins.of_lane(0))
        derived = self._new_tensors_in_use(changes, survey, moment)
        replayed = bool(pending) and (self.hooks_move_weights or bool(moved) or bool(derived))
        if replayed:
            self._replay(curriculum, watches=not self.hooks_move_weights or pending[-1].step is None)
            self.hooks_move_weights = True
            moved = self.moved(twins.of_lane(0), audit.tolerance(self._learner))
        by_hooks, twins.lanes[0].assigned = twins.lanes[0].assigned, {}
        self.pending = []
        for lane in twins.lanes[1:]:
            lane.assigned = {
                key: value for key, value in lane.assigned.items() if key not in changes or key in by_hooks
            }
        for key in derived.keys() - by_hooks.keys():
            self._check_is_setting(derived[key], key[1] or twins.state.names.get(key[0]))
        for name in moved:
            stack, tensor = twins.tensors[name], twins.slots[name].tensor
            is_shared_buffer = not isinstance(tensor, nn.Parameter) and (stack == stack[0]).all()
            if not is_shared_buffer or stack.shape[1:] != tensor.shape:
                raise changed_outside_step(repr(name))
            self._check_is_setting([tensor], name)
            stack.copy_(tensor.expand_as(stack))
        return replayed or bool(moved)

    def may_matter(self, changes: Changes) -> bool:
        """Whether ``follow`` could have anything to do for these changes."""
        has_own = any(lane.assigned for lane in self._twins.lanes)
        return bool(changes) and (
            has_own
            or any(_tensors_of(key, value) for key, value in changes.items() if key not in self._unused)
        )

    def _adopt(self, found: dict[str, tuple[Slot, Tensor]]) -> None:
        for name, (slot, value) in found.items():
            self._twins.adopt(name, slot, value)
            self._shared.pop(name, None)
        self.last_seen = self._twins.state.explore()

    def _new_tensors_in_use(
        self, changes: Changes, survey: Survey, moment: Moment
    ) -> dict[Any, list[Tensor]]:
        """Tensors and networks that were assigned or changed, and that the step or the prediction uses."""
        owned = {id(tensor) for tensor in self._twins.model_tensors().values()}
        new = {
            key: [t for t in _tensors_of(key, value) if t.numel() > 1 and id(t) not in owned]
            for key, value in changes.items()
            if key not in self._unused
        }
        if not (new := {key: tensors for key, tensors in new.items() if tensors}):
            return {}
        with survey.backstage(moment):
            traces = [
                survey.trials.trace(survey.first.batch, mode) for mode in {TRAINING, survey.predictor.mode}
            ]
        used = {id(tensor) for trace in traces for op in trace.ops for tensor in op.given}
        in_use = {
            key: tensors for key, tensors in new.items() if any(id(tensor) in used for tensor in tensors)
        }
        self._unused |= new.keys() - in_use.keys()
        return in_use

    def _check_is_setting(self, tensors: list[Tensor], name: Any) -> None:
        """Like a learning rate, what others set is taken as given, unless it looks to be made of the weights."""
        shapes = {
            stack.shape[1:]
            for name, stack in self._twins.tensors.items()
            if self._twins.slots[name].tensor.requires_grad
        }
        if any(isinstance(t, nn.Parameter) or (t.numel() > 1 and t.shape in shapes) for t in tensors):
            raise changed_outside_step(repr(name))

    def _replay(self, curriculum: Curriculum, watches: bool) -> None:
        twins = self._twins
        with twins.state.thoroughly(), twins.backstage():
            for call in self.pending:
                for number, lane in enumerate(twins.lanes):
                    batch, held = None, curriculum.held(number)
                    if call.step is not None:
                        batch, held, _ = curriculum.lesson(call.step, number)
                    twins.enter(lane, twins.of_lane(number), call.moment, call.state, held)
                    call.random.restore()
                    watch = TargetWatch(curriculum, twins, call.name, enabled=watches and number == 1)
                    try:
                        with watch.around():
                            call.run(lane.output, batch)
                    except Exception as error:
                        if lane.alive:
                            raise UnsupportedSetupError(
                                f"The weights changed between steps, and {call.name} failed on a twin ({error!r}). "
                                "Keep weight constraints in a hook that does nothing else."
                            ) from error
                    watch.check()
                    twins.leave(number)


def _are_equal(pairs: list[tuple[Tensor, Tensor]]) -> list[bool]:
    """Off the CPU, the host waits for the device once, and not for each pair."""
    if all(a.is_cpu for a, _ in pairs) or any(a.shape != b.shape for a, b in pairs):
        return [torch.equal(a, b) for a, b in pairs]
    return torch.stack([(a == b).all() for a, b in pairs]).tolist()


def _tensors_of(key: Any, value: Any) -> list[Tensor]:
    """The tensors that a change brings in."""
    if isinstance(key[0], HeldTensor):
        return [key[0].holder]
    if value is MISSING or not isinstance(key[0], Namespace):
        return []
    tensors = [value]
    if isinstance(value, nn.Module):
        tensors = [*value.parameters(), *value.buffers()]
    elif isinstance(value, dict | list | tuple):
        tensors = list(value.values() if isinstance(value, dict) else value)
    return [tensor for tensor in tensors if isinstance(tensor, Tensor)]
