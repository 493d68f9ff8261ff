"""Lining up what one traced step compares with the targets of its batch."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from torchsure._data.alignment import Alignment, Array
from torchsure._data.layout import Rows, to_numpy
from torchsure._step import calls
from torchsure._step.capturing import StepChanged
from torchsure._step.locating import NONE, SEVERAL, TargetMap, as_real
from torchsure._step.meetings import Meeting, confirm_residual, is_layer
from torchsure._step.objective import Objective
from torchsure._step.trace import Node, Op, Trace, ancestors, descendants

Positions = NDArray[np.intp]


def meetings_in(trace: Trace, objective: Objective) -> list[Meeting]:
    """The objective's meetings in another run of the step."""
    ops = {op.site: op for op in trace.ops}
    meetings = []
    for comparison in objective.comparisons:
        if (op := ops.get(comparison.site)) is None or trace.loss is None:
            raise StepChanged
        meetings.append(
            meeting := Meeting(op, op.inputs[comparison.prediction], op.inputs[comparison.target])
        )
        if comparison.is_residual and not confirm_residual(trace, meeting) and not meeting.is_residual:
            raise StepChanged
    return meetings


def align(
    trace: Trace,
    objective: Objective,
    rows: Rows,
    own_units: bool | None,
    data: NDArray[np.bool_] | None = None,
) -> tuple[Alignment, bool]:
    """Also returns whether the loss's own units are reported. ``own_units`` is None until that is decided.

    ``data`` says which targets count, where one draw of the step does not show it.
    """
    meetings = meetings_in(trace, objective)
    maps = [_target_map(trace, rows, meeting) for meeting in meetings]
    positions = [target_map.positions() for target_map in maps]
    slopes = [
        t.slopes(p) if m.is_residual else (1.0, True)
        for m, t, p in zip(meetings, maps, positions, strict=True)
    ]
    if own_units is None:
        own_units = not all(is_affine for _, is_affine in slopes)
    values, gain = to_numpy(rows.targets).ravel().copy(), np.ones(rows.targets.numel())
    observed = np.zeros(len(values), dtype=bool)
    outputs = []
    for meeting, target_map, position, (slope, _) in zip(meetings, maps, positions, slopes, strict=True):
        is_data = _is_data(trace, meeting, target_map.value) if data is None else data.ravel()[position]
        position = np.where(is_data & (slope != 0), position, NONE)
        position[position == SEVERAL] = NONE
        own = position >= 0
        observed[position[own]] = True
        if not meeting.is_residual:
            position = _by_first_axis(position, meeting.target.value.shape, meeting.shape)
            outputs.append((position, np.zeros(len(position)), np.ones(len(position))))
            continue
        if own_units:
            values[position[own]] = target_map.value[own]
            gain[position[own]], slope = (
                np.nan_to_num(1 / slope[own], posinf=0, neginf=0),
                np.ones(len(position)),
            )  # type: ignore[index]
        outputs.append((position, np.where(own, values[position], 0), -1 / np.where(own, slope, 1)))
    position, offset, factor = (np.concatenate(column) for column in zip(*outputs, strict=True))
    shape = rows.targets.shape
    if rows.observed is not None:
        observed &= rows.observed.cpu().numpy().ravel()
    in_order = np.array_equal(position, np.arange(len(values)))
    alignment = Alignment(
        observed.reshape(shape),
        np.where(observed, values, 0).reshape(shape),
        offset,
        float(factor[0]) if len(factor) and (factor == factor[0]).all() else factor,
        None if in_order else position,
        gain.reshape(shape) if own_units else None,
    )
    if objective.terms:
        _add_terms(alignment, trace, objective, rows, positions[0], meetings[0])
    return alignment, own_units


def used_targets(trace: Trace, objective: Objective, rows: Rows) -> NDArray[np.bool_]:
    """The targets that one draw of a random step trains on."""
    used = np.zeros(rows.targets.numel() + 2, dtype=bool)
    for meeting in meetings_in(trace, objective):
        target_map = _target_map(trace, rows, meeting)
        used[target_map.positions()[_is_data(trace, meeting, target_map.value)] + 2] = True
    return (used[2:] | used[SEVERAL + 2]).reshape(rows.targets.shape)


def gaps_never_drawn(targets: Array, draws: Iterator[NDArray[np.bool_]]) -> NDArray[np.bool_]:
    """For a loss on a random subset: the targets that stand for gaps, which no draw ever uses.

    A real value that happens not to be drawn is still data. A filler recurs, or lies far from the rest.
    """
    values, which, counts = np.unique(targets.ravel(), return_inverse=True, return_counts=True)
    distances = np.abs(values - np.nanmedian(targets))
    suspect = (counts > 1) | ~(distances <= 20 * np.nanmedian(distances[which]))
    expected = np.zeros(len(values))
    for used in draws:
        suspect[which[used.ravel()]] = False
        expected += counts * used.mean()
        if not (suspect & (expected <= 20)).any():
            break
    # By chance a value is missed with a probability of at most exp(−expected).
    return (suspect & (expected > 20))[which].reshape(targets.shape)


