"""Turning the user's ``training_step`` into a tape that gives all lanes' gradients at once."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from torchsure.data import trees
from torchsure.data.trees import Path
from torchsure.twins import attributes
from torchsure.twins.attributes import Changes
from torchsure.twins.steps import ModelStep
from torchsure.twins.tape import Recorder, Tape
from torchsure.twins.twin import Twin

Leaves = dict[Path, Tensor]


class _Unknown(float):
    """Stands for a number that differs between lanes. It may be logged or summed, but not decided on."""

    def _refuse(self, *_: Any) -> Any:
        raise RuntimeError("the step branches on a tensor's value")

    def _propagate(self, *_: Any) -> Any:
        return self

    __lt__ = __le__ = __gt__ = __ge__ = __bool__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _propagate
    __pow__ = __abs__ = __neg__ = _propagate


_UNKNOWN = _Unknown("nan")


class _ItemsUnknown(TorchFunctionMode):
    """Lets ``loss.item()`` pass under ``vmap``. If its NaN reaches the gradient, the check on the control fails."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.item and args[0].is_floating_point():
            return _UNKNOWN
        return func(*args, **(kwargs or {}))


class _Loss(nn.Module):
    def __init__(self, template: Twin, step: ModelStep) -> None:
        super().__init__()
        self.module, self.template, self.step = template.module, template, step

    def forward(self, leaves: Leaves) -> Any:
        with _ItemsUnknown():
            return self.template.loss(self.step, trees.rebuild(self.step.batch, leaves))


def trace(
    template: Twin,
    step: ModelStep,
    weights: list[Tensor],
    shared: Leaves,
    per_lane: Leaves,
    set_in_step: Changes,
) -> Tape:
    """A tape that gives the stacked counterparts of the step's gradients, and then their first lanes.

    ``template`` is used up: it ends up holding tensors that are valid only inside ``vmap``.
    """
    _hide_state(template, set_in_step)
    template.go_to(step.moment)
    loss, trained = _Loss(template, step), list(step.gradients)
    tensors = [weight.detach().requires_grad_(number in trained) for number, weight in enumerate(weights)]
    named = {f"module.{name}": tensor for name, tensor in zip(template.weights.names, tensors, strict=True)}

    def one_lane(own: dict[str, Tensor], leaves: Leaves) -> Any:
        return functional_call(loss, own, (shared | leaves,))

    # Made beforehand, so that the loss itself, which no gradient needs, drops off the tape.
    seed = weights[trained[0]].new_full(weights[0].shape[:1], 1 / step.accumulate)
    # vmap would run a fused attention kernel once for each lane.
    with (
        torch.compiler.set_stance("force_eager"),
        sdpa_kernel(SDPBackend.MATH),
        torch.enable_grad(),
        Recorder() as recorder,
    ):
        losses = vmap(one_lane, randomness="same")(named, per_lane)
        gradients = torch.autograd.grad(
            losses.reshape(seed.shape), [tensors[n] for n in trained], seed, materialize_grads=True
        )
        outputs = [gradient.contiguous() for gradient in gradients]
        outputs += [gradient[0] for gradient in outputs]
    return Tape(recorder.operations, outputs)


def _hide_state(template: Twin, set_in_step: Changes) -> None:
    """Put NaN in place of metrics and of what earlier steps left on the module, which would differ by lane."""
    hidden: Changes = {
        key: _UNKNOWN if isinstance(value, float) else torch.full_like(value, math.nan)
        for key, value in set_in_step.items()
        if isinstance(value, float) or (isinstance(value, Tensor) and value.is_floating_point())
    }
    attributes.assign(template.namespaces, hidden)
    for part in template.module.modules():
        if attributes.is_metric(part):
            stubs = ("forward", "update", "compute", "reset")
            vars(part).update(dict.fromkeys(stubs, lambda *args, **kwargs: torch.tensor(math.nan)))
