"""Taking each of the model's steps with every twin, by whichever path applies."""

import warnings
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from torchsure.data import trees
from torchsure.data.perturbation import Perturbation
from torchsure.errors import UnsupportedSetupError
from torchsure.randomness import RandomState, TorchState
from torchsure.ranks import Ranks
from torchsure.twins import attributes, audit, outsiders
from torchsure.twins.following import Follower
from torchsure.twins.schedules import Schedules
from torchsure.twins.stack import NotTheSameStep, Stack
from torchsure.twins.steps import ModelStep, Moment, look_up_together
from torchsure.twins.tuning import Tuning, tune
from torchsure.twins.twin import Twin, backstage

_MAX_WAITING_STEPS = 32
_MAX_WAITING_BYTES = 2**22


class Lockstep:
    def __init__(
        self, trainer: Any, ranks: Ranks, perturbation: Perturbation, obstacle: str | None, tuning: Tuning
    ) -> None:
        """``obstacle`` is why the vectorised path is not to be tried, or None."""
        self.trainer, self.ranks, self.perturbation = trainer, ranks, perturbation
        self.obstacle, self.tuning = obstacle, tuning
        self.stack: Stack | None = None
        self.stack_failed = False
        self.lanes = [Twin(trainer, ranks) for _ in range(1 + perturbation.num_probes)]
        """The unperturbed control, then the twins."""
        self._arrange(self.lanes)
        self.follower = Follower(trainer, self.lanes)
        self.schedules = Schedules(trainer, self.follower.weights, self.lanes)
        self.lazy = any(map(is_lazy, self.follower.weights.all()))
        self._gathers = attributes.may_gather(trainer.lightning_module)
        self._current: ModelStep | None = None
        self._waiting: list[ModelStep] = []
        self._may_wait = 0
        self._untouched, self._stepping = True, False
        self._next_audit = self._changes_seen = 0
        self._exposed = False
        """Whether outside code runs within the step. It may start to edit at any time, so each is audited."""

    def path(self) -> tuple[str, str]:
        """How the twins step, and why."""
        if self.obstacle is None:
            return "vectorized", "the stacked step gives the model's own gradient at every step"
        return "general", self.obstacle

    def begin_epoch(self) -> None:
        self.follower.announce("on_train_epoch_start")
        self.follower.check_structure()
        for lane in self.lanes if self.stack is None and self._gathers else ():
            attributes.forget_epoch(lane.module, self.follower.model)

    def begin_step(self, batch: Any, batch_idx: int) -> None:
        """Note everything that the model's step is about to use up."""
        trainer, follower = self.trainer, self.follower
        audited = trainer.global_step >= self._next_audit or self._exposed
        if audited or follower.can_be_disturbed or not batch_idx:
            self.settle()
            self.schedules.check_optimizer_state()
            self._exposed = outsiders.run_within_step(trainer, self.lanes[-1])
            audited |= self._exposed or follower.unfollowed_changes > self._changes_seen
            self._changes_seen = follower.unfollowed_changes
        audited |= self.follow_optimizers()
        # A tape draws only from torch's streams.
        moment = Moment.of(trainer, RandomState if audited or self.stack is None else TorchState)
        self._current = step = ModelStep(
            moment,
            batch_idx,
            trainer.accumulate_grad_batches,
            batch=trees.cloned(batch),
            perturbation=self.perturbation,
            audited=audited,
        )
        if audited or not batch_idx:
            _ = step.targets  # refuses changed data before the model trains on it
        if self.stack is None and self.obstacle is None and step.starts_accumulation and not self.lazy:
            self.stack = Stack(follower)
            self._may_wait = self._steps_that_may_wait(step)
        if audited and self.stack is None and (self.tuning or not self._untouched):
            self._renew_control()

    def end_step(self, output: Any) -> None:
        """Step the twins, now that the model's own step is there to check against."""
        step, follower = self._current, self.follower
        if step is None:
            return
        if self.lazy and any(map(is_lazy, follower.weights.all())):
            raise UnsupportedSetupError(
                "A lazy layer still has no weights after the first step. Remove it if it is unused, or run "
                "it once before training."
            )
        done = step.moment.global_step
        step.optimizes = self.trainer.global_step > done or not follower.model.automatic_optimization
        self.schedules.note_step()
        step.output, step.changes = output, follower.step_changes()
        step.gradients = {
            n: p.grad for n, p in enumerate(follower.weights.parameters()) if p.grad is not None
        }
        if step.audited and step.optimizes:
            self._next_audit = done + min(max(3 * done, 1), audit.MAX_AUDIT_GAP)
        self._waiting.append(step)
        self._current, self.lazy = None, False
        if step.audited or step.accumulate > 1 or len(self._waiting) > self._may_wait:
            self._catch_up(at_once=len(self._waiting) == 1)
        follower.announce("on_train_batch_end", step)

    def end_epoch(self) -> None:
        """Make the lanes what the model will be once its own ``on_train_epoch_end`` has run."""
        self._current = None
        self.settle()
        self.follower.announce("on_train_epoch_end")
        if self.follower.hooks_move_weights:
            self.follower.replay()
            self._arrange(self.lanes)

    def settle(self) -> None:
        """Bring the twins up to date with the model."""
        self._catch_up()
        if not self.lazy and self.follower.settle():
            self._arrange(self.lanes)

    def settle_for_saving(self) -> bool:
        """Returns False if an interrupt has left the model and the twins at different steps."""
        current = self._current
        if (
            self.lazy
            or self._stepping
            or (current and current.moment.global_step != self.trainer.global_step)
        ):
            return False
        self._catch_up()
        # A hook that is announced may not have run on the model yet.
        if current is None and self.follower.changed_weights(exact=False):
            self.settle()
        self.follow_optimizers()
        self.share_state()
        return True

    def follow_optimizers(self) -> bool:
        """Returns whether the set of trained parameters changed."""
        schedules = self.schedules
        if new_plan := schedules.training_plan_changed():
            self._catch_up()
            self._unstack()
            schedules.follow_training_plan()
            self._next_audit = 0
        if schedules.settings_changed():
            self._catch_up()
            schedules.follow_settings()
        return new_plan

    def share_state(self) -> None:
        """Make sure that each twin's own optimiser holds its state."""
        if self.stack is not None:
            self.stack.optimizer.share_state()

    def retire(self, number: int, cause: str) -> None:
        self.lanes[number].alive = False
        left = sum(lane.alive for lane in self.lanes[1:])
        outcome = (
            f"df now rests on the other {left}" if left else "no twin is left, so df and SURE are unknown"
        )
        warnings.warn(
            f"torchsure: a twin {cause} in epoch {self.trainer.current_epoch}; {outcome}. Training is close "
            "to unstable: lower the learning rate or clip the gradients.",
            stacklevel=1,
        )

    def _steps_that_may_wait(self, step: ModelStep) -> int:
        """Small stacked steps run faster in a row, with their code still in the processor's caches."""
        if self.follower.can_be_disturbed or self.ranks.size > 1:
            return 0
        held = [*self.follower.weights.parameters(), *filter(torch.is_tensor, step.leaves.values())]
        return min(_MAX_WAITING_STEPS, _MAX_WAITING_BYTES // sum(t.numel() * t.element_size() for t in held))

    def _catch_up(self, at_once: bool = False) -> None:
        """``at_once`` says that the model has done nothing since the one step that waits."""
        if not self._waiting:
            return
        self._stepping = True
        look_up_together(self._waiting)
        for step in self._waiting:
            if self.stack is not None:
                try:
                    self.stack.take(step, is_latest=step is self._waiting[-1] and self._current is None)
                except NotTheSameStep as cause:
                    self.obstacle, self.stack_failed, step.audited = str(cause), True, at_once
                    self._next_audit = 0
                    self._unstack()
            if self.stack is None:
                self._take_one_by_one(step)
            idle = self.lanes if self.stack is not None else [] if step.audited else self.lanes[:1]
            for lane in idle:
                lane.output = step.output
                attributes.assign(lane.namespaces, step.changes)
        self.lanes[0].weights.load(self.follower.weights.all())
        self._waiting.clear()
        self._untouched = self._stepping = False

    def _unstack(self) -> None:
        if self.stack is not None:
            self.stack.release()
            self.stack, self._may_wait = None, 0

    def _take_one_by_one(self, step: ModelStep) -> None:
        batches = map(step.batch_for, range(1, len(self.lanes)))
        with backstage(self.ranks.device):
            if step.audited:
                audit.audit_step(self.lanes[0], self.follower.weights, step, audit.tolerance(self.trainer))
                self._arrange(self.lanes[:1])
            for number, batch in enumerate(batches, start=1):
                try:
                    if self.lanes[number].alive:
                        self.lanes[number].take(step, batch)
                        if self.tuning and step.optimizes:
                            self.lanes[number].optimizers[0].zero_grad()  # frees what the next step would
                except Exception as error:
                    # On several ranks the others are already waiting for this twin's gradient.
                    if self._untouched or self.ranks.size > 1:
                        raise UnsupportedSetupError(
                            f"The step failed on a twin's perturbed targets ({error!r}). It must accept any "
                            "real target: remove checks on their range."
                        ) from error
                    self.retire(number, f"raised {error!r}")

    def _renew_control(self) -> None:
        """Start the control from a twin, so that the audit also tests how well the twins have followed."""
        source = next((twin for twin in self.lanes[1:] if twin.alive), None)
        self.lanes[0] = control = Twin(self.trainer, self.ranks, source)
        for own, real in zip(control.weights.parameters(), self.follower.weights.parameters(), strict=True):
            own.data = torch.empty_like(real)  # in the model's own layout, so that the two round alike
        control.take_training_state(self.trainer, self.follower.weights)
        attributes.assign(control.namespaces, self.follower.set_in_step)

    def _arrange(self, lanes: list[Twin]) -> None:
        """Lay the lanes' weights out for their path, which a hook that replaces ``.data`` undoes."""
        if self.stack is not None:
            self.stack.bind()
        for lane in lanes if self.tuning else ():
            tune(lane, self.tuning)
