"""Everything that a callback keeps of a run, and its stored form."""

from dataclasses import dataclass, field
from typing import Any

import torch

from torchsure.errors import UnsupportedSetupError
from torchsure.history import History, Leverages
from torchsure.twins.packing import bundle, unbundle

STATE_VERSION = 1


@dataclass
class Results:
    history: History = field(default_factory=History)
    leverages: Leverages | None = None
    path: str | None = None
    path_reason: str | None = None
    summary: str = ""
    run: dict[str, Any] | None = None
    """The twins' state, from a checkpoint or from the end of a fit."""
    rule: dict[str, Any] | None = None
    best_weights: dict[str, Any] | None = None
    best_metrics: dict[str, torch.Tensor] = field(default_factory=dict)
    """The user's own ``callback_metrics`` at the best epoch."""
    best_model_path: str | None = None
    stopped_epoch: int | None = None
    unread_epoch: int | None = None
    """The epoch of the latest step, if no reading has been taken since."""

    def state_dict(self) -> dict[str, Any]:
        """Only tensors and plain values, so that a checkpoint loads weights-only and without torchsure."""
        leverages = self.leverages and {k: torch.from_numpy(v) for k, v in vars(self.leverages).items()}
        history = {
            "table": torch.from_numpy(self.history.table.copy()),
            "best_epoch": self.history.best_epoch,
        }
        return {"version": STATE_VERSION, **bundle(vars(self) | {"history": history, "leverages": leverages})}

    @classmethod
    def from_state_dict(cls, stored: dict[str, Any]) -> "Results":
        if stored.get("version") != STATE_VERSION:
            raise UnsupportedSetupError(
                f"The checkpoint's torchsure state has version {stored.get('version')}, and this torchsure "
                f"reads version {STATE_VERSION}. Upgrade torchsure."
            )
        state = unbundle(stored)
        history = History(state["history"]["table"].cpu().numpy(), state["history"]["best_epoch"])
        rows = state["leverages"]
        leverages = rows and Leverages(**{name: column.cpu().numpy() for name, column in rows.items()})
        state.update(history=history, leverages=leverages)
        return cls(**state)
