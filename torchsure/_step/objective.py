"""What a step's loss is made of, in a form that holds for every batch."""

from dataclasses import dataclass, field
from itertools import takewhile

import numpy as np
import torch

from torchsure._data import trees
from torchsure._data.layout import Rows
from torchsure._data.trees import Path
from torchsure._step import calls
from torchsure._step.calls import Site
from torchsure._step.locating import SEVERAL, Positions, TargetMap
from torchsure._step.meetings import Meeting, is_layer, is_scaled_by_network
from torchsure._step.trace import Node, Op, Trace, ancestors, descendants
from torchsure.errors import UnsupportedSetupError

_MIN_PAIRED = 8  # with fewer rows, a square shape may be chance


@dataclass(frozen=True)
class Comparison:
    """A meeting, by its site and by the places of its two operands among the call's tensors."""

    site: Site
    prediction: int
    target: int
    is_residual: bool


@dataclass(frozen=True)
class Term:
    """A call that sums the loss over rows."""

    site: Site
    uses_target: bool


@dataclass(frozen=True)
class Objective:
    comparisons: tuple[Comparison, ...]
    terms: tuple[Term, ...]
    """Empty for a symmetric regression loss, which is scored by squared error."""
    is_regression: bool
    """Whether there is one prediction of each target, so that df and SURE have a meaning."""
    inputs: tuple[Path, ...]
    mixes_targets: bool
    """Whether each value that the loss compares is made of several targets, as with mixup or a transform."""
    has_moving_target: bool
    """Whether a part of the network's output is taken from the targets before they meet the rest."""
    differentiates: bool
    sites: frozenset[Site] = field(compare=False)
    """Every call that could have been a comparison. A batch that makes other such calls is read on its own."""


def comparing_sites(trace: Trace) -> frozenset[Site]:
    return frozenset(op.site for op in trace.ops if op.name in calls.DIFFERENCES | calls.OTHER_LOSSES)


def targets_among(trace: Trace, meetings: list[Meeting], fields: list[Path]) -> list[Path]:
    """The candidate fields that each stand behind values which no likelier one does."""
    covered = [torch.zeros_like(meeting.target.value, dtype=torch.bool) for meeting in meetings]
    targets = []
    for path in fields if len(fields) > 1 else ():
        source = trace.sources[path]
        altered = (
            source.value + 1 if source.value.is_floating_point() else (source.value == 0).to(source.value)
        )
        with torch.no_grad():
            values = trace.replay([m.target for m in meetings], {source: altered}, _is_mask)
        changed = [value != meeting.target.value for value, meeting in zip(values, meetings, strict=True)]
        if any(now.any() and not (now & before).any() for now, before in zip(changed, covered, strict=True)):
            targets.append(path)
            covered = [now | before for now, before in zip(changed, covered, strict=True)]
    return sorted(targets or fields[:1], key=list(trace.sources).index)


def objective_of(trace: Trace, meetings: list[Meeting], rows: Rows) -> Objective:
    positions = {m: TargetMap(trace, rows, m.target, m.shape).positions() for m in meetings if m.is_residual}
    pure = [m for m in meetings if m not in positions or (positions[m] >= 0).any()]
    mixes = not pure or any((positions[m] == SEVERAL).any() for m in pure if m in positions)
    meetings = pure or meetings
    is_squared = all(m.is_symmetric for m in meetings) and not is_scaled_by_network(trace, meetings)
    is_regression = all(m.is_residual for m in meetings)
    if is_regression and not mixes:
        meetings, most_predictions = _main_meetings(meetings, positions, rows.targets.numel(), is_squared)
        is_regression = is_squared or most_predictions <= 1
    comparisons = tuple(
        Comparison(m.op.site, m.op.inputs.index(m.prediction), m.op.inputs.index(m.target), m.is_residual)
        for m in meetings
    )
    terms = () if is_squared else _terms(trace, meetings, rows)
    inputs = tuple(
        path for path in trace.sources if any(path in _reach(m.prediction, rows) for m in meetings)
    )
    return Objective(
        comparisons,
        terms,
        is_regression,
        inputs,
        mixes,
        any(m.target.trained for m in meetings),
        trace.differentiates,
        comparing_sites(trace),
    )


