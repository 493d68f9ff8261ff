"""Everything that is kept of a run, and its stored form."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from torchsure._engine.migration import from_version_1
from torchsure.errors import UnsupportedSetupError
from torchsure.held_out import HeldOut
from torchsure.history import COLUMNS, History, Leverages

STATE_VERSION = 2

_DETAILS = {"leverages": Leverages, "held_out": HeldOut}


@dataclass
class Results:
    history: History = field(default_factory=History)
    details: dict[str, Any] = field(default_factory=dict)
    """Leverages and held-out predictions: of the best reading where one is chosen, and else of the last."""
    path: str | None = None
    path_reason: str | None = None
    reads: str | None = None
    summary: str = ""
    run: dict[str, Any] | None = None
    """The twins' state, from a checkpoint or from the end of a fit."""
    rule: dict[str, Any] | None = None
    best_weights: dict[str, Any] | None = None
    best_metrics: dict[str, torch.Tensor] = field(default_factory=dict)
    """What the user's own code had logged at the best reading."""
    best_model_path: str | None = None
    stopped_epoch: int | None = None
    unread_epoch: int | None = None
    """The epoch of the latest step, if no reading has been taken since."""
    tick: int = -1
    """The latest reading's epoch or, where readings are taken by step, its number."""
    withdrawn: str | None = None
    """Why the twins were given up, if they were."""

    def withdraw(self, cause: str, audited_up_to: int) -> None:
        """Blank the readings after this optimiser step, and the choice."""
        history = self.history
        history.table[history["step"] > audited_up_to, 1 : COLUMNS.index("step")] = np.nan
        history.best_epoch = history.best_step = None
        self.withdrawn, self.best_weights, self.details = cause, None, {}

    def state_dict(self) -> dict[str, Any]:
        """Only tensors and plain values, so that a checkpoint loads weights-only and without torchsure."""
        history = {
            "table": self.history.table,
            "names": list(COLUMNS),
            "best_epoch": self.history.best_epoch,
            "best_step": self.history.best_step,
        }
        own = {"history": history, "details": {name: vars(detail) for name, detail in self.details.items()}}
        return vars(self) | _encoded(own) | {"version": STATE_VERSION}

    @classmethod
    def from_state_dict(cls, stored: dict[str, Any]) -> "Results":
        state: dict[str, Any]
        if stored.get("version") == 1:
            state = from_version_1(stored)
        elif stored.get("version") == STATE_VERSION:
            state = {key: value for key, value in stored.items() if key != "version"}
            state |= _decoded({key: state[key] for key in ("history", "details")})
            state["history"]["columns"] = dict(
                zip(state["history"]["names"], state["history"]["table"].T, strict=True)
            )
        else:
            raise UnsupportedSetupError(
                f"The checkpoint's torchsure state has version {stored.get('version')}, and this torchsure "
                f"reads versions 1 to {STATE_VERSION}. Upgrade torchsure."
            )
        history = History.from_columns(
            *(state["history"][key] for key in ("columns", "best_epoch", "best_step"))
        )
        details = {name: _DETAILS[name](**fields) for name, fields in state["details"].items()}
        state.update(history=history, details=details)
        return cls(**state)


def _encoded(node: Any) -> Any:
    """Arrays go as their bytes, because Apple's GPUs cannot load float64."""
    if isinstance(node, np.ndarray):
        data = torch.from_numpy(node.flatten().view(np.uint8))
        return {"bytes": data, "dtype": node.dtype.str, "shape": list(node.shape)}
    return {key: _encoded(value) for key, value in node.items()} if isinstance(node, dict) else node


def _decoded(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    if "bytes" in node:
        data = node["bytes"].cpu().numpy().tobytes()
        return np.frombuffer(data, node["dtype"]).reshape(node["shape"]).copy()
    return {key: _decoded(value) for key, value in node.items()}
