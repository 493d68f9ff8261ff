"""Taking each of the model's steps with every twin, by whichever path applies."""

import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from torchsure.data.perturbation import Perturbation
from torchsure.errors import UnsupportedSetupError
from torchsure.randomness import RandomState, TorchState
from torchsure.ranks import Ranks
from torchsure.twins import attributes, audit
from torchsure.twins.following import Follower
from torchsure.twins.stack import NotTheSameStep, Stack
from torchsure.twins.twin import Moment, Step, Twin, backstage


class Lockstep:
    def __init__(self, trainer: Any, ranks: Ranks, perturbation: Perturbation, obstacle: str | None) -> None:
        """``obstacle`` is why the vectorised path is not to be tried, or None."""
        self.trainer, self.ranks, self.perturbation, self.obstacle = trainer, ranks, perturbation, obstacle
        self.layout = perturbation.census.layout
        self.lanes = [Twin(trainer, ranks) for _ in range(1 + perturbation.num_probes)]
        """The unperturbed control, then the twins."""
        self.follower = Follower(trainer, self.layout, self.lanes)
        self.stack: Stack | None = None
        self.stack_failed = False
        self.step: Step | None = None
        """The step that the model is taking now."""
        self.lazy = any(map(is_lazy, self.follower.weights.all()))
        self._untouched = True
        self._audited = False
        self._next_audit = self._changes_seen = 0

    def path(self) -> tuple[str, str]:
        """How the twins step, and why."""
        if self.obstacle is None:
            return "vectorized", "the stacked step gives the model's own gradient at every step"
        return "general", self.obstacle

    def begin_epoch(self) -> None:
        self.follower.announce("on_train_epoch_start")
        self.follower.check_structure()
        for lane in self.lanes if self.stack is None else ():
            attributes.forget_epoch(lane.module, self.follower.model)

    def begin_step(self, batch: Any, batch_idx: int) -> None:
        """Note everything that the model's step is about to use up."""
        trainer, follower = self.trainer, self.follower
        if follower.can_be_disturbed or self._untouched or not batch_idx:
            self.settle()
            follower.check_optimizer_state()
        self.follow_optimizers()
        changed, self._changes_seen = (
            follower.unfollowed_changes > self._changes_seen,
            follower.unfollowed_changes,
        )
        self._audited = changed or trainer.global_step >= self._next_audit
        # A tape draws only from torch's streams.
        moment = Moment.of(trainer, RandomState if self._audited or self.stack is None else TorchState)
        rows = self.layout.read(batch)
        self.step = step = Step(moment, rows, batch_idx, trainer.accumulate_grad_batches)
        self._targets = self.perturbation.targets(rows)
        if self.stack is None and self.obstacle is None and step.starts_accumulation and not self.lazy:
            self.stack = Stack(follower)
        if self._audited and self.stack is None and not self._untouched:
            self._renew_control()

    def end_step(self, output: Any) -> None:
        """Step the twins, now that the model's own step is there to check against."""
        step, follower = self.step, self.follower
        if step is None:
            return
        if self.lazy and any(map(is_lazy, follower.weights.all())):
            raise UnsupportedSetupError(
                "A lazy layer still has no weights after the first step. Remove it if it is unused, or run "
                "it once before training."
            )
        done = step.moment.global_step
        step.optimizes = self.trainer.global_step > done or not follower.model.automatic_optimization
        if self._audited and step.optimizes:
            self._next_audit = done + min(max(done, 1), audit.MAX_AUDIT_GAP)
        changes = follower.step_changes()
        if self.stack is not None and self._take_stacked(self.stack, step):
            idle = self.lanes
        else:
            self._take_one_by_one(step)
            idle = [] if self._audited else self.lanes[:1]
        for lane in idle:
            lane.output = output
            attributes.assign(lane.namespaces, changes)
        self.lanes[0].weights.load(follower.weights.all())
        follower.announce("on_train_batch_end", step, self._targets)
        self.step, self.lazy, self._untouched = None, False, False

    def follow_optimizers(self) -> None:
        if self.follower.training_plan_changed():
            self._unstack()
            self.follower.follow_training_plan()
            self._next_audit = 0
        self.follower.follow_settings()

    def settle(self) -> None:
        if not self.lazy and self.follower.settle() and self.stack is not None:
            self.stack.bind()

    def end_epoch(self) -> None:
        """Make the lanes what the model will be once its own ``on_train_epoch_end`` has run."""
        self.step = None
        self.settle()
        self.follower.announce("on_train_epoch_end")
        if self.follower.hooks_move_weights:
            self.follower.replay()
            if self.stack is not None:
                self.stack.bind()

    def retire(self, number: int, cause: str) -> None:
        self.lanes[number].alive = False
        left = sum(lane.alive for lane in self.lanes[1:])
        outcome = (
            f"df now rests on the other {left}" if left else "no twin is left, so df and SURE are unknown"
        )
        warnings.warn(
            f"torchsure: a twin {cause} in epoch {self.trainer.current_epoch}; {outcome}. Training is close to "
            "unstable: lower the learning rate or clip the gradients.",
            stacklevel=1,
        )

    @torch.no_grad()
    def shrink(self, scale: float) -> None:
        """Continue as if the twins' targets had been moved by this smaller scale all along."""
        ratio, self.perturbation.scale = scale / self.perturbation.scale, scale
        self.share_state()
        model = _training_state(self.lanes[0].weights.all(), self.trainer.optimizers)
        for twin in self.lanes[1:]:
            _pull(_training_state(twin.weights.all(), twin.optimizers), model, ratio)

    def share_state(self) -> None:
        """Make sure that each twin's own optimiser holds its state."""
        if self.stack is not None:
            self.stack.optimizer.share_state()

    def _take_stacked(self, stack: Stack, step: Step) -> bool:
        try:
            stack.take(step, self._targets, self._audited)
        except NotTheSameStep as cause:
            self.obstacle, self.stack_failed, self._audited = str(cause), True, True
            self._unstack()
            return False
        return True

    def _unstack(self) -> None:
        if self.stack is not None:
            self.stack.release()
            self.stack = None

    def _take_one_by_one(self, step: Step) -> None:
        with backstage(self.ranks.device):
            if self._audited:
                self._audit(step)
            for number, twin in enumerate(self.lanes[1:], start=1):
                try:
                    if twin.alive:
                        twin.take(step, self.layout.with_targets(step.rows, self._targets[number]))
                except Exception as error:
                    # On several ranks the others are already waiting for this twin's gradient.
                    if self._untouched or self.ranks.size > 1:
                        raise UnsupportedSetupError(
                            f"The step failed on a twin's perturbed targets ({error!r}). It must accept any real "
                            "target: remove checks on their range."
                        ) from error
                    self.retire(number, f"raised {error!r}")

    def _audit(self, step: Step) -> None:
        control, model = self.lanes[0], self.follower.weights
        starts = zip(control.weights.parameters(), model.parameters(), strict=True)
        before = [(real if is_lazy(own) else own).detach().clone() for own, real in starts]
        streams = None if isinstance(step.moment.random, RandomState) else RandomState(self.ranks.device)
        with audit.leaks_refused(model):
            control.take(step, self.layout.with_targets(step.rows, self._targets[0]))
        if streams is not None and streams.moved_outside_torch():
            # The step has just begun to draw from streams that were not saved. Judge the next one.
            self._next_audit = 0
        elif mismatch := audit.step_mismatch(control, model, before, audit.tolerance(self.trainer)):
            raise UnsupportedSetupError(audit.DIFFERENT_STEP.format(mismatch))
        control.module.zero_grad()
        for optimizer in control.optimizers:
            optimizer.state.clear()

    def _renew_control(self) -> None:
        """Start the control from a twin, so that the audit also tests how well the twins have followed."""
        source = next((twin for twin in self.lanes[1:] if twin.alive), None)
        self.lanes[0] = control = Twin(self.trainer, self.ranks, source)
        control.take_training_state(self.trainer, self.follower.weights)
        attributes.assign(control.namespaces, self.follower.set_in_step)


def _training_state(weights: list[Tensor], optimizers: list[torch.optim.Optimizer]) -> list[Any]:
    return [
        weights,
        [opt.state.get(p) for opt in optimizers for group in opt.param_groups for p in group["params"]],
    ]


def _pull(own: Any, model: Any, ratio: float) -> None:
    if isinstance(own, Tensor) and isinstance(model, Tensor):
        if (
            own.is_floating_point()
            and own.shape == model.shape
            and not own.is_sparse
            and not torch.equal(own, model)
        ):
            own.lerp_(model, 1 - ratio)
    elif isinstance(own, dict) and isinstance(model, dict):
        for key in own.keys() & model.keys():
            _pull(own[key], model[key], ratio)
    elif isinstance(own, list) and isinstance(model, list) and len(own) == len(model):
        for part, counterpart in zip(own, model, strict=True):
            _pull(part, counterpart, ratio)
