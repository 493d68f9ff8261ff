"""The singular value decomposition of the inputs, with a rank that does not depend on their units."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray
from scipy import linalg

from torchsure._arrays import EPS, Array

# A condition number up to this leaves ten digits.
_MAX_CONDITION = 1e6

ToSlopes = Callable[[Array], Array]
"""Takes the coordinates of a fit to its coefficients."""


@dataclass(frozen=True)
class Spectrum:
    """Orthonormal directions among the targets, each with an eigenvalue of XXᵀ or of a kernel matrix.

    With an intercept they are all orthogonal to the constant, which is fitted in full.
    """

    basis: Array
    eigenvalues: Array
    intercept: bool

    @cached_property
    def squares(self) -> Array:
        return self.basis**2

    @cached_property
    def unreached(self) -> Array:
        """1 − leverage when every direction is fitted in full, and exactly 0 for rows then interpolated."""
        slack = 1 - self.intercept / len(self.basis) - self.squares.sum(axis=1)
        complete = len(self.eigenvalues) + self.intercept == len(self.basis)
        return np.where(complete | (slack < 1e-9), 0.0, slack)

    def project(self, y: Array) -> tuple[Array, Array]:
        """Return y's mean (zero without an intercept) and its coordinates in the basis."""
        mean = y.mean(axis=0) * self.intercept
        return mean, self.basis.T @ (y - mean)

    def split(self, y: Array) -> tuple[Array, Array]:
        """Return y's coordinates, and the remainder that no member of the family can fit."""
        mean, coordinates = self.project(y)
        return coordinates, (y - mean - self.basis @ coordinates) * (self.unreached > 0)[:, None]


def drop_constant(rows: Array) -> Array:
    """Rewrite n rows in n − 1 orthonormal contrasts (a Householder reflection), which centres them."""
    n = len(rows)
    contrasts = rows[1:] - rows[0]
    contrasts -= contrasts.sum(axis=0) / (n + math.sqrt(n))
    return contrasts


def restore_constant(contrasts: Array) -> Array:
    """The transpose of `drop_constant`: n rows that sum to zero."""
    n, total = len(contrasts) + 1, contrasts.sum(axis=0)
    rows = np.empty((n, contrasts.shape[1]))
    rows[0] = -total / math.sqrt(n)
    np.subtract(contrasts, total / (n + math.sqrt(n)), out=rows[1:])
    return rows


def decompose(inputs: Array, intercept: bool, rounding: Array) -> tuple[Spectrum, ToSlopes]:
    """``rounding`` is the relative error of each column. Directions no larger than it are left out."""
    sizes = np.sqrt(np.einsum("ij,ij->j", inputs, inputs))
    if not np.isfinite(sizes).all() or ((sizes < 1e-140) & inputs.any(axis=0)).any():
        raise ValueError("A column of X is too large or too small to square in float64. Rescale it.")
    design = drop_constant(inputs) if intercept else inputs
    noise = _noise(inputs, sizes, rounding)
    # Squaring X is several times faster than its SVD, and serves all but the hardest inputs.
    basis, eigenvalues, to_slopes = _from_gram(design, noise) or _from_svd(design, noise)
    return Spectrum(restore_constant(basis) if intercept else basis, eigenvalues, intercept), to_slopes


def _noise(inputs: Array, sizes: Array, rounding: Array) -> Array:
    """For each column, the length of a direction that its rounding errors could pass for."""
    rows, columns = inputs.shape
    noise = math.sqrt(columns) * (EPS + 4 * EPS * math.sqrt(max(rows, columns))) * sizes
    single = rounding > EPS
    if single.any():
        values = inputs[:, single]
        # Columns round independently, so their errors pile up only as in a random matrix.
        pile = min(math.sqrt(single.sum()), 2 + 2 * math.sqrt(single.sum() / rows))
        errors = pile * rounding[single] * sizes[single]
        # A large offset makes the error large, but a column that varies beyond its last digits still counts.
        varies = np.ptp(values, axis=0) > 3 * rounding[single] * np.abs(values).max(axis=0)
        spreads = math.sqrt(rows) * values.std(axis=0)
        noise[single] += np.where(varies, np.minimum(errors, spreads / 10), errors)
    return noise


