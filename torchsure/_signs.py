"""Random ±1 probes, and the estimate of a divergence that they give.

For signs b and a step ε, b · (fit(y + εb) − fit(y)) / ε has mean Σ ∂ŷᵢ/∂yᵢ, because the products
bᵢbⱼ of different values average to zero (Ramani, Blu and Unser 2008).
"""

import math

import numpy as np
from numpy.typing import NDArray

STEP_PER_NOISE_STD = 0.3
"""ε over σ. Training is chaotic, so a much smaller step measures rounding; a larger one biases df."""

_GOLDEN = 0x9E3779B97F4A7C15
_SIGNS = np.array([-1, 1], dtype=np.int8)


def scramble(keys: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Map keys one to one onto words whose bits look independent (SplitMix64's finaliser)."""
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return keys ^ (keys >> np.uint64(31))


def position_keys(shape: tuple[int, ...], salt: int) -> NDArray[np.uint64]:
    """A flat key per position, which stays the same when any axis is padded at its end."""
    keys = scramble(np.array([salt + 1], dtype=np.uint64))
    for size in shape:
        keys = scramble(np.add.outer(keys, np.arange(1, size + 1, dtype=np.uint64))).ravel()
    return keys


def probe_signs(keys: NDArray[np.uint64], num_probes: int, seed: int) -> NDArray[np.int8]:
    """Return ±1 of shape ``(num_probes, *keys.shape)``.

    A sign depends only on its key, its probe and the seed, so none has to be stored. Keys must look
    random, as hashes and ``position_keys`` do: consecutive ones give correlated probes.
    """
    streams = [(((seed << 20) + word + 1) * _GOLDEN) % 2**64 for word in range(-(-num_probes // 64))]
    words = scramble(keys.reshape(-1, 1) + np.array(streams, dtype=np.uint64))
    bits = np.unpackbits(words.view(np.uint8), axis=1, count=num_probes)
    return _SIGNS.take(bits.T).reshape(num_probes, *keys.shape)


def leverage_samples(
    signs: NDArray[np.integer], change: NDArray[np.floating], step: float | NDArray[np.floating]
) -> NDArray[np.floating]:
    """Each probe's estimate of ∂ŷᵢ/∂yᵢ, from the ``change`` in the fit when y moved by ``step * signs``."""
    return signs * change / step


def mean_and_stderr(per_probe: NDArray[np.floating]) -> tuple[float, float]:
    """Average the probes' estimates. One probe shows no spread, so its standard error is NaN."""
    count = len(per_probe)
    stderr = float(per_probe.std(ddof=1)) / math.sqrt(count) if count > 1 else math.nan
    return float(per_probe.mean()), stderr
