"""Getting a spawned process's results back to the callback that the user holds.

Lightning returns weights and metrics from a spawn, but nothing of a callback.
"""

import os
import tempfile
import uuid
import weakref
from pathlib import Path
from typing import Any

import torch


class Handover:
    def __init__(self) -> None:
        self._owner = os.getpid()
        self._path = Path(tempfile.gettempdir(), f"torchsure-{uuid.uuid4().hex}.pt")
        weakref.finalize(self, _remove, self._path, self._owner)

    @property
    def in_child(self) -> bool:
        return os.getpid() != self._owner

    def send(self, state: dict[str, Any]) -> None:
        self._path.touch(mode=0o600)
        torch.save(state, self._path)

    def receive(self) -> dict[str, Any] | None:
        if not self._path.exists():
            return None
        state = torch.load(self._path, map_location="cpu", weights_only=True)
        _remove(self._path, self._owner)
        return state


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:
        path.unlink(missing_ok=True)
