"""Saving and restoring the global random streams, so that the user's run never notices the twins."""

import ctypes
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

# The global NumPy stream is what users' code draws from, so the legacy calls are the right ones.
# ruff: noqa: NPY002


class TorchState:
    """Torch's streams on the CPU and on one device, as they are now."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._streams = device, _torch_streams(device)

    def restore_torch(self) -> None:
        torch.set_rng_state(self._streams[0])
        # Setting CUDA's state reseeds cuDNN's recurrent dropout, so leave alone a stream that has not moved.
        if self.device.type != "cpu" and not torch.equal(self._streams[1], _torch_streams(self.device)[1]):
            torch.get_device_module(self.device).set_rng_state(self._streams[1], self.device)

    def torch_has_moved(self) -> bool:
        return not all(map(torch.equal, self._streams, _torch_streams(self.device)))


class _NumpyStream:
    """Asking NumPy for its state takes 3% of a small step, and seeing that it has not moved takes nothing."""

    _BYTES = 625 * 4  # the Mersenne Twister's words, and its position among them

    def __init__(self) -> None:
        self._memory: bytes | None = None
        self._state: Any = None

    def state(self) -> Any:
        generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
        is_twister = type(generator) is np.random.MT19937
        memory = ctypes.string_at(generator.ctypes.state_address, self._BYTES) if is_twister else None
        # A spare normal draw is handed out without moving the generator.
        if memory is None or memory != self._memory or self._state["has_gauss"]:
            self._memory, self._state = memory, np.random.get_state(legacy=False)
        return self._state

    def restore(self, state: Any) -> None:
        if self.state() is not state:
            np.random.set_state(state)
            self._memory = None  # the same words may now come with a spare draw


_numpy_stream = _NumpyStream()


class RandomState(TorchState):
    """Python's and NumPy's streams as well."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._python, self._numpy = random.getstate(), _numpy_stream.state()

    def restore(self) -> None:
        random.setstate(self._python)
        _numpy_stream.restore(self._numpy)
        self.restore_torch()

    def others_have_moved(self) -> bool:
        return random.getstate() != self._python or not same_state(_numpy_stream.state(), self._numpy)


@contextmanager
def streams_kept(device: torch.device) -> Iterator[None]:
    """Put the global streams back afterwards, after an exception too."""
    state = RandomState(device)
    try:
        yield
    finally:
        state.restore()


def seeded(device: torch.device, seed: int) -> RandomState:
    """A state that depends on the seed alone. The global streams stay as they are."""
    with streams_kept(device):
        random.seed(seed)
        np.random.seed(seed % 2**32)
        # torch.manual_seed would also reseed devices that are not saved here.
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            torch.get_device_module(device).manual_seed(seed)
        return RandomState(device)


def same_state(a: Any, b: Any) -> bool:
    """Whether two states of a generator are equal. NumPy's are nested dicts that hold arrays."""
    if isinstance(a, dict):
        return all(same_state(value, b[key]) for key, value in a.items())
    return bool((a == b).all()) if isinstance(a, np.ndarray | torch.Tensor) else a == b


def _torch_streams(device: torch.device) -> list[torch.Tensor]:
    others = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *others]
