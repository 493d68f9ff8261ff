"""One smoother of each kind, built from inputs X, and dense oracles that share no code with them."""

import mpmath
import numpy as np

from torchsure import smoothers

BUILDERS = {
    "least squares": smoothers.LeastSquares,
    "ridge": lambda X: smoothers.Ridge(X, alpha=7.0),
    "kernel ridge": lambda X: smoothers.KernelRidge(X, alpha=0.3),
    "neighbours": lambda X: smoothers.KNeighbors(X, k=4),
    "spline": lambda X: smoothers.SmoothingSpline(X, lam=1e-3),
    "gradient descent": lambda X: smoothers.GradientDescent(X, lr=0.1, steps=6),
}
TUNABLE = [name for name in BUILDERS if name != "least squares"]


def problem(name, n=40, seed=0, ties=False):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 1 if name == "spline" else 3))
    X = X.round(1 if name == "spline" else 0) if ties else X
    return X, np.sin(2 * X[:, 0]) + X[:, 0] + 0.5 * rng.normal(size=n)


def precise_ridge_matrix(X, alpha):
    """S for ridge with a free intercept, from the normal equations in 120 digits."""
    with mpmath.workdps(120):
        design = mpmath.matrix(np.column_stack([np.ones(len(X)), X]).tolist())
        penalty = mpmath.diag([0] + [alpha] * X.shape[1])
        return np.array((design * (design.T * design + penalty) ** -1 * design.T).tolist(), dtype=float)


def precise_spline_residual_matrix(x, lam):
    """I − S = λQ(R + λQᵀQ)⁻¹Qᵀ for sorted, distinct x (Reinsch's form), in 120 digits."""
    with mpmath.workdps(120):
        n, x = len(x), [mpmath.mpf(value) for value in x]
        h = [(x[i + 1] - x[i]) / (x[-1] - x[0]) for i in range(n - 1)]
        Q, R = mpmath.zeros(n, n - 2), mpmath.zeros(n - 2)
        for j in range(n - 2):
            Q[j, j], Q[j + 1, j], Q[j + 2, j] = 1 / h[j], -1 / h[j] - 1 / h[j + 1], 1 / h[j + 1]
            R[j, j] = (h[j] + h[j + 1]) / 3
            if j:
                R[j, j - 1] = R[j - 1, j] = h[j] / 6
        return np.array((lam * Q * (R + lam * Q.T * Q) ** -1 * Q.T).tolist(), dtype=float)
