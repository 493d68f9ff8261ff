"""The twins' state as plain tensors: for checkpoints, for going back to the best reading, and for shrinking."""

from typing import Any

import torch
from torch import Tensor

from torchsure._engine.lockstep import Lockstep
from torchsure._engine.stacked.optimizer import COUNTERS
from torchsure._engine.twins import Lane, Twins
from torchsure._engine.weights import all_slots
from torchsure._isolation.places import Namespace


def save(lockstep: Lockstep) -> dict[str, Any]:
    """Like a module's ``state_dict``, this may share memory with the live tensors."""
    twins = lockstep.twins
    lockstep.share_state()
    optimizers = []
    for number, optimizer in enumerate(twins.learner.optimizers):
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        states = [lane.optimizer_states[number] for lane in twins.lanes[1:]]
        own = [{index: state[p] for index, p in enumerate(parameters) if state.get(p)} for state in states]
        groups = [[_own_entries(lane, group) for group in optimizer.param_groups] for lane in twins.lanes[1:]]
        optimizers.append({"state": pack(own), "groups": groups if any(map(any, groups)) else None})
    return {
        "tensors": {name: tensor.detach().cpu() for name, tensor in twins.tensors.items()},
        "averages": {name: tensor.cpu() for name, tensor in lockstep.averages.tensors.items()},
        "optimizers": optimizers,
        "alive": [lane.alive for lane in twins.lanes[1:]],
        "obstacle": lockstep.obstacle if lockstep.left_stack else None,
        "hooks_move_weights": lockstep.follower.hooks_move_weights,
    }


@torch.no_grad()
def load(lockstep: Lockstep, saved: dict[str, Any], same_run: bool) -> None:
    """``same_run`` is false for a second fit, in which the optimisers may have started afresh."""
    twins, learner = lockstep.twins, lockstep.twins.learner
    # A buffer that checkpoints leave out starts afresh in the model, and so in the twins.
    stored = learner.module.state_dict().keys() | {
        name for name in saved["tensors"] if name.startswith("optimized[")
    }
    tensors = {name: tensor for name, tensor in saved["tensors"].items() if name in stored}
    _own_those_that_differ(twins, tensors)
    for name in tensors.keys() & twins.tensors.keys():
        twins.tensors[name][1:].copy_(tensors[name][1:])
    if same_run:
        lockstep.averages.tensors = {
            name: t.to(twins.device, copy=True) for name, t in saved["averages"].items()
        }
    lockstep.follower.hooks_move_weights = saved["hooks_move_weights"]
    if saved["obstacle"] is not None and same_run:
        lockstep.obstacle, lockstep.left_stack = saved["obstacle"], True
    places = {id(place.holder): place for place in twins.state.capture() if isinstance(place, Namespace)}
    for position, lane in enumerate(twins.lanes[1:]):
        lane.alive = saved["alive"][position]
        for number, (optimizer, own) in enumerate(zip(learner.optimizers, saved["optimizers"], strict=False)):
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            for index, state in unpack(own["state"], position).items():
                real = optimizer.state.get(parameters[index]) if index < len(parameters) else None
                if real and float(real.get("step", 1)) > 0:
                    lane.optimizer_states[number][parameters[index]] = _like(state, real, twins.device)
            entries = own["groups"][position] if own["groups"] and same_run else ()
            for group, values in zip(optimizer.param_groups, entries, strict=False):
                lane.assigned |= {(places[id(group)], key): value for key, value in values.items()}


def weights_of(tensors: dict[str, Tensor], scale: float) -> dict[str, Any]:
    return {
        "tensors": {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()},
        "scale": scale,
    }


