"""The arguments and data that saved twins were trained with, which must stay the same for them to go on."""

from dataclasses import replace
from typing import Any

from torchsure._engine.planning import Plan
from torchsure._settings import Settings
from torchsure.errors import UnsupportedSetupError


def identity_of(settings: Settings, plan: Plan, training_set: list[int]) -> dict[str, Any]:
    return {
        "noise_std": settings.noise_std if settings.fields.error_bars is None else "error bars",
        "noise_gain": settings.noise_gain,
        "noise_correlation": settings.noise_correlation,
        "num_probes": plan.num_probes,
        "folds": plan.num_folds,
        "seed": settings.seed,
        "training set": training_set,
    }


def with_saved_twins(settings: Settings, saved: dict[str, Any]) -> Settings:
    """Numbers of twins that were left to be chosen are those of the saved run."""
    gains_groups = settings.fields.groups is not None and not saved["folds"]
    folds = saved["folds"] if settings.folds is None and not gains_groups else settings.folds
    return replace(settings, num_probes=settings.num_probes or saved["num_probes"] or None, folds=folds)


def check_same(identity: dict[str, Any], saved: dict[str, Any]) -> None:
    if different := [name for name, value in identity.items() if saved[name] != value]:
        raise UnsupportedSetupError(
            f"The twins were trained with another {' and '.join(different)}, so they cannot go on. "
            "Use the same arguments and data as before, or train from the start."
        )
