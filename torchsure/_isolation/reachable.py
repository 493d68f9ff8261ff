"""Finding every place in which the user's code can keep state: attributes, containers, globals and closures."""

import io
import random
import sys
import sysconfig
import threading
from collections import deque
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset

from torchsure._isolation import places
from torchsure._isolation.places import Place

_MAX_DEPTH = 8
_MAX_COPIED = 1024  # entries; a longer list or dict is a log, or the data themselves
_MAX_ENTERED = 128
_MAX_ARRAY_BYTES = 2**16
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_PLAIN = (type(None), bool, int, float, str, bytes)
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")})
# Rewinding a writer, a progress bar or a trainer would corrupt it, and twins are kept from them anyway.
_INFRASTRUCTURE = frozenset(
    {"torchsure", "torch", "lightning", "pytorch_lightning", "numpy", "pandas", "matplotlib", "tqdm", "rich"}
    | {"tensorboard", "tensorboardX", "wandb", "mlflow", "optuna", "pytest", "_pytest"}
    | sys.stdlib_module_names - {"types", "argparse", "builtins", "abc", "typing", "collections"}
)
_RESOURCES = (io.IOBase, threading.Thread, type(threading.Lock()), type(threading.RLock()))
_MODULE_STORES = {"_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks"}
_MODULE_STORES |= {"_forward_pre_hooks_with_kwargs"}
_MODULE_PLUMBING = (vars(nn.Module()).keys() - _MODULE_STORES) | {"_trainer", "_fabric"}


