"""Predicting with a twin as the user will predict with the model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from torchsure.randomness import generators_kept
from torchsure.twins.twin import Twin


@dataclass(frozen=True)
class Traits:
    """What a prediction depends on besides weights and inputs. Most need neither, and are read faster."""

    target_is_input: bool
    is_random: bool


@contextmanager
def predicting(lanes: list[Twin], mode: str) -> Iterator[None]:
    """Put the lanes in ``"eval"`` mode, or leave them in ``"train"``, and undo what predicting changes."""
    spaces = [(space, dict(space)) for lane in lanes for space in lane.namespaces.values()]
    buffers = [(buffer, buffer.clone()) for lane in lanes for buffer in lane.weights.buffers()]
    # Module.train is slow, and needed only where a class has its own.
    particular = [
        (lane.module, lane.module.training) for lane in lanes if lane.has_own_train and mode == "eval"
    ]
    for lane in lanes:
        lane.go_to_present()
    try:
        for space, _ in spaces if mode == "eval" else ():
            if "_modules" in space:
                space["training"] = False
        for module, _ in particular:
            module.eval()
        with (
            torch.compiler.set_stance("force_eager"),
            generators_kept(g for lane in lanes for g in lane.generators),
        ):
            yield
    finally:
        for module, training in particular:
            module.train(training)
        for space, saved in spaces:
            space.update(saved)
        for buffer, value in buffers:
            buffer.detach().copy_(value)
