"""The kinds of mutable thing that Python code keeps state in, each with a way to read and rewrite it."""

import random
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from operator import is_
from types import CellType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsure._isolation.randomness import same_state

MISSING: Any = object()
"""Stands for a name that is not bound."""

_SAMPLE_SIZE = 512
_BIT_TYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Place:
    """One mutable object, its ``holder``. What ``read`` returns never changes afterwards."""

    def __init__(self, holder: Any) -> None:
        self.holder = holder

    def read(self) -> Any:
        raise NotImplementedError

    def write(self, contents: Any) -> None:
        raise NotImplementedError

    def holds(self, contents: Any) -> bool:
        return same_state(self.read(), contents)

    def members(self, contents: Any) -> Iterable[tuple[Any, Any]]:
        """The objects that ``contents`` refer to, each with its key."""
        return ()


class Namespace(Place):
    """A dict, such as an object's attributes. Twins follow or own each of its names separately."""

    def read(self) -> dict[Any, Any]:
        return dict(self.holder)

    def holds(self, contents: dict[Any, Any]) -> bool:
        return len(self.holder) == len(contents) and all(map(is_, self.holder.values(), contents.values()))

    def write(self, contents: dict[Any, Any]) -> None:
        for key in self.read().keys() - contents.keys():
            self.assign(key, MISSING)
        for key, value in contents.items():
            self.assign(key, value)

    def assign(self, key: Any, value: Any) -> None:
        if value is MISSING:
            self.holder.pop(key, None)
        else:
            self.holder[key] = value

    def members(self, contents: dict[Any, Any]) -> Iterable[tuple[Any, Any]]:
        return contents.items()


class Variables(Namespace):
    """Some names of a file's globals, or of a class."""

    def __init__(self, holder: Any, names: Iterable[str]) -> None:
        super().__init__(holder)
        self.names, self._space = tuple(names), vars(holder) if isinstance(holder, type) else holder

    def read(self) -> dict[Any, Any]:
        return {name: self._space.get(name, MISSING) for name in self.names}

    def holds(self, contents: dict[Any, Any]) -> bool:
        return all(self._space.get(name, MISSING) is value for name, value in contents.items())

    def assign(self, key: Any, value: Any) -> None:
        if isinstance(self.holder, type):
            setattr(self.holder, key, value)
        else:
            super().assign(key, value)


class Cell(Namespace):
    """A variable that a closure has captured."""

    def __init__(self, holder: CellType, name: str) -> None:
        super().__init__(holder)
        self.name = name

    def read(self) -> dict[Any, Any]:
        try:
            return {self.name: self.holder.cell_contents}
        except ValueError:
            return {self.name: MISSING}

    def holds(self, contents: dict[Any, Any]) -> bool:
        return self.read()[self.name] is contents[self.name]

    def assign(self, key: Any, value: Any) -> None:
        if value is MISSING:
            del self.holder.cell_contents
        else:
            self.holder.cell_contents = value


class ClassOf(Place):
    """A lazy layer becomes an ordinary one at its first call."""

    def read(self) -> type:
        return type(self.holder)

    def write(self, contents: type) -> None:
        self.holder.__class__ = contents


class Collection(Place):
    """A list, deque or set."""

    def read(self) -> list[Any]:
        return list(self.holder)

    def holds(self, contents: list[Any]) -> bool:
        return len(self.holder) == len(contents) and all(map(is_, self.holder, contents))

    def write(self, contents: list[Any]) -> None:
        self.holder.clear()
        (self.holder.extend if isinstance(self.holder, list | deque) else self.holder.update)(contents)

    def members(self, contents: list[Any]) -> Iterable[tuple[Any, Any]]:
        return enumerate(contents)


class Log(Place):
    """A list or dict too long to copy at each step. What twins add to it is taken off again."""

    def read(self) -> int:
        return len(self.holder)

    def write(self, contents: int) -> None:
        while len(self.holder) > contents:
            self.holder.pop() if isinstance(self.holder, list) else self.holder.popitem()


class Array(Place):
    def read(self) -> bytes:
        return self.holder.tobytes()

    def write(self, contents: bytes) -> None:
        self.holder[...] = np.frombuffer(contents, self.holder.dtype).reshape(self.holder.shape)


class Generator(Place):
    """A private random generator of Python, NumPy or torch."""

    def read(self) -> Any:
        if isinstance(self.holder, np.random.Generator):
            return self.holder.bit_generator.state
        if isinstance(self.holder, np.random.RandomState):
            return self.holder.get_state(legacy=False)
        return self.holder.getstate() if isinstance(self.holder, random.Random) else self.holder.get_state()

    def write(self, contents: Any) -> None:
        if isinstance(self.holder, np.random.Generator):
            self.holder.bit_generator.state = contents
        elif isinstance(self.holder, random.Random):
            self.holder.setstate(contents)
        else:
            self.holder.set_state(contents)


@dataclass(eq=False)
class TensorValue:
    """``copy`` is None for a large tensor that has never been seen to change, which is then stored only once."""

    copy: Tensor | None
    sample: Tensor


class HeldTensor(Place):
    """A tensor that may be changed in place.

    Its version counter shows most changes. Those made through ``.data`` show in a sample of its values, which
    off the CPU is compared only when ``thorough``, because that waits for the device.
    """

    def __init__(self, holder: Tensor, copied: bool) -> None:
        super().__init__(holder)
        self.copied, self.thorough = copied, holder.is_cpu
        self._note(self._value())

    def read(self) -> TensorValue:
        if not self.holds(self._known):
            self.copied = True
            self._note(self._value())
        return self._known

    def holds(self, contents: TensorValue) -> bool:
        unchanged = contents is self._known and self._stamp == (self.holder._version, self.holder.data_ptr())
        return unchanged and (not self.thorough or torch.equal(self._sample, contents.sample))

    def write(self, contents: TensorValue) -> None:
        if contents.copy is None:
            return
        if contents.copy.shape == self.holder.shape and contents.copy.dtype == self.holder.dtype:
            self.holder.data.copy_(contents.copy)
        else:
            self.holder.data = contents.copy.clone()
        self._note(contents)

    def _value(self) -> TensorValue:
        return TensorValue(
            self.holder.as_subclass(Tensor).detach().clone() if self.copied else None,
            _sample(self.holder).clone(),
        )

    def _note(self, contents: TensorValue) -> None:
        self._known, self._sample = contents, _sample(self.holder)
        self._stamp = (self.holder._version, self.holder.data_ptr())


def _sample(tensor: Tensor) -> Tensor:
    """A view of evenly spaced values, as integers so that NaN equals itself."""
    data = tensor.data.as_subclass(Tensor)
    data = torch.view_as_real(data.resolve_conj()) if data.is_complex() else data
    while not data.is_contiguous():
        data = data[0]
    return data.view(-1).view(_BIT_TYPES[data.element_size()])[:: data.numel() // _SAMPLE_SIZE | 1]
