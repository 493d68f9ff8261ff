"""What a library's file provides, and the two oracles that are worked out from it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

NOISE_STD = 0.5
"""Roughly the noise in every case's targets. It sizes the refits' perturbation; the callbacks are not told."""
EPOCHS = 12
QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}

Fit = Callable[[np.ndarray, list], np.ndarray]
"""Trains a freshly seeded model on these targets with these callbacks, and has the library predict them."""


@dataclass
class Case:
    name: str
    targets: np.ndarray
    """In the units of the batch, which are those that the callbacks report in."""
    fit: Fit
    has_df: bool = True
    """False where one measurement is several of the targets, so that they cannot be moved one by one."""

    def predictions(self, *callbacks, offsets=0.0) -> np.ndarray:
        targets = (self.targets + offsets).astype(np.float32)
        return np.asarray(self.fit(targets, list(callbacks)), dtype=float).reshape(targets.shape)

    def training_error(self, predictions: np.ndarray) -> float:
        return float(np.mean((predictions - self.targets) ** 2))

    def refitted_df(self, plain: np.ndarray, refits: int) -> tuple[float, float]:
        """Ye's df and its standard error: how far the predictions follow random shifts of their own targets."""
        step = 0.3 * NOISE_STD
        signs = np.random.default_rng(1).choice([-1.0, 1.0], (refits, *self.targets.shape))
        traces = [np.sum(sign * (self.predictions(offsets=step * sign) - plain)) / step for sign in signs]
        return float(np.mean(traces)), float(np.std(traces, ddof=1) / np.sqrt(refits))


def noisy(signal: np.ndarray) -> np.ndarray:
    return (signal + np.random.default_rng(2).normal(0, NOISE_STD, signal.shape)).astype(np.float32)


def table(rows: int = 96, columns: int = 8) -> tuple[np.ndarray, np.ndarray]:
    x = np.random.default_rng(0).normal(size=(rows, columns)).astype(np.float32)
    return x, noisy(np.sin(x[:, :1]) + x[:, 1:2])
