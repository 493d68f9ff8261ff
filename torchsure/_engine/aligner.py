"""Running the step on each batch of the training set, to line its predictions up with that batch's targets."""

from dataclasses import replace

import numpy as np
import torch

from torchsure._data.alignment import Alignment, Array
from torchsure._data.layout import Rows, to_numpy
from torchsure._engine import coverage
from torchsure._engine.trials import Trials
from torchsure._step import calls
from torchsure._step.aligning import align
from torchsure._step.capturing import StepChanged
from torchsure._step.meetings import find_meetings, is_layer
from torchsure._step.objective import Objective, comparing_sites, objective_of
from torchsure._step.predictor import Predictor
from torchsure._step.trace import Trace
from torchsure.errors import UnsupportedSetupError


class Aligner:
    def __init__(self, trials: Trials) -> None:
        self._trials = trials
        self.own_units: bool | None = None
        """Whether errors are reported in the loss's units. The first batch decides that for all."""
        self._plain: Predictor | None = None

    def align_unless_plain(self, predictor: Predictor, rows: Rows) -> Alignment:
        """Spares a pass through the network where the step is sure to treat every batch as it did the last."""
        values = to_numpy(rows.targets)
        if predictor == self._plain and rows.observed is None and np.isfinite(values).all():
            return Alignment(np.ones(values.shape, dtype=bool), values, values.ravel(), -1.0)
        return self.align(predictor, rows)

    def align(self, predictor: Predictor, rows: Rows) -> Alignment:
        """Call it backstage."""
        values, trace = to_numpy(rows.targets), self._trace(predictor, rows)
        if trace.loss is None or not trace.loss.trained:  # the step skips a batch with nothing to train on
            return Alignment.of_nothing(values.shape)
        is_finite = np.isfinite(values)
        if is_finite.any() and not is_finite.all() and not trace.loss.value.isfinite().all():
            raise UnsupportedSetupError(
                "The targets hold NaN or infinite values, and they reach the loss. Remove those rows, or leave "
                "them out in the step: loss(prediction[keep], target[keep])."
            )
        if predictor.objective.mixes_targets:
            alignment = Alignment(is_finite, values)
        else:
            rows.objective = _own_objective(trace, predictor.objective, rows)
            predictor = replace(predictor, objective=rows.objective or predictor.objective)
            alignment, self.own_units = align(trace, predictor.objective, rows, self.own_units)
            if predictor.draws:
                alignment = self._over_draws(predictor, rows, alignment)
        if predictor.call is not None:
            self.own_units = False
            alignment = _of_call(alignment, rows, values)
        self._plain = predictor if _is_plain(trace, predictor, rows, alignment) else None
        self._trials.twins.rest()
        return alignment

    def _trace(self, predictor: Predictor, rows: Rows) -> Trace:
        return self._trials.trace(rows.batch, predictor.mode, batch_idx=rows.batch_idx)

    def _over_draws(self, predictor: Predictor, rows: Rows, alignment: Alignment) -> Alignment:
        """A step that trains on a random subset has as its data all that it can draw."""
        observed = coverage.ever_drawn(self._trials, predictor, rows, alignment.observed)
        if observed is None:
            return alignment
        if predictor.call is not None:
            return replace(alignment, observed=observed)
        return align(self._trace(predictor, rows), predictor.objective, rows, self.own_units, observed)[0]


def _is_plain(trace: Trace, predictor: Predictor, rows: Rows, alignment: Alignment) -> bool:
    """Whether the loss is a stock one of the last layer's output and the targets, and nothing else of the batch."""
    objective, leaves = predictor.objective, rows.leaves.values()
    is_fixed = not (
        predictor.draws or predictor.call or trace.looks_at_data or rows.layout.held or rows.objective
    )
    in_order = alignment.position is None and alignment.gain is None and np.all(alignment.factor == -1)
    if not (is_fixed and in_order and alignment.observed.all() and all(map(torch.is_tensor, leaves))):
        return False
    ops = [op for op in trace.ops if op.site == objective.comparisons[0].site]
    if len(objective.comparisons) > 1 or objective.terms or not ops or trace.loss not in ops[0].outputs:
        return False
    for node in ops[0].inputs:
        while node.op is not None and node.op.name in calls.RESHAPES:
            node = node.parents[0]
        if node.op is not None and not is_layer(node.op):
            return False
    return True


def _own_objective(trace: Trace, usual: Objective, rows: Rows) -> Objective | None:
    """For a batch whose loss is made of other calls, as in a loop over its rows or the tasks that it has."""
    if comparing_sites(trace) == usual.sites:
        return None
    own = objective_of(trace, find_meetings(trace, rows.layout.targets)[0], rows)
    if (own.is_regression, bool(own.terms), own.mixes_targets) != (
        usual.is_regression,
        bool(usual.terms),
        False,
    ):
        raise StepChanged
    return own


def _of_call(alignment: Alignment, rows: Rows, values: Array) -> Alignment:
    """A call that stands in for the step predicts each target, in order and in the batch's units."""
    observed = alignment.observed
    if rows.observed is not None:
        observed = observed & rows.observed.cpu().numpy()
    return Alignment(
        observed,
        np.where(observed, values, 0),
        loss_position=alignment.loss_position,
        loss_weight=alignment.loss_weight,
    )
