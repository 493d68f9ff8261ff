"""The twins' state, and letting one of them stand in for the model.

A twin is not a copy of the module. It owns its trained weights, the buffers that training changes, its
optimiser state, and whatever its own steps assign. For each step these are swapped into the user's own module
and optimiser, so everything else, from a frozen backbone to a loss weight, is the model's by construction.
"""

import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from torchsure._engine.learner import Learner, Moment
from torchsure._engine.weights import Slot, trained_slots
from torchsure._isolation import state as states
from torchsure._isolation.randomness import streams_kept
from torchsure._isolation.signals import signals_deferred
from torchsure._isolation.state import Changes, PythonState, Snapshot


@dataclass
class Lane:
    """What a twin, or the control, has apart from its tensors."""

    optimizer_states: list[dict[Tensor, Any]]
    gradients: dict[str, Tensor] = field(default_factory=dict)
    assigned: Changes = field(default_factory=dict)
    output: Any = None
    alive: bool = True


class Twins:
    """Lane 0 is the *control*, an unperturbed twin that is kept at the model's weights. The twins follow it."""

    def __init__(self, learner: Learner) -> None:
        self.learner, self.device = learner, learner.ranks.device
        self.slots: dict[str, Slot] = {}
        self.tensors: dict[str, Tensor] = {}
        """Each owned tensor of all lanes, stacked along a new first axis."""
        self.origins: dict[str, Tensor] = {}
        """For a tensor that became the twins' own in the middle of the run, the value that it had until then."""
        self.before_adopting: Callable[[], None] = lambda: None
        self.lanes = [Lane([{} for _ in learner.optimizers])]
        for name, slot in trained_slots(learner).items():
            self.adopt(name, slot, slot.tensor)
        self.state = PythonState(learner.roots, self._owned)
        self._present: Snapshot | None = None
        self._scene: Snapshot = {}
        self._scenes: dict[int, Snapshot] = {}
        self._swapped: list[tuple[Tensor, Tensor]] = []
        self._parameters: list[tuple[Tensor, bool, Tensor | None]] = []

    def adopt(self, name: str, slot: Slot, value: Tensor) -> None:
        """Give each lane its own copy of a tensor that they have shared so far."""
        self.before_adopting()
        self.slots[name], self.tensors[name] = slot, stacked(value, len(self.lanes))
        if len(self.lanes) > 1:
            self.origins[name] = value.detach().to("cpu", copy=True)

    def grow(self, num_twins: int) -> None:
        """Make the twins, as copies of the control."""
        self.lanes += [Lane([{} for _ in self.learner.optimizers]) for _ in range(num_twins)]
        self.tensors = {name: stacked(tensor[0], len(self.lanes)) for name, tensor in self.tensors.items()}

    @property
    def dtypes(self) -> set[torch.dtype]:
        return {tensor.dtype for tensor in self.tensors.values()}

    def model_tensors(self) -> dict[str, Tensor]:
        return {name: slot.tensor for name, slot in self.slots.items()}

    def of_lane(self, number: int) -> dict[str, Tensor]:
        return {name: tensor[number] for name, tensor in self.tensors.items()}

    @torch.no_grad()
    def set_control(self, model: dict[str, Tensor]) -> None:
        if hasattr(torch, "_foreach_copy_"):  # private, but one call for all
            torch._foreach_copy_(list(self.of_lane(0).values()), [model[name] for name in self.tensors])
        else:
            for name, stack in self.tensors.items():
                stack[0].copy_(model[name])

    @property
    def present(self) -> Snapshot:
        """The Python state that will be put back."""
        assert self._present is not None, "lanes are entered only backstage"
        return self._present

    @contextmanager
    def backstage(self) -> Iterator[None]:
        """Within this, lanes can stand in for the model. Afterwards nothing shows that they did."""
        if self._present is not None:
            yield
            return
        with signals_deferred(), streams_kept(self.device), redirect_stdout(io.StringIO()):
            optimizers = self.learner.optimizers
            own_states = [dict(optimizer.state) for optimizer in optimizers]
            self._parameters = [(p, p.requires_grad, p.grad) for p in self._all_parameters()]
            self._present, self._scenes = dict(self.state.capture()), {}
            try:
                yield
            finally:
                self._swap_back()
                states.restore(self._present)
                for parameter, requires_grad, gradient in self._parameters:
                    parameter.requires_grad, parameter.grad = requires_grad, gradient
                for optimizer, own in zip(optimizers, own_states, strict=True):
                    _refill(optimizer.state, own)
                self._present, self._scene, self._scenes, self._parameters = None, {}, {}, []

    def enter(
        self,
        lane: Lane,
        tensors: dict[str, Tensor],
        moment: Moment,
        snapshot: Snapshot | None = None,
        held: Iterable[tuple[Tensor, Tensor]] = (),
    ) -> None:
        """Turn the model into this lane, with the Python state of ``snapshot``, or else of the present."""
        self._swap_back()
        self._scene = self.state.for_twins(self._scene_of(snapshot))
        states.restore(self._scene)
        states.apply(lane.assigned)
        for parameter, requires_grad, _ in self._parameters:
            parameter.requires_grad, parameter.grad = requires_grad, None
        for name, value in tensors.items():
            self._swap(tensor := self.slots[name].tensor, value)
            if name in lane.gradients:
                tensor.grad = lane.gradients[name]
        for tensor, value in held:
            self._swap(tensor, value)
        for optimizer, own in zip(self.learner.optimizers, lane.optimizer_states, strict=True):
            _refill(optimizer.state, own)
        self.learner.disguise(moment)

    def try_out(
        self,
        number: int,
        moment: Moment,
        tensors: dict[str, Tensor] | None = None,
        held: Any = (),
        channels_last: bool = False,
    ) -> None:
        """Enter a lane for a run that is thrown away. ``tensors`` are stacks to take its weights from."""
        copies = {name: tensor[number].clone() for name, tensor in (tensors or self.tensors).items()}
        for name, copy in copies.items() if channels_last else ():
            if copy.ndim == 4:
                copies[name] = copy.to(memory_format=torch.channels_last)
        self.enter(
            Lane([{} for _ in self.learner.optimizers], assigned=self.lanes[number].assigned),
            copies,
            moment,
            None,
            held,
        )

        # Weights that no optimiser trains cost a twin nothing, even if nobody has frozen them.
        for parameter, _, _ in self._parameters[len(self.slots) :]:
            parameter.requires_grad = False

    @torch.no_grad()
    def leave(self, number: int) -> None:
        """Keep what the lane that was entered has done."""
        lane = self.lanes[number]
        lane.gradients = {}
        for name, tensor in self.model_tensors().items():
            # A hook may have assigned a new tensor, or new data.
            if tensor.data_ptr() != (own := self.tensors[name][number]).data_ptr():
                own.copy_(tensor)
            if tensor.is_leaf and tensor.grad is not None:
                lane.gradients[name] = tensor.grad
        lane.optimizer_states = [dict(optimizer.state) for optimizer in self.learner.optimizers]
        self._swap_back()
        lane.assigned = self.own_changes(states.changes_since(self._scene))

    def rest(self) -> None:
        """Be the model again, so that the user's data can be read in the state that they expect."""
        self._swap_back()
        states.restore(self.present)

    def own_changes(self, changes: Changes) -> Changes:
        """The changes that are a twin's own to keep. The learning rate and the optimiser's form are not."""
        private = self.learner.private_names
        owned = {(id(slot.store), slot.key) for slot in self.slots.values()} if changes else set()
        return {
            (place, key): value
            for (place, key), value in changes.items()
            if key not in ("lr", "fused", "foreach")
            and key not in private
            and (id(place.holder), key) not in owned
        }

    def _scene_of(self, snapshot: Snapshot | None) -> Snapshot:
        if snapshot is None:
            return self.present
        if id(snapshot) not in self._scenes:
            owned = {id(tensor) for tensor in self.model_tensors().values()}
            past = {place: contents for place, contents in snapshot.items() if id(place.holder) not in owned}
            # What the module has dropped since then may still be the user's, and must be put back too.
            self.present.update({place: place.read() for place in past.keys() - self.present.keys()})
            self._scenes[id(snapshot)] = states.rewound(self.present, past)
        return self._scenes[id(snapshot)]

    def _swap(self, tensor: Tensor, value: Tensor) -> None:
        self._swapped.append((tensor, tensor.data))
        tensor.data = value

    def _swap_back(self) -> None:
        while self._swapped:
            tensor, data = self._swapped.pop()
            if tensor.is_leaf:
                tensor.grad = None
            tensor.data = data
        # Autocast keeps each weight's half-precision copy for as long as its outermost context lasts.
        torch.clear_autocast_cache()

    def _all_parameters(self) -> list[Tensor]:
        """The twins' own tensors, and then the weights that they share."""
        watched = (place.holder for place in self.state.capture() if isinstance(place.holder, nn.Parameter))
        return [
            *(slot.tensor if slot.tensor.is_leaf else slot.tensor.detach() for slot in self.slots.values()),
            *watched,
        ]

    def _owned(self) -> list[Any]:
        return [*self.model_tensors().values(), *(optimizer.state for optimizer in self.learner.optimizers)]


def stacked(value: Tensor, count: int) -> Tensor:
    """``count`` copies along a new first axis, each in the value's own memory layout, so that they round alike."""
    one = torch.empty_like(value, requires_grad=False)
    stack = one.new_empty_strided((count, *one.shape), (max(one.numel(), 1), *one.stride()))
    return stack.copy_(value.detach())


def _refill(state: dict[Tensor, Any], entries: dict[Tensor, Any]) -> None:
    """In place, because an optimiser that wraps another shares this very dict."""
    state.clear()
    state.update(entries)
