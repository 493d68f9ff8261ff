"""Putting back the files that twins write, such as a snapshot of the weights or a picture of the progress.

It sees what goes through Python's ``open`` or ``torch.save``, but not a library that writes from C.
"""

import builtins
import inspect
import io
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

_COMPILERS = ("torch._dynamo.convert_frame", "torch._inductor", "triton")  # they need their caches to stay


@dataclass
class _Earlier:
    """What a file was like. One that is only appended to needs no copy of its ``contents``."""

    size: int | None
    contents: bytes | None
    handle: Any = None

    def put_back(self, path: Path) -> None:
        if self.contents is not None:
            path.write_bytes(self.contents)
        elif self.handle is not None and not self.handle.closed:
            return  # a log that happened to be opened now, and that the model will write to as well
        elif self.size is None:
            path.unlink()
        else:
            os.truncate(path, self.size)


@contextmanager
def files_kept() -> Iterator[None]:
    real_open, real_save, owner = builtins.open, torch.save, _current_thread()
    earlier: dict[Path, _Earlier] = {}
    is_active = True

    def note(file: Any, appends: bool) -> _Earlier | None:
        if not (is_active and isinstance(file, str | os.PathLike) and _current_thread() == owner):
            return None
        path = Path(file).absolute()
        if path not in earlier and not _is_compiling():
            if path.is_file():
                earlier[path] = _Earlier(path.stat().st_size, None if appends else path.read_bytes())
            elif not path.exists():
                earlier[path] = _Earlier(None, None)
        return earlier.get(path)

    def noting_open(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        noted = note(file, appends="a" in mode) if set(mode) & set("wax+") else None
        handle = real_open(file, mode, *args, **kwargs)
        if noted is not None:
            noted.handle = handle
        return handle

    def noting_save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        note(f, appends=False)
        real_save(obj, f, *args, **kwargs)

    real_io_open = io.open
    try:
        builtins.open = io.open = noting_open
        torch.save = noting_save
        yield
    finally:
        builtins.open, io.open, torch.save, is_active = real_open, real_io_open, real_save, False
        for path, before in earlier.items():
            with suppress(FileNotFoundError):  # it was a temporary file
                before.put_back(path)


def _current_thread() -> tuple[int, int]:
    """A loader's forked worker has its parent's thread number."""
    return os.getpid(), threading.get_ident()


def _is_compiling() -> bool:
    frame = inspect.currentframe()
    while frame is not None and not frame.f_globals.get("__name__", "").startswith(_COMPILERS):
        frame = frame.f_back
    return frame is not None
