"""Tensors and large arrays as places. Copying or comparing them whole is costly, so it is done only when needed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from torchsure._isolation.places import Place

_SAMPLE_SIZE = 512
_BIT_TYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(eq=False)
class TensorValue:
    """``copy`` is None for a large tensor that has never been seen to change, which is then stored only once."""

    copy: Tensor | None
    sample: Tensor


class HeldTensor(Place):
    """A tensor that may be changed in place.

    Its version counter shows most changes, but not those made through ``.data`` or NumPy. On the CPU a sample
    of its values is therefore compared too. All values are compared now and then, and always once it has been
    caught changing in that way. Off the CPU, each comparison waits for the device.
    """

    def __init__(self, holder: Tensor, copied: bool) -> None:
        super().__init__(holder)
        self._copied = copied
        self._is_inspected = self._evades_counter = False
        self._note(self._value())

    @contextmanager
    def inspected(self, copying: bool) -> Iterator[None]:
        """Within this, values are compared on any device. ``copying`` can also undo a change to large data."""
        borrows = copying and not self._copied and not isinstance(self.holder, nn.Parameter)
        value = self.read() if borrows else self._known
        if borrows:
            value.copy = self._clone()
        was_inspected, self._is_inspected = self._is_inspected, True
        try:
            yield
        finally:
            self._is_inspected = was_inspected
            if borrows and not self._copied:
                value.copy = None

    def read(self) -> TensorValue:
        if not self.holds(self._known):
            self._note(self._value())
        return self._known

    def holds(self, contents: TensorValue) -> bool:
        if contents is not self._known:
            return False
        if self._stamp != (self.holder._version, self.holder.data_ptr()):
            self._copied = True
            return False
        is_thorough = self._is_inspected or self._evades_counter
        if is_thorough and contents.copy is not None:
            is_same = torch.equal(_bits(self.holder), _bits(contents.copy))
        else:
            is_same = not (is_thorough or self.holder.is_cpu) or torch.equal(self._sample, contents.sample)
        if not is_same:
            self._copied = self._evades_counter = True
        return is_same

    def write(self, contents: TensorValue) -> None:
        if contents.copy is None:
            return
        if contents.copy.shape == self.holder.shape and contents.copy.dtype == self.holder.dtype:
            self.holder.data.copy_(contents.copy)
        else:
            self.holder.data = contents.copy.clone()
        self._note(contents)

    def _clone(self) -> Tensor:
        return self.holder.as_subclass(Tensor).detach().clone()

    def _value(self) -> TensorValue:
        return TensorValue(self._clone() if self._copied else None, _sample(self.holder).clone())

    def _note(self, contents: TensorValue) -> None:
        self._known, self._sample = contents, _sample(self.holder)
        self._stamp = (self.holder._version, self.holder.data_ptr())


class HeldArray(HeldTensor):
    """A large NumPy array, seen through a tensor that shares its memory."""

    def __init__(self, array: NDArray[Any]) -> None:
        super().__init__(torch.from_numpy(array.ravel(order="K").view("uint8")), copied=False)
        self._array = array

    @property
    def identity(self) -> int:
        return id(self._array)


def is_watchable(tensor: Tensor) -> bool:
    dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
    return dense and not nn.parameter.is_lazy(tensor) and not tensor.is_inference() and tensor.grad_fn is None


def _bits(tensor: Tensor) -> Tensor:
    """The values as integers, so that NaN equals itself."""
    data = tensor.data.as_subclass(Tensor)
    data = torch.view_as_real(data.resolve_conj()) if data.is_complex() else data
    return data.view(_BIT_TYPES[data.element_size()])


def _sample(tensor: Tensor) -> Tensor:
    """A view of evenly spaced values."""
    data = _bits(tensor)
    while not data.is_contiguous():
        data = data[0]
    return data.view(-1)[:: data.numel() // _SAMPLE_SIZE | 1]
