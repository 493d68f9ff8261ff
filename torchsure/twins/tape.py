"""Recording the tensor operations of a function once, to repeat them without Python's overhead.

``make_fx`` does the same, but takes as long to trace a small step as that step takes a thousand times.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_aten = torch.ops.aten


@dataclass
class Operation:
    function: Any
    args: tuple[Any, ...]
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

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled while recording, and the guard against it is slow

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _aten.lift_fresh.default:
            func = _aten.clone.default  # a literal that the step may go on to change in place
        result = func(*args, **(kwargs or {}))
        self.operations.append(Operation(func, args, kwargs or {}, result))
        return result


class Tape:
    """The recorded operations that lead to ``outputs``.

    Every tensor that the recording did not make is kept by reference, so new inputs and weights are
    given by writing into the old ones.
    """

    def __init__(self, operations: list[Operation], outputs: list[Tensor]) -> None:
        operations = _needed(_without_fixed_views(operations), outputs)
        if any(isinstance(value, torch.Generator) for op in operations for value in op.kwargs.values()):
            raise RuntimeError("the step draws from a generator of its own")
        self.is_random = any(op.is_random for op in operations)
        self.run = _as_function(operations, outputs)
        devices = {t.device.type for op in operations for t in tensors_in(op.result)}
        if devices == {"cuda"}:
            self.run = _as_cuda_graph(self.run)


def tensors_in(*values: Any) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(*value)
    return found


def _inputs(op: Operation) -> list[Tensor]:
    return tensors_in(*op.args, *op.kwargs.values())


def _without_fixed_views(operations: list[Operation]) -> list[Operation]:
    """A view of a tensor that is kept by reference need not be taken again."""
    made: set[int] = set()
    kept = []
    for op in operations:
        inputs = {id(tensor) for tensor in _inputs(op)}
        if not op.function.is_view or made & inputs:
            made |= {id(tensor) for tensor in tensors_in(op.result)} - inputs
            kept.append(op)
    return kept


def _needed(operations: list[Operation], outputs: list[Tensor]) -> list[Operation]:
    wanted = {id(tensor) for tensor in outputs}
    kept = []
    for op in reversed(operations):
        has_effect = op.function._schema.is_mutable or op.is_random or "batch_norm" in op.function.name()
        if has_effect or any(id(tensor) in wanted for tensor in tensors_in(op.result)):
            wanted.update(id(tensor) for tensor in _inputs(op))
            kept.append(op)
    return kept[::-1]


def _as_function(operations: list[Operation], outputs: list[Tensor]) -> Callable[[], list[Tensor]]:
    """Write the operations out as straight-line Python. Values go in by name, never as text."""
    constants: dict[str, Any] = {}
    variables: dict[int, str] = {}

    def read(value: Any) -> str:
        if id(value) in variables:
            return variables[id(value)]
        if isinstance(value, list | tuple) and tensors_in(value):
            return f"[{', '.join(map(read, value))}]"
        constants[f"c{len(constants)}"] = value
        return f"c{len(constants) - 1}"

    def write(value: Any) -> str:
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(write, value))}]"
        return variables.setdefault(id(value), f"v{len(variables)}") if isinstance(value, Tensor) else "_"

    lines = []
    for op in operations:
        if op.function is _aten.detach.default:
            variables[id(op.result)] = read(op.args[0])
            continue
        arguments = [*map(read, op.args), *(f"{name}={read(value)}" for name, value in op.kwargs.items())]
        call = f"{read(op.function._op)}({', '.join(arguments)})"
        lines.append(f"{write(op.result)} = {call}")
    lines.append(f"return [{', '.join(map(read, outputs))}]")
    exec("def run():\n    " + "\n    ".join(lines), constants)
    return torch.no_grad()(constants["run"])


def _as_cuda_graph(run: Callable[[], list[Tensor]]) -> Callable[[], list[Tensor]]:
    """One launch in place of one for each operation."""
    graph = torch.cuda.CUDAGraph()
    # The loader's pinning thread must stay free to allocate during the capture.
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            outputs = run()
        finally:
            graph.capture_end()

    def replay(_keep_alive: Any = run) -> list[Tensor]:
        graph.replay()
        return outputs

    return replay
