"""Working out how to predict as the user will, and confirming that against the loss of the real step."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsure._data import trees
from torchsure._data.layout import Rows, to_numpy
from torchsure._engine import audit
from torchsure._engine.trials import TRAINING, Trials
from torchsure._step.calming import Calm
from torchsure._step.locating import TargetMap, as_real
from torchsure._step.meetings import Meeting, find_meetings
from torchsure._step.objective import objective_of
from torchsure._step.predictor import Mode, NetworkCall, Predictor
from torchsure._step.trace import Trace
from torchsure.errors import UnsupportedSetupError

_DRAWS = 6


def choose_predictor(trials: Trials, rows: Rows, evaluates: bool, checks_random_call: bool) -> Predictor:
    """A random step can confirm a prediction only loosely, and less well the longer it has trained."""
    fields = rows.layout.fields
    mode = _evaluating_mode(trials, rows) if evaluates else TRAINING
    trace, meetings = _traced(trials, rows, mode)
    predictor = Predictor(objective_of(trace, meetings, rows), mode, draws=trials.drew())
    call: Callable[[Any, Any], Any] | None = fields.predict_fn
    if call is None and fields.inputs is not None:
        call = NetworkCall(
            tuple(trees.locate(rows.batch, field, "inputs") for field in fields.named("inputs"))
        )
    is_random = predictor.draws and _varies(trials, rows, mode, meetings)
    if call is None or not predictor.objective.is_regression:
        calmed = _calmed(trials, rows, predictor) if is_random else predictor
        if calmed is not None and not calmed.objective.mixes_targets:
            return calmed
        call = NetworkCall.on(predictor.objective.inputs, rows.batch, trials.learner.module)
    predictor = replace(predictor, call=call)
    _confirm_call(trials, rows, predictor, is_random, checks_random_call)
    return predictor


def _traced(trials: Trials, rows: Rows, mode: Mode, **options: Any) -> tuple[Trace, list[Meeting]]:
    trace = trials.trace(rows.batch, mode, **options)
    return trace, find_meetings(trace, rows.layout.targets)[0]


def _compared(meetings: list[Meeting]) -> list[Tensor]:
    return [node.value.detach() for meeting in meetings for node in (meeting.prediction, meeting.target)]


def _same(trials: Trials, these: list[Tensor], those: list[Tensor]) -> bool:
    limit = audit.tolerance(trials.learner)
    return len(these) == len(those) and all(
        audit.agree([a], [b], limit) for a, b in zip(these, those, strict=True)
    )


def _varies(trials: Trials, rows: Rows, mode: Mode, meetings: list[Meeting]) -> bool:
    """Whether other draws give other predictions. Summing in a new order each time does not."""
    first = _compared(meetings)
    for _ in range(_DRAWS):
        try:
            if not _same(trials, _compared(_traced(trials, rows, mode, again=True)[1]), first):
                return True
        except UnsupportedSetupError:
            continue  # this draw skips the batch
    return False


def _calmed(trials: Trials, rows: Rows, predictor: Predictor) -> Predictor | None:
    """The step with its own noise turned off, if that is possible."""
    mode = replace(predictor.mode, calm=True)
    calm = mode.context()
    try:
        trace, meetings = _traced(trials, rows, mode, context=calm)
    except UnsupportedSetupError:
        return None
    if calm.left_random or trials.drew_outside_torch():
        return None
    return replace(predictor, objective=objective_of(trace, meetings, rows), mode=mode)


def _evaluating_mode(trials: Trials, rows: Rows) -> Mode:
    """Eval mode, but for the classes whose flag changes the predictions other than by noise or batch statistics."""
    module = trials.learner.module
    trials.enter(TRAINING)
    own = {
        type(part)
        for part in module.modules()
        if part.training and not type(part).__module__.startswith("torch.")
    }
    own = {cls for cls in own if _reads_its_flag(cls)}
    if not own:
        return Mode()

    def predict(classes: set[type]) -> tuple[list[Tensor], bool, bool]:
        """What is compared, whether that was noisy, and whether it moved these classes' own buffers."""
        trials.enter(Mode(left_training=frozenset(classes)))
        buffers = [
            (b, b.clone()) for p in module.modules() if type(p) in classes for b in p.buffers(recurse=False)
        ]
        calm = Calm(within_forward=True)
        try:
            compared = _compared(_traced(trials, rows, TRAINING, again=True, context=calm)[1])
        except UnsupportedSetupError:
            compared = []
        moved = any(not audit.agree([b], [saved], 0) for b, saved in buffers if not b.is_sparse)
        return compared, calm.added_noise or trials.drew_outside_torch(), moved

    evaluated, _, _ = predict(set())
    if not evaluated and _compares_something_untrained(trials, rows):
        return Mode(uses_frozen=True)
    kept = set()
    for cls in own:
        compared, is_noisy, keeps_statistics = predict({cls})
        differs = bool(compared) and not _same(trials, compared, evaluated)
        if differs and not keeps_statistics and (not is_noisy or _is_rescaled(compared, evaluated)):
            kept.add(cls)
    return Mode(left_training=frozenset(kept))


