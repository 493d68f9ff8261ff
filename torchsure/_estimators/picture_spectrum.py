"""Correlated noise: its power at each frequency, as given or as a picture's flattest blocks show it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.fft import dct, dctn, fft2, fftfreq, idctn, ifft2
from scipy.ndimage import maximum_filter, minimum_filter

from torchsure._arrays import Array, as_array
from torchsure._estimators.picture_blocks import BLOCK, Mask, cut

_RING = np.rint(np.hypot(*np.indices((BLOCK, BLOCK))))  # 8 is the highest frequency along an axis
_FLAT_SHARE = 0.3
_REACH = 3  # the longest lag at which a covariance is estimated
_MIN_BLOCKS = 64
_AMPLE_BLOCKS = 800  # about those of 64 × 64 pixels
_MAX_BLOCKS = 96 * 96


@dataclass(frozen=True)
class Spectrum:
    """Stationary noise: components that are independent, each with its own power, mixed into the channels."""

    power: Array  # (components, height, width), in the order of the Fourier transform
    mixing: Array  # (channels, components)

    @property
    def variance(self) -> Array:
        """Each channel's σ²."""
        return self.mixing**2 @ self.power.mean(axis=(1, 2))

    @property
    def neighbours(self) -> float:
        """The correlation between adjacent pixels."""
        covariance = ifft2(self.power.sum(axis=0)).real
        return float((covariance[0, 1] + covariance[1, 0]) / (2 * covariance[0, 0]))

    def colour(self, white: Array) -> Array:
        """Filter white noise (..., channels, height, width) to this correlation, keeping unit variance."""
        components = ifft2(fft2(white) * np.sqrt(self.power)).real
        return np.einsum("ck,...khw->...chw", self.mixing / np.sqrt(self.variance)[:, None], components)


