"""One optimiser for all lanes' stacked weights. It must be of a kind that updates each weight by itself."""

import inspect
from operator import is_
from typing import Any

import torch
from torch import Tensor

from torchsure._engine.stacked.tape import Recorder, Tape
from torchsure._engine.twins import Twins
from torchsure._step.calls import tensors_in

COUNTERS = ("step", "mu_product", "eta", "mu")
"""Optimiser state that is the same in every lane."""

_ELEMENTWISE = (
    "SGD",
    "Adam",
    "AdamW",
    "Adagrad",
    "Adadelta",
    "Adamax",
    "ASGD",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
)
_STEADY_STEPS = 8  # with the same settings, before a recording of the update is likely to pay
_FUSED = (torch.optim.Adam, torch.optim.AdamW)


def obstacle(optimizer: torch.optim.Optimizer) -> str | None:
    if not (hasattr(torch, "_foreach_copy_") and hasattr(optimizer, "_optimizer_step_pre_hooks")):
        return "this version of torch lacks a private name that stacking needs"
    if not any(type(optimizer) is getattr(torch.optim, name) for name in _ELEMENTWISE):
        return f"{type(optimizer).__name__} does not update each weight by itself"
    return (
        "the optimiser has hooks"
        if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
        else None
    )


class StackedOptimizer:
    def __init__(self, twins: Twins) -> None:
        """Takes over the lanes' optimiser state, the control's too."""
        self._twins, self._source = twins, twins.learner.optimizers[0]
        kind = type(self._source)
        self._fused = kind in _FUSED and all(stack.is_contiguous() for stack in twins.tensors.values())
        names = {id(tensor): name for name, tensor in twins.model_tensors().items()}
        members = [[p for p in group["params"] if id(p) in names] for group in self._source.param_groups]
        self._stacks = {p: twins.tensors[names[id(p)]] for group in members for p in group}
        accepted = inspect.signature(kind).parameters
        defaults = {key: value for key, value in self._source.defaults.items() if key in accepted}
        self._optimizer = kind(
            [{"params": [self._stacks[p] for p in group]} for group in members], **defaults
        )
        for parameter, stack in self._stacks.items():
            states = [lane.optimizer_states[0].get(parameter, {}) for lane in twins.lanes]
            for key, value in states[0].items():
                self._optimizer.state[stack][key] = (
                    value.to(stack.device if self._fused else value.device, copy=True)
                    if key in COUNTERS
                    else torch.stack([state.get(key, value) for state in states]).contiguous()
                )
        self._settings: list[dict[str, Any]] = []
        self._steady = 0
        self._recordings: list[tuple[list[Tensor], Tape]] = []
        self._shared: list[int] = []

    def step(self, gradients: dict[str, Tensor], settings: list[dict[str, Any]]) -> None:
        self._steady += 1
        if settings != self._settings:
            self._settings, self._steady, self._recordings = settings, 0, []
            for group, values in zip(self._optimizer.param_groups, settings, strict=True):
                group.update(values, **({"fused": True, "foreach": False} if self._fused else {}))
        tensors = list(gradients.values())
        for inputs, tape in self._recordings:
            if len(inputs) == len(tensors) and all(map(is_, inputs, tensors)):
                tape.run()
                return
        stacks = [self._twins.tensors[name] for name in gradients]
        for stack, gradient in zip(stacks, tensors, strict=True):
            stack.grad = gradient
        # A fused update is two operations, and the Python around them takes as long again. A first update also
        # makes the state, and so must not be repeated.
        states = [self._optimizer.state.get(stack) for stack in stacks]
        if self._fused and self._steady >= _STEADY_STEPS and len(self._recordings) < 2 and all(states):
            with Recorder() as recorder:
                self._optimizer.step()
            self._recordings.append(
                (tensors, Tape(recorder.operations, [], tensors_in(stacks, states, tensors)))
            )
        else:
            self._optimizer.step()
        for stack in stacks:
            stack.grad = None

    def share_state(self) -> None:
        """Let each lane see its part of the stacked state, which is only ever updated in place."""
        if self._shared == (sizes := [len(state) for state in self._optimizer.state.values()]):
            return
        self._shared = sizes
        for parameter, stack in self._stacks.items():
            state = self._optimizer.state.get(stack, {})
            for number, lane in enumerate(self._twins.lanes) if state else ():
                own = {key: value if key in COUNTERS else value[number] for key, value in state.items()}
                lane.optimizer_states[0][parameter] = own

    def release(self) -> None:
        """Give each lane a state of its own, on the devices where the model's optimiser keeps it."""
        self.share_state()
        for lane in self._twins.lanes:
            for parameter, state in lane.optimizer_states[0].items():
                like = self._source.state.get(parameter, {})
                state.update({key: value.to(like.get(key, value), copy=True) for key, value in state.items()})
