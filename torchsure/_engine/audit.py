"""Checking that the control, an unperturbed twin, takes the model's own step."""

import copy
import math

import torch
from torch import Tensor

from torchsure._engine.learner import Learner
from torchsure._engine.twins import Lane, Twins
from torchsure.errors import UnsupportedSetupError

MAX_AUDIT_GAP = 128
"""Audits fall on optimiser steps 0, 1, 4, 16, 64, then this many steps apart, and on the last."""


def tolerance(learner: Learner) -> float:
    """The relative difference that rounding alone can make between two runs of one step."""
    return 1e-2 if learner.rounds_coarsely else 1e-4 if learner.ranks.device.type == "cpu" else 1e-3


def distance(these: list[Tensor], those: list[Tensor]) -> tuple[float, float]:
    """The norm of the differences, and the norm of ``those``."""
    if not those:
        return 0.0, 0.0
    with torch.no_grad():
        # Many small tensors are quicker to measure as one. Large ones are not worth copying.
        if len(those) > 1 and sum(map(Tensor.numel, those)) < 2**16:
            these, those = (
                [torch.cat([tensor.flatten() for tensor in tensors])] for tensors in (these, those)
            )
        norms = [*map(torch.dist, these, those), *map(torch.linalg.vector_norm, those)]
        values = torch.stack(norms).tolist()
    return math.hypot(*values[: len(those)]), math.hypot(*values[len(those) :])


def agree(these: list[Tensor], those: list[Tensor], limit: float) -> bool:
    """Floating-point tensors by their norm, and others exactly. Infinity and NaN count as zero."""
    pairs = list(zip(these, those, strict=True))
    if any(a.shape != b.shape for a, b in pairs):
        return False
    measured = [(a.nan_to_num(0, 0, 0), b.nan_to_num(0, 0, 0)) for a, b in pairs if _is_measured(b)]
    error, size = distance([a for a, _ in measured], [b for _, b in measured])
    return error <= limit * size and all(torch.equal(a, b) for a, b in pairs if not _is_measured(b))


def model_as_lane(twins: Twins) -> Lane:
    """A copy of the model's optimiser state and gradients."""
    states = [
        {p: copy.deepcopy(own) for p, own in optimizer.state.items()}
        for optimizer in twins.learner.optimizers
    ]
    tensors = twins.model_tensors().items()
    return Lane(states, {name: t.grad.clone() for name, t in tensors if t.is_leaf and t.grad is not None})


def check_same_step(twins: Twins, gradients: dict[str, Tensor], before: dict[str, Tensor]) -> None:
    """The control has taken the model's latest step, from the weights ``before``, with these gradients."""
    if mismatch := _mismatch(twins, gradients, before, tolerance(twins.learner)):
        raise UnsupportedSetupError(
            f"An unperturbed twin did not take the model's own step ({mismatch}), so the twins would measure "
            "another procedure. The usual causes are a callback that edits gradients or weights, and state "
            "that cannot be rewound, such as an iterator or a file. Move the edit into the module's hooks, "
            "and keep the state in a plain attribute."
        )


@torch.no_grad()
def _mismatch(
    twins: Twins, gradients: dict[str, Tensor], before: dict[str, Tensor], limit: float
) -> str | None:
    own, model = twins.of_lane(0), twins.model_tensors()
    real = {name: tensor for name, tensor in model.items() if tensor.requires_grad}
    if not all(tensor.isfinite().all() for tensor in real.values()):
        return None
    pairs = {
        name: (gradients[name].to_dense(), tensor.grad.to_dense())
        for name, tensor in real.items()
        if name in gradients and tensor.grad is not None
    }
    error, size = distance([a for a, _ in pairs.values()], [b for _, b in pairs.values()])
    if error > 10 * limit * size:
        return f"its gradient was off by {error / size:.0%}" if size else "the model had no gradient"
    errors, moves = [], []
    for name, b in real.items():
        a, start = own[name], before[name]
        if torch.equal(a, b):
            moves.append(torch.dist(b, start).float())
            continue
        # Adam blows a gradient that is only rounding noise up to a full step, in either direction.
        steady = torch.isclose(*pairs[name], rtol=limit, atol=0) if name in pairs else 1
        rounding = 4 * torch.finfo(b.dtype).eps * b.abs()
        errors.append((((a - b).abs() - rounding).clamp(min=0) * steady).float().norm())
        moves.append(torch.maximum((b - start).abs(), (a - start).abs()).float().norm())
    error, size = (float(torch.stack(norms).norm()) if norms else 0.0 for norms in (errors, moves))
    if error > 10 * limit * size:
        return f"its update was off by {error / size:.0%}"
    # DDP overwrites the other ranks' buffers whenever it likes.
    others = [] if twins.learner.ranks.rank else [name for name in model if name not in real]
    return (
        None
        if agree([own[n] for n in others], [model[n] for n in others], 10 * limit)
        else "its buffers differ"
    )


def _is_measured(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