def _target_map(trace: Trace, rows: Rows, meeting: Meeting) -> TargetMap:
    shape = meeting.shape if meeting.is_residual else meeting.target.value.shape
    return TargetMap(trace, rows, meeting.target, lambda value: value.expand(shape))


def _is_data(trace: Trace, meeting: Meeting, targets: Array) -> NDArray[np.bool_]:
    """The compared values that the loss cares about, and that the weights can move."""
    if meeting.pull is None:
        return targets != meeting.op.kwargs.get("ignore_index", np.nan)
    is_data = meeting.pull != 0
    network = ancestors([meeting.prediction])
    layers = [op.outputs[0] for op in trace.ops if op.outputs[0] in network and is_layer(op)]
    layers = layers or [node for node in network if node.op is None and node.trained]
    last = (
        [node for node in layers if len(descendants(trace, [node]).intersection(layers)) == 1]
        if len(layers) < 4
        else layers[-1:]
    )
    head = {node.op.name for node in descendants(trace, last) & network if node.op and node not in last}
    if last and not head <= calls.RESHAPES:
        # Large outputs of both signs move every value but those that a mask or an operator holds fixed.
        generator = torch.Generator().manual_seed(0)
        noise = {node: torch.randn(node.value.shape, generator=generator).to(node.value) for node in last}
        with torch.no_grad():
            up, down = (
                trace.replay([meeting.prediction], {n: sign * value for n, value in noise.items()})[0]
                for sign in (3, -3)
            )
        is_data &= ((up != down) | (up != meeting.prediction.value) | (up != meeting.target.value)).to(
            is_data.device
        )
    pairs = len(targets) // max(is_data.numel(), 1)
    return np.repeat(is_data.cpu().numpy().ravel(), pairs)


def _by_first_axis(position: Positions, shape: torch.Size, other: torch.Size) -> Positions:
    """Positions for a tensor of another shape, whose first axis is the same rows."""
    if shape == other:
        return position
    if not other.numel() or shape[:1] != other[:1]:
        return np.full(other.numel(), NONE)
    return np.repeat(position.reshape(shape[0], -1).max(axis=1), other[1:].numel())


def _add_terms(
    alignment: Alignment,
    trace: Trace,
    objective: Objective,
    rows: Rows,
    compared: Positions,
    meeting: Meeting,
) -> None:
    ops = {op.site: op for op in trace.ops}
    if any(term.site not in ops for term in objective.terms):
        raise StepChanged
    positions, weights = [], []
    for op in (ops[term.site] for term in objective.terms):
        node, weight = _summands(trace, op)
        shape = node.value.shape
        position = TargetMap(trace, rows, node).positions() if shape[:1] != meeting.shape[:1] else None
        if position is None or (position < 0).any():
            compared_shape = meeting.shape if meeting.is_residual else meeting.target.value.shape
            by_axis = _by_first_axis(compared, compared_shape, shape)
            position = by_axis if position is None else np.where(position < 0, by_axis, position)
        positions.append(position)
        weights.append(weight)
    alignment.loss_position, weight = np.concatenate(positions), np.concatenate(weights)
    # A row's loss is in the same units whether the step sums over its batch or averages.
    cases = alignment.observed.any(axis=1).sum() if len(rows) > 1 else alignment.observed.sum()
    is_mean = np.abs(weight).max(initial=0) * np.sqrt(cases) < 1
    alignment.loss_weight = weight * (cases if is_mean else 1)


def _summands(trace: Trace, op: Op) -> tuple[Node, Array]:
    """What a call sums, and the weight that each of those values has in the loss."""
    assert trace.loss is not None
    node = op.inputs[0] if op.name in calls.SUMS else op.outputs[0]
    leaf = node.value.detach().clone().requires_grad_()
    with torch.enable_grad():
        if op.name in calls.SUMS:
            (loss,) = trace.replay([trace.loss], {}, operands={(op, node): leaf})
        else:
            (loss,) = trace.replay([trace.loss], {node: leaf})
        (weight,) = torch.autograd.grad(loss.sum(), leaf, retain_graph=True)
    if op.name in calls.SUMS:
        return node, to_numpy(weight).ravel()
    unreduced = Op(op.func, op.args, op.kwargs | {"reduction": "none"}, op.inputs, (op.name, (), 0))
    (summands,) = unreduced.run([node.value.detach() for node in op.inputs])
    unreduced.outputs = [Node(summands, unreduced, op.inputs, node.fields)]
    trace.ops.append(unreduced)
    total = float(summands.sum())
    share = float(node.value.detach()) / total if total else 1 / max(summands.numel(), 1)
    return unreduced.outputs[0], np.full(as_real(summands).numel(), float(weight) * share)
