"""What the other points say about a cubic smoothing spline at each knot, in O(n) and without cancellation.

The usual banded system has a condition number near n⁴, so it fails at some thousands of knots. The spline is
also the posterior mean of an integrated Wiener process with variance 1/λ and a flat start (Wahba 1978). All
that the points on one side say about the value and slope (f, f′) at a knot is therefore a Gaussian factor,
with a 2 × 2 information matrix J = [[a, b], [b, c]] and a vector η. One pass from each end finds these.

J follows a Riccati recursion, which is linear in the homogeneous coordinates (1, a, b, c, det J). With the
slope measured towards the data, every coefficient is positive. No digits cancel at any spacing or λ, and the
steps can be multiplied pairwise in NumPy instead of looped over. Given J, η is one banded triangular solve.
"""

import numpy as np
from scipy.linalg.lapack import dtbtrs

from torchsure._arrays import Array

# Steps multiplied at a time, so that their 5 × 5 matrices stay in the cache.
_BLOCK = 4096


class SplineFilter:
    """The two passes for knots ``gaps`` apart, with ``counts`` observations at each."""

    def __init__(self, gaps: Array, counts: Array, lam: float) -> None:
        self._counts = counts
        self._left, self._right = _Pass(gaps, counts, 1 / lam), _Pass(gaps[::-1], counts[::-1], 1 / lam)
        a1, b1, c1, det1 = self._left.information
        a2, b2, c2, det2 = self._right.information[:, ::-1]
        self._slope_precision = c1 + c2
        self._coupling = (b2 - b1) / self._slope_precision
        self.precision = (det1 + det2 + a1 * c2 + a2 * c1 + 2 * b1 * b2) / self._slope_precision
        """How many observations at a knot the points at all other knots are worth."""

    def smooth(self, means: Array) -> tuple[Array, Array]:
        """Return the residuals of the knots' mean targets, and the spline's slopes, a column an output."""
        sums = self._counts[:, None] * means
        left, right = self._left.evidence(sums), self._right.evidence(sums[::-1])[::-1]
        on_value, on_slope = right[:, 0] + left[:, 0], right[:, 1] - left[:, 1]
        precision, coupling = self.precision[:, None], self._coupling[:, None]
        residuals = (precision * means - on_value + coupling * on_slope) / (precision + self._counts[:, None])
        return residuals, on_slope / self._slope_precision[:, None] - coupling * (means - residuals)


class _Pass:
    """J and η at each knot from the knots before it."""

    def __init__(self, gaps: Array, counts: Array, variance: float) -> None:
        self._gaps, self._counts, self._variance = gaps, counts[:-1], variance
        states = np.zeros((len(counts), 5))
        states[0, 0] = 1
        for start in range(0, len(gaps), _BLOCK):
            block = slice(start, start + _BLOCK)
            _propagate(_steps(gaps[block], self._counts[block], variance), states[start : start + _BLOCK + 1])
        self.information = np.ascontiguousarray(states.T[1:])

    def evidence(self, sums: Array) -> Array:
        """η, of shape (knots, 2, outputs): ηₖ₊₁ = Gₖ(ηₖ + (sumₖ, 0)), with G = Fᵀ(I + JC)⁻¹."""
        h, q = self._gaps, self._variance * self._gaps
        a, b, c, det = self.information[:, :-1]
        a, det = a + self._counts, det + self._counts * c
        ha, hb = h * a, h * b
        scale = -1 / (1 + q * (h * ha / 3 + hb + c + q * h * h * det / 12))
        # LAPACK's lower band storage of the system, whose entries below the unit diagonal are −G.
        band = np.zeros((len(sums), 2, 4))
        band[:-1, 0, 2] = scale * (1 + q * (c + hb / 2))
        band[:-1, 0, 3] = scale * h * (1 + q * (c / 2 + hb / 6))
        band[:-1, 1, 1] = scale * -q * (b + ha / 2)
        band[:-1, 1, 2] = scale * (1 - q * h * (b / 2 + ha / 6))
        right_side = np.zeros((len(sums), 2, sums.shape[1]))
        for row in range(2):
            right_side[1:, row] = -band[:-1, 0, 2 + row, None] * sums[:-1]
        solution, _ = dtbtrs(band.reshape(-1, 4).T, right_side.reshape(2 * len(sums), -1), uplo="L", diag="U")
        return solution.reshape(right_side.shape)


def _steps(h: Array, counts: Array, variance: float) -> Array:
    """For each knot, the matrix that adds its observations to J and then moves a gap h away.

    Over the gap the state moves by F = [[1, h], [0, 1]], plus noise C = variance·[[h³/3, h²/2], [h²/2, h]].
    """
    q, h2 = variance * h, h * h
    steps = np.zeros((5, 5, len(h)))
    steps[range(5), range(5)] = 1
    steps[0, 1:] = q * h2 / 3, q * h, q, q * q * h2 / 12
    steps[1, 4] = q
    steps[2, 1], steps[2, 4] = h, q * h / 2
    steps[3, 1], steps[3, 2], steps[3, 4] = h2, 2 * h, q * h2 / 3
    # Observing adds the count to a, and the count times c to the determinant.
    steps[:, 0] += counts * steps[:, 1]
    steps[:, 3] += counts * steps[:, 4]
    return np.ascontiguousarray(steps.transpose(2, 0, 1))


def _propagate(steps: Array, states: Array) -> None:
    """Fill ``states[k + 1]`` with ``steps[k] @ states[k]``, scaled to start with 1, given ``states[0]``."""
    if len(steps) > 1:
        pairs = steps[1::2] @ steps[:-1:2]
        pairs *= 1 / pairs[:, :1, :1]
        _propagate(pairs, states[::2])
    odd = np.einsum("kij,kj->ki", steps[::2], states[:-1:2])
    states[1::2] = odd / odd[:, :1]
