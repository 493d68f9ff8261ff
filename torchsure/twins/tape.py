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
from torch.utils._python_dispatch import TorchDispatchMode

_aten = torch.ops.aten
_WRITES_OUT = (_aten.mm, _aten.bmm, _aten.addmm, _aten.baddbmm, _aten.sum, _aten.mean, _aten.cat)


@dataclass(eq=False)
class Operation:
    function: Any
    args: list[Any]
    kwargs: dict[str, Any]
    result: Any

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self.function.tags


class Recorder(TorchDispatchMode):
    """Sees operations below autograd and ``vmap``, so backward passes and batching are already worked out."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: list[Operation] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _aten.lift_fresh.default:
            func = _aten.clone.default  # a literal that the step may go on to change in place
        if func is _aten.mul.Scalar and args[1] == 1:
            func, args = _aten.alias.default, args[:1]  # vmap scales every bias by one
        if func is _aten.relu.default and args[0].is_floating_point():
            func, args = (
                _aten.clamp_min.default,
                (args[0], 0),
            )  # which, unlike relu, truly writes into ``out``
        if func is _aten.clone.default and (factors := self._transposed_factors(args[0], kwargs or {})):
            func, args, kwargs = _aten.bmm.default, factors, None
        if (
            func is _aten.bmm.default
            and args[1].shape[-1] == 1 < args[0].shape[1]
            and args[0].mT.is_contiguous()
        ):
            # The gradient of a single output: as a row it takes a quarter of the time.
            row = self.__torch_dispatch__(func, types, (args[1].mT, args[0].mT))
            return row.view(*args[0].shape[:2], 1)
        result = func(*args, **(kwargs or {}))
        if not func.is_view and torch.Tag.inplace_view not in func.tags:
            options = {name: _pinned(value) for name, value in (kwargs or {}).items()}
            self.operations.append(Operation(func, _pinned(args), options, _pinned(result)))
        return result

    def _transposed_factors(self, tensor: Tensor, options: dict[str, Any]) -> list[Tensor] | None:
        """A linear layer's gradient comes as (AB)ᵀ. Making BᵀAᵀ costs less than copying it."""
        # MKL is slow at products with few columns.
        wide = tensor.ndim == 3 and tensor.shape[-1] >= 32
        if options.get("memory_format") is torch.contiguous_format and wide and tensor.mT.is_contiguous():
            writers = [op for op in self.operations if _memory(op.result) == _memory(tensor)]
            made = writers[-1] if writers else None
            if made and made.function is _aten.bmm.default and made.result.shape == tensor.mT.shape:
                later = self.operations[self.operations.index(made) :]
                if not any(
                    op.function._schema.is_mutable and _memory(op.args[0]) & _memory(made.args)
                    for op in later
                ):
                    return [made.args[1].mT, made.args[0].mT]
        return None


class Tape:
    """The recorded operations that lead to ``outputs``.

    Each writes its result where it did when recorded, so views need not be taken again. New inputs and
    weights are given by writing into the old ones, and ``run`` overwrites ``outputs``.
    """

    def __init__(self, operations: list[Operation], outputs: list[Tensor]) -> None:
        operations = _needed(operations, outputs)
        if any(isinstance(value, torch.Generator) for op in operations for value in op.kwargs.values()):
            raise RuntimeError("it draws from a generator of its own")
        _reuse_memory(operations, outputs)
        self.outputs = [output.detach() for output in outputs]
        self.is_random = any(op.is_random for op in operations)
        self._calls = [_as_call(op) for op in operations]

    def run(self) -> None:
        for call in self._calls:
            call()


def tensors_in(*values: Any) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(*value)
    return found


def _pinned(value: Any) -> Any:
    """The same memory in the shape that it has now, and outside autograd."""
    if isinstance(value, list | tuple):
        return [_pinned(item) for item in value]
    return value.data if isinstance(value, Tensor) else value


def _memory(*values: Any) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors_in(*values)}


def _needed(operations: list[Operation], outputs: list[Tensor]) -> list[Operation]:
    wanted, kept = _memory(outputs), []
    for op in reversed(operations):
        read = _memory(*op.args, *op.kwargs.values())
        # Batch norm updates its running statistics without saying so in its schema.
        has_effect = op.function._schema.is_mutable or op.is_random or "batch_norm" in op.function.name()
        if has_effect or wanted & (_memory(op.result) - read):
            wanted |= read
            kept.append(op)
    return kept[::-1]


def _reuse_memory(operations: list[Operation], outputs: list[Tensor]) -> None:
    """Let a result take the place of one that is no longer needed, so that a step stays in the cache."""
    touched = [tensors_in(*op.args, *op.kwargs.values(), op.result) for op in operations]
    places = [[tensor.untyped_storage().data_ptr() for tensor in tensors] for tensors in touched]
    last_use = {place: number for number, used in enumerate(places) for place in used}
    seen = _memory(outputs)
    homes: dict[int, torch.UntypedStorage] = {}
    free: dict[Any, list[torch.UntypedStorage]] = defaultdict(list)
    for number, op in enumerate(operations):
        seen |= _memory(*op.args, *op.kwargs.values())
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
    if _memory(results) <= _memory(*op.args, *op.kwargs.values()):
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
