"""Optional dependencies."""

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f'This needs {module.partition(".")[0]}. In your clone of torchsure, run: pip install ".[{extra}]"'
        ) from error
