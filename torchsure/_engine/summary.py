"""A finished run in plain words."""

import math
import warnings
from collections.abc import Mapping, Sequence

import numpy as np

from torchsure._data import trees
from torchsure._data.layout import is_held
from torchsure._engine.choice import Choice, has_diverged
from torchsure._engine.experiment import Experiment
from torchsure._engine.results import Results

_NEAR_END = 0.1  # the share of the run within which a best epoch may be only a pause in the fall
_NEAR_END_READINGS = 3


def of_run(
    results: Results,
    experiment: Experiment | None,
    choice: Choice | None,
    unit: str,
    stop_reason: str | None,
    restored: bool,
) -> str:
    """``unit`` is ``"epoch"`` or ``"step"``."""
    history = results.history
    last = int(history[unit][-1])
    sentences: list[str | None] = [
        f"Stopped after {unit} {last} because {stop_reason}."
        if stop_reason
        else f"Training ended after {unit} {last}."
    ]
    if experiment is None:
        return f"{sentences[0]} {withdrawal(results.withdrawn or '')}"
    reading = history.reading(-1)
    if choice is not None:
        best = history.best_step if unit == "step" and history.best_step is not None else history.best_epoch
        scored = history[unit][np.isfinite(history["smoothed_risk"])].tolist()
        sentences.append(_choice(unit, best, scored, restored))
        if best is not None:
            sentences.append(_advice(best, scored, last, stop_reason is not None, has_diverged(reading)))
            reading = history.at(history.best_epoch) if restored else reading
    sentences += _describe(reading, experiment)
    if choice is not None and history.best_epoch is not None and experiment.folds is None:
        sentences.append(choice.rule.doubt())
    if experiment.probes is not None and experiment.probes.noise.picture is None:
        if contradiction := experiment.probes.risk.contradiction():
            warnings.warn(f"torchsure: {contradiction}", stacklevel=1)
        sentences.append(contradiction)
    return " ".join(filter(None, [*sentences, results.reads, *_assumptions(experiment)]))


def withdrawal(cause: str) -> str:
    return (
        f"{cause} The readings since the last audit are withdrawn, and training goes on without twins. "
        "No epoch can be chosen, so the last weights are kept."
    )


def what_is_read(experiment: Experiment) -> str:
    survey = experiment.survey
    predictor, paths = survey.predictor, survey.layout.targets
    names = " and ".join(trees.name(path) for path in paths)
    where = f"the batch's field {names}" if paths[0] else "the batch"
    if is_held(paths[0]):
        where = f"the tensor {names}"
    name, lines, _ = predictor.objective.comparisons[0].site
    place = f" in {lines[0][0].co_name}, line {lines[0][1]}" if lines else ""
    prediction = f"what {name} compares with it{place}"
    if predictor.call is not None:
        prediction = "predict_fn's" if experiment.settings.fields.predict_fn else str(predictor.call)
    if predictor.averaged is not None:
        prediction = f"made from the running average {predictor.averaged[1]!r}, which is the result to use"
    units = "; the step transforms the target, so errors are in the loss's units" if survey.own_units else ""
    return f"The target is {where}, and the prediction is {prediction}{units}."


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


def _choice(unit: str, best: int | None, scored: Sequence[int], restored: bool) -> str:
    """Which weights the model has. ``scored`` are the epochs or steps whose reading has a risk."""
    if best is None:
        return f"No {unit} could be chosen, so the last weights are kept."
    if len(scored) == 1:
        kept = "its weights" if restored else "the last weights"
        return f"Only {unit} {best} has an estimated risk, so nothing was chosen, and {kept} are kept."
    if restored:
        return f"Kept the weights of the best {unit}, {best}."
    return f"The best {unit} was {best}, but the last weights are kept."


def _advice(best: int, scored: Sequence[int], last: int, out_of_patience: bool, diverged: bool) -> str | None:
    """What to do next, if the run may have ended before its best."""
    if diverged:
        return "Lower the learning rate, or clip the gradients."
    if len(scored) == 1:
        return "Train longer, so that there are readings to compare." if best == last else None
    near_end = last - best <= _NEAR_END * (last + 1)
    if out_of_patience:
        return "That is near the end, so a larger patience may find a better one." if near_end else None
    if best == last:
        return "The risk was still falling: train longer."
    if near_end or best in scored[-_NEAR_END_READINGS:]:
        return "That is near the end, so the risk may fall further: train longer."
    return None


def _describe(reading: Mapping[str, float], experiment: Experiment) -> list[str | None]:
    if has_diverged(dict(reading)):
        return ["The model's predictions are not finite."]
    on_new_rows = None
    if not math.isnan(reading["new_risk"]):
        assert experiment.folds is not None
        whose = "groups" if experiment.census.roll.groups is not None else "rows"
        estimate = f"an estimated {reading['new_risk']:.4g} ± {reading['new_risk_stderr']:.2g} on new {whose}"
        on_new_rows = f"By {experiment.folds.num_twins} folds, its error is {estimate}."
        if experiment.scores_own_loss:
            training = f"{reading['train_loss']:.4g} for a training row"
            on_new_rows = f"Your own loss was followed: it is {training}, and {estimate}."
    if experiment.probes is None:
        return [on_new_rows, "df and SURE have no meaning for this loss, and are left out."]
    if math.isnan(reading["df"]):
        return [
            f"The training error is {reading['train_mse']:.4g}. No twin is left, so df and SURE are unknown.",
            on_new_rows,
        ]
    error = "" if math.isnan(reading["df_stderr"]) else f" ± {reading['df_stderr']:.1f}"
    values = f"{experiment.census.size:,} target values"
    spent = f"The network has spent {reading['df']:.1f}{error} degrees of freedom on {values}."
    if math.isnan(reading["risk"]):
        return [
            spent,
            "That leaves too few to estimate the noise from, so SURE is unknown: give noise_std.",
            on_new_rows,
        ]
    settings = experiment.settings
    source = "estimated" if settings.noise_std is None and settings.fields.error_bars is None else "the given"
    risk = (
        f"Its mean squared error is {reading['train_mse']:.4g} on them, and an estimated {reading['risk']:.4g} on "
        f"fresh targets at the same inputs (SURE), with noise of {source} standard deviation "
        f"{reading['noise_std']:.3g}."
    )
    return [spent, risk, on_new_rows]


def _assumptions(experiment: Experiment) -> list[str | None]:
    repeats, probes, folds = experiment.census.repeats, experiment.probes, experiment.folds
    by_output = None
    if folds is not None and len(experiment.census.outputs.count) > 1:
        by_output = "held_out.risk has the error on new rows for each output."
    return [
        by_output,
        None if repeats is None else f"The data hold {repeats.kind}, and each measurement counts once.",
        None if probes is None else probes.noise.description,
        "The readings are of the averaged weights." if experiment.lockstep.averages.tensors else None,
        "The weights fitted these targets from the start. If they were trained on them, df and the estimated "
        "errors are too low."
        if experiment.starts_fitted
        else None,
    ]
