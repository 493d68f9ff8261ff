"""Saving and restoring random streams, so that the user's run never notices the twins."""

import pickle
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

# The global NumPy stream is what users' code draws from, so the legacy calls are the right ones.
# ruff: noqa: NPY002


class TorchState:
    """Torch's streams on the CPU and on one device, as they are now."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.cpu = device, torch.get_rng_state()
        on_cpu = device.type == "cpu"
        self.accelerator = None if on_cpu else torch.get_device_module(device).get_rng_state(device)

    def restore(self) -> None:
        torch.set_rng_state(self.cpu)
        if self.accelerator is not None:
            torch.get_device_module(self.device).set_rng_state(self.accelerator, self.device)


class RandomState(TorchState):
    """Python's and NumPy's global streams as well, which take far longer to save."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.python, self.numpy = random.getstate(), np.random.get_state(legacy=False)

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        super().restore()

    def moved_outside_torch(self) -> bool:
        now = RandomState(self.device)
        return now.python != self.python or pickle.dumps(now.numpy) != pickle.dumps(self.numpy)


@contextmanager
def isolated(device: torch.device, torch_only: bool = False) -> Iterator[None]:
    """Put the global streams back afterwards, after an exception too."""
    state = TorchState(device) if torch_only else RandomState(device)
    try:
        yield
    finally:
        state.restore()


def seeded(device: torch.device, seed: int) -> RandomState:
    """A state that depends on the seed alone. The global streams stay as they are."""
    with isolated(device):
        random.seed(seed)
        np.random.seed(seed % 2**32)
        # torch.manual_seed would also reseed devices that are not saved here.
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            torch.get_device_module(device).manual_seed(seed)
        return RandomState(device)


@contextmanager
def generators_kept(generators: Iterable[Any]) -> Iterator[None]:
    """Put private generators back afterwards."""
    undo = []
    for found in generators:
        if isinstance(found, np.random.Generator):
            undo.append((setattr, (found.bit_generator, "state", found.bit_generator.state)))
        elif isinstance(found, random.Random):
            undo.append((found.setstate, (found.getstate(),)))  # type: ignore[arg-type]
        else:
            undo.append((found.set_state, (found.get_state(),)))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for restore, arguments in undo:
            restore(*arguments)


def generators_within(node: Any, depth: int) -> Iterator[Any]:
    """The private generators that an object holds, such as those of a data set's transforms."""
    if isinstance(node, torch.Generator | np.random.Generator | np.random.RandomState | random.Random):
        yield node
    elif depth and not isinstance(node, type):
        members = node if isinstance(node, list | tuple | dict) else getattr(node, "__dict__", ())
        # A long collection is the data itself, not a list of transforms.
        if len(members) <= 64:
            for member in members if isinstance(members, list | tuple) else members.values():
                yield from generators_within(member, depth - 1)
