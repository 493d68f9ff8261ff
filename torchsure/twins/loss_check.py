"""Checking, by behaviour, that the step's loss compares our predictions with our targets.

If it does, then with the predictions passed as targets the loss is at its minimum: its slope is
negative just below them and positive just above. And every observed target has some slope.
"""

from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchsure.data import trees
from torchsure.data.layout import Layout, Rows, is_copy
from torchsure.errors import UnsupportedSetupError
from torchsure.randomness import seeded
from torchsure.twins.audit import rounds_coarsely
from torchsure.twins.predicting import Traits
from torchsure.twins.step_prediction import forwards_wrapped
from torchsure.twins.steps import Moment, Step
from torchsure.twins.twin import Twin

_MARGIN = 1e-3
_MARGIN_IF_RANDOM = 0.5
_MAX_DRAWS = 64


class _Found(BaseException):
    """Ends the step at its first backward pass that reaches the targets, before any weight moves."""


class _SlopeAtTargets(TorchFunctionMode):
    def __init__(self, targets: Tensor) -> None:
        super().__init__()
        self.targets = targets
        self.slope: Tensor | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.backward:
            if args[0].requires_grad:
                (self.slope,) = torch.autograd.grad(
                    args[0].sum(), self.targets, allow_unused=True, retain_graph=True
                )
            if self.slope is not None:
                raise _Found
            return None
        if func is Tensor.numpy or func is Tensor.__array__:
            args = (args[0].detach(), *args[1:])
        return func(*args, **(kwargs or {}))