@torch.no_grad()
def go_back(lockstep: Lockstep, tensors: dict[str, Tensor]) -> None:
    """Give the model, its average and the twins the weights of a snapshot."""
    twins, average = lockstep.twins, lockstep.twins.learner.average()
    _own_those_that_differ(twins, tensors)
    for name, model in twins.model_tensors().items():
        if (weights := tensors.get(name)) is not None and weights.shape[1:] == model.shape:
            for stack in (twins.tensors[name], lockstep.averages.tensors.get(name)):
                if stack is not None:
                    stack.copy_(weights)
            model.copy_(weights[0])
    # The loop may yet copy its average into the model, and its checkpoints hold that average.
    for name, slot in all_slots(twins.learner).items():
        if average is not None and name in average.tensors:
            average.tensors[name].copy_(slot.tensor)


@torch.no_grad()
def shrink(lockstep: Lockstep, lanes: slice, ratio: float, optimizers_too: bool = True) -> None:
    """Draw these lanes towards the model, to where a smaller perturbation would have left them to first order."""
    twins = lockstep.twins
    for stack in (*twins.tensors.values(), *lockstep.averages.tensors.values()):
        _pull(stack[lanes], stack[:1].expand_as(stack[lanes]), ratio)
    lockstep.share_state()
    for lane in twins.lanes[lanes] if optimizers_too else ():
        for states, optimizer in zip(lane.optimizer_states, twins.learner.optimizers, strict=True):
            _pull(states, dict(optimizer.state), ratio)


def pack(items: list[Any]) -> dict[str, Any]:
    """The twins' like-shaped states as one, with their tensors stacked."""
    first = items[0]
    if all(isinstance(item, Tensor) and not item.is_sparse and item.shape == first.shape for item in items):
        with torch.no_grad():
            return {"stacked": torch.stack(items).cpu()}
    if all(isinstance(item, dict) and item.keys() == first.keys() for item in items):
        return {"fields": {key: pack([item[key] for item in items]) for key in first}}
    return {"each": items}


def unpack(packed: dict[str, Any], number: int) -> Any:
    """The item that was at this position."""
    if "stacked" in packed:
        return packed["stacked"][number]
    if "fields" in packed:
        return {key: unpack(field, number) for key, field in packed["fields"].items()}
    return packed["each"][number]


def _own_entries(lane: Lane, group: dict[str, Any]) -> dict[str, Any]:
    """An adaptive optimiser keeps estimates in its groups, and each twin has its own."""
    return {key: value for (place, key), value in lane.assigned.items() if place.holder is group}


def _own_those_that_differ(twins: Twins, tensors: dict[str, Tensor]) -> None:
    slots = all_slots(twins.learner)
    for name in (tensors.keys() & slots.keys()) - twins.slots.keys():
        model = slots[name].tensor
        if tensors[name].shape[1:] == model.shape and (tensors[name].to(model.device) != model).any():
            twins.adopt(name, slots[name], model)
    twins.state.explore()


def _like(state: Any, real: Any, device: torch.device) -> Any:
    """A copy of a twin's optimiser state, laid out as the model's is and with the model's counters."""
    if isinstance(state, Tensor):
        fits = isinstance(real, Tensor) and real.shape == state.shape and not real.is_sparse
        return torch.empty_like(real).copy_(state) if fits else state.to(device, copy=True)
    if isinstance(state, dict):
        real = real if isinstance(real, dict) else {}
        return {
            key: _like(real[key] if key in COUNTERS and key in real else value, real.get(key), device)
            for key, value in state.items()
        }
    return [_like(item, None, device) for item in state] if isinstance(state, list) else state


def _pull(own: Any, model: Any, ratio: float) -> None:
    """Scale, in place, how far each tensor in ``own`` lies from its counterpart in ``model``."""
    if isinstance(own, Tensor) and isinstance(model, Tensor):
        alike = (own.shape, own.device) == (model.shape, model.device) and not own.is_sparse
        if alike and (own.is_floating_point() or own.is_complex()) and not torch.equal(own, model):
            own.lerp_(model, 1 - ratio)
    elif isinstance(own, dict) and isinstance(model, dict):
        for key in own.keys() & model.keys():
            _pull(own[key], model[key], ratio)
    elif isinstance(own, list) and isinstance(model, list) and len(own) == len(model):
        for part, counterpart in zip(own, model, strict=True):
            _pull(part, counterpart, ratio)
