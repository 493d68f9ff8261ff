"""Finding where the batch and the network meet in a step: one operand is the target, the other the prediction.

A step has other meetings too, in metrics and residual connections. The true ones lead to the loss, and the
loss rises on both sides of the target.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchsure._data import trees
from torchsure._data.layout import is_held
from torchsure._data.trees import Path
from torchsure._step import calls
from torchsure._step.trace import Node, Op, Trace, ancestors, descendants
from torchsure.errors import UnsupportedSetupError

_SCALING = calls.PRODUCTS | {"gaussian_nll_loss", "matmul", "bmm", "einsum", "cholesky_solve"}
_SCALING |= {"linalg_solve", "linalg_solve_triangular"}
_MIXING = {"logsumexp", "logaddexp"}
_MIN_HELD_SAMPLE = 256  # a held tensor that the step repeats, as it does a scale, is data if it is this large


@dataclass(eq=False)
class Meeting:
    op: Op
    prediction: Node
    target: Node
    is_residual: bool = False
    """Whether the loss is smallest where the two are equal."""
    is_symmetric: bool = False
    pull: Tensor | None = None
    """For a residual, how steeply the loss rises with each of its values. Zero marks one that it ignores."""

    @property
    def shape(self) -> torch.Size:
        """Of what is read here: the residual, or else the prediction."""
        shape = self.prediction.value.shape
        return torch.broadcast_shapes(shape, self.target.value.shape) if self.is_residual else shape


def find_meetings(trace: Trace, given: list[Path]) -> tuple[list[Meeting], list[Path]]:
    """The meetings that the loss is made of, and the fields that may be their targets, likeliest first."""
    if trace.loss is None or not trace.loss.trained:
        raise UnsupportedSetupError(
            "The step returns no loss that depends on the trained weights. Return the loss itself, as a tensor."
        )
    ranked: dict[int, list[tuple[Meeting, list[Path]]]] = {}
    for meeting in _candidates(trace):
        rank, fields = _target_fields(trace, meeting)
        if given:
            rank, fields = 0, [p for p in given if p in (*meeting.target.fields, *meeting.target.selectors)]
        if fields:
            # A residual that other weights have already been taken from is a last resort.
            ranked.setdefault(2 * rank + meeting.target.trained, []).append((meeting, fields))
    tiers = [ranked[rank] for rank in sorted(ranked)]
    for tier in tiers:
        found = [(m, f) for m, f in tier if m.op.name in calls.OTHER_LOSSES or confirm_residual(trace, m)]
        if found:
            return [meeting for meeting, _ in found], list(dict.fromkeys(p for _, f in found for p in f))
    # A likelihood written by hand meets its counts or labels in a product or an index.
    last_layer = max((n for n, op in enumerate(trace.ops) if is_layer(op)), default=-1)
    for tier in tiers:
        if late := [(m, fields) for m, fields in tier if trace.ops.index(m.op) > last_layer]:
            meeting, fields = max(late, key=lambda pair: _is_whole(pair[0].target.value))
            return [meeting], fields[:1]
    raise _not_found(trace, given)


def is_layer(op: Op) -> bool:
    """Whether an operation applies a trained matrix or kernel to data."""
    weights = [node for node in op.inputs if node.trained and not node.fields and node.value.ndim > 1]
    return bool(weights) and op.name not in calls.DIFFERENCES and any(node.fields for node in op.inputs)


def confirm_residual(trace: Trace, meeting: Meeting) -> bool:
    """Move the prediction to either side of the target, and see the loss rise. Fills in the meeting."""
    if meeting.op.name not in calls.DIFFERENCES:
        return False
    prediction, target = (
        node.value.as_subclass(Tensor).detach() for node in (meeting.prediction, meeting.target)
    )
    shape = torch.broadcast_shapes(prediction.shape, target.shape)
    dtype = torch.promote_types(torch.promote_types(prediction.dtype, target.dtype), torch.float32)
    centre = target.to(prediction.device, dtype).expand(shape)
    known = centre.isfinite()
    values = centre[known]
    spread = float((values - values.mean()).abs().mean()) if known.any() else 0.0
    rounding = 16 * torch.finfo(dtype).eps * centre.abs().nan_to_num(0, 0, 0)
    near, far = (rounding + share * (spread or 1.0) for share in (0.01, 0.5))
    above, below, just_above, just_below = (
        _slope(trace, meeting, centre.nan_to_num(0, 0, 0) + offset) * known
        for offset in (far, -far, near, -near)
    )
    used = (above != 0) | (below != 0)
    rises = (above > 0) & (below < 0) & (just_above >= 0) & (just_below <= 0)
    if rises.sum() < 0.9 * used.sum():
        return False
    if shape.numel() > max(prediction.numel(), target.numel()):
        raise UnsupportedSetupError(
            f"The loss broadcasts predictions of shape {tuple(prediction.shape)} against targets of shape "
            f"{tuple(target.shape)}, so it compares every prediction with every target. Give the two one "
            "shape, for instance with prediction.squeeze(-1)."
        )
    meeting.is_residual, meeting.pull = True, above - below
    meeting.is_symmetric = bool((above + below).norm() <= 0.02 * meeting.pull.norm())
    return bool(used.any())


def is_scaled_by_network(trace: Trace, meetings: list[Meeting]) -> bool:
    """Whether a second output, such as a variance or a mixture's shares, weighs the residuals."""
    after = descendants(trace, [node for meeting in meetings for node in meeting.op.outputs])
    predictions = {meeting.prediction for meeting in meetings}
    assert trace.loss is not None
    later = [(node.op.name, node.parents) for node in ancestors([trace.loss]) & after if node.op is not None]
    return any(name in _MIXING for name, _ in later) or any(
        other.trained and other.fields and other not in after and other not in predictions
        for name, parents in later
        if name in _SCALING
        for other in parents
    )


