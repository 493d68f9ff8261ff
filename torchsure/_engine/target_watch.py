"""Noticing a hook that fits weights to the true targets, which no twin's perturbation would reach."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchsure._data.layout import to_numpy
from torchsure._engine.steps import Curriculum
from torchsure._engine.twins import Twins
from torchsure._step import calls
from torchsure.errors import UnsupportedSetupError

_MIN_DISTINCT = 4
_LAYERS = {"linear", "matmul", "conv1d", "conv2d", "conv3d"}


class TargetWatch(TorchFunctionMode):
    """Follows every tensor that holds true target values, and sees whether one flows into the weights."""

    def __init__(self, curriculum: Curriculum, twins: Twins, hook: str, enabled: bool) -> None:
        super().__init__()
        self._enabled, self._twins, self._hook = enabled, twins, hook
        self._values = curriculum.target_values() if enabled else np.zeros(0)
        self._tainted: dict[int, Tensor] = {}
        self._ran_network = self._left_torch = False

    def around(self) -> AbstractContextManager[Any]:
        return self if self._enabled else nullcontext()

    def check(self) -> None:
        reached = any(_memory(tensor) in self._tainted for tensor in self._twins.model_tensors().values())
        if reached or self._left_torch:
            raise UnsupportedSetupError(
                f"The module's {self._hook} fits weights to targets that it does not take from the batch, so the "
                "twins' perturbation misses them and df would be too low. Train those weights in the step."
            )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, inputs = (
            calls.name_of(func),
            [t for t in calls.tensors_in(args, kwargs or {}) if not t.is_sparse],
        )
        result = func(*args, **(kwargs or {}))
        self._ran_network |= name in _LAYERS
        # What a solver outside torch does with the network's features cannot be seen.
        self._left_torch |= self._ran_network and name in ("numpy", "array") and inputs[0].ndim > 1
        changed = inputs[:1] if calls.is_in_place(func) or name == "set" else calls.tensors_in(result)
        if changed and name not in calls.BLANKS and any(map(self._is_tainted, inputs)):
            self._tainted.update({_memory(tensor): tensor for tensor in changed if not tensor.is_sparse})
        return result

    def _is_tainted(self, tensor: Tensor) -> bool:
        if _memory(tensor) in self._tainted:
            return True
        if not tensor.is_floating_point() or tensor.requires_grad or tensor.numel() < _MIN_DISTINCT:
            return False
        values = np.unique(to_numpy(tensor.reshape(-1)[:256]))
        return len(values) >= _MIN_DISTINCT and np.isin(values, self._values).mean() > 0.9


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
