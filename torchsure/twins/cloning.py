"""Deep copies of a module and its optimisers that hold no thread back to the original."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, Dataset

from torchsure.errors import UnsupportedSetupError
from torchsure.packages import is_lightning

_SHARED_LIGHTNING_CLASSES = ("Trainer", "Logger", "Callback", "LightningDataModule")


class _CopyGraphTensors(TorchFunctionMode):
    """Lets ``deepcopy`` take tensors that are part of a graph, such as ``self.last_loss``."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def clone(module: nn.Module, optimizers: list[Optimizer], extras: Any) -> tuple[Any, list[Optimizer], Any]:
    """Copy a module, its optimisers and ``extras`` together, so that they refer to each other's copies."""
    # A lazy layer's empty buffers refuse to be copied.
    lazy: list[Any] = [buffer for buffer in module.buffers() if is_lazy(buffer)]
    memo: dict[int, Any] = {id(b): type(b)(device=b.device, dtype=b.dtype) for b in lazy}
    own = {id(part) for part in (*module.modules(), *module.parameters(), *module.buffers())}
    cells: list[tuple[CellType, Any]] = []
    for value in _attribute_values(module):
        if isinstance(value, FunctionType | partial):
            _rebind(value, own, memo, cells)
        elif is_shared(value):
            memo[id(value)] = value
    # An optimiser's own pickling drops L-BFGS's parameter list, and a scheduler patches its step.
    copies = [memo.setdefault(id(optimizer), object.__new__(type(optimizer))) for optimizer in optimizers]
    states = [{key: value for key, value in vars(opt).items() if key != "step"} for opt in optimizers]
    try:
        with _CopyGraphTensors():
            twin, states, extras, contents = copy.deepcopy(
                (module, states, extras, [c for _, c in cells]), memo
            )
    except (TypeError, RuntimeError, copy.Error) as error:
        raise UnsupportedSetupError(
            f"The module cannot be copied ({error}), and the twins are copies of it. Keep open files, locks "
            "and connections outside the module, or leave them out in its __getstate__."
        ) from error
    for optimizer, state in zip(copies, states, strict=True):
        vars(optimizer).update(state)
    for (cell, _), content in zip(cells, contents, strict=True):
        cell.cell_contents = content
    for original, part in zip(module.modules(), twin.modules(), strict=True):
        if isinstance(part, nn.RNNBase):
            part.flatten_parameters()
        if (compiled := vars(original).get("_compiled_call_impl")) is not None:
            part._compiled_call_impl = memo.get(id(compiled))  # pickling drops what Module.compile set
    return twin, copies, extras


def is_shared(value: Any) -> bool:
    """Whether twins refer to this very object, and not to a copy."""
    return isinstance(value, DataLoader | Dataset) or is_lightning(value, *_SHARED_LIGHTNING_CLASSES)


def _attribute_values(module: nn.Module) -> Iterator[Any]:
    for part in module.modules():
        for value in vars(part).values():
            yield value
            if isinstance(value, list | tuple | dict) and 0 < len(value) <= 256:
                yield from value.values() if isinstance(value, dict) else value


def _rebind(
    value: Any, own: set[int], memo: dict[int, Any], cells: list[tuple[CellType, Any]], depth: int = 4
) -> bool:
    """Whether ``value`` leads to the module. A function that does is given a copy with cells of its own.

    ``deepcopy`` shares functions, so a lambda over ``self`` or a compiled step would train the real model.
    """
    if id(value) in own or id(value) in memo:
        return True
    if not depth:
        return False
    leads = partial(_rebind, own=own, memo=memo, cells=cells, depth=depth - 1)
    if isinstance(value, MethodType):
        return id(value.__self__) in own
    if isinstance(value, partial):
        return any([leads(part) for part in (value.func, *value.args, *value.keywords.values())])
    if not isinstance(value, FunctionType) or not value.__closure__:
        return False
    empty = CellType()
    bound = [cell != empty and leads(cell.cell_contents) for cell in value.__closure__]
    if not any(bound):
        return False
    closure = tuple(
        CellType() if moves else cell for cell, moves in zip(value.__closure__, bound, strict=True)
    )
    cells += [
        (new, old.cell_contents)
        for new, old in zip(closure, value.__closure__, strict=True)
        if new is not old
    ]
    rebound = FunctionType(value.__code__, value.__globals__, value.__name__, value.__defaults__, closure)
    rebound.__kwdefaults__ = value.__kwdefaults__
    memo[id(value)] = rebound
    return True