def given_spectrum(correlation: Any, shape: tuple[int, ...]) -> Spectrum | None:
    """From the correlation between neighbours, or an autocorrelation about its centre. None if it is white."""
    lags, (channels, height, width) = as_array(correlation, "noise_correlation"), shape
    if lags.ndim == 0:
        if not -1 < lags < 1:
            raise ValueError(f"noise_correlation must lie between -1 and 1, not {lags}. White noise has 0.")
        # A blur leaves a bell-shaped correlation.
        lags = lags ** np.add.outer(
            *(np.arange(-(side // 2), side // 2 + 1) ** 2 for side in (height - 1, width - 1))
        )
    odd = lags.ndim == 2 and all(side % 2 for side in lags.shape)
    if not odd or not np.allclose(lags, lags[::-1, ::-1], atol=0.05 * np.abs(lags).max()):
        raise ValueError(
            "noise_correlation must be one number, or a 2-D autocorrelation with odd sides that is symmetric "
            f"about its centre, lag zero. This one has shape {lags.shape}. For noise that went through a "
            "filter k, pass scipy.signal.correlate2d(k, k)."
        )
    rows, columns = np.indices(lags.shape) - np.array(lags.shape)[:, None, None] // 2
    wrapped = np.zeros((height, width))
    np.add.at(wrapped, (rows % height, columns % width), lags)
    power = fft2(wrapped).real
    # Cutting off a true autocorrelation's tails leaves a little negative power, which is dropped.
    if -power[power < 0].sum() >= 0.25 * power.sum():
        raise ValueError(
            "No noise has this noise_correlation: its power would be negative at some frequencies. If it is "
            "the filter k that the noise went through, pass scipy.signal.correlate2d(k, k)."
        )
    if np.count_nonzero(lags) == 1:
        return None
    power = np.maximum(power, 0)
    return Spectrum(np.broadcast_to(power / power.mean(), shape), np.eye(channels))


def variance_under(spectrum: Spectrum, planes: Array, observed: Mask) -> Array | None:
    """Each channel's σ², for noise of a known correlation and unit ``spectrum``."""
    if (coefficients := _coefficients(planes, observed)) is None:
        return None
    # A cosine cannot tell a lag from its mirror image, so it sees their mean.
    covariance = ifft2(spectrum.power[0]).real
    lags = (covariance[:BLOCK, :BLOCK] + covariance[:BLOCK, -np.arange(BLOCK)]) / 2
    expected = _block_powers(BLOCK - 1) @ lags @ _block_powers(BLOCK - 1).T
    band = _RING >= 3  # below it, the picture itself is seldom absent
    return np.array([_flat_power(part)[band].sum() for part in coefficients]) / expected[band].sum()


def find_spectrum(planes: Array, observed: Mask) -> Spectrum | None:
    """The noise's spectrum, or None unless it is clearly not white."""
    if (coefficients := _coefficients(planes, observed)) is None:
        return None
    # The picture lies mostly along one direction in colour, which leaves the others nearly pure noise.
    detail = coefficients[:, :, _RING >= 2]
    detail = (detail / (np.linalg.norm(detail, axis=(0, 2), keepdims=True) + 1e-300)).reshape(len(planes), -1)
    mixing = np.linalg.eigh(detail @ detail.T)[1]
    components = np.tensordot(mixing.T, coefficients, 1)
    flat = np.array([_flat_power(part) for part in components])
    noise = np.array([_without_picture(part) for part in flat])
    share = noise.mean(axis=(1, 2)).sum() / planes[:, observed.all(axis=0)].var(axis=1).sum()
    if not (_has_shoulder(flat.sum(axis=0), share, coefficients.shape[1]) or _is_shared(flat, mixing)):
        return None
    # Some textures have noise's very spectrum. If they were mostly noise, they would be symmetric as well.
    strongest = noise.sum(axis=(1, 2)).argmax()
    if share * abs(_skewness(components[strongest], flat[strongest])) > 0.22:
        return None
    # A block blurs the spectrum, so go from its powers to the covariance at short lags, and on from there.
    unblur = np.linalg.pinv(_block_powers(_REACH))
    rows, columns = (
        np.cos(2 * np.pi * np.outer(fftfreq(side), range(_REACH + 1))) * [1, *[2] * _REACH] @ unblur
        for side in planes.shape[1:]
    )
    power = rows @ noise @ columns.T
    return Spectrum(np.maximum(power, 1e-9 * power.mean()), mixing)


def _block_powers(reach: int) -> Array:
    """(8, reach + 1): the power that unit covariance at each lag, either way, puts into each cosine of a row."""
    cosines, lag = (
        dct(np.eye(BLOCK), axis=0, norm="ortho"),
        np.abs(np.subtract.outer(range(BLOCK), range(BLOCK))),
    )
    return np.column_stack([((cosines @ (lag == each)) * cosines).sum(axis=1) for each in range(reach + 1)])


def _coefficients(planes: Array, observed: Mask) -> Array | None:
    """The cosine transforms (channels, blocks, 8, 8) of the blocks with no gap and no saturated patch."""
    patch = (1, 5, 5)
    constant = (maximum_filter(planes, patch) == minimum_filter(planes, patch)).all(axis=0)
    spoilt = maximum_filter(constant, patch[1:]) | ~observed.all(axis=0)
    most = max(_MAX_BLOCKS * 3 // max(len(planes), 3), 1024)
    # A few whole blocks among many gaps, such as the centre of k-space, do not speak for the rest.
    if cut(observed, most).all(axis=(0, 2, 3)).mean() < 0.5 * observed.mean():
        return None
    kept = ~cut(spoilt, most).any(axis=(1, 2))
    return dctn(cut(planes, most)[:, kept], axes=(2, 3), norm="ortho") if kept.sum() >= _MIN_BLOCKS else None


def _flat_power(coefficients: Array) -> Array:
    """The mean power at each frequency, in the blocks that are flattest at the other frequencies.

    Choosing blocks by the frequency that is being measured would pick out the noise's own lulls.
    """
    power = coefficients**2
    flat, judged = power.mean(axis=0), np.add.outer(range(BLOCK), range(BLOCK)) <= 6
    judged[0, 0] = False
    for _ in range(2):
        relative = power * judged / np.maximum(flat, 1e-300)
        others = relative.sum(axis=(1, 2), keepdims=True) - relative
        flat = power.mean(axis=0, where=others <= np.quantile(others, _FLAT_SHARE, axis=0))
    return flat


def _skewness(coefficients: Array, flat: Array) -> float:
    """That of the pixels' detail, in the flatter half of the blocks."""
    band = (_RING > 0) & (_RING <= 4)
    energy = (coefficients[:, band] ** 2 / np.maximum(flat[band], 1e-300)).sum(axis=1)
    detail = idctn(coefficients[energy <= np.median(energy)] * (_RING >= 2), axes=(1, 2), norm="ortho")
    return float(np.mean((detail / (detail.std() + 1e-300)) ** 3))


def _slope(flat: Array, inner: tuple[int, ...], outer: tuple[int, ...]) -> float:
    """The exponent α with which power falls as 1/frequency^α from some rings to others."""
    first, second = np.isin(_RING, inner), np.isin(_RING, outer)
    fall = (flat[first].mean() + 1e-300) / (flat[second].mean() + 1e-300)
    return float(np.log(fall) / np.log(_RING[second].mean() / _RING[first].mean()))


def _has_shoulder(flat: Array, share: float, blocks: int) -> bool:
    """Whether power is nearly level at low frequencies and then falls away, as that of filtered noise does.

    A picture's own power falls as one power of the frequency, and white noise then levels it off. Textures
    have a soft shoulder too, so a sharper one is asked for when the noise would be a large ``share`` of the
    picture's variance. The limits part these cases on scikit-image's pictures.
    """
    tail, head = _slope(flat, (4, 5), (8, 9, 10)), _slope(flat, (2,), (4,))
    early = _slope(flat, (3,), (5, 6)) - _slope(flat, (2,), (3,))
    doubt = 0.4 * (share > 0.5) + 0.6 * max(np.sqrt(_AMPLE_BLOCKS / blocks) - 1, 0)
    late = tail - head - 0.7 * max(head - 1.5, 0)
    return bool(head < 2.8 and tail > 1.2 + doubt and max(early - 0.15, late) > 0.95 + doubt)


def _is_shared(flat: Array, mixing: Array) -> bool:
    """Whether the channels share their noise, as they do when compression has kept only its brightness.

    They share the picture's texture too, but its power falls with frequency, where noise's stays level.
    """
    power = flat[:, _RING >= 4].mean(axis=1)
    covariance, strongest = (mixing * power) @ mixing.T, flat[power.argmax()]
    # The sum over all pairs of channels is the trace if they are independent.
    shared = len(flat) > 1 and covariance.sum() > (1 + 0.5 * (len(flat) - 1)) * np.trace(covariance)
    return bool(shared and _slope(strongest, (3, 4), (6, 7)) < 1 and _slope(strongest, (2,), (4,)) < 1.5)


def _without_picture(flat: Array) -> Array:
    """Even flat blocks hold some picture at the lowest frequencies, where the noise's power is level."""
    second, third = flat[_RING == 2].mean(), flat[_RING == 3].mean()
    rise = np.clip(third / max(flat[_RING == 4].mean(), 1e-300), 1, None) ** 0.6
    second = min(second, third * rise)
    rise = np.clip(second / max(third, 1e-300), 1, None)
    return np.select(
        [_RING == 0, _RING == 1, _RING == 2], [second * rise**0.8, second * rise**0.55, second], flat
    )
