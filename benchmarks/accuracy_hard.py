"""Simulated tables that break SURE's assumptions, or leave it few residuals."""

from typing import Any, NamedTuple

import pandas as pd
import torch

from benchmarks.accuracy_simulated import signal
from benchmarks.accuracy_tables import compare_stops
from benchmarks.reporting import losses, means_by
from benchmarks.tables import Split


class Problem(NamedTuple):
    rows: int = 300
    features: int = 5
    noise: float = 0.5
    width: int = 64
    lr: float = 0.003


PROBLEMS = {
    "Gaussian noise": Problem(),
    "heavy tails": Problem(),
    "noise varies by row": Problem(),
    "more features than rows": Problem(rows=100, features=200, lr=0.001),
    "interpolating network": Problem(rows=100, features=10, width=128),
    "almost no noise": Problem(noise=0.05),
}
_TEST_ROWS = 2000


def cases(quick: bool, device: str) -> list[dict[str, Any]]:
    seeds, epochs = (2, 10) if quick else (8, 200)
    return [dict(problem=problem, seed=seed, epochs=epochs) for seed in range(seeds) for problem in PROBLEMS]


def measure(problem: str, seed: int, epochs: int) -> dict[str, Any]:
    rows, features, noise_std, width, lr = PROBLEMS[problem]
    torch.manual_seed(10_000 + seed)
    causes = torch.randn(rows + _TEST_ROWS, features).clamp(-2, 2)
    inputs, noise = causes, torch.randn(len(causes), 1)
    if problem == "heavy tails":
        noise = torch.distributions.StudentT(3).sample(noise.shape) / 3**0.5
    elif problem == "noise varies by row":
        spread = causes[:, :1].mul(0.6).exp()  # elevenfold from end to end
        noise *= spread / spread.square().mean().sqrt()
    elif problem == "more features than rows":
        inputs = (causes[:, :5] @ torch.randn(5, features) / 5**0.5 + torch.randn_like(causes)) / 2**0.5
    targets = signal(causes) + noise_std * noise
    split = Split(inputs[:rows], targets[:rows], inputs[rows:], targets[rows:])
    result = compare_stops(split, width, "relu", lr, seed, epochs)
    return result | {"σ̂/σ": result["σ̂"] / noise_std}


def report(results: pd.DataFrame) -> list[str]:
    return [
        f"Test error above the best epoch's, in percent, over {len(results)} runs",
        means_by(results, "problem", ["torchsure", "5-fold", "hold-out", "no stop"], digits=1),
        losses(results, ["problem"], "torchsure", "5-fold"),
        "At the chosen epoch",
        means_by(results, "problem", ["df/n", "σ̂/σ", "SURE/test", "doubted"]),
    ]