def _reads_its_flag(cls: type) -> bool:
    """Whether any method of the user's or a library's class looks at ``training``."""
    frameworks = ("torch.", "lightning.", "pytorch_lightning.", "torchmetrics.")
    members = (
        m for base in cls.__mro__ if not base.__module__.startswith(frameworks) for m in vars(base).values()
    )
    codes = (getattr(getattr(member, "__wrapped__", member), "__code__", None) for member in members)
    return any("training" in code.co_names for code in codes if code is not None)


def _compares_something_untrained(trials: Trials, rows: Rows) -> bool:
    loss = trials.trace(rows.batch, Mode()).loss
    return loss is not None and not loss.trained


def _is_rescaled(these: list[Tensor], those: list[Tensor]) -> bool:
    """Whether each column of one prediction is an exact line in the other's."""
    if not those or these[0].shape != those[0].shape or these[0].ndim == 0 or len(these[0]) < 3:
        return False
    a, b = (to_numpy(as_real(t[0])).reshape(len(t[0]), -1) for t in (these, those))
    a, b = a - a.mean(axis=0), b - b.mean(axis=0)
    return bool(((a * b).sum(axis=0) ** 2 >= (1 - 1e-6) * (a * a).sum(axis=0) * (b * b).sum(axis=0)).all())


def _confirm_call(
    trials: Trials, rows: Rows, predictor: Predictor, is_random: bool, checks_random: bool
) -> None:
    """With the call's predictions as the targets, the step's residuals must vanish, or be only its own noise."""
    is_given = rows.layout.fields.predict_fn is not None
    why = (
        "draws random numbers that cannot be turned off" if is_random else "compares mixtures of its targets"
    )
    remedy = "Pass predict_fn=lambda module, batch: ... that returns one prediction for each of the batch's targets."
    if not predictor.objective.is_regression or (predictor.objective.terms and not is_given):
        raise UnsupportedSetupError(
            f"The step {why}, and its loss can be scored only through the step. Move that into the module's "
            "on_after_batch_transfer hook or the data set, or apply it only if self.training."
        )
    trials.enter(predictor.mode)
    try:
        with torch.enable_grad(), trials.learner.forward_context():
            fitted = predictor.called(trials.learner.module, trees.cloned(rows.batch), rows)
    except Exception as error:
        if is_given:
            raise
        raise UnsupportedSetupError(
            f"The step {why}, and predicting with {predictor.call} failed ({error!r}). {remedy}"
        ) from error
    if (is_random and not checks_random) or not fitted.isfinite().all():
        return
    if is_given and not fitted.requires_grad and _comes_from_state(trials, rows, predictor):
        return
    misses, scale = [], 0.0
    for draw in range(_DRAWS if is_random else 1):
        trace, meetings = _traced(trials, rows, predictor.mode, again=draw > 0)
        parts = []
        for meeting in meetings:
            target = TargetMap(trace, rows, meeting.target, lambda value, m=meeting: value.expand(m.shape))  # type: ignore[misc]
            predicted = to_numpy(as_real(meeting.prediction.value.expand(meeting.shape))).ravel()
            assert meeting.pull is not None
            used = np.repeat(to_numpy(meeting.pull).ravel() != 0, len(predicted) // meeting.pull.numel())
            parts.append((target.at(fitted.detach().to(rows.targets.dtype)) - predicted)[used])
            scale = max(scale, float(np.linalg.norm(predicted[used])))
        misses.append(np.concatenate(parts))
    table = np.stack([miss[: min(map(len, misses))] for miss in misses])
    allowed = 10 * audit.tolerance(trials.learner) * scale
    if is_random:  # its noise need not have a mean of zero
        allowed += 0.05 * scale + 3 * float(np.linalg.norm(table.std(axis=0)))
    if not np.linalg.norm(table.mean(axis=0)) <= allowed:
        raise UnsupportedSetupError(
            "predict_fn does not give what the loss compares with the targets, in the batch's units. Leave it "
            "out, and the prediction is read from the step itself."
            if is_given
            else f"The step {why}, and {predictor.call} is not what its loss compares with the targets. {remedy}"
            if rows.layout.fields.inputs is None
            else f"{predictor.call} is not what the loss compares with the targets. Leave inputs= out."
        )


def _comes_from_state(trials: Trials, rows: Rows, predictor: Predictor) -> bool:
    """Whether a prediction is made without the trained weights, as from an average of them or of the outputs."""
    assert predictor.call is not None
    trials.enter(predictor.mode)
    trace = Trace({}, trials.twins.model_tensors().values())
    call, module = predictor.call, trials.learner.module
    trace.record(
        lambda batch: next(iter(trees.flatten(call(module, batch)).values())), trees.cloned(rows.batch)
    )
    return trace.loss is not None and not trace.loss.from_weights
