"""Faster forms of the same step for large twins on a CPU. They differ from the model's only by rounding."""

from typing import Literal

import torch
from torch import nn

from torchsure.twins.twin import Twin

Tuning = Literal["channels last", "fused"] | None


def candidate(module: nn.Module, optimizer: torch.optim.Optimizer) -> Tuning:
    # Never both: a fused update assumes that weights, gradients and state are laid out alike.
    if any(isinstance(part, nn.Conv2d | nn.ConvTranspose2d) for part in module.modules()):
        return "channels last"
    plain = all(parameter.is_contiguous() for parameter in module.parameters())
    return "fused" if plain and type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) else None


def tune(twin: Twin, tuning: Tuning) -> None:
    for parameter in twin.weights.parameters():
        if tuning == "channels last" and parameter.ndim == 4:
            parameter.data = parameter.data.to(memory_format=torch.channels_last)
        elif tuning == "fused":
            parameter.data = parameter.data.contiguous()
    for group in twin.optimizers[0].param_groups if tuning == "fused" else ():
        group.update(fused=True, foreach=False)
