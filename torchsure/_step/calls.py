"""Naming the tensor operations that a step calls, so that one can be recognised when the step runs again."""

import sys
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import Tensor

Site = tuple[str, tuple[Any, ...], int]
"""An operation's name, the lines of the user's code that led to it, and how often those had called it before."""

DIFFERENCES = frozenset(
    {"sub", "isub", "rsub", "subtract", "dist", "pairwise_distance"}
    | {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "gaussian_nll_loss"}
)
OTHER_LOSSES = frozenset(
    {"cross_entropy", "nll_loss", "poisson_nll_loss", "kl_div", "cosine_similarity"}
    | {"binary_cross_entropy", "binary_cross_entropy_with_logits", "multilabel_soft_margin_loss"}
    | {"soft_margin_loss", "multi_margin_loss", "hinge_embedding_loss"}
)
PRODUCTS = frozenset({"mul", "rmul", "imul", "div", "truediv", "rdiv", "rtruediv", "xlogy"})
SELECTIONS = frozenset({"getitem", "gather", "take_along_dim", "index_select", "masked_select"})
SLICES = frozenset({"getitem", "split", "chunk", "tensor_split", "unbind", "narrow", "select"})
SUMS = frozenset({"mean", "sum", "nanmean", "nansum"})
STATISTICS = SUMS | {"std", "var", "std_mean", "var_mean", "median", "quantile", "amax", "amin", "max", "min"}
# These take from their tensor only its shape, type or device.
BLANKS = frozenset(
    {f"{kind}_like" for kind in ("zeros", "ones", "empty", "full", "rand", "randn", "randint")}
    | {"new_zeros", "new_ones", "new_full", "new_empty", "new_tensor", "new"}
)
# And these do so from all but their first.
LIKE_ANOTHER = frozenset({"view_as", "reshape_as", "expand_as", "type_as", "to"})
RESHAPES = LIKE_ANOTHER | {"view", "reshape", "squeeze", "unsqueeze", "flatten", "unflatten", "ravel"}
RESHAPES |= {"contiguous", "clone", "detach", "float", "double", "half", "bfloat16", "as_subclass", "alias"}

_FRAMEWORKS = ("torch.", "torchsure.", "lightning.", "pytorch_lightning.", "contextlib")


class Interrupted(BaseException):
    """Leaves the user's step early. It is no ``Exception``, so that the step cannot catch it by accident."""


def name_of(func: Callable[..., Any]) -> str:
    return getattr(func, "__name__", "").strip("_")


def is_in_place(func: Callable[..., Any]) -> bool:
    name = getattr(func, "__name__", "")
    augmented = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__")
    return name in augmented or (name.endswith("_") and not name.endswith("__") and name != "requires_grad_")


def tensors_in(*values: Any) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(*value)
        elif isinstance(value, dict):
            found += tensors_in(*value.values())
    return found


def map_tensors(value: Any, change: Callable[[Tensor], Any]) -> Any:
    """``value`` with each tensor changed, in the order of ``tensors_in``."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, dict):
        return {key: map_tensors(member, change) for key, member in value.items()}
    if isinstance(value, list | tuple) and tensors_in(value):
        members = [map_tensors(member, change) for member in value]
        return members if isinstance(value, list) else tuple(members)
    return value


def with_tensors(args: Any, kwargs: Any, tensors: list[Tensor]) -> tuple[Any, Any]:
    """A call's arguments with these tensors in place of its own."""
    remaining = iter(tensors)
    return map_tensors((args, kwargs), lambda _: next(remaining))


def call_step(step: Callable[[Any], Any], batch: Any) -> Any:
    """Run the user's step. Sites are counted from this frame, so that they do not depend on who asks."""
    return step(batch)


def _frames() -> list[FrameType]:
    frames, frame = [], sys._getframe(1)
    while frame.f_back is not None and frame.f_code is not call_step.__code__:
        frames.append(frame)
        frame = frame.f_back
    return frames


def _own_lines() -> tuple[Any, ...]:
    own = (frame for frame in _frames() if not frame.f_globals.get("__name__", "").startswith(_FRAMEWORKS))
    return tuple((frame.f_code, frame.f_lineno) for frame in own)


def is_within_forward() -> bool:
    return any(frame.f_code.co_name == "forward" for frame in _frames())


class Sites:
    """Gives the site of each call in one run of a step."""

    def __init__(self) -> None:
        self._calls: Counter[Any] = Counter()
        self._outer = 0

    def start_here(self) -> None:
        """For a step that ``call_step`` does not run: leave out the user's lines that led to this moment."""
        self._outer = len(_own_lines())

    def next(self, name: str) -> Site:
        lines = _own_lines()
        lines = lines[: len(lines) - self._outer]
        self._calls[name, lines] += 1
        return name, lines, self._calls[name, lines]
