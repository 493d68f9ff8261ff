"""A reading in plain words."""

import math
from collections.abc import Mapping

from torchsure.risk import Targets


def describe(reading: Mapping[str, float], targets: Targets) -> str:
    if math.isnan(reading["train_mse"]):
        return "The model's predictions are not finite."
    if math.isnan(reading["df"]):
        return (
            f"The training error is {reading['train_mse']:.4g}. No twin is left, so df and SURE are unknown."
        )
    error = "" if math.isnan(reading["df_stderr"]) else f" ± {reading['df_stderr']:.1f}"
    count = f"{targets.count.sum():,.0f} target values"
    spent = f"The network has spent {reading['df']:.1f}{error} degrees of freedom on {count}."
    if math.isnan(reading["risk"]):
        return f"{spent} That leaves too few to estimate the noise from, so SURE is unknown: give noise_std."
    source = "estimated" if targets.noise_variance is None else "the given"
    return (
        f"{spent} Its mean squared error is {reading['train_mse']:.4g} on them, and an estimated "
        f"{reading['risk']:.4g} on fresh targets at the same inputs (SURE), with noise of {source} "
        f"standard deviation {reading['noise_std']:.3g}."
    )
