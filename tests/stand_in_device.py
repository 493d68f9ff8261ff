"""A stand-in for a GPU, for machines that have none.

Its tensors lie in ordinary memory, but say that they are on Apple's ``mps``. Like that device it has no float64,
refuses to mix its tensors with the CPU's or to hand them to NumPy, and counts each time that the host would wait
for it. Like CUDA, it rounds sums and products of matrices differently at each call.

It does not imitate a real device's kernels, their gaps or their speed, its memory, or its own random stream.
"""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("mps", 0)
_SUMS = {"mm", "bmm", "addmm", "baddbmm", "sum", "mean", "convolution"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}  # their indices may be the CPU's
_COPYING = {"copy_", "_foreach_copy_", "set_"}
_WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select"}


def _storage(tensor):
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def _tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def is_on_device(tensor):
    return getattr(_storage(tensor), "is_on_device", False)


def _place(result, on_device=True):
    for tensor in _tensors(result):
        if on_device and tensor.dtype == torch.float64:
            raise TypeError("The stand-in device has no float64.")
        _storage(tensor).is_on_device = on_device
    return result


class Kernels(TorchDispatchMode):
    """Sees every operation, those of backward passes and recordings too."""

    def __init__(self):
        super().__init__()
        self.waits, self.makes_on_device, self.is_moving = 0, False, False
        self._rounding = np.random.default_rng(0)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        with torch._C.DisableTorchFunction():
            result, inputs = func(*args, **kwargs), _tensors(args, kwargs)
            if self.is_moving or name in _COPYING or func.is_view:
                return result
            if not any(map(is_on_device, inputs)):
                return _place(result) if self.makes_on_device and not inputs else result
            checked = inputs[:1] if name in _INDEXING else inputs
            if any(tensor.ndim and not is_on_device(tensor) for tensor in checked):
                raise RuntimeError(f"{name} got tensors on both the stand-in device and the CPU.")
            self.waits += name in _WAITING
            if name in _SUMS and result.is_floating_point():
                result.data.mul_(torch.tensor(1 + 1e-7 * self._rounding.normal(size=result.shape)).float())
            return _place(result)


class Placement(TorchFunctionMode):
    """Answers Python's questions about where a tensor is, and moves tensors by copying them."""

    def __init__(self, kernels):
        super().__init__()
        self._kernels = kernels

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, kernels = dict(kwargs or {}), self._kernels
        is_there = bool(args) and isinstance(args[0], Tensor) and is_on_device(args[0])
        name = getattr(func, "__name__", "")
        if name == "__get__" and is_there:
            answers = {"device": DEVICE, "is_cpu": False, "is_mps": True}
            if func.__self__.__class__.__name__ == "getset_descriptor" and func.__self__.__name__ in answers:
                return answers[func.__self__.__name__]
        if name in ("numpy", "__array__") and is_there:
            raise TypeError("A tensor on the stand-in device must be moved to the CPU for NumPy.")
        kernels.waits += name == "tolist" and is_there
        if name in ("to", "cpu"):
            return self._move(args[0], *(["cpu"] if name == "cpu" else args[1:]), **kwargs)
        wanted = kwargs.get("device")
        goes_there = wanted is not None and torch.device(wanted).type == DEVICE.type
        if goes_there:
            kwargs["device"] = "cpu"
        # What torch makes for itself within a call, such as a gradient of zeros, lies with the call's inputs.
        before = kernels.makes_on_device
        kernels.makes_on_device = any(map(is_on_device, _tensors(args)))
        try:
            result = func(*args, **kwargs)
        finally:
            kernels.makes_on_device = before
        if wanted is not None and isinstance(result, Tensor):
            return self._move(result, wanted)
        return _place(result) if is_there and name in ("__deepcopy__", "new_tensor") else result

    def _move(self, tensor, *args, device=None, dtype=None, copy=False, **_):
        for argument in args:
            if isinstance(argument, Tensor):
                device, dtype = DEVICE if is_on_device(argument) else "cpu", argument.dtype
            elif isinstance(argument, torch.dtype):
                dtype = argument
            elif isinstance(argument, str | torch.device):
                device = argument
        is_there = is_on_device(tensor)
        goes_there = is_there if device is None else torch.device(device).type == DEVICE.type
        if goes_there == is_there:
            return tensor.to(dtype or tensor.dtype, copy=copy)
        self._kernels.waits += is_there
        self._kernels.is_moving = True
        try:
            return _place(tensor.to(dtype or tensor.dtype, copy=True), goes_there)
        finally:
            self._kernels.is_moving = False


class _Accelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


def trainer_options():
    return {"accelerator": "auto", "strategy": SingleDeviceStrategy(DEVICE, _Accelerator())}


@contextmanager
def stand_in_device():
    """Yields an object whose ``waits`` counts the times that the host has waited for the device."""
    driver = {
        "get_rng_state": lambda device: torch.zeros(1, dtype=torch.uint8),
        "manual_seed": lambda seed: None,
        "recommended_max_memory": lambda: 2**33,
        "current_allocated_memory": lambda: 0,
    }
    with mock.patch.multiple(torch.mps, **driver), Kernels() as kernels, Placement(kernels):
        yield kernels
