"""Tuning on best_score against tuning by 5-fold, in time and test error. Run ``python -m benchmarks.tuning``.

Every method tries the same candidates, stops them early, prunes them, and ends with a model trained on all rows.
"""

import argparse
import logging
import time
import warnings
from collections.abc import Callable
from typing import Any

import lightning as L
import numpy as np
import optuna
import pandas as pd
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.folds import cross_validate
from benchmarks.reporting import markdown, means_by
from benchmarks.tables import ACTIVATIONS, TABLES, Split, TableNetwork, split_table
from torchsure import SUREEarlyStopping

_FOLDS = 5
_PATIENCE = 20  # epochs, for cross-validation; torchsure keeps its default

Outcome = tuple[float, Callable[[], TableNetwork]]
"""A candidate's score, and how to get its final model should it win."""
Make = Callable[[], TableNetwork]


def fit(network: TableNetwork, loader: DataLoader, epochs: int, *callbacks: L.Callback) -> TableNetwork:
    trainer = L.Trainer(max_epochs=epochs, callbacks=list(callbacks), accelerator="cpu", barebones=True)
    trainer.fit(network, loader)
    return network


def report(trial: optuna.Trial, score: float, step: int) -> None:
    trial.report(score, step)
    if trial.should_prune():
        raise optuna.TrialPruned


def by_best_score(trial: optuna.Trial, make: Make, split: Split, epochs: int) -> Outcome:
    stop = SUREEarlyStopping(folds=_FOLDS, verbose=False)

    def prune(trainer: L.Trainer, module: Any) -> None:
        if stop.best_score is not None:
            report(trial, stop.best_score, trainer.current_epoch)

    network = fit(make(), split.loader(), epochs, stop, LambdaCallback(on_train_epoch_end=prune))
    return np.inf if stop.best_score is None else stop.best_score, lambda: network


class Watch(EarlyStopping):
    """Stops on held-out rows without the cost of Lightning's validation loop."""

    def __init__(self, inputs: torch.Tensor, targets: torch.Tensor) -> None:
        super().__init__("held_out", patience=_PATIENCE, check_on_train_epoch_end=True)
        self.inputs, self.targets, self.errors = inputs, targets, []

    @torch.no_grad()
    def on_train_epoch_end(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        trainer.callback_metrics["held_out"] = error = mse_loss(module(self.inputs), self.targets)
        self.errors.append(error.item())
        super().on_train_epoch_end(trainer, module)


def by_lightning_folds(trial: optuna.Trial, make: Make, split: Split, epochs: int) -> Outcome:
    """One fit a fold, so a candidate can be pruned after each. The split's rows are already shuffled."""
    inputs, targets = split.train_inputs, split.train_targets
    scores, lengths = [], []
    for fold in range(_FOLDS):
        held = torch.arange(len(inputs)) % _FOLDS == fold
        watch = Watch(inputs[held], targets[held])
        fit(make(), DataLoader(TensorDataset(inputs[~held], targets[~held]), 32, shuffle=True), epochs, watch)
        scores.append(min(watch.errors))
        lengths.append(np.argmin(watch.errors) + 1)
        report(trial, float(np.mean(scores)), fold)
    return float(np.mean(scores)), lambda: fit(make(), split.loader(), round(np.mean(lengths)))


def by_vectorised_folds(trial: optuna.Trial, make: Make, split: Split, epochs: int) -> Outcome:
    """All folds in one loop with no Lightning, so a candidate can be pruned after each epoch."""
    network, curve = make(), []
    inputs, targets = split.train_inputs, split.train_targets
    for epoch, (errors, _) in enumerate(
        cross_validate(network, inputs, targets, lr=network.lr, epochs=epochs)
    ):
        curve.append(errors.mean().item())
        report(trial, min(curve), epoch)
        if epoch - np.argmin(curve) >= _PATIENCE:
            break
    return min(curve), lambda: fit(make(), split.loader(), int(np.argmin(curve)) + 1)


# Each method, and the epochs or folds that it waits before it may prune.
METHODS = {
    "best_score": (by_best_score, 10),
    "5-fold under Lightning": (by_lightning_folds, 0),
    "5-fold, vectorised": (by_vectorised_folds, 10),
}


def tune(method: str, split: Split, seed: int, trials: int, epochs: int) -> dict[str, float]:
    score, warmup = METHODS[method]
    finals = {}

    def objective(trial: optuna.Trial) -> float:
        choices = {
            "width": trial.suggest_int("width", 16, 128, log=True),
            "activation": trial.suggest_categorical("activation", list(ACTIVATIONS)),
            "lr": trial.suggest_float("lr", 3e-4, 0.03, log=True),
        }

        def make() -> TableNetwork:
            torch.manual_seed(seed)
            return TableNetwork(split.train_inputs.shape[1], **choices)

        value, finals[trial.number] = score(trial, make, split, epochs)
        return value

    start = time.process_time()
    pruner = optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=warmup)
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed), pruner=pruner)
    study.optimize(objective, n_trials=trials)
    network = finals[study.best_trial.number]()
    seconds = time.process_time() - start
    error = mse_loss(network(split.test_inputs), split.test_targets).item()
    return {"seconds": seconds, "test error": error, "pruned": trials - len(finals)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES[:4])
    parser.add_argument("--seeds", type=int, default=1, help="splits of each table")
    parser.add_argument("--trials", type=int, default=10)
    parser.add_argument("--quick", action="store_true", help="a few short runs, to see that it works")
    options = parser.parse_args()
    tables, trials, epochs = (
        (options.tables[:1], 5, 12) if options.quick else (options.tables, options.trials, 100)
    )
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning")

    for method in METHODS:  # so that no method pays for the first imports
        tune(method, split_table(tables[0], 0), 0, trials=1, epochs=1)
    runs = []
    for number, (table, seed) in enumerate((t, s) for t in tables for s in range(options.seeds)):
        split = split_table(table, seed)
        own = {method: tune(method, split, number, trials, epochs) for method in METHODS}
        ours = own["best_score"]
        for method, run in own.items():
            paired = {
                "time over best_score's": run["seconds"] / ours["seconds"],
                "test error above best_score's, %": 100 * (run["test error"] / ours["test error"] - 1),
            }
            runs.append({"table": table, "method": method} | run | paired)
    results = pd.DataFrame(runs)
    print(
        f"{trials} trials of at most {epochs} epochs, on {len(results) // len(METHODS)} splits; CPU seconds.\n"
    )
    print(means_by(results, "method", ["seconds", "pruned", *paired]), end="\n\nTest error:\n\n")
    print(markdown(results.pivot_table("test error", "table", "method", sort=False).round(3)))


if __name__ == "__main__":
    main()
