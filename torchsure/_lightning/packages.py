"""Serving both of Lightning's packages, ``lightning.pytorch`` and ``pytorch_lightning``."""

import importlib
from types import ModuleType
from typing import Any

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_PREFIXES = tuple(f"{name}." for name in _PACKAGES)


def _package_name(cls: type) -> str | None:
    return next((name for name in _PACKAGES if cls.__module__.startswith(f"{name}.")), None)


def package_of(trainer: Any) -> ModuleType:
    """The package that a trainer comes from. Its classes do not mix with the other's."""
    return importlib.import_module(next(filter(None, map(_package_name, type(trainer).__mro__))))


def is_lightning(thing: Any, *class_names: str) -> bool:
    """``isinstance`` for Lightning's classes of these names, in either package."""
    return any(cls.__name__ in class_names and _package_name(cls) for cls in type(thing).__mro__)


def overrides(owner: Any, hook: str) -> bool:
    """Whether a module or data module has its own version of one of Lightning's hooks."""
    method = getattr(owner, hook, None)
    return method is not None and not (getattr(method, "__module__", None) or "").startswith(_PREFIXES)
