"""Running the user's code once for all lanes, under ``vmap``."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.func import vmap
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from torchsure._data import trees
from torchsure._data.layout import Rows
from torchsure._data.trees import Leaves
from torchsure._engine.twins import Twins
from torchsure._isolation.state import Changes, apply
from torchsure._step import calls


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


def _gaussian_nll(
    mean: Tensor, target: Tensor, var: Any, full: bool = False, eps: float = 1e-6, reduction: str = "mean"
) -> Tensor:
    """Torch's own checks that no variance is negative, and ``vmap`` cannot branch on that."""
    var = var if isinstance(var, Tensor) else torch.full_like(mean, var)
    var = var[..., None] if var.ndim < mean.ndim else var
    var = var + (var.clamp(min=eps) - var).detach()
    loss = (var.log() + (mean - target) ** 2 / var + full * math.log(2 * math.pi)) / 2
    return loss if reduction == "none" else getattr(loss, reduction)()


@contextmanager
def _distributions_unchecked() -> Iterator[None]:
    """Their checks branch too. The model's own step has made them."""
    checks = Distribution._validate_args
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(checks)


class _Substitute(TorchFunctionMode):
    """Gives every call the lanes' batched tensors in place of the model's, however the code came by those."""

    def __init__(self, batched: dict[int, Tensor], stacks: dict[int, Tensor]) -> None:
        super().__init__()
        self._batched, self._stacks = batched, stacks
        self.shared_statistics: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.item and args[0].is_floating_point():
            return _UNKNOWN  # if this NaN reaches the gradient, the check on the control fails
        own = self._batched
        if calls.name_of(func) == "batch_norm" and (stacks := self._alike_statistics(args, kwargs)):
            own = own | {key: stack[0] for key, stack in stacks.items()}
            self.shared_statistics += stacks.values()
        args, kwargs = calls.map_tensors((args, kwargs or {}), lambda tensor: own.get(id(tensor), tensor))
        return (_gaussian_nll if func is F.gaussian_nll_loss else func)(*args, **kwargs)

    def _alike_statistics(self, args: Any, kwargs: Any) -> dict[int, Tensor]:
        """A frozen backbone's batch norm sees the same in every lane, and so need be computed only once."""
        tensors = calls.tensors_in(args, kwargs)
        stacks = {id(tensor): self._stacks[id(tensor)] for tensor in tensors if id(tensor) in self._stacks}
        differs = any(map(torch._C._functorch.is_batchedtensor, tensors))
        return {} if differs or any(s.requires_grad or (s != s[0]).any() for s in stacks.values()) else stacks


def over_lanes(
    twins: Twins,
    stacks: dict[str, Tensor],
    rows: Rows,
    shared: Leaves,
    per_lane: dict[str, Any],
    function: Callable[[Any, Leaves, dict[str, Any]], Any],
) -> Tensor:
    """``function(batch, leaves, own)`` for each lane. ``per_lane["targets"]`` holds its leaves of the batch."""
    model, held = twins.model_tensors(), rows.layout.held
    followers: list[Tensor] = []

    def one_lane(tensors: dict[str, Tensor], own: dict[str, Any]) -> Any:
        leaves = rows.leaves | shared | {path: leaf.clone() for path, leaf in own["targets"].items()}
        batched = {id(model[name]): tensor for name, tensor in tensors.items()}
        batched |= {id(tensor): leaves[path] for path, tensor in held.items()}
        batch = trees.rebuild(rows.batch, leaves)
        with _Substitute(batched, {id(model[name]): stack for name, stack in stacks.items()}) as mode:
            result = function(batch, leaves | held, own)
        followers.extend(mode.shared_statistics)
        for name, tensor in twins.model_tensors().items():
            if tensor is not model[name]:
                tensors[name].copy_(tensor)
        return result

    # vmap would run a fused attention kernel once for each lane.
    with (
        torch.compiler.set_stance("force_eager"),
        sdpa_kernel(SDPBackend.MATH),
        _distributions_unchecked(),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "There is a performance drop")
        results = vmap(one_lane, randomness="same")(stacks, per_lane)
    for stack in followers:
        stack[1:] = stack[0].clone()
    return results


def hide_state(module: nn.Module, assigned: Changes) -> None:
    """Put NaN in place of metrics and of what earlier steps left on the module, which would differ by lane.

    The caller is backstage, so this is undone with everything else.
    """
    hidden: Changes = {
        key: _UNKNOWN if isinstance(value, float) else torch.full_like(value, math.nan)
        for key, value in assigned.items()
        if isinstance(value, float) or (isinstance(value, Tensor) and value.is_floating_point())
    }
    apply(hidden)
    for part in module.modules():
        if any(cls.__module__ == "torchmetrics.metric" for cls in type(part).__mro__):
            stubs = ("forward", "update", "compute", "reset")
            vars(part).update(dict.fromkeys(stubs, lambda *args, **kwargs: torch.tensor(math.nan)))
