"""Which of the targets a step trains on, where one run of it does not show them all.

A step may draw a random part of its data, or take the part that its batch's number selects.
"""

from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchsure._data.alignment import Array
from torchsure._data.layout import Rows, to_numpy
from torchsure._data.loading import TrainingSet
from torchsure._engine.trials import Trials
from torchsure._step.aligning import used_targets
from torchsure._step.capturing import StepChanged
from torchsure._step.predictor import Predictor
from torchsure.errors import UnsupportedSetupError

Mask = NDArray[np.bool_]

_MAX_DRAWS = 64
_CONCLUSIVE = 20  # a value that should have been drawn this often is missed with a probability of exp(−20)
_OUTLYING = 20  # median absolute deviations


def used_by(trials: Trials, predictor: Predictor, rows: Rows, **options: Any) -> Mask:
    """The targets that one run of the step trains on. ``options`` are those of ``Trials.trace``."""
    options.setdefault("batch_idx", rows.batch_idx)
    trace = trials.trace(rows.batch, predictor.mode, **options)
    try:
        return used_targets(trace, predictor.objective, rows)
    except StepChanged:
        return np.zeros(rows.targets.shape, dtype=bool)  # it skips this batch


def ever_drawn(trials: Trials, predictor: Predictor, rows: Rows, used: Mask) -> Mask | None:
    """The targets that a random step can train on. None if every draw trains on those ``used``."""
    draws = _draws(trials, predictor, rows)
    if all(np.array_equal(drawn, used) for drawn in islice(draws, 2)):
        return None
    targets = to_numpy(rows.targets)
    return np.isfinite(targets) & ~_never_drawn(targets, draws)


def batches_pick_targets(
    trials: Trials, predictor: Predictor, first: Rows, used: Mask, data: TrainingSet
) -> bool:
    """Whether later batches, by their value or their number, make the step use other held targets."""
    with closing(data.batches(1, limit=3)) as batches:
        for number, (_, batch) in enumerate(batches):
            if (used_by(trials, predictor, first.layout.read(batch), batch_idx=number) & ~used).any():
                return True
    return False


def check_picks_from_batch_alone(trials: Trials, predictor: Predictor, first: Rows, used: Mask) -> None:
    """Refuse a step that moves through its data by a counter of its own, since a reading would see one part."""
    moment = trials.moment
    number = moment.batch_idx if first.batch_idx is None else first.batch_idx
    trials.moment = replace(moment, global_step=moment.global_step + 1)
    try:
        # Held targets may be picked by batch_idx, which a reading then sets.
        later = number if first.layout.holds_targets else number + 1
        moves_on = any(
            (used_by(trials, predictor, first, batch_idx=later, again=again) & ~used).any()
            for again in (False, True)
        )
    finally:
        trials.moment = moment
    if moves_on:
        raise UnsupportedSetupError(
            "The step picks a part of its targets by a counter, so one pass over the loader does not show the "
            "training set. Let the loader yield the rows, or their indices: DataLoader(range(n), batch_size)."
        )


def _draws(trials: Trials, predictor: Predictor, rows: Rows) -> Iterator[Mask]:
    mode = replace(predictor.mode, calm=False)
    for draw in range(_MAX_DRAWS):
        trace = trials.trace(rows.batch, mode, again=draw > 0, batch_idx=rows.batch_idx)
        with suppress(StepChanged):
            yield used_targets(trace, predictor.objective, rows)


def _never_drawn(targets: Array, draws: Iterator[Mask]) -> Mask:
    """The fillers that stand for gaps, and the rows that are kept for validation.

    Any other value is data even if it happens not to be drawn, as the corner of a random crop seldom is.
    """
    values, which, counts = np.unique(targets.ravel(), return_inverse=True, return_counts=True)
    distances = np.abs(values - np.nanmedian(targets))
    may_be_filler = (counts > 1) | ~(distances <= _OUTLYING * np.nanmedian(distances[which]))
    is_unused = np.ones(len(targets), dtype=bool)
    chances, row_chances = np.zeros(len(values)), 0.0
    for used in draws:
        may_be_filler[which[used.ravel()]] = False
        is_unused &= ~used.any(axis=1)
        chances += counts * used.mean()
        row_chances += float(used.any(axis=1).mean())
        fillers_are_known = (chances[may_be_filler] > _CONCLUSIVE).all()
        if fillers_are_known and (row_chances > _CONCLUSIVE or not is_unused.any()):
            break
    is_filler = (may_be_filler & (chances > _CONCLUSIVE))[which].reshape(targets.shape)
    # Drawn evenly, a share exp(−row_chances) of the rows would be left. Far more than that are kept out.
    are_kept_out = is_unused.mean() > 100 * np.exp(-row_chances) and is_unused.sum() > 2
    return is_filler | (is_unused & are_kept_out)[:, None]
