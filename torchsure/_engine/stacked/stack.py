"""The vectorised path: all lanes' weights stacked, stepped by one tape and one optimiser.

Lane 0 is the control. Its gradient must match the model's at every step before any twin moves, which is what
makes a recorded step safe.
"""

import math
import textwrap

import torch
from torch import Tensor

from torchsure._engine import audit
from torchsure._engine.stacked.gradients import StackedGradients
from torchsure._engine.stacked.optimizer import StackedOptimizer
from torchsure._engine.steps import Curriculum, Step
from torchsure._engine.twins import Twins
from torchsure._isolation.places import Generator

_MAX_ROUNDING = 0.05  # rounding can tip one ReLU, which moves a small network's gradient by this much


class NotTheSameStep(Exception):
    """The twins have not moved, and must take this step in turn."""


class Stack:
    def __init__(self, twins: Twins, curriculum: Curriculum) -> None:
        """The control must have the model's optimiser state."""
        self._twins, self._learner = twins, twins.learner
        self._tolerance = audit.tolerance(self._learner)
        self.optimizer = StackedOptimizer(twins)
        self._buffers = [name for name, tensor in twins.model_tensors().items() if not tensor.requires_grad]
        self._accumulated: dict[str, Tensor] = {}
        self._gradients = StackedGradients(twins, curriculum, [twins.tensors[name] for name in self._buffers])
        self._largest_gradient = 0.0
        self._cause = ""
        for lane in twins.lanes:
            lane.gradients = {}

    def release(self) -> None:
        """Hand gradients and optimiser state back to the lanes."""
        self.optimizer.release()
        for number, lane in enumerate(self._twins.lanes):
            lane.gradients = {name: gradient[number].clone() for name, gradient in self._accumulated.items()}

    @torch.no_grad()
    def take(self, step: Step, model_after: dict[str, Tensor] | None) -> None:
        """``model_after`` is the model's tensors as this step left them, where those are known."""
        twins = self._twins
        if any(isinstance(place, Generator) for place, _ in step.assigned):
            raise NotTheSameStep("the step draws from a generator of its own")
        if not step.gradients:
            if step.moment.accumulate > 1 or self._buffers:
                raise NotTheSameStep("the step skips some batches")
            return
        buffers = [twins.tensors[name] for name in self._buffers]
        saved = [buffer.clone() for buffer in buffers]
        # Where a callback can reach the gradients, a small difference may be its edit and not rounding.
        is_exposed = step.audited and self._learner.is_disturbed_within_steps()
        for limit in (self._tolerance, 10 * self._tolerance if is_exposed else _MAX_ROUNDING):
            gradients, controls, error = self._attempt(step, model_after)
            if error <= limit:
                break
            self._gradients.forget()
            for buffer, value in zip(buffers, saved, strict=True):
                buffer.copy_(value)
        else:
            raise NotTheSameStep(self._cause)
        if not step.optimizes:
            self._accumulated = {name: gradient.clone() for name, gradient in gradients.items()}
            return
        before = {name: tensor.clone() for name, tensor in twins.of_lane(0).items()} if step.audited else {}
        # With the model's own gradient, the control's update must be the model's to the last digits.
        torch._foreach_copy_(controls, list(step.gradients.values()))
        self.optimizer.step(gradients, step.settings)
        self._accumulated = {}
        if step.audited:
            audit.check_same_step(twins, {}, before)

    def _attempt(
        self, step: Step, model_after: dict[str, Tensor] | None
    ) -> tuple[dict[str, Tensor], list[Tensor], float]:
        """The stacked gradients, their first lanes, and how far those are from the model's."""
        twins, real, ranks = self._twins, step.gradients, self._learner.ranks
        self._cause = "stacked, the step gives another gradient, as with other dropout masks or Python state"
        try:
            stacks, controls = self._gradients(step)
            gradients = dict(zip(real, stacks, strict=True))
            if model_after is not None and self._buffers and not ranks.rank:
                own, model = (
                    [tensors[n] for n in self._buffers] for tensors in (twins.of_lane(0), model_after)
                )
                if not audit.agree(own, model, 10 * self._tolerance):
                    raise NotTheSameStep("it sets a buffer in a way that cannot be stacked")
        except Exception as error:
            self._cause = f"the step cannot be vectorised: {textwrap.shorten(str(error), 160)}"
            # NaN tells the other ranks too, through the average that they are waiting for.
            gradients = {name: torch.full_like(twins.tensors[name], math.nan) for name in real}
            controls = []
        if self._accumulated:
            gradients = {
                name: gradient + self._accumulated.get(name, 0) for name, gradient in gradients.items()
            }
        if step.optimizes:
            ranks.average_(list(gradients.values()))
            gradients = self._clipped(gradients)
        if not controls or self._accumulated or self._learner.clipping is not None:
            controls = [gradient[0] for gradient in gradients.values()]
        difference, size = audit.distance(controls, list(real.values()))
        # Near a minimum the gradient is what is left after large terms cancel, and so is mostly rounding.
        self._largest_gradient = max(self._largest_gradient, size)
        return gradients, controls, difference / max(size, self._largest_gradient / 100, 1e-30)

    def _clipped(self, gradients: dict[str, Tensor]) -> dict[str, Tensor]:
        """Each lane's by itself."""
        if (clipping := self._learner.clipping) is None:
            return gradients
        if not clipping.by_norm:
            return {
                name: gradient.clamp(-clipping.limit, clipping.limit) for name, gradient in gradients.items()
            }
        norms = torch.stack([g.reshape(len(g), -1).norm(dim=1) for g in gradients.values()]).norm(dim=0)
        factor = (clipping.limit / (norms + 1e-6)).clamp(max=1)
        return {name: g * factor.view(-1, *[1] * (g.ndim - 1)) for name, g in gradients.items()}
