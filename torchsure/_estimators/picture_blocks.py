"""A picture as small overlapping blocks, and the level of white noise that their finest detail shows.

A fit cannot tell fine texture from noise until it has learnt the texture, and with it some noise. So the
level is found before any training.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy.fft import dctn

from torchsure._arrays import Array

Mask = NDArray[np.bool_]

BLOCK = 8
MAX_SLOPE = 0.15
"""Noise that varies across the picture raises both bands alike. A steeper slope would take it for texture."""

_FREQUENCY = np.add.outer(range(BLOCK), range(BLOCK))
_FINE = _FREQUENCY >= 10
_COARSE = (_FREQUENCY > 0) & ~_FINE
_MAX_BLOCKS = 128 * 128
_MAX_BLOCKS_WITH_GAPS = 48 * 48  # each needs a factorisation of its own
_MIN_PIXELS = 10  # of a block with gaps


def cut(planes: NDArray, most: int = _MAX_BLOCKS) -> NDArray:
    """(..., height, width) as (..., blocks, 8, 8), spaced so that there are about ``most`` at most."""
    stride = max(2, math.ceil(math.sqrt(math.prod(planes.shape[-2:]) / most)))
    windows = sliding_window_view(planes, (BLOCK, BLOCK), axis=(-2, -1))[..., ::stride, ::stride, :, :]
    return windows.reshape(*planes.shape[:-2], -1, BLOCK, BLOCK)


@dataclass(frozen=True)
class Bands:
    """For each block of one plane, its mean and its power at the finest and at the other cosine frequencies.

    Independent noise puts σ² into both bands, and texture adds t to the coarse and c·t to the fine.
    """

    level: Array
    fine: Array
    coarse: Array
    clipped: Mask  # the blocks that touch a floor at which the values were cut off
    scale: float  # the powers are in units of its square, which keeps their own squares in range
    independent: float  # how many blocks that do not overlap would say as much

    @classmethod
    def of(cls, plane: Array, observed: Mask) -> "Bands | None":
        """None for a plane in which no block varies."""
        whole = bool(observed.all())
        most = _MAX_BLOCKS if whole else _MAX_BLOCKS_WITH_GAPS
        blocks, seen = cut(plane, most), cut(observed, most)
        top = blocks.max(axis=(1, 2), where=seen, initial=-np.inf)
        bottom = blocks.min(axis=(1, 2), where=seen, initial=np.inf)
        # Saturated or padded regions hold no noise, and would take all the weight.
        kept = (top > bottom) & (seen.sum(axis=(1, 2)) >= _MIN_PIXELS)
        if not kept.any():
            return None
        blocks, seen, scale = blocks[kept], seen[kept], top[kept].max() - bottom[kept].min()
        level = blocks.mean(axis=(1, 2), where=seen)
        if whole:
            power = dctn(blocks / scale, axes=(1, 2), norm="ortho") ** 2
            fine, coarse = power[:, _FINE].mean(axis=1), power[:, _COARSE].mean(axis=1)
        else:
            fine, coarse = _powers_with_gaps(blocks / scale, seen)
        independent = min(len(level), kept.mean() * observed.sum() / BLOCK**2)
        clipped = (bottom[kept] == bottom.min()) & (np.mean(plane[observed] == bottom.min()) > 0.002)
        return cls(level, fine, coarse, clipped, float(scale), float(independent))

    def white_variance(self) -> float:
        """σ². The blocks lie about a line of slope c that meets the diagonal there. Texture can raise it."""
        fine, coarse = self.fine, self.coarse
        intercept, slope = float(np.median(fine)), MAX_SLOPE / 3
        for _ in range(3):
            # A power's spread is proportional to its mean.
            weights = (intercept + slope * coarse + 1e-30) ** -2
            centred = coarse - np.average(coarse, weights=weights)
            spread = weights @ centred**2
            slope = float(np.clip(weights @ (centred * fine) / spread, 0, MAX_SLOPE)) if spread else 0.0
            intercept = max(float(np.average(fine - slope * coarse, weights=weights)), 0.0)
        return float(intercept / (1 - slope) * self.scale**2)


def _powers_with_gaps(blocks: Array, seen: Mask) -> tuple[Array, Array]:
    """The two bands, from the cosines made orthonormal on each block's own pixels, the slowest first."""
    cosines = dctn(np.eye(BLOCK**2).reshape(-1, BLOCK, BLOCK), axes=(1, 2), norm="ortho")
    cosines = cosines.reshape(BLOCK**2, -1)[:, np.argsort(_FREQUENCY, axis=None, kind="stable")]
    values, seen = blocks.reshape(len(blocks), -1), seen.reshape(len(blocks), -1)
    counts, fine, coarse = seen.sum(axis=1), np.empty(len(blocks)), np.empty(len(blocks))
    for count in np.unique(counts):
        alike = counts == count
        pixels = np.nonzero(seen[alike])[1].reshape(-1, count)
        basis = np.linalg.qr(cosines[pixels, :count])[0]
        power = np.einsum("bpk,bp->bk", basis, np.take_along_axis(values[alike], pixels, axis=1)) ** 2
        split = round(count * (1 - _FINE.mean()))
        fine[alike], coarse[alike] = power[:, split:].mean(axis=1), power[:, 1:split].mean(axis=1)
    return fine, coarse
