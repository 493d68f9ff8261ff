"""Noisy pictures, and two networks that denoise one by being fitted to it and stopped early."""

import math
from typing import Any

import lightning as L
import numpy as np
import torch
from skimage import color, data, transform, util
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

SMOOTH = ("camera", "astronaut", "coins", "moon", "chelsea", "text")
TEXTURED = ("grass", "gravel")
PICTURES = SMOOTH + TEXTURED


def load_picture(name: str, size: int = 128, colour: bool = False) -> Tensor:
    """The central square of a scikit-image picture, twice ``size`` wide if it fits, from 0 to 1.

    It is (size, size) in grey and (3, size, size) in colour. The Shepp–Logan ``"phantom"`` is taken whole.
    """
    picture = data.shepp_logan_phantom() if name == "phantom" else util.img_as_float(getattr(data, name)())
    if picture.ndim == 3 and not colour:
        picture = color.rgb2gray(picture)
    side = len(picture) if name == "phantom" else min(2 * size, *picture.shape[:2])
    top, left = (np.array(picture.shape[:2]) - side) // 2
    square = picture[top : top + side, left : left + side]
    square = transform.resize_local_mean(square, (size, size), channel_axis=-1 if colour else None)
    return torch.tensor(np.moveaxis(square, -1, 0).copy() if colour else square, dtype=torch.float32)


def add_noise(picture: Tensor, noise_std: float, seed: int) -> Tensor:
    # NumPy's generator, so that the noise shares nothing with weights that torch draws from the same seed.
    noise = np.random.default_rng(seed).standard_normal(picture.shape, dtype=np.float32)
    return picture + noise_std * torch.from_numpy(noise)


class PictureNetwork(L.LightningModule):
    """Fits one picture with Adam. An epoch is one step."""

    def __init__(self, lr: float) -> None:
        super().__init__()
        self.lr = lr

    def batch(self, picture: Tensor) -> tuple[Tensor, Tensor]:
        """The network's fixed input, and the picture in the shape of its output."""
        raise NotImplementedError

    def loader(self, picture: Tensor) -> DataLoader:
        return DataLoader(TensorDataset(*self.batch(picture)))

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        inputs, targets = batch
        return nn.functional.mse_loss(self(inputs), targets)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=self.lr)


def _block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.LeakyReLU(0.2))


class ConvolutionalPrior(PictureNetwork):
    """A small deep image prior: an hourglass from fixed noise, with batch norm that stays in train mode."""

    CODE_CHANNELS = 8

    def __init__(self, width: int = 48, levels: int = 3, lr: float = 0.01, channels: int = 1) -> None:
        super().__init__(lr)
        down = [_block(width if level else self.CODE_CHANNELS, width, stride=2) for level in range(levels)]
        up = [
            nn.Sequential(nn.Upsample(scale_factor=2, mode="bilinear"), _block(width, width))
            for _ in range(levels)
        ]
        self.layers = nn.Sequential(*down, *up, nn.Conv2d(width, channels, 1), nn.Sigmoid())

    def forward(self, code: Tensor) -> Tensor:
        return self.layers(code)

    def batch(self, picture: Tensor) -> tuple[Tensor, Tensor]:
        shape = picture.shape[-2:]
        code = torch.rand(1, self.CODE_CHANNELS, *shape, generator=torch.Generator().manual_seed(0))
        return 0.1 * code, picture.reshape(1, -1, *shape)


class InversePrior(ConvolutionalPrior):
    """Returns a picture, and is trained on what ``operator`` measures of it."""

    def __init__(self, operator: nn.Module, **settings: Any) -> None:
        super().__init__(**settings)
        self.operator = operator

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        code, measurements = batch
        return (self.operator(self(code)) - measurements).abs().square().mean()


class CoordinateNetwork(PictureNetwork):
    """A ReLU network from a pixel's position, through random Fourier features, to its grey level."""

    frequencies: Tensor

    def __init__(self, width: int = 128, cycles: float = 8.0, lr: float = 0.001) -> None:
        super().__init__(lr)
        self.register_buffer("frequencies", 2 * math.pi * cycles * torch.randn(2, width // 2))
        hidden = [layer for _ in range(3) for layer in (nn.Linear(width, width), nn.ReLU())]
        self.layers = nn.Sequential(*hidden, nn.Linear(width, 1), nn.Sigmoid())

    def forward(self, positions: Tensor) -> Tensor:
        phases = positions @ self.frequencies
        return self.layers(torch.cat([phases.sin(), phases.cos()], dim=-1))

    def batch(self, picture: Tensor) -> tuple[Tensor, Tensor]:
        positions = torch.cartesian_prod(*(torch.arange(side) / side for side in picture.shape))
        return positions[None], picture.reshape(1, -1, 1)


NETWORKS = {"convolutional": ConvolutionalPrior, "coordinate": CoordinateNetwork}
