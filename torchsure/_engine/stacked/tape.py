"""Recording the tensor operations of a function once, to repeat them without Python's overhead.

``make_fx`` and ``torch.compile`` take too long to start for a fit that lasts a second.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from torchsure._step.calls import tensors_in

try:
    from torch.utils._python_dispatch import TorchDispatchMode
except ImportError:  # it is private; without it no recording starts, and the twins step in turn
    TorchDispatchMode = object  # type: ignore[misc, assignment]

_aten = torch.ops.aten
_WRITES_OUT = (_aten.mm, _aten.bmm, _aten.addmm, _aten.baddbmm, _aten.sum, _aten.mean, _aten.cat)


@dataclass(eq=False)
class Operation:
    function: Any
    args: list[Any]
    kwargs: dict[str, Any]
    result: Any

    def __post_init__(self) -> None:
        self.is_random = torch.Tag.nondeterministic_seeded in self.function.tags
        self.reads = _memory(self.args, self.kwargs)
        self.creates = _memory(self.result) - self.reads
        arguments = self.function._schema.arguments
        given = dict(zip((argument.name for argument in arguments), self.args, strict=False)) | self.kwargs
        written = [a.name for a in arguments if a.alias_info is not None and a.alias_info.is_write]
        if (
            "batch_norm" in self.function.name()
            and given.get("training")
            and "backward" not in self.function.name()
        ):
            written += ["running_mean", "running_var"]  # which its schema does not mention
        self.changes = _memory([given.get(name) for name in written])


class Recorder(TorchDispatchMode):
    """Sees operations below autograd and ``vmap``, so backward passes and batching are already worked out."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: list[Operation] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _aten.lift_fresh.default:
            func = _aten.clone.default  # a literal that the step may go on to change in place
        elif func is _aten.mul.Scalar and args[1] == 1:
            func, args = _aten.alias.default, args[:1]  # vmap scales every bias by one
        elif func is _aten.relu.default and args[0].is_floating_point():
            func, args = (
                _aten.clamp_min.default,
                (args[0], 0),
            )  # which, unlike relu, truly writes into ``out``
        result = func(*args, **(kwargs or {}))
        if not func.is_view and torch.Tag.inplace_view not in func.tags and func.namespace != "profiler":
            options = {name: _pinned(value) for name, value in (kwargs or {}).items()}
            self.operations.append(Operation(func, _pinned(args), options, _pinned(result)))
        return result

    def contiguous(self, gradient: Tensor) -> Tensor:
        """A linear layer's gradient comes as (AB)ᵀ. Making BᵀAᵀ in its place costs less than copying it."""
        made = next(
            (op for op in reversed(self.operations) if _memory(gradient) & (op.creates | op.changes)), None
        )
        # MKL is slow at products with few columns.
        is_wide = gradient.ndim == 3 and gradient.shape[-1] >= 32 and not gradient.is_contiguous()
        if is_wide and made and made.function is _aten.bmm.default and made.result.shape == gradient.mT.shape:
            later = self.operations[self.operations.index(made) :]
            if gradient.mT.is_contiguous() and not any(op.changes & made.reads for op in later):
                return torch.bmm(made.args[1].mT, made.args[0].mT)
        return gradient.contiguous()


class Tape:
    """The recorded operations that lead to ``outputs``, or that change the tensors in ``state``.

    Each writes its result where it did when recorded, so views need not be taken again. New inputs and
    weights are given by writing into the old ones, and ``run`` overwrites ``outputs``. If ``variables`` names
    all that will be given anew, whatever does not depend on them keeps its result and is not repeated.

    >>> x, total = torch.ones(2), torch.zeros(2)
    >>> with Recorder() as recorder:
    ...     y = 3 * x
    ...     _ = total.add_(y)
    >>> tape = Tape(recorder.operations, [y], state=[total])
    >>> _ = x.fill_(2)
    >>> tape.run()
    >>> tape.outputs, total
    ([tensor([6., 6.])], tensor([9., 9.]))
    """

    def __init__(
        self,
        operations: list[Operation],
        outputs: list[Tensor],
        state: list[Tensor],
        variables: list[Tensor] | None = None,
    ) -> None:
        if variables is not None:
            operations = _depending_on(operations, _memory(variables))
        operations = _needed(operations, _memory(outputs, state))
        if any(isinstance(value, torch.Generator) for op in operations for value in op.kwargs.values()):
            raise RuntimeError("it draws from a generator of its own")
        ours = _memory(state).union(*(op.creates for op in operations))
        if any(op.changes - ours for op in operations):
            raise RuntimeError("it changes a plain tensor in place")
        _reuse_memory(operations, outputs)
        self.outputs = [output.detach() for output in outputs]
        self.is_random = any(op.is_random for op in operations)
        self._calls = [_as_call(op) for op in operations]

    def run(self) -> None:
        for call in self._calls:
            call()


