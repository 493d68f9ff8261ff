"""Whether to try the vectorised path.

The choice comes from counting operations and not from a clock, so that a seeded run repeats exactly.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from torchsure.packages import overrides
from torchsure.twins.tape import tensors_in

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
_STEP_HOOKS = (
    "on_train_batch_start",
    "on_before_zero_grad",
    "optimizer_zero_grad",
    "on_before_backward",
    "backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "configure_gradient_clipping",
    "optimizer_step",
)


@dataclass
class Work:
    """The size of one forward pass."""

    operations: int = 0
    elements: int = 0
    products: int = 0
    convolution_products: int = 0


class WorkCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.work = Work()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            size = sum(tensor.numel() for tensor in tensors_in(result))
            self.work.operations += 1
            self.work.elements += size
            if func.name().endswith("mm"):
                self.work.products += size * tensors_in(args)[-2].shape[-1]
            elif "convolution" in func.name():
                self.work.convolution_products += size * args[1][0].numel()
        return result


def obstacle(trainer: Any) -> str | None:
    """Why this setup cannot be stacked at all."""
    module, optimizer = trainer.lightning_module, trainer.optimizers[0]
    if not module.automatic_optimization:
        return "the module optimises manually"
    if not any(type(optimizer) is getattr(torch.optim, name) for name in _ELEMENTWISE):
        return f"{type(optimizer).__name__} does not update each weight by itself"
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        return "the optimiser has hooks"
    if trainer.precision not in ("32-true", "64-true"):
        return f"{trainer.precision} precision rounds differently when stacked"
    if trainer.world_size > 1 and trainer.accumulate_grad_batches > 1:
        return "gradients are accumulated on several processes"
    if hook := next((hook for hook in _STEP_HOOKS if overrides(module, hook)), None):
        return f"the module overrides {hook}"
    if any(isinstance(part, nn.RNNBase | nn.RNNCellBase) for part in module.modules()):
        return "vmap has no recurrent layers"
    if any(getattr(part, "sparse", False) is True for part in module.modules()):
        return "gradients are sparse"
    if any(t.is_sparse or t.is_complex() for t in (*module.parameters(), *module.buffers())):
        return "the module has sparse or complex tensors"
    return None


def stacking_pays(work: Work, num_weights: int, num_probes: int, device: torch.device) -> bool:
    """Stacking saves each twin's overhead, and costs the control's arithmetic. Times are in microseconds."""
    on_cpu = device.type == "cpu"
    # A recording holds every lane's activations at once.
    if (num_probes + 1) * work.elements > (2**24 if on_cpu else 2**26):
        return False
    speed = 1 if on_cpu else 100
    arithmetic = (work.products / 10_000 + work.elements / 400 + num_weights / 400) / speed
    convolutions = work.convolution_products / 10_000 / speed
    one_by_one = num_probes * (500 + 80 * work.operations + arithmetic + convolutions)
    # Stacked convolutions become grouped ones, which are slower.
    stacked = 250 + 20 * work.operations + (num_probes + 1) * (arithmetic + 1.5 * convolutions)
    return stacked < one_by_one
