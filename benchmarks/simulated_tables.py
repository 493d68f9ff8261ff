"""Simulated tables that break SURE's assumptions, or leave it few residuals."""

from typing import NamedTuple

import torch

from benchmarks.accuracy_simulated import signal
from benchmarks.tables import Split


class Problem(NamedTuple):
    rows: int = 300
    features: int = 5
    noise: float = 0.5


SIMULATED = {
    "heavy tails": Problem(),
    "noise varies by row": Problem(),
    "more features than rows": Problem(rows=100, features=200),
    "few rows": Problem(rows=100, features=10),
    "almost no noise": Problem(noise=0.05),
}
_TEST_ROWS = 2000


def simulate(problem: str, seed: int) -> Split:
    rows, features, noise_std = SIMULATED[problem]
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
    return Split(inputs[:rows], targets[:rows], inputs[rows:], targets[rows:])
