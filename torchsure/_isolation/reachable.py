"""Finding every place in which the user's code can keep state: attributes, containers, globals and closures."""

import io
import random
import sys
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from types import BuiltinMethodType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, Sampler

from torchsure._isolation import places
from torchsure._isolation.code import is_installed, is_users, names_used
from torchsure._isolation.places import Place
from torchsure._isolation.stand_ins import needs_stand_in
from torchsure._isolation.tensors import HeldArray, is_watchable

_MAX_DEPTH = 8
_MAX_COPIED = 1024  # entries; a longer list or dict is a log, or the data themselves
_MAX_ENTERED = 128
_MAX_COPIED_ARRAY_BYTES = 2**16
_MAX_ARRAY_BYTES = 2**25  # a larger array is taken to be data, which no step changes
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_PLAIN = (type(None), bool, int, float, str, bytes)
# Rewinding a writer, a progress bar or a trainer would corrupt it.
_INFRASTRUCTURE = frozenset(
    {"torchsure", "torch", "lightning", "pytorch_lightning", "numpy", "pandas", "matplotlib", "tqdm", "rich"}
    | {"tensorboard", "tensorboardX", "wandb", "mlflow", "optuna", "pytest", "_pytest"}
    | sys.stdlib_module_names - {"types", "argparse", "builtins", "abc", "typing", "collections"}
)
_STATEFUL = (Optimizer, LRScheduler, Sampler, torch.amp.GradScaler, torch.quasirandom.SobolEngine)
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
        self.needs_stand_ins = False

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
            if is_watchable(value):
                self._enter(self._known.get(id(value)) or self._watch(value), name, depth)
        elif isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
            self._enter(self._place(places.Generator, value), name, depth)
        elif isinstance(value, np.ndarray):
            self._explore_array(value, name, depth)
        elif isinstance(value, dict | list | deque | set):
            self._explore_container(value, name, depth)
        elif isinstance(value, tuple):
            for number, member in enumerate(value[:_MAX_ENTERED]):
                self.explore(member, f"{name}.{number}", depth + 1)
        elif isinstance(value, FunctionType):
            self._explore_function(value, depth)
        elif isinstance(value, MethodType):
            self.explore((value.__func__, value.__self__), name, depth)
        elif isinstance(value, BuiltinMethodType):
            self.explore(value.__self__, name, depth)
        elif isinstance(value, partial):
            self.explore((value.func, *value.args, *value.keywords.values()), name, depth)
        elif isinstance(value, type):
            self._explore_class(value)
        elif needs_stand_in(value):
            self.needs_stand_ins = True
        elif isinstance(value, DataLoader) and not self._into_data:
            self.explore((value.generator, getattr(value.sampler, "generator", None)), name, depth)
        elif self._keeps_state(value):
            if type(getattr(value, "__dict__", None)) is dict:
                self._enter(self._place(places.Namespace, vars(value)), name, depth)
            if slots := _slots_of(type(value)):
                self._enter(self._place(places.Slots, value, slots), name, depth)
            self._explore_class(type(value))

    def _explore_array(self, array: Any, name: str, depth: int) -> None:
        if not array.flags.writeable or array.dtype.kind not in "biufc":
            return
        if array.nbytes <= _MAX_COPIED_ARRAY_BYTES:
            self._enter(self._place(places.Array, array), name, depth)
        elif array.nbytes <= _MAX_ARRAY_BYTES and type(array) is np.ndarray and array.flags.forc:
            self._enter(self._place(HeldArray, array), name, depth)

    def _explore_container(self, container: Any, name: str, depth: int) -> None:
        is_dict = isinstance(container, dict)
        # An optimiser within another keeps such a dict, with an entry for each parameter.
        is_optimizer_state = is_dict and isinstance(next(iter(container), None), Tensor)
        is_edited = id(container) in self._known and self._known[id(container)].is_edited
        is_long = isinstance(container, list | dict) and len(container) > _MAX_COPIED
        if is_long and not (is_edited or is_optimizer_state):
            place = self._place(places.Log, container)
        else:
            place = self._place(places.Namespace if is_dict else places.Collection, container)
        place.is_edited = is_edited
        self._enter(place, name, depth, limit=sys.maxsize if is_optimizer_state else _MAX_ENTERED)

    def _keeps_state(self, value: Any) -> bool:
        if isinstance(value, Dataset | DataLoader):
            return self._into_data
        if isinstance(value, _STATEFUL):
            return True
        packages = {cls.__module__.partition(".")[0] for cls in type(value).__mro__}
        if packages & _INFRASTRUCTURE or isinstance(value, ModuleType):
            return False
        # A library's object that holds a file or a lock is likely a logger. No thread's work may be undone.
        resources = threading.Thread if is_users(sys.modules.get(type(value).__module__)) else _RESOURCES
        attributes = getattr(value, "__dict__", None)
        return type(attributes) is not dict or not any(isinstance(v, resources) for v in attributes.values())

    def _place(self, kind: Callable[..., Place], holder: Any, *arguments: Any) -> Place:
        known = self._known.get(id(holder))
        return known if known is not None and type(known) is kind else kind(holder, *arguments)

    def _enter(self, place: Place, name: str, depth: int, skip: Any = (), limit: int = _MAX_ENTERED) -> None:
        self._seen[id(place.holder)] = place.holder
        self.found[place] = contents = place.read()
        self.names[place] = name
        members = list(place.members(contents))
        for key, member in members:
            if key not in skip and (len(members) <= limit or isinstance(member, nn.Module | nn.Parameter)):
                inner = name if key in _MODULE_STORES else member_name(name, key)
                self.explore(member, inner, depth + 1)

    def _explore_class(self, cls: type) -> None:
        for base in cls.__mro__:
            if ("class", base) not in self._seen and is_users(sys.modules.get(base.__module__)):
                self._seen["class", base] = base
                members = {k: v for k, v in vars(base).items() if k != "__init__"}
                for member in members.values():
                    self._explore_function(getattr(member, "__func__", getattr(member, "fget", member)), 0)
                variables = [name for name, value in members.items() if _is_class_variable(name, value)]
                self._enter_variables(base, variables, 0)

    def _explore_function(self, function: Any, depth: int) -> None:
        if not isinstance(function, FunctionType) or ("function", function) in self._seen:
            return
        self._seen["function", function] = function
        self._explore_function(getattr(function, "__wrapped__", None), depth)
        if is_installed(function.__code__.co_filename):
            return
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__" and id(cell) not in self._seen:
                self._enter(self._place(places.Cell, cell, name), "", depth)
        names = names_used(function.__code__)
        spaces = [function.__globals__]
        spaces += [vars(v) for n in names if isinstance(v := spaces[0].get(n), ModuleType) and is_users(v)]
        for space in spaces:
            variables = [n for n in names if n in space and not isinstance(space[n], ModuleType)]
            self._enter_variables(space, variables, depth)
        self.explore((function.__defaults__, function.__kwdefaults__, vars(function) or None), "", depth)

    def _enter_variables(self, holder: Any, names: list[str], depth: int) -> None:
        for name in names:
            if (key := (id(holder), name)) not in self._seen:
                self._seen[key] = holder
                self._enter(self._known.get(hash(key)) or places.Variables(holder, [name]), "", depth)


def may_hold_state(value: Any) -> bool:
    return type(value) not in _PLAIN and not (isinstance(value, Tensor) and value.grad_fn is not None)


def member_name(name: str, key: Any) -> str:
    """Printing a tensor that serves as a key would wait for its device."""
    return name if isinstance(key, Tensor) else f"{name}.{key}".lstrip(".")


def _slots_of(cls: type) -> dict[str, Any]:
    classes = (base for base in cls.__mro__ if "__slots__" in vars(base))
    members = (item for base in classes for item in vars(base).items())
    return {name: member for name, member in members if isinstance(member, MemberDescriptorType)}


def _is_class_variable(name: str, value: Any) -> bool:
    return not name.startswith(("__", "_abc_")) and not hasattr(value, "__get__")
