"""Lining up what one traced step compares with the targets of its batch."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchsure._data.alignment import Alignment, Array
from torchsure._data.layout import Rows, to_numpy
from torchsure._step import calls
from torchsure._step.capturing import StepChanged
from torchsure._step.locating import NONE, SEVERAL, TargetMap
from torchsure._step.meetings import Meeting, confirm_residual, is_layer
from torchsure._step.objective import Objective
from torchsure._step.terms import add_terms, by_first_axis
from torchsure._step.trace import Trace, ancestors, descendants
from torchsure._step.unmixing import check_mixture

_MAX_HEADS = 3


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
    if rows.layout.mixture is not None:
        check_mixture(maps[0].value, rows)
    positions = [target_map.positions() for target_map in maps]
    slopes = [
        t.slopes(p) if m.is_residual else (np.ones(len(p)), True)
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
            position = by_first_axis(position, meeting.target.value.shape, meeting.shape)
            outputs.append((position, np.zeros(len(position)), np.ones(len(position))))
            continue
        if own_units:
            values[position[own]] = target_map.value[own]
            gain[position[own]] = np.nan_to_num(1 / slope[own], posinf=0, neginf=0)
            slope = np.ones(len(position))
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
        add_terms(alignment, trace, objective, rows, positions[0], meetings[0])
    return alignment, own_units


def used_targets(trace: Trace, objective: Objective, rows: Rows) -> NDArray[np.bool_]:
    """The targets that one draw of a random step trains on."""
    used = np.zeros(rows.targets.numel() + 2, dtype=bool)
    for meeting in meetings_in(trace, objective):
        target_map = _target_map(trace, rows, meeting)
        used[target_map.positions()[_is_data(trace, meeting, target_map.value)] + 2] = True
    return (used[2:] | used[SEVERAL + 2]).reshape(rows.targets.shape)


def _target_map(trace: Trace, rows: Rows, meeting: Meeting) -> TargetMap:
    shape = meeting.shape if meeting.is_residual else meeting.target.value.shape
    return TargetMap(trace, rows, meeting.target, shape)


def _is_data(trace: Trace, meeting: Meeting, targets: Array) -> NDArray[np.bool_]:
    """The compared values that the loss cares about, and that the weights can move."""
    if meeting.pull is None:
        return targets != meeting.op.kwargs.get("ignore_index", np.nan)
    is_data = (meeting.pull != 0) & _is_movable(trace, meeting).to(meeting.pull.device)
    pairs = len(targets) // max(is_data.numel(), 1)
    return np.repeat(is_data.cpu().numpy().ravel(), pairs)


def _is_movable(trace: Trace, meeting: Meeting) -> Tensor:
    """False where a mask or an operator after the last layer pins the prediction to the target."""
    prediction, network = meeting.prediction, ancestors([meeting.prediction])
    layers = [op.outputs[0] for op in trace.ops if op.outputs[0] in network and is_layer(op)]
    layers = layers or [node for node in network if node.op is None and node.trained]
    if len(layers) > _MAX_HEADS:
        last = layers[-1:]
    else:
        last = [node for node in layers if len(descendants(trace, [node]).intersection(layers)) == 1]
    after = {node.op.name for node in descendants(trace, last) & network if node.op and node not in last}
    if after <= calls.RESHAPES:
        return torch.tensor(True)
    # Large outputs of both signs move every value that can be moved.
    generator = torch.Generator().manual_seed(0)
    noise = {node: torch.randn(node.value.shape, generator=generator).to(node.value) for node in last}
    with torch.no_grad():
        (up,) = trace.replay([prediction], {node: 3 * value for node, value in noise.items()})
        (down,) = trace.replay([prediction], {node: -3 * value for node, value in noise.items()})
    return (up != down) | (up != prediction.value) | (up != meeting.target.value)
