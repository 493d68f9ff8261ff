"""The kinds of mutable thing that Python code keeps state in, each with a way to read and rewrite it."""

import random
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from operator import is_
from types import CellType
from typing import Any

import numpy as np

from torchsure._isolation.randomness import same_state

MISSING: Any = object()
"""Stands for a name that is not bound."""


class Place:
    """One mutable object, its ``holder``. What ``read`` returns never changes afterwards."""

    is_edited = False
    """For a container: whether more has been seen done to it than adding entries."""

    def __init__(self, holder: Any) -> None:
        self.holder = holder

    @property
    def identity(self) -> int:
        """What it is known by when it is met again."""
        return id(self.holder)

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
        present = self.read()
        self.is_edited |= not all(map(is_, present.values(), contents.values()))
        # A name that was removed must get its old position back.
        in_order = all(map(is_, present, contents))
        for key in present.keys() - contents.keys() if in_order else present:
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

    @property
    def identity(self) -> int:
        return hash((id(self.holder), *self.names))

    def read(self) -> dict[Any, Any]:
        return {name: self._space.get(name, MISSING) for name in self.names}

    def holds(self, contents: dict[Any, Any]) -> bool:
        return all(self._space.get(name, MISSING) is value for name, value in contents.items())

    def assign(self, key: Any, value: Any) -> None:
        if not isinstance(self.holder, type):
            super().assign(key, value)
        elif value is not MISSING:
            setattr(self.holder, key, value)
        elif key in self._space:
            delattr(self.holder, key)


class Slots(Namespace):
    """The attributes that an object keeps in ``__slots__``, which are given by their descriptors."""

    def __init__(self, holder: Any, slots: dict[str, Any]) -> None:
        super().__init__(holder)
        self._slots = slots

    def read(self) -> dict[Any, Any]:
        values = dict.fromkeys(self._slots, MISSING)
        for name, slot in self._slots.items():
            with suppress(AttributeError):
                values[name] = slot.__get__(self.holder)
        return values

    def holds(self, contents: dict[Any, Any]) -> bool:
        return all(map(is_, self.read().values(), contents.values()))

    def assign(self, key: Any, value: Any) -> None:
        if value is not MISSING:
            self._slots[key].__set__(self.holder, value)
        elif self.read()[key] is not MISSING:
            self._slots[key].__delete__(self.holder)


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
        self.is_edited |= not all(map(is_, self.holder, contents))
        self.holder.clear()
        (self.holder.extend if isinstance(self.holder, list | deque) else self.holder.update)(contents)

    def members(self, contents: list[Any]) -> Iterable[tuple[Any, Any]]:
        return enumerate(contents)


class Log(Place):
    """A list or dict too long to copy at each step. What twins add to it is taken off again."""

    def __init__(self, holder: list[Any] | dict[Any, Any]) -> None:
        super().__init__(holder)
        self._whole = Collection(holder) if isinstance(holder, list) else Namespace(holder)
        self._copy: Any = None

    @contextmanager
    def copied(self) -> Iterator[None]:
        """Within this, any other edit is noticed and undone as well."""
        self._copy = self._whole.read()
        try:
            yield
        finally:
            self._copy = None

    def read(self) -> int:
        return len(self.holder)

    def holds(self, contents: int) -> bool:
        return len(self.holder) == contents and (self._copy is None or self._whole.holds(self._copy))

    def write(self, contents: int) -> None:
        if self._copy is not None:
            self.is_edited |= len(self.holder) < contents
            self._whole.write(self._copy)
            self.is_edited |= self._whole.is_edited
        remove_last = self.holder.pop if isinstance(self.holder, list) else self.holder.popitem
        while len(self.holder) > contents:
            remove_last()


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
