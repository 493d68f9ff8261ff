"""The general path: each twin in turn takes the step that the model took, through the user's own code."""

from contextlib import nullcontext

import torch

from torchsure._engine import audit
from torchsure._engine.steps import Curriculum, Step
from torchsure._engine.twins import Lane, Twins
from torchsure.errors import UnsupportedSetupError


class InTurn:
    def __init__(self, twins: Twins, curriculum: Curriculum, fuses: bool) -> None:
        """``fuses`` lets twins use Adam's fused form, which differs from the model's only by rounding."""
        self._twins, self._curriculum = twins, curriculum
        dense = all(stack.is_contiguous() and not stack.is_complex() for stack in twins.tensors.values())
        self._fuses = fuses and dense and twins.device.type == "cpu" and twins.learner.obstacle() is None
        self._has_stepped = False

    def take(self, step: Step) -> None:
        """An audited step must be the model's latest, and the control must stand where the model stood."""
        twins = self._twins
        before = {name: tensor.clone() for name, tensor in twins.of_lane(0).items()} if step.audited else {}
        failures = {}
        with twins.backstage():
            for number in range(0 if step.audited else 1, len(twins.lanes)):
                try:
                    if twins.lanes[number].alive:
                        self._step(number, step)
                except UnsupportedSetupError:
                    raise
                except Exception as error:
                    # On several ranks the others are already waiting for this twin's gradient.
                    if not self._has_stepped or not number or twins.learner.ranks.size > 1:
                        raise UnsupportedSetupError(
                            f"The step failed on a twin's perturbed targets ({error!r}). It must accept any "
                            "real target: remove checks on their range."
                        ) from error
                    failures[number] = f"raised {error!r}"
        self._has_stepped = True
        self._curriculum.retire(twins.lanes, failures, step.moment.epoch)
        gradients = twins.lanes[0].gradients
        twins.lanes[0] = Lane([{} for _ in twins.learner.optimizers], output=step.output)
        if step.audited:
            audit.check_same_step(twins, gradients, before)

    def _step(self, number: int, step: Step) -> None:
        twins = self._twins
        batch, held, around_loss = self._curriculum.lesson(step, number)
        twins.enter(twins.lanes[number], twins.of_lane(number), step.moment, step.state, held)
        step.random.restore()
        optimizer = twins.learner.optimizers[0]
        fuses = self._fuses and number and type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
        for group in optimizer.param_groups if fuses else ():
            group.update(fused=True, foreach=False)
        # A compiled step would hide from a fold twin where its targets meet the network.
        with (
            torch.compiler.set_stance("force_eager") if self._curriculum.holds_out(number) else nullcontext()
        ):
            twins.lanes[number].output = twins.learner.step(batch, step.moment, step.optimizes, around_loss)
        twins.leave(number)
