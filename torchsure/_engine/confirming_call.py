"""Confirming that a call which stands in for the step, such as ``predict_fn``, predicts what the loss compares."""

import numpy as np
import torch
from torch import Tensor

from torchsure._data import trees
from torchsure._data.alignment import Array
from torchsure._data.layout import Rows, to_numpy
from torchsure._engine import audit
from torchsure._engine.trials import Trials
from torchsure._step.locating import TargetMap, as_real
from torchsure._step.meetings import find_meetings
from torchsure._step.predictor import Predictor
from torchsure._step.trace import Trace
from torchsure.errors import UnsupportedSetupError

_DRAWS = 6
_PASS_PREDICT_FN = "predict_fn=lambda module, batch: ... that returns one prediction for each of the targets"


def confirm_call(
    trials: Trials, rows: Rows, predictor: Predictor, is_random: bool, checks_random: bool
) -> None:
    """With the call's predictions as the targets, the step's residuals must vanish, or be only its own noise."""
    fields, objective = rows.layout.fields, predictor.objective
    is_given = fields.predict_fn is not None
    if is_random:
        cause, remedy = "The step draws random numbers that cannot be turned off", f"Pass {_PASS_PREDICT_FN}."
    else:
        cause = "The step combines several targets into each value that its loss compares"
        remedy = f"Combine them beforehand, in the data set, or else pass {_PASS_PREDICT_FN}."
    if not objective.is_regression or (objective.terms and not is_given):
        remedy = "Draw them only if the module is training." if is_random else "Combine them in the data set."
        raise UnsupportedSetupError(f"{cause}, and its loss can be scored only through the step. {remedy}")
    trials.enter(predictor.mode)
    try:
        with torch.enable_grad(), trials.learner.forward_context():
            fitted = predictor.called(trials.learner.module, trees.cloned(rows.batch), rows)
    except Exception as error:
        if is_given:
            raise
        raise UnsupportedSetupError(
            f"{cause}, and {predictor.call} does not predict them. {remedy}"
        ) from error
    if (is_random and not checks_random) or not fitted.isfinite().all():
        return
    if is_given and not fitted.requires_grad and _comes_from_state(trials, rows, predictor):
        return
    if _matches_step(trials, rows, predictor, fitted.detach().to(rows.targets.dtype), is_random):
        return
    if is_given:
        raise UnsupportedSetupError(
            "predict_fn does not give what the loss compares with the targets, in the batch's units. Leave it "
            "out, and the prediction is read from the step itself."
        )
    mismatch = f"{predictor.call} is not what the loss compares with the targets"
    if fields.inputs is not None:
        raise UnsupportedSetupError(f"{mismatch}. Leave inputs= out.")
    raise UnsupportedSetupError(f"{cause}, and {mismatch}. {remedy}")


def _matches_step(trials: Trials, rows: Rows, predictor: Predictor, fitted: Tensor, is_random: bool) -> bool:
    draws = [_misses(trials, rows, predictor, fitted, draw > 0) for draw in range(_DRAWS if is_random else 1)]
    length, scale = min(len(misses) for misses, _ in draws), max(size for _, size in draws)
    table = np.stack([misses[:length] for misses, _ in draws])
    allowed = 10 * audit.tolerance(trials.learner) * scale
    if is_random:  # its noise need not have a mean of zero
        allowed += 0.05 * scale + 3 * float(np.linalg.norm(table.std(axis=0)))
    return bool(np.linalg.norm(table.mean(axis=0)) <= allowed)


def _misses(
    trials: Trials, rows: Rows, predictor: Predictor, fitted: Tensor, again: bool
) -> tuple[Array, float]:
    """The residuals of one run of the step if ``fitted`` were its targets, and the size of its predictions."""
    trace = trials.trace(rows.batch, predictor.mode, again=again, batch_idx=rows.batch_idx)
    misses, size = [], 0.0
    for meeting in find_meetings(trace, rows.layout.targets)[0]:
        assert meeting.pull is not None
        predicted = to_numpy(as_real(meeting.prediction.value.expand(meeting.shape))).ravel()
        used = np.repeat(to_numpy(meeting.pull).ravel() != 0, len(predicted) // meeting.pull.numel())
        misses.append((TargetMap(trace, rows, meeting.target, meeting.shape).at(fitted) - predicted)[used])
        size = max(size, float(np.linalg.norm(predicted[used])))
    return np.concatenate(misses), size


def _comes_from_state(trials: Trials, rows: Rows, predictor: Predictor) -> bool:
    """Whether a prediction is made without the trained weights, as from an average of them or of the outputs."""
    call, module = predictor.call, trials.learner.module
    assert call is not None
    trials.enter(predictor.mode)
    trace = Trace({}, trials.twins.model_tensors().values())
    trace.record(
        lambda batch: next(iter(trees.flatten(call(module, batch)).values())), trees.cloned(rows.batch)
    )
    return trace.loss is not None and not trace.loss.from_weights
