"""What an instrument measures of a square picture of shape (1, channels, size, size)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Operator(nn.Module):
    """Measures every pixel as it is. A subclass measures something else."""

    def __init__(self, size: int) -> None:
        super().__init__()

    def forward(self, picture: Tensor) -> Tensor:
        return picture

    def fill_gaps(self, measurements: Tensor) -> Tensor:
        """Zero the entries that were not measured."""
        return measurements


class Inpainting(Operator):
    """Loses half of the pixels at random, and a square in one piece."""

    mask: Tensor

    def __init__(self, size: int) -> None:
        super().__init__(size)
        mask = torch.rand(size, size, generator=torch.Generator().manual_seed(1)) < 0.5
        hole = slice(size // 4, size // 4 + size // 10)
        mask[hole, hole] = False
        self.register_buffer("mask", mask.float())

    def forward(self, picture: Tensor) -> Tensor:
        return self.fill_gaps(picture)

    def fill_gaps(self, measurements: Tensor) -> Tensor:
        return self.mask * measurements


class Blur(Operator):
    """A Gaussian blur with a standard deviation of one pixel."""

    kernel: Tensor

    def __init__(self, size: int) -> None:
        super().__init__(size)
        taps = torch.softmax(-(torch.arange(-3.0, 4.0) ** 2) / 2, dim=0)
        self.register_buffer("kernel", torch.outer(taps, taps)[None, None])

    def forward(self, picture: Tensor) -> Tensor:
        return F.conv2d(F.pad(picture, (3, 3, 3, 3), mode="reflect"), self.kernel)


class Downsampling(Operator):
    """Averages each 2 × 2 square."""

    def forward(self, picture: Tensor) -> Tensor:
        return F.avg_pool2d(picture, 2)


class Tomography(Operator):
    """A sinogram: the mean along parallel rays, at half as many angles as the picture is wide."""

    grids: Tensor

    def __init__(self, size: int) -> None:
        super().__init__(size)
        angles = torch.arange(size // 2) * torch.pi / (size // 2)
        cos, sin, zero = angles.cos(), angles.sin(), torch.zeros_like(angles)
        rotations = torch.stack([cos, -sin, zero, sin, cos, zero], dim=1).view(-1, 2, 3)
        grids = F.affine_grid(rotations, [len(angles), 1, size, size], align_corners=False)
        self.register_buffer("grids", grids.reshape(1, -1, size, 2))

    def forward(self, picture: Tensor) -> Tensor:
        rays = F.grid_sample(picture, self.grids, align_corners=False).mean(dim=-1)
        return rays.unflatten(-1, (-1, picture.shape[-1]))


class Resonance(Operator):
    """Complex k-space, of which the central eighth of the lines and a third of the others are measured."""

    mask: Tensor

    def __init__(self, size: int) -> None:
        super().__init__(size)
        lines = torch.rand(size, 1, generator=torch.Generator().manual_seed(1)) < 1 / 3
        lines[size // 2 - size // 16 : size // 2 + size // 16] = True
        self.register_buffer("mask", lines.float())

    def forward(self, picture: Tensor) -> Tensor:
        return self.fill_gaps(torch.fft.fftshift(torch.fft.fft2(picture, norm="ortho"), dim=(-2, -1)))

    def fill_gaps(self, measurements: Tensor) -> Tensor:
        return self.mask * measurements
