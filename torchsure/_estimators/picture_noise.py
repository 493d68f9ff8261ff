"""What one picture shows of its own noise: the level, its growth with the signal, and its correlation."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from torchsure._arrays import Array, as_array
from torchsure._data.planes import MIN_SIDE
from torchsure._estimators.picture_blocks import Bands, Mask
from torchsure._estimators.picture_gain import Line, find_line, find_offset
from torchsure._estimators.picture_spectrum import Spectrum, find_spectrum, given_spectrum, variance_under

_MIN_INDEPENDENT_BLOCKS = 4


@dataclass(frozen=True, eq=False)
class PictureNoise:
    """The noise that a picture is taken to hold. Noise that is correlated may vary with the signal too."""

    variance: Array  # (channels, height, width)
    kind: Literal["white", "signal-dependent", "correlated"]
    gain: float = 0.0  # variance per unit of intensity, as a mean over the channels
    spectrum: Spectrum | None = None
    given: tuple[str, ...] = ()  # the parts that were not estimated

    def colour(self, white: NDArray) -> NDArray:
        """Give white probes (..., channels, height, width) the noise's correlation, at unit variance."""
        return white if self.spectrum is None else self.spectrum.colour(np.asarray(white, dtype=np.float64))

    def describe(self) -> str:
        """One sentence on what was assumed."""

        def source(part: str) -> str:
            return "given" if part in self.given else "estimated from the picture"

        traits = []
        if self.spectrum is not None:
            traits.append(
                f"correlated, by {self.spectrum.neighbours:.2f} between neighbours ({source('correlation')})"
            )
        if self.gain:
            traits.append(f"growing in variance by {self.gain:.3g} per unit of intensity ({source('gain')})")
        std = f"{np.sqrt(self.variance.mean()):.3g}"
        size = f"a typical σ of {std}" if self.gain else f"σ = {std} ({source('noise_std')})"
        return f"The noise was taken to be {' and '.join(traits) or 'white'}, with {size}."


def estimate_noise(
    planes: Array,
    observed: Mask | None = None,
    *,
    noise_std: Any = None,
    gain: float | None = None,
    correlation: Any = None,
) -> PictureNoise | None:
    """The noise in ``planes`` (channels, height, width), or None when nothing reliable can be said.

    The noise is white unless the picture clearly shows otherwise. What is given is not estimated:
    ``noise_std`` is one number, or one for each channel or pixel, and beside a ``gain`` it is σ at intensity
    zero; ``gain`` is the variance per unit of intensity; ``correlation`` is that between neighbouring pixels,
    or a 2-D autocorrelation about its centre. A gain or a correlation of 0 rules that kind of noise out.
    """
    observed = np.ones(planes.shape, dtype=bool) if observed is None else observed
    planes = np.where(observed, planes, 0.0)
    parts = dict(noise_std=noise_std, gain=gain, correlation=correlation)
    given = tuple(name for name, value in parts.items() if value is not None)
    if gain is not None and not (np.ndim(gain) == 0 and 0 <= gain < np.inf):
        raise ValueError(
            f"noise_gain must be one number from 0 up, the variance per unit of intensity, not {gain!r}."
        )
    variance = None if noise_std is None else _by_pixel(noise_std, planes.shape) ** 2
    large = min(planes.shape[1:]) >= MIN_SIDE
    if correlation is not None:
        spectrum = given_spectrum(correlation, planes.shape)
    else:
        spectrum = find_spectrum(planes, observed) if large else None
        # Detail that is far from a given level is the picture's own.
        if spectrum and variance is not None and not 0.25 < spectrum.variance.mean() / variance.mean() < 2.5:
            spectrum = None

    if gain:
        lines = [Line(0.0, gain)] * len(planes)
        if variance is None and spectrum is None and large:
            lines = [Line(find_offset(b, gain) if b else 0.0, gain) for b in _bands(planes, observed)]
        growing = np.array(
            [line.variance(*pair) for line, *pair in zip(lines, planes, observed, strict=True)]
        )
        variance = growing if variance is None else growing + variance
    elif variance is None and large and spectrum:
        levels = spectrum.variance if correlation is None else variance_under(spectrum, planes, observed)
        variance = None if levels is None else levels[:, None, None] * np.ones(planes.shape)
    elif variance is None and large:
        variance, gain = _independent(planes, observed, may_grow=gain is None)

    if variance is None or not 0 < variance.mean() < np.inf:
        return None
    # A channel with no noise, such as alpha, still needs a probe of some size.
    variance = np.where(variance > 0, variance, 1e-6 * variance.mean())
    if spectrum:
        return PictureNoise(variance, "correlated", gain or 0.0, spectrum, given)
    return PictureNoise(variance, "signal-dependent" if gain else "white", gain or 0.0, None, given)


