"""Noise whose variance is a rising line in the intensity, as that of photon counts is."""

from dataclasses import dataclass

import numpy as np
from scipy.ndimage import gaussian_filter

from torchsure._arrays import Array
from torchsure._estimators.picture_blocks import MAX_SLOPE, Bands, Mask

_MIN_Z = 4.0  # standard errors by which a fitted gain must exceed zero
_MIN_CONTRAST = 1.8  # the variance of the bright blocks over that of the dark ones
_MAX_TEXTURE = 2.5  # a block's coarse power over its noise, beyond which texture could pass for gain
_FLOOR = 0.02  # the least variance, over the mean: a probe of size zero would measure nothing


@dataclass(frozen=True)
class Line:
    """variance = offset + gain × intensity."""

    offset: float
    gain: float

    def variance(self, plane: Array, observed: Mask) -> Array:
        """Each pixel's σ². Its neighbours steady the intensity, which is as noisy as the picture."""
        weight = gaussian_filter(observed.astype(float), 0.8)
        intensity = gaussian_filter(plane * observed, 0.8) / np.maximum(weight, 1e-12)
        variance = np.maximum(self.offset + self.gain * intensity, 0)
        return np.maximum(variance, _FLOOR * variance[observed].sum() / max(observed.sum(), 1))


def find_line(plane: Array, observed: Mask, bands: Bands) -> Line | None:
    """The line, or None unless it is clearly better than one variance for all."""
    unit = bands.scale**2
    step, white = _count_step(plane[observed]), bands.white_variance() / unit
    # Whole counts give the gain exactly. Rounded grey levels have a step too, which does not fit as a gain.
    if step and _misfit(bands, step * bands.level / unit) + 4 < _misfit(bands, np.array(white)):
        return Line(0.0, step)
    level = (bands.level - bands.level.mean()) / bands.scale
    # Clipping and padding take white noise out of the dark blocks, which would pass for gain.
    kept, noise = ~bands.clipped, np.full(len(level), white)
    for _ in range(3):
        if kept.mean() * bands.independent < 6 or np.ptp(level[kept]) == 0 or white <= 0:
            return None
        centre, gain, stderr = _fit(level[kept], bands.fine[kept], bands.coarse[kept], white)
        noise = np.maximum(centre + gain * level, 0.1 * white)
        kept = ~bands.clipped & (bands.coarse < _MAX_TEXTURE * noise)
    # Overlapping blocks repeat one another. The fine band of two that half overlap is nearly independent.
    stderr *= np.sqrt(max(len(level) / (2 * bands.independent), 1))
    if not kept.any() or gain < _MIN_Z * stderr:
        return None
    dark, bright = np.quantile(noise[kept], [0.02, 0.98])
    if bright < _MIN_CONTRAST * dark:
        return None
    gain *= bands.scale
    return Line(float(centre * unit - gain * bands.level.mean()), float(gain))


def find_offset(bands: Bands, gain: float) -> float:
    """What the blocks show beyond a known gain: a sensor's read noise, less any black level's share."""
    explained = gain * bands.level / bands.scale**2
    typical = float(np.median(bands.fine))
    offsets = np.linspace(-explained.min() if explained.min() > 0 else 0, typical - explained.min(), 200)
    misfits = [_misfit(bands, explained + offset) for offset in offsets]
    # The gain alone stands unless the picture clearly asks for more.
    if _misfit(bands, explained) < min(misfits) + 9:
        return 0.0
    return float(offsets[np.argmin(misfits)] * bands.scale**2)


def _fit(level: Array, fine: Array, coarse: Array, start: float) -> tuple[float, float, float]:
    """The noise at level zero, its slope and that slope's standard error, with texture's leak taken out."""
    design, expected = np.column_stack([np.ones_like(level), level]), start + MAX_SLOPE / 3 * coarse
    for _ in range(5):
        # A power's spread is proportional to its mean.
        weighted = design / expected[:, None]
        free = np.linalg.lstsq(np.column_stack([weighted, coarse / expected]), fine / expected, rcond=None)[0]
        leak = float(np.clip(free[2], 0, MAX_SLOPE))
        inverse = np.linalg.pinv(weighted)
        line = inverse @ ((fine - leak * coarse) / expected)
        residuals = (fine - leak * coarse - design @ line) / expected
        expected = np.maximum(design @ line, 0.1 * start) + leak * coarse
    stderr = np.linalg.norm(inverse[1] * residuals)
    return float(line[0] / (1 - leak)), float(line[1] / (1 - leak)), float(stderr / (1 - leak))


def _misfit(bands: Bands, noise: Array) -> float:
    """Twice the negative log-likelihood of the fine band, at the leak from texture that suits it best."""
    leaks = np.linspace(0.01, MAX_SLOPE, 8)[:, None]
    expected = (1 - leaks) * np.maximum(noise, 0) + leaks * bands.coarse + 1e-30
    # A block's fine band holds 15 coefficients.
    return float(15 * bands.independent * (bands.fine / expected + np.log(expected)).mean(axis=1).min())


def _count_step(values: Array) -> float | None:
    """The size of one count, if every value is a whole number of them."""
    distinct = np.unique(values)
    if distinct[0] < 0 or len(distinct) < 3:
        return None
    most = np.rint(distinct[-1] / np.diff(distinct).min())
    if most > 2**16:
        return None
    counts = distinct / distinct[-1] * most
    return float(distinct[-1] / most) if np.abs(counts - np.rint(counts)).max() < 0.01 else None
