"""Stand-ins that twins get for what cannot be rewound: iterators, and writers to files."""

import csv
import io
from collections.abc import Iterator
from types import MethodWrapperType
from typing import Any

from torchsure.errors import UnsupportedSetupError

_CSV_WRITERS = (type(csv.writer(io.StringIO())), csv.DictWriter)
_WRITING = ("write", "flush", "close", "add_")


class Unreadable:
    """Stands for an iterator, since whatever a twin took from it would be lost to the model."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __iter__(self) -> "Unreadable":
        return self

    def __next__(self, *_: Any) -> Any:
        raise UnsupportedSetupError(
            f"Your code takes items from the iterator {self._name!r}, which cannot be rewound for the twins, so "
            "they would change your training. Keep a count in a plain attribute, and index a list or a data "
            "set with it; or let the loader put the item in the batch."
        )

    __call__ = send = __next__


class Muted:
    """Stands for a file or a writer, which is to hold only what the model's own steps write."""

    def __init__(self, writer: Any) -> None:
        self._writer = writer

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # copying asks for such names before there is a writer
            raise AttributeError(name)
        return (lambda *args, **kwargs: None) if name.startswith(_WRITING) else getattr(self._writer, name)


def needs_stand_in(value: Any) -> bool:
    return _is_writer(value) or _is_opaque_iterator(value)


def stand_in(value: Any, name: str) -> Any:
    """What a twin finds in place of this value, which for most is the value itself."""
    if type(value) is tuple and any(map(needs_stand_in, value)):
        return tuple(stand_in(member, name) for member in value)
    if _is_writer(value):
        return Muted(value)
    return Unreadable(name) if _is_opaque_iterator(value) else value


def _is_writer(value: Any) -> bool:
    if isinstance(value, io.IOBase):
        return not value.closed and value.writable()
    return isinstance(value, _CSV_WRITERS) or type(value).__name__ == "SummaryWriter"


def _is_opaque_iterator(value: Any) -> bool:
    """One that is written as a Python class keeps its position in attributes, and those can be rewound."""
    if isinstance(value, MethodWrapperType):
        value = value.__self__  # as in count().__next__
    if not issubclass(type(value), Iterator) or isinstance(value, io.IOBase):
        return False
    return not hasattr(value, "__dict__") or type(value).__module__.startswith("torch.")
