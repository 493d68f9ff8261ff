"""``python -m torchsure.validate``: hold the Monte Carlo estimates of df against the exact tr(S).

It checks `divergence` on every linear smoother, and the callback on a linear model trained by Lightning.
"""

import argparse
import logging
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import lightning as L
import numpy as np
import torch
from lightning.fabric.utilities.warnings import PossibleUserWarning
from torch.utils.data import DataLoader, TensorDataset

from torchsure import SUREMonitor, divergence, smoothers
from torchsure._arrays import Array

ROWS, COLUMNS = 200, 40
LEARNING_RATE = 0.1
STEPS = (1, 3, 10, 30)
MAX_STDERRS = 4


class Check(NamedTuple):
    name: str
    exact: float
    estimate: float
    stderr: float

    @property
    def passed(self) -> bool:
        """Within four standard errors, which are themselves too small to hide an error of a quarter."""
        return abs(self.estimate - self.exact) <= MAX_STDERRS * self.stderr < self.exact / 4


class LinearModel(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.linear = torch.nn.Linear(COLUMNS, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.linear(x).squeeze(1)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        x, y = batch
        return torch.nn.functional.mse_loss(self(x), y)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=LEARNING_RATE)


def check_smoothers(X: Array, y: Array, seed: int) -> Iterator[Check]:
    for smoother in (
        smoothers.LeastSquares(X),
        smoothers.Ridge(X, alpha=100),
        smoothers.KernelRidge(X, alpha=1),
        smoothers.KNeighbors(X, k=8),
        smoothers.SmoothingSpline(X[:, 0], lam=1e-4),
        smoothers.GradientDescent(X, lr=LEARNING_RATE, steps=10),
    ):
        result = divergence(smoother, y, noise_std=1.0, num_probes=1024, seed=seed)
        # The trace is read off S itself, and not from the formula behind `smoother.df`.
        yield Check(f"divergence: {smoother}", float(np.trace(smoother.matrix())), result.df, result.stderr)


def check_callback(X: Array, y: Array, seed: int) -> Iterator[Check]:
    """With one full batch, an epoch is one step of gradient descent, whose Sₜ is known."""
    torch.manual_seed(seed)
    rows = TensorDataset(torch.tensor(X).float(), torch.tensor(y).float())
    monitor = SUREMonitor(noise_std=1.0, num_probes=64, seed=seed, verbose=False)
    trainer = L.Trainer(
        max_epochs=max(STEPS),
        callbacks=[monitor],
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    with warnings.catch_warnings(action="ignore", category=PossibleUserWarning):
        trainer.fit(LinearModel(), DataLoader(rows, batch_size=ROWS, shuffle=True))
    for steps in STEPS:
        exact = smoothers.GradientDescent(X, lr=LEARNING_RATE, steps=steps).df
        estimate, stderr = (float(monitor.history[key][steps - 1]) for key in ("df", "df_stderr"))
        yield Check(f"SUREMonitor: nn.Linear, SGD, step {steps}", exact, estimate, stderr)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m torchsure.validate", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="chooses the data and the probes")
    seed = parser.parse_args(argv).seed
    if seed < 0:
        parser.error("--seed must not be negative")
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(ROWS, COLUMNS))
    y = np.sin(2 * X[:, 0]) + X[:, 1] + rng.normal(size=ROWS)

    checks = [*check_smoothers(X, y, seed), *check_callback(X, y, seed)]
    print(f"{'':50}{'tr(S)':>8}{'Monte Carlo':>17}")
    for check in checks:
        verdict = "ok" if check.passed else "MISS"
        print(f"{check.name:50}{check.exact:8.2f}{check.estimate:10.2f} ± {check.stderr:.2f}  {verdict}")
    passed = sum(check.passed for check in checks)
    print(f"{passed} of {len(checks)} are within {MAX_STDERRS} standard errors.")
    return int(passed < len(checks))


if __name__ == "__main__":
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    sys.exit(main())
