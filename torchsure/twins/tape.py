"""Recording the tensor operations of a function once, to repeat them without Python's overhead.

``make_fx`` records too, but tracing a small step with it takes longer than many whole fits.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_aten = torch.ops.aten
_WRITES_OUT = (_aten.mm, _aten.bmm, _aten.addmm, _aten.baddbmm, _aten.sum, _aten.mean, _aten.cat)


@dataclass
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
        result = func(*args, **(kwargs or {}))
        if not func.is_view and torch.Tag.inplace_view not in func.tags:
            options = {name: _pinned(value) for name, value in (kwargs or {}).items()}
            self.operations.append(Operation(func, _pinned(args), options, _pinned(result)))
        return result


class Tape:
    """The recorded operations that lead to ``outputs``.

    Each writes its result where it did when recorded, so views need not be taken again. New inputs and
    weights are given by writing into the old ones, and ``run`` overwrites ``outputs``.
    """

    def __init__(self, operations: list[Operation], outputs: list[Tensor]) -> None:
        operations = _needed(operations, outputs)
        if any(isinstance(value, torch.Generator) for op in operations for value in op.kwargs.values()):
            raise RuntimeError("it draws from a generator of its own")
        self.outputs = [output.detach() for output in outputs]
        self.is_random = any(op.is_random for op in operations)
        self._calls = [_as_call(op) for op in operations]
        self._graph: torch.cuda.CUDAGraph | None = None
        results = tensors_in([op.result for op in operations])
        if results and all(tensor.is_cuda for tensor in results):
            self._graph = _as_cuda_graph(self.run)

    def run(self) -> None:
        if self._graph is not None:
            self._graph.replay()
        else:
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


def _as_cuda_graph(run: Callable[[], None]) -> torch.cuda.CUDAGraph:
    """One launch in place of one for each operation."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        # The loader's pinning thread must stay free to allocate during the capture.
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            run()
        finally:
            graph.capture_end()
    return graph
