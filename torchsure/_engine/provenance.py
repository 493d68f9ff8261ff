"""Finding the twins that belong to a module's weights, so that df never restarts from zero on a trained model."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from torchsure._data.hashing import fingerprint
from torchsure._engine.learner import Learner
from torchsure._engine.migration import fingerprint_in_version_1
from torchsure._engine.weights import all_slots
from torchsure.errors import UnsupportedSetupError

SAMPLE_KEYS = 64
"""Enough of the rows' keys to tell whether two training sets overlap."""

_SAMPLE_WEIGHTS = 256


def checksum(learner: Learner, names: list[str]) -> int | None:
    """Of these weights of the model, or None if it does not have them all."""
    slots = all_slots(learner)
    tensors = [slots[name].tensor for name in names if name in slots]
    is_whole = len(tensors) == len(names) and not any(map(nn.parameter.is_lazy, tensors))
    return fingerprint(tensors) if is_whole else None


def checksum_for(state: dict[str, Any], learner: Learner) -> int | None:
    """Of the model's present weights, comparable with those in a saved state."""
    return (
        fingerprint_in_version_1(learner.module)
        if state["names"] is None
        else checksum(learner, state["names"])
    )


def belongs(state: dict[str, Any] | None, learner: Learner) -> bool:
    return state is not None and checksum_for(state, learner) in state["weights"]


def overlaps(sample_keys: Tensor, keys: NDArray[np.uint64]) -> bool:
    return bool(np.isin(sample_keys.cpu().numpy().view(np.uint64), keys).any())


@dataclass
class Trail:
    """Where one run took its weights, as far as a few of them show."""

    sample_keys: Tensor
    names: list[str]
    first: Tensor
    last: Tensor
    checksums: set[int | None] = field(default_factory=set)
    """Of the weights that went into checkpoints."""

    def passes_through(self, learner: Learner) -> bool:
        """Weights that are initialised afresh lie about as far from the trail's end as from its start."""
        if (own := checksum(learner, self.names)) is None:
            return False
        now = sample_of(learner, self.names)
        is_near_end = (
            now.shape == self.last.shape and (now - self.last).norm() < 0.5 * (now - self.first).norm()
        )
        return bool(is_near_end) or (own in self.checksums and not torch.equal(now, self.first))


def sample_of(learner: Learner, names: list[str]) -> Tensor:
    slots = all_slots(learner)
    return sample([slots[name].tensor for name in names])


def sample(tensors: list[Tensor]) -> Tensor:
    flat = [tensor.detach().reshape(-1).real for tensor in tensors]
    return torch.cat([values[:: len(values) // _SAMPLE_WEIGHTS | 1].float() for values in flat]).cpu()


class Ledger:
    """What this process knows of earlier runs. A new callback or tracker has no other way to learn of them."""

    def __init__(self) -> None:
        self.finished: WeakKeyDictionary[nn.Module, dict[str, Any]] = WeakKeyDictionary()
        self.trails: deque[Trail] = deque(maxlen=32)

    def state_for(
        self, learner: Learner, saved: dict[str, Any] | None, global_step: int
    ) -> dict[str, Any] | None:
        """The saved twins of the module's weights, or None if those start a new count."""
        for state in (saved, self.finished.get(learner.module)):
            if belongs(state, learner):
                return state
        if global_step > 0:
            raise UnsupportedSetupError(
                "This run resumes from weights whose twins were not saved with them, so df would restart at "
                "zero for a model that has already spent some. Resume from a checkpoint that was written "
                "with this same callback, or train from the start."
            )
        same_module = saved is not None and saved["module"] == id(learner.module)
        if saved is not None and same_module and checksum_for(saved, learner) != saved["initial_weights"]:
            raise UnsupportedSetupError(
                "The module's weights have changed since this callback last trained it, so its twins no longer "
                "match. To go on from a checkpoint, pass ckpt_path= to fit. If the weights were initialised "
                "afresh, use a new callback."
            )
        return None

    def trails_through(self, learner: Learner) -> list[Trail]:
        return [trail for trail in self.trails if trail.passes_through(learner)]


LEDGER = Ledger()


def already_trained() -> UnsupportedSetupError:
    return UnsupportedSetupError(
        "These weights have already been trained on these targets, and their twins are not here, so df would "
        "restart at zero. Go on with fit(ckpt_path=...), or with the tracker's load_state_dict, or train a "
        "new model."
    )