def _main_meetings(
    meetings: list[Meeting], positions: dict[Meeting, Positions], size: int, is_squared: bool
) -> tuple[list[Meeting], int]:
    """Drop the lesser predictions of a target, as in deep supervision, but keep each of several quantiles.

    Also returns the most predictions that any target is left with.
    """
    counts = np.zeros(size, dtype=np.intp)
    kept: list[Meeting] = []
    for meeting in sorted(meetings[::-1], key=_weight_in_loss, reverse=True):
        position = positions[meeting]
        own = np.bincount(position[position >= 0], minlength=size)
        repeats = any(_same_values(meeting.prediction, other.prediction) for other in kept)
        if own[counts == 0].any() or not (is_squared or repeats):
            counts += own
            kept.append(meeting)
    return [meeting for meeting in meetings if meeting in kept], int(counts.max())


def _reach(prediction: Node, rows: Rows) -> list[Path]:
    """The fields that a prediction depends on. A mask made from the targets does not make them an input."""
    return [*prediction.fields, *(path for path in prediction.selectors if path not in rows.layout.targets)]


def _terms(trace: Trace, meetings: list[Meeting], rows: Rows) -> tuple[Term, ...]:
    """The first sum over rows on each way from the network to the loss."""
    assert trace.loss is not None
    network = ancestors(meeting.prediction for meeting in meetings)
    live = ancestors([trace.loss]) - network
    with_target = descendants(trace, [trace.sources[path] for path in rows.layout.targets])
    terms, summed = [], set()
    for op in (op for op in trace.ops if op.outputs[0] in live):
        of_rows = op.inputs and op.inputs[0].trained and (op.inputs[0].fields or op.outputs[0] in with_target)
        if of_rows and _sums_rows(op) and op.inputs[0] not in summed:
            terms.append(Term(op.site, op.outputs[0] in with_target))
            summed |= descendants(trace, op.outputs)
    if not any(term.uses_target for term in terms) or _pairs_rows(trace, len(rows)):
        raise UnsupportedSetupError(
            f"The loss on {trees.name(rows.layout.targets[0])} is not a mean or a sum of each row's own loss, so "
            "a held-out row cannot be scored. Compute one loss for each row from that row alone, and return "
            "their mean."
        )
    return tuple(terms)


def _pairs_rows(trace: Trace, count: int) -> bool:
    """Whether the loss sets each row's output against every other's, as ranking and Cox's likelihood do."""
    assert trace.loss is not None
    live = ancestors([trace.loss])
    for op in takewhile(lambda op: not is_layer(op), reversed(trace.ops)):
        output = op.outputs[0]
        if output in live and output.trained and output.fields:
            from_vectors = all(node.value.numel() == count for node in op.inputs if node.trained)
            by_comparing = any(node.selectors and not node.fields for node in op.inputs)
            is_square = output.value.shape == (count, count) and count >= _MIN_PAIRED and from_vectors
            if op.name == "logcumsumexp" or (
                is_square and (by_comparing or all(n.trained for n in op.inputs))
            ):
                return True
    return False


def _sums_rows(op: Op) -> bool:
    before, after = op.inputs[0].value, op.outputs[0].value
    if op.name in calls.SUMS:
        return before.ndim > 0 and (after.ndim == 0 or after.shape[0] != before.shape[0])
    return op.kwargs.get("reduction") in ("mean", "sum", "batchmean")


def _weight_in_loss(meeting: Meeting) -> float:
    """Rounded, so that equal weights tie and the later meeting wins."""
    assert meeting.pull is not None
    return float(f"{float(meeting.pull.sum()):.2g}")


def _same_values(a: Node, b: Node) -> bool:
    return a.value.shape == b.value.shape and a.value.data_ptr() == b.value.data_ptr()


def _is_mask(op: Op) -> bool:
    return op.outputs[0].value.dtype == torch.bool
