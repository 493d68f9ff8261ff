"""Checking that an unperturbed twin takes the model's step."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors
from torch.nn.parameter import is_lazy

from torchsure.errors import UnsupportedSetupError
from torchsure.randomness import RandomState
from torchsure.twins.steps import ModelStep
from torchsure.twins.twin import Twin, Weights

MAX_AUDIT_GAP = 128
"""Audits fall on optimiser steps 0, 1, 4, 16, 64 and then this many steps apart."""


def rounds_coarsely(trainer: Any) -> bool:
    """Half precision does, and so may an accelerator's kernels."""
    return trainer.strategy.root_device.type != "cpu" or trainer.precision not in ("32-true", "64-true")


def tolerance(trainer: Any) -> float:
    """The relative difference that rounding alone can make between two runs of one step."""
    return 1e-2 if rounds_coarsely(trainer) else 1e-4


def distance(these: list[Tensor], those: list[Tensor]) -> tuple[float, float]:
    """The norm of the differences, and the norm of ``those``."""
    if not those:
        return 0.0, 0.0
    this, that = _flatten_dense_tensors(these), _flatten_dense_tensors(those)
    return torch.dist(this, that).item(), torch.linalg.vector_norm(that).item()


@contextmanager
def leaks_refused(model: Weights) -> Iterator[None]:
    """Stop a twin's gradient before it reaches the real model."""

    def refuse(_gradient: Tensor) -> None:
        raise UnsupportedSetupError(
            "A twin's step reached the real model's weights, through a global variable or an object outside "
            "the module. Reach the network through self."
        )

    handles = [p.register_hook(refuse) for p in model.parameters() if p.requires_grad and not is_lazy(p)]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


def audit_step(control: Twin, model: Weights, step: ModelStep, limit: float) -> None:
    """Take the model's latest step with the control, which stands where the model stood before it."""
    starts = zip(control.weights.parameters(), model.parameters(), strict=True)
    before = [(real if is_lazy(own) else own).detach().clone() for own, real in starts]
    unsaved = None if isinstance(step.moment.random, RandomState) else RandomState(control.ranks.device)
    with leaks_refused(model):
        control.take(step, step.batch_for(0))
    # A step that has just begun to draw from streams that were not saved is judged the next time.
    if unsaved is None or not unsaved.moved_outside_torch():
        check_same_step(control, model, before, limit)
    control.module.zero_grad()
    for optimizer in control.optimizers:
        optimizer.state.clear()


def check_same_step(control: Twin, model: Weights, before: list[Tensor], limit: float) -> None:
    if mismatch := _mismatch(control, model, before, limit):
        raise UnsupportedSetupError(
            f"An unperturbed copy of the model did not take the model's own step ({mismatch}), so the twins "
            "would measure another procedure. The usual causes are a callback that edits gradients or "
            "weights, a hook on a tensor or on the optimiser, and state kept outside the module or in a plain "
            "tensor attribute. Move the edit into the module's hooks, and keep the state in a buffer."
        )


@torch.no_grad()
def _mismatch(control: Twin, model: Weights, before: list[Tensor], limit: float) -> str | None:
    """How the step that the control took from the parameters ``before`` differs from the model's, if it does."""
    own, real = control.weights.parameters(), model.parameters()
    if not all(p.isfinite().all() for p in real):
        return None
    gradients = [
        None if a.grad is None or b.grad is None else (a.grad.to_dense(), b.grad.to_dense())
        for a, b in zip(own, real, strict=True)
    ]
    both = [pair for pair in gradients if pair is not None]
    error, size = distance([a for a, _ in both], [b for _, b in both])
    if error > 10 * limit * size:
        return f"its gradient was off by {error / size:.0%}" if size else "the model had no gradient"
    errors, moves = [], []
    for a, b, start, pair in zip(own, real, before, gradients, strict=True):
        # Adam blows a gradient that is only rounding noise up to a full step, in either direction.
        steady = 1 if pair is None else torch.isclose(*pair, rtol=limit, atol=0)
        rounding = 4 * torch.finfo(b.dtype).eps * b.abs() if b.is_floating_point() else 0
        errors.append((((a - b).abs() - rounding).clamp(min=0) * steady).float().norm())
        moves.append(torch.maximum((b - start).abs(), (a - start).abs()).float().norm())
    error, size = float(torch.stack(errors).norm()), float(torch.stack(moves).norm())
    if error > 10 * limit * size:
        return f"its update was off by {error / size:.0%}"
    return (
        None
        if control.ranks.rank or same_buffers(control.weights.buffers(), model, limit)
        else "its buffers differ"
    )


def same_buffers(buffers: list[Tensor], model: Weights, limit: float) -> bool:
    pairs = [(a, b) for a, b in zip(buffers, model.buffers(), strict=True) if not b.is_sparse]
    if any(a.shape != b.shape for a, b in pairs):
        return False
    measured = [(a, b) for a, b in pairs if b.is_floating_point()]
    error, size = distance([a for a, _ in measured], [b for _, b in measured])
    # A buffer that holds infinity, such as an attention mask, gives NaN here and passes.
    return not error > limit * size and all(torch.equal(a, b) for a, b in pairs if not b.is_floating_point())
