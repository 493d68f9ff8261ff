"""Kernel ridge regression."""

import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from scipy.spatial.distance import cdist

from torchsure._arrays import EPS, MAX_ENTRIES, Array, as_array, as_positive, check_fits, precision
from torchsure._inputs import read_inputs
from torchsure.smoothers._spectral import SpectralFamily
from torchsure.smoothers._spectrum import Spectrum, drop_constant, restore_constant

_METRICS = {"rbf": "sqeuclidean", "laplacian": "cityblock"}


class KernelRidge(SpectralFamily):
    """Minimises ‖y − b − f(X)‖² + α‖f‖² over a kernel's functions. It decomposes the kernel matrix once.

    ``kernel`` is "rbf", exp(−γ‖x − x′‖²), "laplacian", exp(−γ‖x − x′‖₁), or a function from two arrays of
    rows to their positive semi-definite matrix. ``gamma`` defaults to one over the mean distance in the
    exponent, so that df does not depend on the units of X. With ``intercept=False`` this is scikit-learn's
    ``KernelRidge``. Give ``alpha`` (1 by default) or a target ``df``.
    """

    def __init__(
        self,
        X: Any,
        alpha: float | None = None,
        *,
        df: float | None = None,
        kernel: Literal["rbf", "laplacian"] | Callable[[Array, Array], Any] = "rbf",
        gamma: float | None = None,
        intercept: bool = True,
    ) -> None:
        inputs = read_inputs(X, "X", shift=not callable(kernel))
        super().__init__(inputs)
        self._inputs = inputs.values
        if not callable(kernel) and kernel not in _METRICS:
            raise ValueError(f"kernel must be 'rbf', 'laplacian' or a function, not {kernel!r}.")
        if callable(kernel) and gamma is not None:
            raise ValueError("gamma belongs to the named kernels. Put the width inside your kernel function.")
        # The decomposition holds several arrays of this size at once.
        check_fits(self.n, self.n, "The kernel matrix", "Use fewer rows, or KNeighbors.", MAX_ENTRIES // 4)
        self._kernel = kernel
        self._gamma = None if gamma is None else as_positive(gamma, "gamma")
        if not callable(kernel) and gamma is None:
            self._gamma = 1 / (float(cdist(self._inputs, self._inputs, _METRICS[kernel]).mean()) or 1)
        self._decompose(bool(intercept))
        # A huge kernel can leave the default below its rounding, and must still be open to tuning.
        self._choose(alpha, df, default=1.0 if self._least_penalty <= 1 else None)

    @property
    def alpha(self) -> float:
        return self._value

    @property
    def gamma(self) -> float | None:
        return self._gamma

    def _gram(self, inputs: Array) -> tuple[Array, float]:
        """The kernel between ``inputs`` and the training rows, and its relative rounding error."""
        if not callable(self._kernel):
            return np.exp(-(self._gamma or 0) * cdist(inputs, self._inputs, _METRICS[self._kernel])), EPS
        given = self._kernel(inputs, self._inputs)
        gram = as_array(given, "The kernel's output")
        if gram.shape != (len(inputs), self.n):
            raise ValueError(f"The kernel must return shape {(len(inputs), self.n)}, not {gram.shape}.")
        return gram, precision(given)

    def _decompose(self, intercept: bool) -> None:
        gram, rounding = self._gram(self._inputs)
        size = float(np.linalg.norm(gram))
        asymmetry = float(np.abs(gram - gram.T).max())
        self._kernel_means = gram.mean(axis=0) * intercept
        eigenvalues, basis = np.linalg.eigh(drop_constant(drop_constant(gram).T) if intercept else gram)
        lowest = float(eigenvalues.min(initial=0))
        if max(asymmetry, -lowest) > math.sqrt(rounding) * size:
            raise ValueError("The kernel's matrix must be symmetric and positive semi-definite, and is not.")
        noise = max(rounding * size, -lowest)
        # A penalty near the eigenvalues' rounding error would count that error as degrees of freedom.
        self._least_penalty = 0.0 if (eigenvalues > 1e4 * noise).all() else 1e3 * noise or 1e-300
        basis = restore_constant(basis) if intercept else basis
        self._spectrum = Spectrum(basis, np.maximum(eigenvalues, 0), intercept)

    def _checked(self, value: float) -> float:
        if super()._checked(value) < self._least_penalty:
            raise ValueError(
                f"alpha={value:g} is lost in the rounding of this nearly singular kernel. Use at least "
                f"{self._least_penalty * 1.1:.2g}, or a narrower kernel."
            )
        return float(value)

    def _df_range(self) -> tuple[float, float]:
        eigenvalues, low = self._spectrum.eigenvalues, int(self._spectrum.intercept)
        return low, low + float((eigenvalues / (eigenvalues + self._least_penalty)).sum())

    def _grid(self) -> list[float]:
        return [alpha for alpha in super()._grid() if alpha > self._least_penalty] or [
            1 + self._least_penalty
        ]

    def _predict(self, inputs: Array, y: Array) -> Array:
        mean, coordinates = self._spectrum.project(y)
        dual = self._spectrum.basis @ (coordinates / (self._spectrum.eigenvalues + self._value)[:, None])
        slices = np.array_split(inputs, math.ceil(len(inputs) / 1024))
        return mean + np.concatenate([(self._gram(rows)[0] - self._kernel_means) @ dual for rows in slices])
