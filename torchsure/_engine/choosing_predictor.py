"""Working out how to predict as the user will, and confirming that against the loss of the real step."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from torchsure._data import trees
from torchsure._data.layout import Rows, to_numpy
from torchsure._engine import audit
from torchsure._engine.confirming_call import confirm_call
from torchsure._engine.trials import TRAINING, Trials
from torchsure._step.calming import Calm
from torchsure._step.locating import TargetMap, as_real
from torchsure._step.meetings import Meeting, find_meetings
from torchsure._step.objective import objective_of
from torchsure._step.predictor import Mode, NetworkCall, Predictor
from torchsure._step.trace import Trace
from torchsure._step.unmixing import find_mixture
from torchsure.errors import UnsupportedSetupError

_DRAWS = 6


def choose_predictor(trials: Trials, rows: Rows, evaluates: bool, rechecks: int) -> Predictor:
    """``rechecks`` counts the earlier choices. The first may give the layout a mixture."""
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
        may_unmix = not (is_random or rechecks or rows.layout.mixture)
        if may_unmix and (mixture := find_mixture(trace, meetings, rows)):
            rows.layout.mixture = mixture
            return choose_predictor(trials, rows.layout.read(rows.batch), evaluates, rechecks)
        call = NetworkCall.on(predictor.objective.inputs, rows.batch, trials.learner.module, trials.held)
    predictor = replace(predictor, call=call)
    # A random step can confirm a prediction only loosely, and less well the longer it has trained.
    confirm_call(trials, rows, predictor, is_random, checks_random=rechecks < 2)
    return predictor


def _traced(trials: Trials, rows: Rows, mode: Mode, **options: Any) -> tuple[Trace, list[Meeting]]:
    trace = trials.trace(rows.batch, mode, batch_idx=rows.batch_idx, **options)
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
    objective = objective_of(trace, meetings, rows)
    # With its draws at their means, a step that samples rows or crops would be read on one part for good.
    compared = _compared_targets(trace, meetings, rows)
    for draw in range(0 if compared.all() else _DRAWS):
        with suppress(UnsupportedSetupError):  # that draw skips the batch
            drawn = _compared_targets(*_traced(trials, rows, predictor.mode, again=draw > 0), rows)
            if (drawn & ~compared).any():
                return None
    return replace(predictor, objective=objective, mode=mode)


def _compared_targets(trace: Trace, meetings: list[Meeting], rows: Rows) -> NDArray[np.bool_]:
    compared = np.zeros(rows.targets.numel(), dtype=bool)
    for meeting in meetings:
        positions = TargetMap(trace, rows, meeting.target).positions()
        compared[positions[positions >= 0]] = True
    return compared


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
