"""Taking each of the model's steps with every twin, by whichever path applies."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchsure._data import trees
from torchsure._engine import audit
from torchsure._engine.averaging import Averages
from torchsure._engine.backlog import Backlog
from torchsure._engine.following import Follower
from torchsure._engine.in_turn import InTurn
from torchsure._engine.learner import Moment
from torchsure._engine.planning import is_costly
from torchsure._engine.stacked import optimizer as stacked_optimizer
from torchsure._engine.stacked.stack import NotTheSameStep, Stack
from torchsure._engine.steps import Curriculum, Step
from torchsure._engine.survey import Survey
from torchsure._engine.twins import Twins
from torchsure._engine.weights import OptimizerWatch
from torchsure._isolation.randomness import RandomState
from torchsure._isolation.signals import signals_deferred
from torchsure._isolation.state import Changes, differences


class Lockstep:
    def __init__(
        self,
        follower: Follower,
        averages: Averages,
        survey: Survey,
        curriculum: Curriculum,
        obstacle: str | None,
    ) -> None:
        """``obstacle`` is why the twins are not to be stacked, or None."""
        self.twins: Twins = survey.twins
        self.follower, self._survey, self._curriculum = follower, survey, curriculum
        self._learner = self.twins.learner
        self.obstacle, self.left_stack = obstacle, False
        self.averages = averages
        self.current: Step | None = None
        """The step that the model is in the middle of."""
        self.latest: Step | None = None
        self.latest_with_loss: Moment | None = None
        self.audited_up_to = 0
        """The number of optimiser steps that a passed check covers."""
        self._in_turn = InTurn(self.twins, curriculum, fuses=is_costly(survey))
        self._stack: Stack | None = None
        self._optimizers = OptimizerWatch(self._learner)
        self._backlog = Backlog(self.twins)
        self._next_audit = 0
        self._module_has_changed = True
        self._exposed = self._disturbed = False

    @property
    def is_stacked(self) -> bool:
        return self.obstacle is None

    @property
    def path_reason(self) -> str:
        return self.obstacle or "the stacked step gives the model's own gradient at every step"

    def take_missed_step(self, moment: Moment, batch: Any, random: RandomState, optimizes: bool) -> None:
        """The model has taken this step before there were any twins."""
        self.latest = Step(moment, batch, random, self.twins.state.capture(), optimizes=optimizes)
        self._backlog.add(self.latest, is_disturbed=False)
        self.catch_up()

    def begin_step(self, moment: Moment, batch: Any, may_be_last: bool) -> None:
        """Note everything that the model's step is about to use up."""
        twins, follower = self.twins, self.follower
        starts_epoch = self.latest is None or moment.epoch != self.latest.moment.epoch
        audited = (
            moment.global_step >= self._next_audit or self._exposed or (may_be_last and self._stack is None)
        )
        if starts_epoch or audited:
            self._exposed = self._learner.is_disturbed_within_steps()
            self._disturbed = self._learner.is_disturbed_between_steps()
        if starts_epoch or audited or self._disturbed:
            self.settle(moment, completely=audited)
            self._optimizers.check_state(may_be_edited=follower.hooks_move_weights)
        if self._stack is not None and (cause := stacked_optimizer.obstacle(self._learner.optimizers[0])):
            self.catch_up()
            self._leave_stack(cause)
        if self._optimizers.plan_has_changed() or (starts_epoch and self._module_has_changed):
            self._module_has_changed = False
            audited |= self._regrouped(follower.survey_weights, force=self._optimizers.note_plan())
        follower.last_seen = twins.state.capture()
        step = Step(
            moment,
            trees.cloned(batch),
            RandomState(twins.device),
            follower.last_seen,
            audited or self._exposed,
        )
        step.settings = self._optimizers.settings()
        if step.audited:
            self.catch_up()
            self._curriculum.assign([step])  # refuses changed data before the model trains on it
        if self._stack is None and self.is_stacked and moment.starts_accumulation:
            twins.lanes[0] = audit.model_as_lane(twins)
            self._stack = Stack(twins, self._curriculum)
            self._backlog.allow_waiting(step)
        elif self._stack is None and step.audited:
            twins.lanes[0] = audit.model_as_lane(twins)
        self.current = step

    def end_step(self, output: Any, optimizes: bool) -> None:
        """Step the twins, now that the model's own step is there to check against."""
        step, twins, follower = self.current, self.twins, self.follower
        if step is None:  # the twins took this step before the model had finished it, for a checkpoint
            twins.set_control(twins.model_tensors())
            self._backlog.note_model()
            self._optimizers.note_state()
            follower.changes()
            return
        after = twins.state.capture()
        if step.audited:
            with twins.state.thoroughly():
                after = twins.state.capture()
        changes, follower.last_seen = differences(step.state, after), after
        if changes and self._regrouped(lambda: follower.adopt_changed(changes, step.state)):
            step.audited = False  # the control did not keep those tensors as the step found them
        step.output, step.optimizes, step.assigned = output, optimizes, twins.own_changes(changes)
        self._optimizers.note_state()
        model = twins.model_tensors()
        if self._stack is not None:
            step.gradients = {name: t.grad for name, t in model.items() if t.is_leaf and t.grad is not None}
        done = step.moment.global_step
        if step.audited and optimizes:
            self._next_audit = done + min(max(3 * done, 1), audit.MAX_AUDIT_GAP)
        self._module_has_changed |= bool(step.assigned)
        self._backlog.add(step, self._disturbed)
        self.latest, self.current = step, None
        if output is not None and (not isinstance(output, dict) or output):
            self.latest_with_loss = step.moment
        if step.audited or step.moment.accumulate > 1 or self._backlog.is_full:
            self.catch_up()
        if average := self._survey.output_average:
            average.adopt_once_there(twins)

    def settle_for_saving(self, moment: Moment) -> None:
        """Make the twins match the model, which may be anywhere in its step."""
        self.catch_up()
        moved = self.follower.moved(self.twins.of_lane(0))
        if self.current is None:
            # A hook that is announced may not have run on the model yet.
            if moved or not self.follower.pending:
                self.settle(moment)
        elif self._learner.ranks.size == 1 and any(
            self.twins.slots[name].tensor.requires_grad for name in moved
        ):
            self.current.audited = False
            self.end_step(None, optimizes=True)
            self.catch_up()

    def settle(self, moment: Moment, completely: bool = True) -> bool:
        """Bring the twins up to date with all that has happened to the model. Returns whether that moved them.

        Unless ``completely``, steps may go on waiting if nothing else has happened.
        """
        follower = self.follower
        counts = self.averages.updates_since_asked()
        if waiting := self._backlog.steps:
            waiting[-1].averaged += counts
        else:
            self.averages.update(counts)
        changes = follower.changes()
        self._module_has_changed |= bool(changes)
        reference = self._backlog.model_after if waiting else self.twins.of_lane(0)
        replays = follower.hooks_move_weights and bool(follower.pending)
        needed = replays or follower.may_matter(changes) or bool(follower.moved(reference))
        if needed or completely:
            self.catch_up()
        if not needed:
            follower.pending = []
            return bool(counts)
        self.share_state()
        outcome = []
        with signals_deferred():
            self._regrouped(
                lambda: outcome.append(follower.follow(changes, self._survey, self._curriculum, moment))
            )
        if self.is_stacked and any(_holds_tensors(lane.assigned) for lane in self.twins.lanes):
            self._leave_stack("a hook gives each twin tensors of its own")
        elif self._stack is not None:
            for lane in self.twins.lanes:
                lane.assigned = {}
        return outcome[0] or bool(counts)

    def catch_up(self) -> None:
        """Take the steps that wait."""
        if not self._backlog.steps:
            return
        with signals_deferred():
            steps, model = self._backlog.take_all(), self._backlog.model_after
            self._learner.ranks.all_or_none(lambda: self._curriculum.assign(steps))
            for step in steps:
                self._take(step, model if step is steps[-1] else None)
                self.averages.update(step.averaged)
            self.twins.set_control(model)

    def share_state(self) -> None:
        """Make sure that each lane's optimiser state can be seen."""
        if self._stack is not None:
            self._stack.optimizer.share_state()

    def _take(self, step: Step, model_after: dict[str, Tensor] | None) -> None:
        if self._stack is not None:
            try:
                self._stack.take(step, model_after)
                for lane in self.twins.lanes:
                    lane.output = step.output
            except NotTheSameStep as cause:
                self._leave_stack(str(cause))
                # Only the latest step can still be compared with the model.
                is_latest = step is self.latest and self.current is None
                step.audited = is_latest and not self.follower.moved(self._backlog.model_after)
                self._next_audit = 0
        if self._stack is None:
            self._in_turn.take(step)
        if step.audited or self._stack is not None:
            self.audited_up_to = step.moment.global_step + step.optimizes

    def _regrouped(self, change: Callable[[], Any], force: bool = False) -> bool:
        """Run something that may give the twins more tensors of their own, and rebuild the stack if it did."""
        count = len(self.twins.tensors)
        self.twins.before_adopting = self.catch_up
        change()
        if changed := force or len(self.twins.tensors) != count:
            self.catch_up()
            self._unstack()
            self._next_audit = 0
        return changed

    def _leave_stack(self, cause: str) -> None:
        self.obstacle, self.left_stack = cause, True
        self._unstack()

    def _unstack(self) -> None:
        if self._stack is not None:
            self._stack.release()
            self._stack = None
            self._backlog.allow_waiting(None)


def _holds_tensors(assigned: Changes) -> bool:
    """Whether these are more than the numbers and names that twins may as well take from the model."""
    values = (place.holder if key is None else value for (place, key), value in assigned.items())
    return any(isinstance(v, torch.nn.Module) or (isinstance(v, Tensor) and v.numel() > 1) for v in values)
