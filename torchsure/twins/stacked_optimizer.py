"""One optimiser for all lanes' stacked weights. It must be of a kind that updates each weight by itself."""

import inspect
from operator import is_
from typing import Any

import torch
from torch import Tensor

from torchsure.twins.tape import Recorder, Tape
from torchsure.twins.twin import Twin, Weights, settings_of

_FUSED = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)
_COUNTERS = ("step", "mu_product", "eta", "mu")  # state that is the same in every lane
_STEADY_STEPS = 8  # with the same settings, before a recording of the update is likely to pay


class StackedOptimizer:
    def __init__(self, trainer: Any, model: Weights, lanes: list[Twin], weights: list[Tensor]) -> None:
        self.trainer, self.model, self.lanes, self.weights = trainer, model, lanes, weights
        source = lanes[0].optimizers[0]
        kind = type(source)
        self.fused = kind in _FUSED
        number = {parameter: n for n, parameter in enumerate(lanes[0].weights.parameters())}
        self.optimized = {number[p] for group in source.param_groups for p in group["params"]}
        groups = [{"params": [weights[number[p]] for p in group["params"]]} for group in source.param_groups]
        accepted = inspect.signature(kind).parameters
        self.optimizer = kind(
            groups, **{key: value for key, value in source.defaults.items() if key in accepted}
        )
        for weight, column in zip(weights, self._columns(), strict=False):
            states = [lane.optimizers[0].state.get(p, {}) for lane, p in zip(lanes, column, strict=True)]
            for key, value in states[0].items():
                self.optimizer.state[weight][key] = (
                    value.to(weight.device if self.fused else value.device, copy=True)
                    if key in _COUNTERS
                    else torch.stack([state[key] for state in states]).contiguous()
                )
        self._settings: list[dict[str, Any]] = []
        self._steady = 0
        self._shared: list[int] = []
        self._recordings: list[tuple[list[Tensor], Tape]] = []

    def step(self, gradients: dict[int, Tensor]) -> None:
        """Update the weights of these numbers."""
        settings = [settings_of(group) for group in self.lanes[0].optimizers[0].param_groups]
        self._steady += 1
        if settings != self._settings:
            self._settings, self._steady, self._recordings = settings, 0, []
            for group, values in zip(self.optimizer.param_groups, settings, strict=True):
                group.update(values, **({"fused": True, "foreach": False} if self.fused else {}))
        tensors = list(gradients.values())
        for inputs, tape in self._recordings:
            if len(inputs) == len(tensors) and all(map(is_, inputs, tensors)):
                tape.run()
                return
        for number, gradient in gradients.items():
            self.weights[number].grad = gradient
        # A fused update is two operations, and the Python around them takes as long again.
        if (
            self.fused
            and self._steady >= _STEADY_STEPS
            and len(self._recordings) < 2
            and self._has_state(gradients)
        ):
            with Recorder() as recorder:
                self.optimizer.step()
            self._recordings.append((tensors, Tape(recorder.operations, [])))
        else:
            self.optimizer.step()
        for number in gradients:
            self.weights[number].grad = None

    def clipped(self, gradients: dict[int, Tensor]) -> list[Tensor]:
        """Lightning's clipping, for each lane by itself."""
        limit = self.trainer.gradient_clip_val
        pairs = [(gradient, number in self.optimized) for number, gradient in gradients.items()]
        if self.trainer.gradient_clip_algorithm == "value":
            return [g.clamp(-limit, limit) if clip else g for g, clip in pairs]
        norms = torch.stack([g.reshape(len(g), -1).norm(dim=1) for g, clip in pairs if clip]).norm(dim=0)
        factor = (limit / (norms + 1e-6)).clamp(max=1)
        return [g * factor.view(-1, *[1] * (g.ndim - 1)) if clip else g for g, clip in pairs]

    def share_state(self) -> None:
        """Let each lane's own optimiser see its part of the stacked state, which is only updated in place."""
        if self._shared == (sizes := [len(state) for state in self.optimizer.state.values()]):
            return
        self._shared = sizes
        for weight, column in zip(self.weights, self._columns(), strict=False):
            state = self.optimizer.state.get(weight, {})
            for number, (lane, parameter) in enumerate(zip(self.lanes, column, strict=True)) if state else ():
                own = {key: value if key in _COUNTERS else value[number] for key, value in state.items()}
                lane.optimizers[0].state[parameter] = own

    def release(self) -> None:
        """Give each lane's optimiser a state of its own, on the devices where the model's keeps it."""
        self.share_state()
        reference = self.trainer.optimizers[0].state
        for real, column in zip(self.model.parameters(), self._columns(), strict=True):
            for lane, parameter in zip(self.lanes, column, strict=True):
                state = lane.optimizers[0].state.get(parameter, {})
                state.update({key: value.to(reference[real][key], copy=True) for key, value in state.items()})

    def _has_state(self, gradients: dict[int, Tensor]) -> bool:
        """A first update also makes the state, and so must not be repeated."""
        plain = not self.optimizer.state
        return plain or all(
            self.optimizer.state.get(self.weights[n]) for n in gradients.keys() & self.optimized
        )

    def _columns(self) -> list[tuple[Tensor, ...]]:
        return list(zip(*(lane.weights.parameters() for lane in self.lanes), strict=True))
