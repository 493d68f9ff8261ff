"""Efron's covariance formula: the df of best-subset selection, and bias and variance of k neighbours.

python examples/covariance_formula.py
"""

import argparse
from itertools import combinations

import numpy as np

from torchsure import covariance, smoothers


def best_subset(X, size):
    """Least squares on whichever ``size`` columns fit the targets best."""
    subsets = combinations(range(X.shape[1]), size)
    bases = np.array([np.linalg.qr(X[:, subset]).Q for subset in subsets])

    def fit(y):
        coordinates = y @ bases
        best = (coordinates**2).sum(axis=1).argmax()
        return bases[best] @ coordinates[best]

    return fit


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="fewer draws")
    num_draws = 100 if parser.parse_args(argv).quick else 2000
    rng = np.random.default_rng(0)

    X = rng.normal(size=(100, 10))
    print("The best d of 10 inputs, when none of them matters\n d   df")
    for size in (1, 2, 3, 5, 8, 10):
        result = covariance.simulate(best_subset(X, size), np.zeros(100), 1.0, num_draws)
        print(f"{size:2}   {result.df:.2f}")

    x = rng.random(100)
    print("\nk neighbours on a sine with σ = 0.5")
    print(f"{'k':>2}{'n/k':>7}{'df':>18}{'bias²':>18}{'variance':>18}{'in-sample error':>18}")
    for k in (1, 2, 5, 10, 20, 40):
        result = covariance.simulate(smoothers.KNeighbors(x, k), np.sin(8 * x), 0.5, num_draws)
        parts = (result.bias_squared, result.variance, result.in_sample_error)
        cells = [f"{result.df:.2f}", *(f"{part:.4f}" for part in parts)]
        print(f"{k:2}{100 / k:7.1f}" + "".join(cell.rjust(18) for cell in cells))


if __name__ == "__main__":
    main()