def _from_gram(design: Array, noise: Array) -> tuple[Array, Array, ToSlopes] | None:
    """Decompose the smaller of XᵀX and XXᵀ. Return None if the rank or the accuracy is in doubt."""
    if not design.any():
        return None
    is_tall = len(design) >= design.shape[1]
    tall = design if is_tall else design.T
    eigenvalues, vectors = _gram_eigenpairs(tall)
    values = np.sqrt(eigenvalues)
    # A wide X's basis is the eigenvectors themselves, which stay orthogonal further down.
    trusted = values.max() / _MAX_CONDITION / (1 if is_tall else 100)
    real = values > max(noise.max(), trusted)
    null = values + EPS * values.max() < noise[noise > 0].min()
    if not (real | null).all():
        return None
    eigenvalues, vectors = eigenvalues[real], vectors[:, real]
    if not is_tall:
        return vectors, eigenvalues, partial(_wide_slopes, tall, vectors, eigenvalues)
    to_coefficients = vectors / values[real]
    return design @ to_coefficients, eigenvalues, to_coefficients.dot


def _gram_eigenpairs(tall: Array) -> tuple[Array, Array]:
    """The eigenvalues and eigenvectors of XᵀX, each as accurate as X allows."""
    eigenvalues, vectors = np.linalg.eigh(tall.T @ tall)
    weak = int(_is_weak(eigenvalues).sum())
    if 0 < weak < len(eigenvalues):
        # Squaring blurred the weakest directions. Clear them of the others, and measure them by themselves.
        blurred, sharp = vectors[:, :weak], vectors[:, weak:]
        blurred -= sharp @ (sharp.T @ (tall.T @ (tall @ blurred)) / eigenvalues[weak:, None])
        eigenvalues[:weak], turn = _gram_eigenpairs(tall @ blurred)
        vectors[:, :weak] = blurred @ turn
    return eigenvalues, vectors


def _is_weak(eigenvalues: Array) -> NDArray[np.bool_]:
    return eigenvalues <= eigenvalues.max(initial=0) / _MAX_CONDITION


def _wide_slopes(tall: Array, vectors: Array, eigenvalues: Array, coordinates: Array) -> Array:
    weak, scaled = _is_weak(eigenvalues)[:, None], coordinates / eigenvalues[:, None]
    slopes = tall @ (vectors @ (weak * scaled))
    # Weak directions get huge coefficients, so even a rounding error of the strong ones must be cleared.
    leaked = vectors.T @ (tall.T @ slopes) / eigenvalues[:, None]
    return slopes + tall @ (vectors @ (~weak * (scaled - leaked)))


def _from_svd(design: Array, noise: Array) -> tuple[Array, Array, ToSlopes]:
    nothing = design[:, :0], np.zeros(0), np.zeros((len(noise), 0)).dot
    if not design.size:  # one row and an intercept; older SciPy's QR refuses an empty matrix
        return nothing
    # The rank is read with each column in units of its own rounding. QR keeps short columns accurate.
    left, scaled, pivots = linalg.qr(design / np.where(noise > 0, noise, 1), mode="economic", pivoting=True)
    rank = int((np.linalg.svd(scaled, compute_uv=False) > 1).sum())
    if rank == 0:
        return nothing
    # Back in the user's units. Pivoted QR, largest columns first, keeps small singular values accurate.
    core = scaled[:rank, np.argsort(pivots)] * noise
    turn, triangle, order = linalg.qr(core, mode="economic", pivoting=True)
    sizes = np.linalg.norm(core, axis=0)
    graded = sizes.max() > 1e4 * sizes[sizes > 0].min()
    axes, values, inner = linalg.svd(
        triangle.T, full_matrices=False, lapack_driver="gesvd" if graded else "gesdd"
    )
    return left[:, :rank] @ (turn @ inner.T), values**2, (axes[np.argsort(order)] / values).dot