def contradicts(noise_std: Any, planes: Array, observed: Mask | None = None) -> str | None:
    """A message for the user if the picture flatly contradicts ``noise_std``, as it does in other units."""
    observed = np.ones(planes.shape, dtype=bool) if observed is None else observed
    values, std = planes[observed], float(np.sqrt(np.mean(as_array(noise_std, "noise_std") ** 2)))
    if values.size < MIN_SIDE**2:
        return None
    facts = f"noise_std is {std:.3g}, but the picture runs from {values.min():.3g} to {values.max():.3g}"
    remedy = (
        "Give noise_std in the picture's own units (0–1 or 0–255?), or leave it out to have it estimated."
    )
    if std > 3 * values.std() > 0:
        return f"{facts} and varies by only {values.std():.3g}, noise included. {remedy}"
    if (noise := estimate_noise(planes, observed, gain=0)) is None:
        return None
    found = float(np.sqrt(noise.variance.mean()))
    # Fine texture passes for noise, so it takes a far wider gap, in a picture that is plainly not from 0 to 1.
    if (found > 100 * std and np.ptp(values) > 16) or (
        found > 20 * std and _is_plain_noise(planes, observed)
    ):
        return f"{facts} and shows noise of about {found:.3g}. {remedy}"
    return None


def _by_pixel(noise_std: Any, shape: tuple[int, ...]) -> Array:
    std = as_array(noise_std, "noise_std")
    if (std <= 0).any() or (std.size not in (1, shape[0]) and std.shape not in (shape, shape[1:])):
        raise ValueError(
            f"noise_std must be positive, and one number or one for each channel or pixel of {shape}. It has "
            f"shape {std.shape}, and its least value is {std.min()}."
        )
    return np.broadcast_to(std.reshape(-1, 1, 1) if std.size in (1, shape[0]) else std, shape)


def _bands(planes: Array, observed: Mask) -> list[Bands | None]:
    return [Bands.of(*pair) for pair in zip(planes, observed, strict=True)]


def _independent(planes: Array, observed: Mask, may_grow: bool) -> tuple[Array | None, float]:
    """Each pixel's variance and the mean gain, for noise that is independent from pixel to pixel."""
    bands = {channel: found for channel, found in enumerate(_bands(planes, observed)) if found}
    if not bands or (
        not observed.all() and min(b.independent for b in bands.values()) < _MIN_INDEPENDENT_BLOCKS
    ):
        return None, 0.0
    variance = np.zeros(planes.shape)
    for channel, found in bands.items():
        variance[channel] = found.white_variance()
    fitted = {c: find_line(planes[c], observed[c], found) for c, found in bands.items() if may_grow}
    lines = {channel: line for channel, line in fitted.items() if line}
    # Among many bands, one can show a gain by chance.
    if 3 * len(lines) < len(bands):
        return variance, 0.0
    for channel, line in lines.items():
        variance[channel] = line.variance(planes[channel], observed[channel])
    return variance, float(np.mean([line.gain for line in lines.values()]))


def _is_plain_noise(planes: Array, observed: Mask) -> bool:
    """Whether the fine detail is as even as white noise, over the frequencies and across the picture."""
    return all(
        np.quantile(b.coarse, 0.2) < 1.5 * np.median(b.fine) < 3 * np.quantile(b.fine, 0.2)
        for b in _bands(planes, observed)
        if b
    )
