"""Looking through a project's recent checkpoints for the twins of weights that were loaded without them."""

import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from torchsure._engine.results import Results
from torchsure.errors import UnsupportedSetupError

_PATTERNS = ("*.ckpt", "checkpoints/*.ckpt", "*/version_*/checkpoints/*.ckpt")
_MAX_FILES = 32


def states_on_disk(trainer: Any) -> Iterator[dict[str, Any]]:
    """Where Lightning writes by default, and where this trainer would. The newest come first."""
    folders = [trainer.default_root_dir, *(logger.save_dir for logger in trainer.loggers)]
    folders += [getattr(callback, "dirpath", None) for callback in trainer.checkpoint_callbacks]
    files = {
        file
        for folder in filter(None, folders)
        for pattern in _PATTERNS
        for file in Path(folder).glob(pattern)
    }
    for file in sorted(filter(Path.is_file, files), key=lambda file: -file.stat().st_mtime)[:_MAX_FILES]:
        try:
            callbacks = torch.load(file, map_location="cpu", weights_only=True, mmap=True)["callbacks"]
            ours = [
                state for state in callbacks.values() if "version" in state and {"tree", "run"} & state.keys()
            ]
            runs = [Results.from_state_dict(state).run for state in ours]
        except (OSError, RuntimeError, KeyError, TypeError, pickle.UnpicklingError, UnsupportedSetupError):
            continue  # not a checkpoint with twins, or not one that is safe to open
        yield from filter(None, runs)