class LossCheck:
    """``scratch`` is a throwaway twin, already in the mode in which it predicts."""

    def __init__(self, scratch: Twin, layout: Layout, trainer: Any) -> None:
        self.scratch, self.layout = scratch, layout
        counters, device = (trainer.current_epoch, trainer.global_step), scratch.ranks.device
        self._moment = cache(lambda draw: Moment(*counters, seeded(device, draw)))
        self.coarse = rounds_coarsely(trainer)

    def predictions(self, rows: Rows, draw: int = 0) -> Tensor:
        self.scratch.go_to(self._moment(draw))
        return self._predict(rows, trees.cloned(rows.batch))

    def _traits(self, rows: Rows) -> Traits:
        before = self.predictions(rows)
        self.scratch.go_to(self._moment(0))
        batch = self.layout.with_targets(rows, 2 * rows.targets + 1, copies=False)
        target_is_input = _differ(before, self._predict(rows, batch))
        return Traits(target_is_input, is_random=_differ(before, self.predictions(rows, draw=1)))

    def slope(self, rows: Rows, targets: Tensor, draw: int = 0) -> Tensor:
        """The gradient of the loss with respect to the targets, at ``targets``."""
        targets = targets.detach().to(rows.targets.dtype).requires_grad_()
        with suppress(_Found), torch.enable_grad(), _SlopeAtTargets(targets) as mode:
            batch = self.layout.with_targets(rows, targets, copies=False)
            self.scratch.take(Step(self._moment(draw)), batch)
        if mode.slope is None:
            raise UnsupportedSetupError(
                "The loss does not depend on the batch's target, so the twins' perturbation cannot reach it. "
                "The step takes its targets from somewhere else (the module, another field), or detaches "
                "them. Use the batch's target as it is, and name its field with target=."
            )
        return mode.slope

    def check_minimum(self, rows: Rows, spread: Tensor) -> Traits:
        """``spread`` is the targets' standard deviation at each position."""
        self.slope(rows, rows.targets)  # a step may begin by constraining the weights
        traits = self._traits(rows)
        # Where the target is also the input, moving it would move the prediction. Hold the outputs still.
        held: dict[Any, Any] = {}
        with (
            forwards_wrapped(self.scratch.module, held.setdefault)
            if traits.target_is_input
            else nullcontext()
        ):
            if self._smallest_at_predictions(rows, spread):
                return traits
        raise UnsupportedSetupError(
            "The loss is not smallest where the predictions equal the targets, so the two are not comparable "
            "and SURE would be wrong. Either the step rescales the targets (do that in the data set), or it "
            "predicts in another way than module(x) (pass predict_fn=), or its loss broadcasts shape (n, 1) "
            "against (n,) (squeeze the prediction), or it is not a regression loss."
        )

    def _smallest_at_predictions(self, rows: Rows, spread: Tensor) -> bool:
        observed = _observed(rows)
        predictions = self.predictions(rows)
        if not observed.any() or not predictions[observed].isfinite().all():
            return True  # there is nothing to judge by, and no reading will be shown
        centre = torch.where(observed, predictions, rows.targets)
        rounding = (0.02 if self.coarse else 1e-5) * (predictions.abs() + predictions[observed].abs().mean())

        def bracketed(margin: float) -> bool:
            shift = torch.where(observed, margin * spread + rounding, 0)
            inside = (self.slope(rows, centre - shift) <= 0) & (self.slope(rows, centre + shift) >= 0)
            # Each output by itself if there are rows enough, so that one rescaled column is not outvoted.
            axis = (0,) if len(inside) >= 16 and inside.shape[1] <= 32 else (0, 1)
            return bool(((inside & observed).sum(axis) >= 0.9 * observed.sum(axis)).all())

        if bracketed(_MARGIN):
            return True
        # A step's own noise, such as jittered inputs, moves its minimum, but differently at each draw.
        first, second = (self.slope(rows, centre, draw).nan_to_num() for draw in (0, 1))
        return bool((first + second).norm() < 4 * (first - second).norm()) and bracketed(_MARGIN_IF_RANDOM)

    def check_all_used(self, rows: Rows) -> None:
        observed = _observed(rows)
        unused = (self.slope(rows, rows.targets) == 0) & observed
        if not unused.any():
            return
        predictions = self.predictions(rows).to(rows.targets)
        judged = observed & ~torch.isclose(predictions, rows.targets, rtol=0.01 * self.coarse + 1e-5, atol=0)

        def used(draw: int) -> Tensor:
            return (self.slope(rows, rows.targets, draw) != 0)[judged]

        ignored = unused[judged]
        if not torch.equal(~ignored, used(1)):
            ignored = _fillers_never_drawn(rows.targets[judged], map(used, range(_MAX_DRAWS)))
        if ignored.any():
            raise UnsupportedSetupError(
                f"The loss ignores {int(ignored.sum())} of a batch's {unused.numel()} target values, which SURE "
                "would count as data. Say which are observed with mask=<field> or missing_value=<value>."
            )

    def check_targets_not_held(self, rows: Rows) -> None:
        """A copy of the targets that the module keeps as an input would not be perturbed."""
        held = [
            value for space in self.scratch.namespaces.values() for value in space.values()
        ] + self.scratch.weights.buffers()
        for tensor in held:
            if rows.targets.numel() > 1 and is_copy(tensor, rows.targets):
                before, saved = self.predictions(rows).clone(), tensor.clone()
                tensor.detach().mul_(2).add_(1)
                moved = _differ(before, self.predictions(rows))
                tensor.detach().copy_(saved)
                if moved:
                    raise UnsupportedSetupError(
                        "The module predicts from its own copy of the noisy targets, which the twins would "
                        "not perturb. Pass that input in the batch: (noisy, noisy)."
                    )

    def _predict(self, rows: Rows, batch: Any) -> Tensor:
        with torch.no_grad(), self.scratch.precision.forward_context():
            return self.layout.predict(self.scratch.module, batch, rows.targets)


def _fillers_never_drawn(targets: Tensor, draws: Iterable[Tensor]) -> Tensor:
    """For a loss on a random subset: the targets that stand for gaps, which no draw ever uses.

    A real value that happens not to be drawn is still data. A filler recurs, or lies far from the rest.
    """
    values, which, counts = targets.unique(return_inverse=True, return_counts=True)
    distances = (values - targets.median()).abs()
    suspect = (counts > 1) | (distances > 20 * distances[which].median())
    expected = torch.zeros(len(values), device=values.device)
    for used in draws:
        suspect[which[used]] = False
        expected += counts * used.float().mean()
        if not suspect.any():
            break
    # By chance a value is missed with a probability of at most exp(−expected).
    return (suspect & (expected > 20))[which]


def _observed(rows: Rows) -> Tensor:
    return torch.ones_like(rows.targets, dtype=torch.bool) if rows.observed is None else rows.observed


def _differ(a: Tensor, b: Tensor) -> bool:
    return not torch.allclose(a, b, rtol=1e-6, atol=0, equal_nan=True)
