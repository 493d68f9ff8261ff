"""Lowering the size of the perturbation in the middle of a run, as the noise level becomes known."""

from typing import Any

import torch
from torch import Tensor

from torchsure.twins.lockstep import Lockstep


@torch.no_grad()
def shrink(lockstep: Lockstep, scale: float) -> None:
    """Draw the twins towards the model, to where the smaller scale would have left them to first order."""
    ratio, lockstep.perturbation.scale = scale / lockstep.perturbation.scale, scale
    lockstep.share_state()
    model = _training_state(lockstep.lanes[0].weights.all(), lockstep.trainer.optimizers)
    for twin in lockstep.lanes[1:]:
        pull(_training_state(twin.weights.all(), twin.optimizers), model, ratio)


def pull(own: Any, model: Any, ratio: float) -> None:
    """Scale, in place, how far each tensor in ``own`` lies from its counterpart in ``model``."""
    if isinstance(own, Tensor) and isinstance(model, Tensor):
        alike = (own.shape, own.device) == (model.shape, model.device) and not own.is_sparse
        if alike and own.is_floating_point() and not torch.equal(own, model):
            own.lerp_(model, 1 - ratio)
    elif isinstance(own, dict) and isinstance(model, dict):
        for key in own.keys() & model.keys():
            pull(own[key], model[key], ratio)
    elif isinstance(own, list) and isinstance(model, list) and len(own) == len(model):
        for part, counterpart in zip(own, model, strict=True):
            pull(part, counterpart, ratio)


def _training_state(weights: list[Tensor], optimizers: list[torch.optim.Optimizer]) -> list[Any]:
    groups = [(optimizer, group) for optimizer in optimizers for group in optimizer.param_groups]
    return [weights, [optimizer.state.get(p) for optimizer, group in groups for p in group["params"]]]
