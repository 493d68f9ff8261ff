"""Estimates of the noise level σ, which SURE needs. All but `from_picture` take it to be white."""

import math
from typing import Any, Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import ndtri

from torchsure._arrays import Array, as_array, as_vector, pool_rows
from torchsure._data.planes import MIN_SIDE, as_planes
from torchsure._estimators.picture_noise import estimate_noise
from torchsure._inputs import read_groups, read_inputs
from torchsure._labels import align_rows, row_labels

__all__ = ["from_differences", "from_picture", "from_replicates", "from_residuals", "from_wavelet"]

# Daubechies' four-tap high-pass filter. It has unit norm and cancels straight lines.
_HIGH_PASS = np.array([1 - 3**0.5, 3**0.5 - 3, 3 + 3**0.5, -1 - 3**0.5]) / 32**0.5


def from_residuals(y: Any, fitted: Any, df: float) -> float:
    """√(RSS/(n − df)), for a fit flexible enough to leave no signal in its residuals.

    The square is unbiased for least squares on a correct model. Signal that the fit misses raises it.
    """
    fitted = align_rows(fitted, row_labels(y), "fitted", "y")
    y = as_vector(y, "y")
    residuals = y - as_vector(fitted, "fitted", len(y))
    if not 0 <= df <= len(y) - 1:
        raise ValueError(
            f"df must be from 0 to n − 1 = {len(y) - 1}, not {df}: a fit that interpolates leaves no noise "
            "in its residuals. Use a smoother fit."
        )
    return math.sqrt(residuals @ residuals / (len(y) - df))


def from_differences(x: Any, y: Any) -> float:
    """σ from how far each target lies off the line through its two neighbours along one input.

    This is the estimator of Gasser, Sroka and Jennen-Steinmetz (1986). It needs no fit, only a signal that is
    nearly straight over three points. x may be unsorted and uneven; equal x count as replicates. It may be
    dates or durations.
    """
    y = align_rows(y, row_labels(x), "y", "x")
    x = as_vector(read_inputs(x, "x", shift=True).values, "x")
    distinct, counts, means, within = _replicates(x[:, None], y)
    if len(x) < 3:
        raise ValueError(f"Differences need at least 3 rows, not {len(x)}.")
    gaps = np.diff(distinct[:, 0])
    left = gaps[1:] / (gaps[1:] + gaps[:-1])
    right = 1 - left
    off_line = left * means[:-2] + right * means[2:] - means[1:-1]
    variances = left**2 / counts[:-2] + right**2 / counts[2:] + 1 / counts[1:-1]
    return math.sqrt((within + (off_line**2 / variances).sum()) / (len(x) - len(counts) + len(off_line)))


def from_replicates(X: Any, y: Any) -> float:
    """The pooled standard deviation of targets whose inputs are exactly equal. It assumes no model.

    ``X`` holds the inputs, or one group label a row. Names, categories and dates all serve.
    """
    y = align_rows(y, row_labels(X), "y", "X")
    X = read_groups(X, "X")
    _, counts, _, within = _replicates(X, y)
    if len(counts) == len(X):
        raise ValueError("No two rows of X are equal. Use from_differences or from_residuals.")
    return math.sqrt(within / (len(X) - len(counts)))


def from_wavelet(image: Any) -> float:
    """σ of Gaussian noise from the median size of a picture's finest diagonal wavelet detail.

    Edges touch few coefficients, so the median ignores them (Donoho and Johnstone 1994); fine texture
    raises it. The shape is (height, width), with any channels first or last.
    """
    pixels = as_array(image, "image")
    if pixels.squeeze().ndim >= 2:
        pixels = as_planes(pixels)[0]
    if pixels.ndim < 2 or min(pixels.shape[-2:]) < len(_HIGH_PASS):
        raise ValueError(
            f"image must be at least 4 × 4 pixels, not {np.shape(image)}. For a series use from_differences."
        )
    detail = pixels
    for axis in (-1, -2):
        detail = sliding_window_view(detail, len(_HIGH_PASS), axis=axis) @ _HIGH_PASS
    # Saturated, masked or padded regions hold no noise, and would drag the median to zero.
    sizes = np.abs(detail[np.abs(detail) > 1e-14 * np.abs(pixels).max()])
    return float(np.median(sizes) / ndtri(0.75)) if sizes.size else 0.0


def from_picture(
    image: Any,
    *,
    per: Literal["picture", "channel", "pixel"] = "picture",
    observed: Any = None,
    gain: float | None = None,
    correlation: Any = None,
) -> float | Array:
    """The σ that the callbacks find in one picture, whether its noise is white, photon-like or correlated.

    ``image`` is (height, width), with any channels first or last. The result is one number, one for each
    channel, or an array in the picture's shape; where σ varies, a number is its root mean square.
    ``observed`` is false where nothing was measured. ``gain`` and ``correlation`` are the callbacks'
    ``noise_gain`` and ``noise_correlation``. For complex values pass the two parts as channels.
    """
    if per not in ("picture", "channel", "pixel"):
        raise ValueError(f'per must be "picture", "channel" or "pixel", not {per!r}.')
    pixels = as_array(image, "image")
    planes, axis = as_planes(pixels)
    mask = np.ones(pixels.shape) if observed is None else as_array(observed, "observed")
    try:
        seen = as_planes(np.broadcast_to(mask != 0, pixels.shape))[0]
    except ValueError as error:
        raise ValueError(
            f"observed has shape {mask.shape}, which does not broadcast to the image's {pixels.shape}. Give "
            "it an axis of length one where the image has its channels."
        ) from error
    if (found := estimate_noise(planes, seen, gain=gain, correlation=correlation)) is None:
        raise ValueError(
            f"This picture of shape {pixels.shape} shows no noise that can be measured. It must be at least "
            f"{MIN_SIDE} × {MIN_SIDE} pixels, not constant, and not mostly gaps. For a small one use from_wavelet."
        )
    if per == "picture":
        return math.sqrt(found.variance.mean(where=seen))
    if per == "channel":
        return np.sqrt(found.variance.mean(axis=(1, 2), where=seen))
    std = np.sqrt(found.variance)
    return np.moveaxis(std.reshape(np.moveaxis(pixels, axis or 0, 0).shape), 0, axis or 0)


def _replicates(inputs: Array, y: Any) -> tuple[Array, Array, Array, float]:
    """The distinct inputs, their counts and mean targets, and the sum of squares about those means."""
    y = as_vector(y, "y", len(inputs))
    distinct, group, counts = pool_rows(inputs)
    means = np.bincount(group, y) / counts
    return distinct, counts, means, float(((y - means[group]) ** 2).sum())
