"""The monitor's arguments, checked as soon as they are given."""

import math
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np

from torchsure.data.fields import Fields

MAX_PROBES = 1024


@dataclass
class Settings:
    noise_std: Any = None
    num_probes: int | None = None
    seed: int = 0
    every_n_epochs: int = 1
    predict_mode: str = "eval"
    vectorize: bool | None = None
    fields: Fields = field(default_factory=Fields)

    def __post_init__(self) -> None:
        if self.noise_std is not None:
            self.noise_std = _noise_levels(self.noise_std)
            if self.fields.error_bars is not None:
                raise ValueError("noise_std and error_bars both give the noise level. Pass one of them.")
        if self.num_probes is not None:
            self.num_probes = whole_number("num_probes", self.num_probes, 1, MAX_PROBES)
        self.seed = whole_number("seed", self.seed, 0, 2**63 - 1)
        self.every_n_epochs = whole_number("every_n_epochs", self.every_n_epochs, 1)
        if self.predict_mode not in ("eval", "train"):
            raise ValueError(f"predict_mode must be 'eval' or 'train', not {self.predict_mode!r}.")


def whole_number(name: str, value: Any, lowest: int, highest: int | None = None) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not lowest <= int(value) <= (math.inf if highest is None else highest)
    ):
        span = f"of at least {lowest}" if highest is None else f"from {lowest} to {highest}"
        raise ValueError(f"{name} must be a whole number {span}, not {value!r}.")
    return int(value)


def _noise_levels(given: Any) -> Any:
    """Plain Python numbers, which is what a checkpoint can hold."""
    levels = np.asarray(given.tolist() if hasattr(given, "tolist") else given)
    if levels.dtype.kind not in "iuf" or not levels.size or not (np.isfinite(levels) & (levels > 0)).all():
        raise ValueError(
            f"noise_std must be positive and finite, in the targets' units, not {given!r}. Pass None to have "
            "it estimated, or error_bars=<field> for a level that comes with the batch."
        )
    return levels.astype(float).tolist()
