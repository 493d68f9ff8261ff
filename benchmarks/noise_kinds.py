"""Ways in which real pictures are noisy. Each takes clean values of shape (channels, height, width)."""

import io

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image
from scipy.ndimage import convolve, uniform_filter

BOX_CORRELATION = np.outer([1, 2, 3, 2, 1], [1, 2, 3, 2, 1]) / 9
"""The autocorrelation of `correlated` noise: the share of their 3 × 3 squares that two pixels have in common."""


def white(clean: NDArray, std: float, rng: Generator) -> NDArray:
    """Independent Gaussian noise, in the real and imaginary parts alike if there are both."""
    noisy = clean + std * rng.standard_normal(clean.shape)
    return noisy + 1j * std * rng.standard_normal(clean.shape) if np.iscomplexobj(clean) else noisy


def photons(clean: NDArray, peak: float, rng: Generator) -> NDArray:
    """Poisson counts, ``peak`` of them on average in a white pixel."""
    return rng.poisson(peak * clean) / peak


def correlated(clean: NDArray, std: float, rng: Generator) -> NDArray:
    """White noise summed over 3 × 3 squares."""
    return clean + 3 * std * uniform_filter(rng.standard_normal(clean.shape), (1, 3, 3), mode="wrap")


def demosaiced(clean: NDArray, std: float, rng: Generator) -> NDArray:
    """A sensor that sees one noisy colour at each pixel of a Bayer pattern, and interpolates the others."""
    row, column = np.indices(clean.shape[1:]) % 2
    mosaic = white(clean, std, rng) * (row + column == np.arange(3)[:, None, None])
    square, cross = np.outer([1, 2, 1], [1, 2, 1]) / 4, np.array([[0, 1, 0], [1, 4, 1], [0, 1, 0]]) / 4
    kernels = square, cross, square
    return np.stack([convolve(*pair, mode="mirror") for pair in zip(mosaic, kernels, strict=True)])


def jpeg(clean: NDArray, std: float, rng: Generator, quality: int = 50) -> NDArray:
    """White noise, then 8 bits and compression."""
    levels = np.round(255 * white(clean, std, rng).clip(0, 1)).astype(np.uint8)
    file = io.BytesIO()
    Image.fromarray(np.moveaxis(levels, 0, -1).squeeze()).save(file, "JPEG", quality=quality)
    return np.moveaxis(np.atleast_3d(Image.open(file)), -1, 0) / 255
