"""Telling the user's own code from installed code, and finding the names that it uses."""

import sysconfig
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

_PACKAGE = __file__.rpartition("_isolation")[0]
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")})


def is_users(module: Any) -> bool:
    """A notebook's module has no file."""
    file = getattr(module, "__file__", None)
    return not is_installed(file) if file else getattr(module, "__name__", "__main__") == "__main__"


def is_installed(file: str) -> bool:
    return file.startswith((*_INSTALLED, _PACKAGE, "<frozen")) or "site-packages" in file


@lru_cache(maxsize=1024)
def names_used(code: CodeType) -> tuple[str, ...]:
    def names(code: CodeType) -> Iterator[str]:
        yield from code.co_names
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from names(constant)

    return tuple(dict.fromkeys(names(code)))


def mentions(cls: type, name: str) -> bool:
    """Whether a method that the user wrote for this class uses the name."""
    members = (member for base in cls.__mro__ for member in vars(base).values())
    codes = (member.__code__ for member in members if isinstance(member, FunctionType))
    functions = (code for code in codes if not is_installed(code.co_filename))
    return any(name in names_used(code) for code in functions)