def _slope(trace: Trace, meeting: Meeting, prediction: Tensor) -> Tensor:
    """The loss's gradient at this prediction, in every operation that has the meeting's two operands."""
    assert trace.loss is not None
    prediction = prediction.clone().requires_grad_()
    pair = _view(meeting.prediction), _view(meeting.target)
    operands = {}
    for op in trace.ops:
        if len(op.inputs) > 1 and op.inputs[0].value.numel() in (pair[0][0], pair[1][0]):
            views = [_view(node) for node in op.inputs]
            if op is meeting.op or (pair[0] in views and pair[1] in views and op.name not in calls.RESHAPES):
                operands[op, op.inputs[views.index(pair[0])]] = prediction
    try:
        with torch.enable_grad():
            (loss,) = trace.replay([trace.loss], {}, operands=operands)
            (slope,) = torch.autograd.grad(loss.sum(), prediction, retain_graph=True)
    except RuntimeError:  # a prediction of that shape does not fit here, or does not reach the loss
        return torch.full_like(prediction.detach().real, -1.0)
    return slope.real.nan_to_num()


def _view(node: Node) -> Any:
    """Equal for two nodes that are one tensor, though it was sliced out twice."""
    value = node.value
    return (
        (value.numel(), value.data_ptr(), value.shape, value.stride()) if not value.is_sparse else (-1, node)
    )


def _candidates(trace: Trace) -> list[Meeting]:
    assert trace.loss is not None
    live = {node.op for node in ancestors([trace.loss])}
    names = calls.DIFFERENCES | calls.OTHER_LOSSES | calls.PRODUCTS | calls.SELECTIONS
    found = []
    for op in (op for op in trace.ops if op in live and op.name in names):
        operands = op.inputs if op.name == "getitem" else op.inputs[:2]
        for prediction in (node for node in operands if node.trained):
            others = [node for node in operands if node is not prediction and (node.fields or node.selectors)]
            if others and (not others[-1].trained or op.name in calls.DIFFERENCES):
                found.append(Meeting(op, prediction, others[-1]))
    return found


def _target_fields(trace: Trace, meeting: Meeting) -> tuple[int, list[Path]]:
    """The fields that could be this meeting's target, and how far down the list of likely cases that is."""
    target, inputs = meeting.target, meeting.prediction.fields
    values = {path: trace.sources[path].value for path in target.fields}
    least = min(target.value.numel(), _MIN_HELD_SAMPLE)
    # A field of two values beside another is a mask, and a small tensor of the module's is a scale.
    fields = [p for p, value in values.items() if not is_held(p) or value.numel() >= least > 1]
    fields = [p for p in fields if len(fields) == 1 or not _is_two_valued(values[p])] or fields
    if target.trained:
        fields = [path for path in fields if path not in inputs]
    tiers = [
        [path for path in fields if path not in inputs and not is_held(path)],
        [path for path in fields if path not in inputs],
        [path for path in fields if not is_held(path)],
        fields,
        [
            path
            for path in target.selectors
            if path not in inputs and not target.trained and not is_held(path)
        ],
    ]
    rank = next((rank for rank, tier in enumerate(tiers) if tier), 0)
    found = sorted(tiers[rank], key=lambda path: -trace.sources[path].value.numel())
    # Weights drawn towards a stored copy are a penalty, unless nothing else meets the data.
    is_penalty = not inputs and all(map(is_held, found))
    return len(tiers) if is_penalty else rank, found


def _is_two_valued(value: Tensor) -> bool:
    return not value.is_complex() and bool(((value == 0) | (value == 1)).all())


def _is_whole(value: Tensor) -> bool:
    return value.dtype != torch.bool and not value.is_complex() and bool((value % 1 == 0).all())


def _not_found(trace: Trace, given: list[Path]) -> UnsupportedSetupError:
    if given:
        _, fields = find_meetings(trace, [])
        return UnsupportedSetupError(
            f"target= names {', '.join(map(trees.name, given))}, but the loss compares the network with "
            f"{trees.name(fields[0])}. Leave target= out."
        )
    if trace.left_torch:
        return UnsupportedSetupError(
            f"The field {trees.name(min(trace.left_torch, key=str))} leaves torch within the step, so no target "
            "can be followed to the loss. Do that work with tensor operations, or in the data set."
        )
    return UnsupportedSetupError(
        "The loss does not compare the network with any tensor of the batch or the module, or does so inside "
        "TorchScript. Return the targets as a tensor in the batch, and compute the loss in plain Python."
    )
