"""A finished run in plain words."""

import math
from collections.abc import Mapping, Sequence

_NEAR_END = 0.1  # the share of the run within which a best epoch may be only a pause in the fall
_NEAR_END_READINGS = 3


def ending(last_epoch: int, stop_reason: str | None) -> str:
    if stop_reason:
        return f"Stopped after epoch {last_epoch} because {stop_reason}."
    return f"Training ended after epoch {last_epoch}."


def choice(best_epoch: int | None, scored_epochs: Sequence[int], restored: bool) -> str:
    """Which weights the model has. ``scored_epochs`` are those whose reading has a risk."""
    if best_epoch is None:
        return "No epoch could be chosen, so the last weights are kept."
    if len(scored_epochs) == 1:
        kept = "its weights" if restored else "the last weights"
        return f"Only epoch {best_epoch} has an estimated risk, so nothing was chosen, and {kept} are kept."
    if restored:
        return f"Kept the weights of the best epoch, {best_epoch}."
    return f"The best epoch was {best_epoch}, but the last weights are kept."


def advice(
    best_epoch: int, scored_epochs: Sequence[int], last_epoch: int, out_of_patience: bool, diverged: bool
) -> str | None:
    """What to do next, if the run may have ended before its best epoch."""
    if diverged:
        return "Lower the learning rate, or clip the gradients."
    if len(scored_epochs) == 1:
        return "Train longer, so that there are readings to compare." if best_epoch == last_epoch else None
    near_end = last_epoch - best_epoch <= _NEAR_END * (last_epoch + 1)
    if out_of_patience:
        return "That is near the end, so a larger patience may find a better one." if near_end else None
    if best_epoch == last_epoch:
        return "The risk was still falling: train longer."
    if near_end or best_epoch in scored_epochs[-_NEAR_END_READINGS:]:
        return "That is near the end, so the risk may fall further: train longer."
    return None


def files(chosen_path: str | None, monitors: Sequence[str | None]) -> str:
    """What is on disk. ``monitors`` has the metric that each ``ModelCheckpoint`` follows, in their order."""
    sentences = [f"The kept weights are saved in {chosen_path}."] if chosen_path else []
    for position, metric in enumerate(monitors):
        if metric is not None:
            file = "its own file" if position else "the file that trainer.test() and ckpt_path='best' load"
            sentences.append(
                f"A ModelCheckpoint follows {metric}, so that metric chooses {file}, which may hold another epoch."
            )
    return " ".join(sentences)


def describe(reading: Mapping[str, float], num_values: float, noise_given: bool) -> str:
    if math.isnan(reading["train_mse"]):
        return "The model's predictions are not finite."
    if math.isnan(reading["df"]):
        return (
            f"The training error is {reading['train_mse']:.4g}. No twin is left, so df and SURE are unknown."
        )
    error = "" if math.isnan(reading["df_stderr"]) else f" ± {reading['df_stderr']:.1f}"
    count = f"{num_values:,.0f} target values"
    spent = f"The network has spent {reading['df']:.1f}{error} degrees of freedom on {count}."
    if math.isnan(reading["risk"]):
        return f"{spent} That leaves too few to estimate the noise from, so SURE is unknown: give noise_std."
    source = "the given" if noise_given else "estimated"
    return (
        f"{spent} Its mean squared error is {reading['train_mse']:.4g} on them, and an estimated "
        f"{reading['risk']:.4g} on fresh targets at the same inputs (SURE), with noise of {source} "
        f"standard deviation {reading['noise_std']:.3g}."
    )
