"""Loggers and loader workers, which the twins share with the user's run."""

import os
from itertools import pairwise
from pathlib import Path

import torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader, Subset

from tests.cases import Regressor, fit, loader
from torchsure import SUREEarlyStopping, SUREMonitor


def test_a_loggers_prefix_is_on_every_curve():
    board, table = TensorBoardLogger(".", prefix="run", default_hp_metric=False), CSVLogger(".", prefix="run")
    fit(Regressor(), loader(), SUREEarlyStopping(noise_std=0.5, num_probes=2), logger=[board, table])
    tags = EventAccumulator(board.log_dir).Reload().Tags()["scalars"]
    assert "run-sure/df" in tags
    assert all(tag.startswith("run-") for tag in tags)
    assert "run-sure/df" in Path(table.log_dir, "metrics.csv").read_text().splitlines()[0].split(",")


class TwoOptimizers(Regressor):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        for optimizer in self.optimizers():
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(self.network[layer].parameters(), 0.05) for layer in (0, -1)]


def test_a_loggers_steps_never_go_back_with_two_optimizers():
    calls = []

    class Listener(CSVLogger):
        def log_metrics(self, metrics, step=None):
            calls.append((step, "sure/df" in metrics))

    for arguments, readings in (({}, 2), ({"every_n_steps": 4}, 3)):
        calls.clear()
        fit(
            TwoOptimizers(),
            loader(),
            SUREMonitor(0.5, 1, **arguments),
            logger=Listener("."),
            log_every_n_steps=1,
        )
        assert sum(is_ours for _, is_ours in calls) == readings
        assert all(earlier <= later for (earlier, _), (later, _) in pairwise(calls)), calls


def note_worker(number):
    Path(f"worker-{os.getpid()}").touch()


def test_persistent_workers_start_once_for_all_our_passes():
    rows = Subset(loader().dataset, range(48))
    batches = DataLoader(rows, 16, num_workers=1, persistent_workers=True, worker_init_fn=note_worker)
    fit(Regressor(), batches, SUREMonitor(0.5, 1), epochs=3)
    assert len(list(Path().glob("worker-*"))) == 2  # the user's, and ours
