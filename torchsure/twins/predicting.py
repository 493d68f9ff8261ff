"""Predicting with a twin as the user will predict with the model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from torchsure.twins.twin import Twin


@dataclass(frozen=True)
class Traits:
    """What a prediction depends on besides weights and inputs. Most need neither, and are read faster."""

    target_is_input: bool
    is_random: bool


@contextmanager
def predicting(lanes: list[Twin], mode: str) -> Iterator[None]:
    """Put the lanes in ``"eval"`` mode or leave them in ``"train"`` mode, and undo whatever predicting changes."""
    modules = [part for lane in lanes for part in lane.parts]
    flags = [part.training for part in modules]
    buffers = [(buffer, buffer.clone()) for lane in lanes for buffer in lane.weights.buffers()]
    try:
        if mode == "eval":
            _set_mode(lanes, modules, [False] * len(modules))
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        _set_mode(lanes, modules, flags)
        for buffer, saved in buffers:
            buffer.detach().copy_(saved)


def _set_mode(lanes: list[Twin], modules: list[Any], flags: list[bool]) -> None:
    # Module.train is slow, and needed only where a class has its own.
    for lane in lanes:
        if lane.has_own_train:
            lane.module.train(flags[0])
    for part, flag in zip(modules, flags, strict=True):
        vars(part)["training"] = flag