def _pinned(value: Any) -> Any:
    """The same memory in the shape that it has now, and outside autograd."""
    if isinstance(value, list | tuple):
        return [_pinned(item) for item in value]
    return value.data if isinstance(value, Tensor) else value


def _memory(*values: Any) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors_in(*values)} - {0}


def _needed(operations: list[Operation], wanted: set[int]) -> list[Operation]:
    kept = []
    for op in reversed(operations):
        # A draw that nothing uses still moves the stream for the next.
        if op.is_random or wanted & (op.creates | op.changes):
            wanted |= op.reads
            kept.append(op)
    return kept[::-1]


def _depending_on(operations: list[Operation], variable: set[int]) -> list[Operation]:
    """A tensor that is changed in place later is variable from its start, so go round until nothing is added."""
    kept: list[Operation] = []
    while True:
        found = []
        for op in operations:
            if variable & (op.reads | op.creates):
                variable |= op.creates | op.changes
                found.append(op)
        if len(found) == len(kept):
            return kept
        kept = found


def _reuse_memory(operations: list[Operation], outputs: list[Tensor]) -> None:
    """Let a result take the place of one that is no longer needed, so that a tape holds few activations."""
    touched = [tensors_in(op.args, op.kwargs, op.result) for op in operations]
    places = [[tensor.untyped_storage().data_ptr() for tensor in tensors] for tensors in touched]
    last_use = {place: number for number, used in enumerate(places) for place in used}
    seen = _memory(outputs) | {0}
    homes: dict[int, torch.UntypedStorage] = {}
    free: dict[Any, list[torch.UntypedStorage]] = defaultdict(list)
    for number, op in enumerate(operations):
        seen |= op.reads
        for storage in (tensor.untyped_storage() for tensor in tensors_in(op.result)):
            if storage.data_ptr() not in seen:
                spare = free[storage.device, storage.nbytes()]
                homes[storage.data_ptr()] = spare.pop() if spare else storage
                seen.add(storage.data_ptr())
        for place in dict.fromkeys(places[number]):
            if last_use[place] == number and place in homes:
                free[homes[place].device, homes[place].nbytes()].append(homes[place])
    for tensors, used in zip(touched, places, strict=True):
        for tensor, place in zip(tensors, used, strict=True):
            if place in homes:
                tensor.set_(homes[place], tensor.storage_offset(), tensor.shape, tensor.stride())


def _as_call(op: Operation) -> Callable[[], Any]:
    compute = partial(op.function._op, *op.args, **op.kwargs)
    results = tensors_in(op.result)
    if not op.creates:
        return compute
    if op.function is _aten.clone.default:
        return partial(results[0].copy_, op.args[0])
    if len(results) == 1 and (variant := _out_variant(op.function)):
        return partial(variant._op, *op.args, **op.kwargs, **{variant._schema.arguments[-1].name: results[0]})

    def compute_and_copy() -> None:
        for kept, new in zip(results, tensors_in(compute()), strict=True):
            kept.copy_(new)

    return compute_and_copy


@cache
def _out_variant(function: Any) -> Any:
    """The overload that writes into a given tensor, for operations known to keep that tensor's shape."""
    packet = function.overloadpacket
    if torch.Tag.pointwise in function.tags or packet in _WRITES_OUT:
        wanted = [(argument.name, argument.type) for argument in function._schema.arguments]
        for overload in (getattr(packet, name) for name in packet.overloads()):
            arguments = overload._schema.arguments
            if arguments and arguments[-1].is_out and [(a.name, a.type) for a in arguments[:-1]] == wanted:
                return overload
    return None