class Explorer:
    """Walks from some objects to the places that they lead to, and meets each place once."""

    def __init__(
        self, known: dict[int, Place], avoided: list[Any], watch: Callable[[Tensor], Place], into_data: bool
    ) -> None:
        """``known`` are earlier places by their ``identity``. ``watch`` makes the place of a new tensor."""
        self._known, self._watch, self._into_data = known, watch, into_data
        self._seen: dict[Any, Any] = {id(thing): thing for thing in avoided}
        self.found: dict[Place, Any] = {}
        self.names: dict[Place, str] = {}

    def explore(self, value: Any, name: str, depth: int = 0) -> None:
        if type(value) in _PLAIN or id(value) in self._seen or depth > _MAX_DEPTH:
            return
        self._seen[id(value)] = value
        if isinstance(value, nn.Module):
            self._enter(
                self._place(places.Namespace, vars(value)), name, 0, _MODULE_PLUMBING, limit=sys.maxsize
            )
            self._explore_class(type(value))
            if isinstance(value, nn.modules.lazy.LazyModuleMixin):
                self._enter(self._place(places.ClassOf, value), name, depth)
        elif isinstance(value, Tensor):
            if _is_watchable(value):
                self._enter(self._known.get(id(value)) or self._watch(value), name, depth)
        elif isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
            self._enter(self._place(places.Generator, value), name, depth)
        elif isinstance(value, np.ndarray):
            if value.nbytes <= _MAX_ARRAY_BYTES and value.flags.writeable and value.dtype.kind in "biufc":
                self._enter(self._place(places.Array, value), name, depth)
        elif isinstance(value, list | dict) and len(value) > _MAX_COPIED:
            self._enter(self._place(places.Log, value), name, depth)
        elif isinstance(value, dict):
            self._enter(self._place(places.Namespace, value), name, depth)
        elif isinstance(value, list | deque | set):
            self._enter(self._place(places.Collection, value), name, depth)
        elif isinstance(value, tuple):
            for number, member in enumerate(value[:_MAX_ENTERED]):
                self.explore(member, f"{name}.{number}", depth + 1)
        elif isinstance(value, FunctionType):
            self._explore_function(value, depth)
        elif isinstance(value, MethodType):
            self.explore((value.__func__, value.__self__), name, depth)
        elif isinstance(value, partial):
            self.explore((value.func, *value.args, *value.keywords.values()), name, depth)
        elif isinstance(value, type):
            self._explore_class(value)
        elif self._keeps_state(value):
            self._enter(self._place(places.Namespace, vars(value)), name, depth)
            self._explore_class(type(value))

    def _keeps_state(self, value: Any) -> bool:
        if type(getattr(value, "__dict__", None)) is not dict or isinstance(value, ModuleType):
            return False
        if isinstance(value, Dataset | DataLoader):
            return self._into_data
        if isinstance(value, Optimizer | LRScheduler | torch.amp.GradScaler):
            return True
        packages = {cls.__module__.partition(".")[0] for cls in type(value).__mro__}
        return not packages & _INFRASTRUCTURE and not any(
            isinstance(v, _RESOURCES) for v in vars(value).values()
        )

    def _place(self, kind: Callable[..., Place], holder: Any, *arguments: Any) -> Place:
        known = self._known.get(id(holder))
        return known if type(known) is kind else kind(holder, *arguments)

    def _enter(self, place: Place, name: str, depth: int, skip: Any = (), limit: int = _MAX_ENTERED) -> None:
        self._seen[id(place.holder)] = place.holder
        self.found[place] = contents = place.read()
        self.names[place] = name
        members = list(place.members(contents))
        for key, member in members:
            if key not in skip and (len(members) <= limit or isinstance(member, nn.Module | nn.Parameter)):
                self.explore(
                    member, name if key in _MODULE_STORES else f"{name}.{key}".lstrip("."), depth + 1
                )

    def _explore_class(self, cls: type) -> None:
        for base in cls.__mro__:
            if ("class", base) not in self._seen and _is_users(sys.modules.get(base.__module__)):
                self._seen["class", base] = base
                members = {k: v for k, v in vars(base).items() if k != "__init__"}
                for member in members.values():
                    self._explore_function(getattr(member, "__func__", getattr(member, "fget", member)), 0)
                variables = [k for k, v in members.items() if k[0] != "_" and not hasattr(v, "__get__")]
                self._enter_variables(base, variables, 0)

    def _explore_function(self, function: Any, depth: int) -> None:
        if not isinstance(function, FunctionType) or ("function", function) in self._seen:
            return
        self._seen["function", function] = function
        self._explore_function(getattr(function, "__wrapped__", None), depth)
        if _is_installed(function.__code__.co_filename):
            return
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__" and id(cell) not in self._seen:
                self._enter(self._place(places.Cell, cell, name), "", depth)
        names = _names_used(function.__code__)
        spaces = [function.__globals__]
        spaces += [vars(v) for n in names if isinstance(v := spaces[0].get(n), ModuleType) and _is_users(v)]
        for space in spaces:
            variables = [n for n in names if n in space and not isinstance(space[n], ModuleType)]
            self._enter_variables(space, variables, depth)
        self.explore(function.__defaults__, "", depth + 1)

    def _enter_variables(self, holder: Any, names: list[str], depth: int) -> None:
        for name in names:
            if (key := (id(holder), name)) not in self._seen:
                self._seen[key] = holder
                self._enter(self._known.get(hash(key)) or places.Variables(holder, [name]), "", depth)


def may_hold_state(value: Any) -> bool:
    return type(value) not in _PLAIN and not (isinstance(value, Tensor) and value.grad_fn is not None)


def identity(place: Place) -> int:
    """What an ``Explorer`` knows this place by."""
    return hash((id(place.holder), *place.names)) if isinstance(place, places.Variables) else id(place.holder)


def _is_watchable(tensor: Tensor) -> bool:
    dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
    return dense and not is_lazy(tensor) and not tensor.is_inference() and tensor.grad_fn is None


def _is_users(module: Any) -> bool:
    """A notebook's module has no file."""
    file = getattr(module, "__file__", None)
    return not _is_installed(file) if file else getattr(module, "__name__", "__main__") == "__main__"


def _is_installed(file: str) -> bool:
    return file.startswith((*_INSTALLED, _PACKAGE, "<frozen")) or "site-packages" in file


_PACKAGE = __file__.rpartition("_isolation")[0]


@lru_cache(maxsize=1024)
def _names_used(code: CodeType) -> tuple[str, ...]:
    def names(code: CodeType) -> Iterator[str]:
        yield from code.co_names
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from names(constant)

    return tuple(dict.fromkeys(names(code)))
