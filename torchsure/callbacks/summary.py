"""A reading in plain words."""

import math
from collections.abc import Mapping


def describe(reading: Mapping[str, float], num_values: int, noise_given: bool) -> str:
    if math.isnan(reading["train_mse"]):
        return "The model's predictions are not finite."
    if math.isnan(reading["df"]):
        return (
            f"The training error is {reading['train_mse']:.4g}. No twin is left, so df and SURE are unknown."
        )
    error = "" if math.isnan(reading["df_stderr"]) else f" ± {reading['df_stderr']:.1f}"
    spent = f"The network has spent {reading['df']:.1f}{error} degrees of freedom on {num_values:,} target values."
    if math.isnan(reading["risk"]):
        return f"{spent} That leaves too few to estimate the noise from, so SURE is unknown: give noise_std."
    return (
        f"{spent} Its mean squared error is {reading['train_mse']:.4g} on them, and an estimated "
        f"{reading['risk']:.4g} on fresh targets at the same inputs (SURE), with noise of "
        f"{'the given' if noise_given else 'estimated'} standard deviation {reading['noise_std']:.3g}."
    )
