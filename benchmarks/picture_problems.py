"""The rows of the picture benchmark: what is measured of which pictures, with what noise."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks import noise_kinds, operators
from benchmarks.pictures import CoordinateNetwork, InversePrior, PictureNetwork, load_picture


@dataclass(frozen=True)
class Problem:
    """One row. The networks are small, so that each overfits well within its ``steps``."""

    target: float  # dB below the best step
    levels: dict[str, float]  # each picture's σ, or its peak count of photons
    noise: Callable[..., np.ndarray] = noise_kinds.white
    operator: type[operators.Operator] = operators.Operator
    size: int = 64
    colour: bool = False
    steps: int = 1000
    coordinates: bool = False  # a coordinate network in place of the convolutional prior
    prior: dict[str, Any] = field(default_factory=lambda: dict(width=24, levels=2, lr=0.02))
    given: Callable[[float], dict[str, Any]] = lambda level: {}  # what the stop is told of the noise

    def build(self, picture: str, seed: int, size: int) -> tuple[PictureNetwork, Tensor, Tensor, Tensor]:
        """The network, its input, the noisy measurements, and the clean picture in its output's shape."""
        torch.manual_seed(seed)
        operator = self.operator(size)
        if self.coordinates:
            network: PictureNetwork = CoordinateNetwork(width=64, cycles=4.0, lr=0.0005)
        else:
            network = InversePrior(operator, channels=3 if self.colour else 1, **self.prior)
        inputs, clean = network.batch(load_picture(picture, size, self.colour))
        exact = operator(clean)
        noisy = self.noise(exact[0].numpy(), self.levels[picture], np.random.default_rng(seed))
        return network, inputs, operator.fill_gaps(torch.tensor(noisy[None], dtype=exact.dtype)), clean


def _box_noise(std: float) -> dict[str, Any]:
    return dict(noise_std=std, noise_correlation=noise_kinds.BOX_CORRELATION)


_WHITE = dict(camera=0.1, astronaut=0.2, chelsea=0.05, gravel=0.1)
_GREY = dict(camera=0.1, coins=0.1, chelsea=0.05)
# Correlated noise looks like the picture, so it takes a smoother prior to leave any of it out.
_SMOOTH, _DEEPER = dict(camera=0.2, chelsea=0.1, moon=0.05), dict(width=24, levels=3, lr=0.02)
_COLOUR = dict(astronaut=0.1, chelsea=0.15, coffee=0.1)

PROBLEMS = {
    "white": Problem(0.2, _WHITE),
    "white, coordinate network": Problem(0.2, dict(coins=0.2, text=0.1, grass=0.2), coordinates=True),
    "white, 128 × 128": Problem(0.2, dict(camera=0.2, coins=0.2, text=0.1), size=128),
    "white, 256 × 256 in colour": Problem(0.2, dict(chelsea=0.3), size=256, colour=True),
    "photon counts": Problem(0.5, dict(phantom=20, camera=20, astronaut=40, coins=10), noise_kinds.photons),
    "correlated, given": Problem(0.4, _SMOOTH, noise_kinds.correlated, prior=_DEEPER, given=_box_noise),
    "correlated, unknown": Problem(0.8, _SMOOTH, noise_kinds.correlated, prior=_DEEPER),
    "demosaiced": Problem(0.8, _COLOUR, noise_kinds.demosaiced, colour=True),
    "JPEG": Problem(0.8, _COLOUR, noise_kinds.jpeg, colour=True),
    "inpainting": Problem(0.5, _GREY, operator=operators.Inpainting),
    "deblurring": Problem(0.5, _GREY, operator=operators.Blur),
    "super-resolution": Problem(0.5, _GREY, operator=operators.Downsampling),
    "CT": Problem(0.5, dict(phantom=0.04, camera=0.04, coins=0.04), operator=operators.Tomography),
    "MRI": Problem(0.8, dict(phantom=0.1, camera=0.1, chelsea=0.05), operator=operators.Resonance),
}
