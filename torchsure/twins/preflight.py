"""Refusals that need no training step."""

import inspect
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim.swa_utils import AveragedModel

from torchsure.errors import UnsupportedSetupError
from torchsure.packages import is_lightning
from torchsure.twins.attributes import namespaces

_AVERAGES = "delivers an average of the weights, not the ones that were trained"
_OTHER_WEIGHTS = {
    "StochasticWeightAveraging": _AVERAGES,
    "WeightAveraging": _AVERAGES,
    "ModelPruning": "chooses weights to remove by looking at the fit, which the twins cannot repeat",
}
_COPIES_OF_TRAINED = 5  # the weight, its gradient, two optimiser moments, and the best epoch's weight
_COPIES_OF_FIXED = 2


def check_trainer(trainer: Any, found_elsewhere: list[str]) -> None:
    """Raise for every problem at once."""
    problems = list(found_elsewhere)
    strategy = trainer.strategy
    whole_model = is_lightning(strategy, "SingleDeviceStrategy", "DDPStrategy")
    if not whole_model or is_lightning(
        strategy, "DeepSpeedStrategy", "SingleDeviceXLAStrategy", "XLAStrategy"
    ):
        problems.append(
            f"{type(strategy).__name__} does not keep a whole, plain model in each process, so it cannot be "
            "copied. Use one device, or strategy='ddp'."
        )
    if "dataloader_iter" in inspect.signature(trainer.lightning_module.training_step).parameters:
        problems.append(
            "training_step takes dataloader_iter, so callbacks never see its batch. Take batch instead."
        )
    for callback in trainer.callbacks:
        for name, cause in _OTHER_WEIGHTS.items():
            if is_lightning(callback, name):
                problems.append(_other_weights(callback, cause))
    if problems:
        raise UnsupportedSetupError("\n".join(problems))


def check_no_averaging(trainer: Any) -> None:
    """A callback may start its average at any epoch, so this is asked again at each reading."""
    for callback in trainer.callbacks:
        if any(isinstance(value, AveragedModel) for value in vars(callback).values()):
            raise UnsupportedSetupError(_other_weights(callback, _AVERAGES))


def _other_weights(callback: Any, cause: str) -> str:
    return f"{type(callback).__name__} {cause}. Remove it, or stop with a validation split."


def check_memory(module: Any, num_probes: int, device: torch.device) -> None:
    plain = [
        value
        for space in namespaces(module).values()
        for value in space.values()
        if isinstance(value, Tensor)
    ]
    tensors = [
        t for t in (*module.parameters(), *module.buffers(), *plain) if not is_lazy(t) and not t.is_sparse
    ]
    each = sum(t.nbytes * (_COPIES_OF_TRAINED if t.requires_grad else _COPIES_OF_FIXED) for t in tensors)
    # The model has yet to make its own gradients and optimiser state, and the control is one more copy.
    needed, free = each * (num_probes + 2), _free_bytes(device)
    if needed > free:
        fitting = free // each - 2
        remedy = (
            f"Pass num_probes={fitting} or fewer" if fitting > 0 else "Use a smaller model or a larger device"
        )
        raise UnsupportedSetupError(
            f"{num_probes} twins need about {needed / 1e9:,.1f} GB on {device}, and {free / 1e9:,.1f} GB is free. "
            f"{remedy}."
        )


def _free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return psutil.virtual_memory().available
