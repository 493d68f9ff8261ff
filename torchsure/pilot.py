"""A noise level for one picture, found before any training.

A fit cannot tell fine texture from noise until it has learnt the texture, and with it some noise.
"""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy.fft import dctn

MIN_SIDE = 24

_BLOCK = 8
_FREQUENCY = np.add.outer(range(_BLOCK), range(_BLOCK))
_FINE = _FREQUENCY >= 10
_COARSE = (_FREQUENCY > 0) & ~_FINE
_MAX_BLOCKS = 128 * 128
# Noise that varies across the picture raises both bands alike. A steeper slope would take it for texture.
_MAX_SLOPE = 0.15


def picture_variance(picture: NDArray[np.float64]) -> float:
    """σ², from how the finest cosine frequencies of small blocks grow with the coarser ones.

    Independent noise puts σ² into both bands, and texture adds t to the coarse and c·t to the fine. So the
    blocks lie about a line of slope c, which meets the diagonal at σ². Leftover texture raises it.
    """
    stride = max(2, math.ceil(math.sqrt(picture.size / _MAX_BLOCKS)))
    blocks = sliding_window_view(picture, (_BLOCK, _BLOCK))[::stride, ::stride].reshape(-1, _BLOCK, _BLOCK)
    # Saturated or padded regions hold no noise, and would take all the weight.
    blocks = blocks[np.ptp(blocks, axis=(1, 2)) > 0]
    if not len(blocks):
        return math.inf
    scale = np.ptp(blocks)
    power = dctn(blocks / scale, axes=(1, 2), norm="ortho") ** 2
    fine, coarse = power[:, _FINE].mean(axis=1), power[:, _COARSE].mean(axis=1)
    intercept, slope = float(np.median(fine)), _MAX_SLOPE / 3
    for _ in range(3):
        # A power's spread is proportional to its mean.
        weights = (intercept + slope * coarse + 1e-30) ** -2
        centred = coarse - np.average(coarse, weights=weights)
        spread = weights @ centred**2
        slope = float(np.clip(weights @ (centred * fine) / spread, 0, _MAX_SLOPE)) if spread else 0.0
        intercept = max(float(np.average(fine - slope * coarse, weights=weights)), 0.0)
    return float(intercept / (1 - slope) * scale**2)
