"""One run of the user's step as a graph: which tensors come from the batch, and which from the weights."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from torchsure._data.trees import Path
from torchsure._step import calls
from torchsure._step.calls import Site, Sites

_TO_PYTHON = {
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
    "__array__",
    "item",
    "tolist",
    "numpy",
    "equal",
}


@dataclass(eq=False)
class Node:
    """A tensor, as it was between two changes in place."""

    value: Tensor
    op: "Op | None" = None
    parents: list["Node"] = field(default_factory=list)
    fields: tuple[Path, ...] = ()
    """The fields whose values flow into it."""
    selectors: tuple[Path, ...] = ()
    """The fields that reach it only as an index or through a comparison."""
    from_weights: bool = False
    trained: bool = False
    """Whether the loss can move it: it comes from the weights, and has not been detached."""


@dataclass(eq=False)
class Op:
    func: Callable[..., Any]
    args: Any
    kwargs: dict[str, Any]
    inputs: list[Node]
    site: Site
    outputs: list[Node] = field(default_factory=list)
    in_place: bool = False

    @property
    def given(self) -> list[Tensor]:
        return calls.tensors_in(self.args, self.kwargs)

    @property
    def name(self) -> str:
        return self.site[0]

    def run(self, inputs: list[Tensor], **options: Any) -> list[Tensor]:
        if self.in_place:
            inputs = [inputs[0].clone(), *inputs[1:]]
        args, kwargs = calls.with_tensors(self.args, self.kwargs, inputs)
        result = self.func(*args, **kwargs | options)
        return inputs[:1] if self.in_place else calls.tensors_in(result)


class Trace(TorchFunctionMode):
    def __init__(self, sources: dict[Path, Tensor], weights: Iterable[Tensor]) -> None:
        super().__init__()
        self.ops: list[Op] = []
        self.loss: Node | None = None
        self.differentiates = False
        """Whether the step takes gradients of its own, as for forces or a differential equation."""
        self.looks_at_data = False
        """Whether Python gets hold of a value from the batch, and so may treat other batches otherwise."""
        self.left_torch: set[Path] = set()
        self._sites = Sites()
        self._nodes = {id(w): Node(w, from_weights=True, trained=True) for w in weights if w.requires_grad}
        self.sources = {
            path: self._nodes.setdefault(id(tensor), Node(tensor, fields=(path,)))
            for path, tensor in sources.items()
        }
        self._by_memory = {_memory(node.value): node for node in self._nodes.values()}
        self._kept: list[Tensor] = []  # so that no id is used twice

    def record(self, step: Callable[[Any], Any], batch: Any) -> "Trace":
        try:
            with torch.enable_grad(), self:
                loss = calls.call_step(step, batch)
            self.loss = self.node(loss) if isinstance(loss, Tensor) else self.loss
        except calls.Interrupted:
            pass
        return self

    def node(self, tensor: Tensor) -> Node:
        node = self._nodes.get(id(tensor))
        if node is None and (node := self._by_memory.get(_memory(tensor))) is not None:
            self._nodes[id(tensor)] = node  # as_subclass makes a new object without telling any mode
            self._kept.append(tensor)
        if node is None:
            # With a history that we did not see, it comes from a script of the weights.
            is_scripted = tensor.grad_fn is not None and not isinstance(tensor.grad_fn, BackwardCFunction)
            node = self._nodes[id(tensor)] = Node(tensor, from_weights=is_scripted)
        if isinstance(tensor.grad_fn, BackwardCFunction) and not node.from_weights:
            # A custom function has done its work outside torch, as a CT projector may. Autograd knows its inputs.
            earlier = [function for function, _ in tensor.grad_fn.next_functions if function is not None]
            inputs = [other for other in self._nodes.values() if other.value.grad_fn in earlier]
            node.from_weights, node.fields = True, _fields_of(inputs)
        node.trained = node.from_weights and tensor.requires_grad
        return node

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = calls.name_of(func), kwargs or {}
        tensors = calls.tensors_in(args, kwargs)
        inputs = [self.node(tensor) for tensor in tensors]
        if name == "backward":
            # Manual optimisation. The first loss that data reach ends the step, before any weight moves.
            self.loss = inputs[0]
            if self.loss.fields:
                raise calls.Interrupted
            return None
        if name in ("numpy", "array", "tolist"):
            self.left_torch.update(inputs[0].fields)
        if getattr(func, "__name__", "") in _TO_PYTHON:
            self.looks_at_data |= not inputs[0].from_weights and bool(inputs[0].fields or inputs[0].selectors)
        self.differentiates |= func is torch.autograd.grad
        if in_place := calls.is_in_place(func) and bool(inputs):
            inputs[0].value = tensors[0].as_subclass(Tensor).detach().clone()
        result = func(*args, **kwargs)
        outputs = tensors[:1] if in_place else calls.tensors_in(result)
        if outputs:
            op = Op(func, args, kwargs, inputs, self._sites.next(name), in_place=in_place)
            op.in_place |= kwargs.get("inplace") is True
            op.outputs = [self._made(op, number, tensor) for number, tensor in enumerate(outputs)]
            self.ops.append(op)
        return result

    def _made(self, op: Op, number: int, tensor: Tensor) -> Node:
        parents = op.inputs
        if op.name in calls.BLANKS:
            parents = []
        elif op.name in calls.LIKE_ANOTHER:
            parents = parents[:1]
        elif op.name == "broadcast_tensors":
            parents = [parents[number]]
        data = [] if tensor.dtype == torch.bool else parents[:1] if op.name in calls.SELECTIONS else parents
        fields = _fields_of(data)
        reached = dict.fromkeys(path for parent in parents for path in (*parent.fields, *parent.selectors))
        selectors = tuple(path for path in reached if path not in fields)
        from_weights = any(parent.from_weights for parent in parents)
        node = Node(
            tensor, op, parents, fields, selectors, from_weights, from_weights and tensor.requires_grad
        )
        self._nodes[id(tensor)] = self._by_memory[_memory(tensor)] = node
        self._kept.append(tensor)
        return node

    def replay(
        self,
        wanted: list[Node],
        changed: dict[Node, Tensor],
        constant: Callable[[Op], bool] = lambda op: False,
        operands: dict[tuple[Op, Node], Tensor] | None = None,
    ) -> list[Tensor]:
        """What the ``wanted`` tensors would have been with other values for some earlier ones.

        ``operands`` changes a tensor for one operation alone, and a ``constant`` operation keeps its result.
        """
        values, operands = dict(changed), operands or {}
        needed = {node.op for node in ancestors(wanted)}
        for op in self.ops:
            is_affected = op in needed and any(n in values or (op, n) in operands for n in op.inputs)
            # A gradient cannot be taken again from values that have no history.
            if is_affected and op.func is not torch.autograd.grad and not constant(op):
                inputs = [operands.get((op, n), values.get(n, n.value)) for n in op.inputs]
                for node, value in zip(op.outputs, op.run(inputs), strict=True):
                    values.setdefault(node, value)
        return [values.get(node, node.value) for node in wanted]


def _fields_of(nodes: list[Node]) -> tuple[Path, ...]:
    return tuple(dict.fromkeys(path for node in nodes for path in node.fields))


def _memory(tensor: Tensor) -> Any:
    dense = tensor.layout == torch.strided and not tensor.is_nested
    return (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype) if dense else id(tensor)


def ancestors(nodes: Iterable[Node]) -> set[Node]:
    """These nodes and all that they are computed from."""
    found, waiting = set(), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += node.parents
    return found


def descendants(trace: Trace, nodes: Iterable[Node]) -> set[Node]:
    """These nodes and all that are computed from them."""
    found = set(nodes)
    for op in trace.ops:
        found.update(node for node in op.outputs if not found.isdisjoint(node.parents))
    return found
