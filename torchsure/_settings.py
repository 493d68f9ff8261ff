"""The monitor's arguments, checked as soon as they are given."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any

import numpy as np

MAX_PROBES = 1024
MAX_FOLDS = 1024

Field = int | str


@dataclass(frozen=True)
class Fields:
    """What the user said about the batch. ``SUREMonitor`` documents each entry."""

    target: Field | Sequence[Field] | None = None
    inputs: Field | Sequence[Field] | None = None
    mask: Field | None = None
    error_bars: Field | None = None
    sample_id: Field | None = None
    groups: Field | None = None
    missing_value: float | None = None
    predict_fn: Callable[[Any, Any], Any] | None = None

    def named(self, argument: str) -> Sequence[Field]:
        given = getattr(self, argument)
        return [] if given is None else [given] if isinstance(given, int | str) else given


@dataclass
class StopSettings:
    patience: int | None = None
    restore_best: bool = True
    min_delta: float = 0.0

    def __post_init__(self) -> None:
        self.patience = None if self.patience is None else whole_number("patience", self.patience, 1)
        self.restore_best = flag("restore_best", self.restore_best)
        self.min_delta = non_negative("min_delta", self.min_delta)


@dataclass
class Settings:
    noise_std: Any = None
    num_probes: int | None = None
    seed: int = 0
    every_n_epochs: int = 1
    predict_mode: str = "eval"
    vectorize: bool | None = None
    fields: Fields = field(default_factory=Fields)
    folds: int | None = None
    every_n_steps: int | None = None
    noise_gain: float | None = None
    noise_correlation: Any = None

    @classmethod
    def from_arguments(cls, **arguments: Any) -> "Settings":
        """From ``SUREMonitor``'s keywords."""
        about_batch = {name: arguments.pop(name) for name in Fields.__dataclass_fields__ if name in arguments}
        return cls(fields=Fields(**about_batch), **arguments)

    def __post_init__(self) -> None:
        self.fields = _checked(self.fields)
        if self.vectorize is not None:
            self.vectorize = flag("vectorize", self.vectorize)
        if self.noise_std is not None:
            self.noise_std = _noise_levels(self.noise_std)
            if self.fields.error_bars is not None:
                raise ValueError("noise_std and error_bars both give the noise level. Pass one of them.")
        if self.num_probes is not None:
            self.num_probes = whole_number("num_probes", self.num_probes, 1, MAX_PROBES)
        self.seed = whole_number("seed", self.seed, 0, 2**63 - 1)
        self.every_n_epochs = whole_number("every_n_epochs", self.every_n_epochs, 1)
        if self.every_n_steps is not None:
            self.every_n_steps = whole_number("every_n_steps", self.every_n_steps, 1)
            if self.every_n_epochs != 1:
                raise ValueError("every_n_steps and every_n_epochs both say when to read. Pass one of them.")
        if self.folds is not None:
            self.folds = whole_number("folds", self.folds, 0, MAX_FOLDS)
            if self.folds == 1 or (self.folds == 0 and self.fields.groups is not None):
                raise ValueError(
                    f"folds must be at least 2, or 0 for SURE alone with no groups, not {self.folds}."
                )
        if self.noise_gain is not None:
            self.noise_gain = non_negative("noise_gain", self.noise_gain)
        if self.noise_correlation is not None:
            self.noise_correlation = _correlation(self.noise_correlation)
        if not isinstance(self.predict_mode, str) or self.predict_mode not in ("eval", "train"):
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


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def non_negative(name: str, value: Any) -> float:
    number = _number(name, value)
    if not 0 <= number < math.inf:
        raise ValueError(f"{name} must be zero or positive, and finite, not {value!r}.")
    return float(number)


def _number(name: str, value: Any) -> Any:
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    if isinstance(number, bool) or not isinstance(number, Real):
        raise ValueError(f"{name} must be a number, not the {type(value).__name__} {value!r}.")
    return number


def _checked(fields: Fields) -> Fields:
    if fields.predict_fn is not None and not callable(fields.predict_fn):
        raise ValueError(f"predict_fn must be a function of (module, batch), not {fields.predict_fn!r}.")
    checked = {
        name: _field_names(name, value)
        for name in ("target", "inputs", "mask", "error_bars", "sample_id", "groups")
        if (value := getattr(fields, name)) is not None
    }
    if fields.missing_value is not None:
        checked["missing_value"] = _number("missing_value", fields.missing_value)
    return replace(fields, **checked)


def _field_names(name: str, value: Any) -> Any:
    several = isinstance(value, list | tuple)
    parts = value if several else [value]
    # A network may take no input, but every other role needs a field.
    if (not parts and name != "inputs") or any(
        isinstance(part, bool) or not isinstance(part, Integral | str) for part in parts
    ):
        raise ValueError(f"{name} must name a field of the batch, by its position or key, not {value!r}.")
    plain = [part if isinstance(part, str) else int(part) for part in parts]
    return plain if several else plain[0]


def _correlation(given: Any) -> Any:
    try:
        values = np.asarray(given.tolist() if hasattr(given, "tolist") else given)
    except ValueError:  # a ragged list
        values = np.empty(0)
    is_number = values.dtype.kind in "iuf" and values.ndim == 0 and 0 <= values < 1
    if not (is_number or (values.dtype.kind in "iuf" and values.ndim == 2 and np.isfinite(values).all())):
        raise ValueError(
            "noise_correlation must be that between neighbouring pixels, from 0 up to 1, or a 2-D "
            f"autocorrelation about its centre, not {given!r}."
        )
    return values.astype(float).tolist()


def _noise_levels(given: Any) -> Any:
    """Plain Python numbers, which is what a checkpoint can hold."""
    try:
        levels = np.asarray(given.tolist() if hasattr(given, "tolist") else given)
    except ValueError:  # a ragged list
        levels = np.empty(0)
    if levels.dtype.kind not in "iuf" or not levels.size or not (np.isfinite(levels) & (levels > 0)).all():
        raise ValueError(
            f"noise_std must be positive and finite, in the targets' units, not {given!r}. Pass None to have "
            "it estimated, or error_bars=<field> for a level that comes with the batch."
        )
    return levels.astype(float).tolist()
