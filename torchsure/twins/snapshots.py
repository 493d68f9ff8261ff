"""The twins' state as plain tensors: for checkpoints, and for going back to the best epoch."""

from typing import Any

import torch
from torch import Tensor

from torchsure.data.hashing import fingerprint
from torchsure.twins.lockstep import Lockstep
from torchsure.twins.packing import pack, unpack
from torchsure.twins.shrinking import pull


def weights_of(lockstep: Lockstep) -> dict[str, Any]:
    """Every lane's weights, the model's own first."""
    names = lockstep.follower.weights.names
    if lockstep.stack is not None:
        stacked = [weight.to("cpu", copy=True) for weight in lockstep.stack.weights]
    else:
        columns = zip(*(lane.weights.all() for lane in lockstep.lanes), strict=True)
        stacked = [torch.stack([tensor.detach().cpu() for tensor in column]) for column in columns]
    return {"tensors": dict(zip(names, stacked, strict=True)), "scale": lockstep.perturbation.scale}


@torch.no_grad()
def go_back(lockstep: Lockstep, snapshot: dict[str, Any]) -> None:
    """Give the model, and the twins with it, the weights of a snapshot."""
    ratio = lockstep.perturbation.scale / snapshot["scale"]
    stacked = [snapshot["tensors"][name] for name in lockstep.follower.weights.names]
    lockstep.follower.weights.load([weight[0] for weight in stacked])
    for number, lane in enumerate(lockstep.lanes):
        lane.weights.load([weight[number] for weight in stacked])
        if ratio != 1:
            pull(lane.weights.all(), lockstep.lanes[0].weights.all(), ratio)


def save(lockstep: Lockstep) -> dict[str, Any]:
    """Like a module's ``state_dict``, this may share memory with the live tensors."""
    names = lockstep.follower.weights.names
    twins = [
        {
            "weights": dict(zip(names, twin.weights.all(), strict=True)),
            "optimizers": {
                number: optimizer.state_dict() for number, optimizer in enumerate(twin.optimizers)
            },
            "precision": twin.precision.state_dict(),
            "alive": twin.alive,
        }
        for twin in lockstep.lanes[1:]
    ]
    return {
        "packed": pack(twins),
        "scale": lockstep.perturbation.scale,
        "obstacle": lockstep.obstacle if lockstep.stack_failed else None,
        "hooks_move_weights": lockstep.follower.hooks_move_weights,
        "optimizer_fingerprint": _optimizer_fingerprint(lockstep.trainer),
    }


def load(lockstep: Lockstep, saved: dict[str, Any], same_run: bool) -> None:
    """``same_run`` is false for a second fit, in which the optimisers may have started afresh."""
    model = lockstep.follower.weights
    stored = lockstep.follower.model.state_dict().keys()
    lockstep.follower.hooks_move_weights = saved["hooks_move_weights"]
    lockstep.perturbation.scale = saved["scale"]
    same_optimizer = same_run and saved["optimizer_fingerprint"] == _optimizer_fingerprint(lockstep.trainer)
    for number, twin in enumerate(lockstep.lanes[1:]):
        state = unpack(saved["packed"], number)
        # A buffer that checkpoints leave out starts afresh in the model, and so in the twins.
        pairs = zip(model.names, model.all(), strict=True)
        twin.weights.load([state["weights"][name] if name in stored else own for name, own in pairs])
        twin.alive = state["alive"]
        if same_optimizer:
            twin.precision.load_state_dict(state["precision"])
            for optimizer, own in zip(twin.optimizers, state["optimizers"].values(), strict=True):
                optimizer.load_state_dict(own)
    if saved["obstacle"] is not None and same_run:
        lockstep.obstacle, lockstep.stack_failed = saved["obstacle"], True


def _optimizer_fingerprint(trainer: Any) -> int:
    states = [state for optimizer in trainer.optimizers for state in list(optimizer.state.values())[:1]]
    return fingerprint([value for state in states for value in state.values() if isinstance(value, Tensor)])
