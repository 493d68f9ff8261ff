"""Six linear smoothers on one noisy curve: exact tr(S) beside the Monte Carlo df, and SURE beside the truth.

python examples/smoothers.py
"""

import argparse

import numpy as np

from torchsure import divergence, noise, smoothers


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="fewer probes")
    num_probes = 64 if parser.parse_args(argv).quick else 1024

    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, size=400)
    signal = np.sin(6 * x) / (1 + 3 * x**2)
    y = signal + 0.3 * rng.normal(size=len(x))
    noise_std = noise.from_differences(x, y)
    print(f"σ is 0.3, and is estimated as {noise_std:.3f}.\n")

    polynomials = np.polynomial.chebyshev.chebvander(x, 20)[:, 1:]
    families = [
        smoothers.Ridge(polynomials),
        smoothers.GradientDescent(polynomials, lr=0.05),
        smoothers.KernelRidge(x, gamma=10),
        smoothers.KNeighbors(x),
        smoothers.SmoothingSpline(x),
    ]
    tuned = [family.tune(y, "sure", noise_std=noise_std).smoother for family in families]

    print(f"{'Tuned by SURE':42}{'tr(S)':>6}{'Monte Carlo':>16}{'SURE':>9}{'true risk':>11}")
    for smoother in [smoothers.LeastSquares(polynomials), *tuned]:
        estimate = divergence(smoother, y, noise_std, num_probes)
        sure = smoother.criteria(y, noise_std).sure
        risk = np.mean((smoother(y) - signal) ** 2) + 0.3**2
        measured = f"{estimate.df:.2f} ± {estimate.stderr:.2f}"
        print(f"{smoother!s:42}{smoother.df:6.2f}{measured:>16}{sure:9.4f}{risk:11.4f}")


if __name__ == "__main__":
    main()
