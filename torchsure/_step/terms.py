"""Sharing the user's own loss out among the targets, so that a held-out row can be scored by it."""

import numpy as np
import torch

from torchsure._data.alignment import Alignment, Array
from torchsure._data.layout import Rows, to_numpy
from torchsure._step import calls
from torchsure._step.capturing import StepChanged
from torchsure._step.locating import NONE, Positions, TargetMap, as_real
from torchsure._step.meetings import Meeting
from torchsure._step.objective import Objective
from torchsure._step.trace import Node, Op, Trace


def by_first_axis(position: Positions, shape: torch.Size, other: torch.Size) -> Positions:
    """Positions for a tensor of another shape, whose first axis is the same rows."""
    if shape == other:
        return position
    if not other.numel() or shape[:1] != other[:1]:
        return np.full(other.numel(), NONE)
    return np.repeat(position.reshape(shape[0], -1).max(axis=1), other[1:].numel())


def add_terms(
    alignment: Alignment,
    trace: Trace,
    objective: Objective,
    rows: Rows,
    compared: Positions,
    meeting: Meeting,
) -> None:
    """Give the alignment each summand's target and weight. ``compared`` are the meeting's positions."""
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
            by_axis = by_first_axis(compared, compared_shape, shape)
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
