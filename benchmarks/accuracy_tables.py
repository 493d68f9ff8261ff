"""How far above the best epoch's test error each stop leaves a network on a real table."""

import itertools
from typing import Any

import numpy as np
import pandas as pd
import torch

from benchmarks.folds import cross_validate
from benchmarks.reporting import losses, markdown, mean_and_error, means_by, verdict
from benchmarks.tables import TABLES, Split, TableNetwork, split_table
from benchmarks.tracking import track

SETTINGS = ((64, "relu", 0.001), (32, "tanh", 0.01), (128, "silu", 0.003), (64, "relu", 0.01))
SEEDS = 3
METHODS = ["torchsure", "5-fold", "hold-out", "hold-out, refit", "no stop"]


def cases(quick: bool, device: str) -> list[dict[str, Any]]:
    grid = itertools.product(range(SEEDS), SETTINGS, TABLES)
    return [
        dict(table=table, width=width, activation=activation, lr=lr, seed=seed, epochs=30 if quick else 200)
        for seed, (_, (width, activation, lr), table) in itertools.islice(
            enumerate(grid), 4 if quick else None
        )
    ]


def compare_stops(
    split: Split, width: int, activation: str, lr: float, seed: int, epochs: int
) -> dict[str, Any]:
    """Each method's test error, in percent above that of the best epoch of the fit to all rows."""
    torch.manual_seed(seed)
    network = TableNetwork(split.train_inputs.shape[1], width, activation, lr)

    @torch.no_grad()
    def test_error(predict: Any) -> float:
        return float((predict(split.test_inputs) - split.test_targets).square().mean())

    fold_errors, hold_out_errors = [], []
    data = split.train_inputs, split.train_targets
    for errors, folds in cross_validate(network, *data, lr=lr, epochs=epochs, seed=seed):
        fold_errors.append(errors)
        hold_out_errors.append(test_error(folds.first))
    validation = torch.stack(fold_errors).numpy()
    run = track(network, split.loader(), epochs, test_error)
    test, held_out_best = np.array(run.errors), validation[:, 0].argmin()
    errors = [
        test[run.chosen],
        test[validation.mean(axis=1).argmin()],
        hold_out_errors[held_out_best],
        test[held_out_best],
        test[-1],
    ]
    return {name: 100 * (error / test.min() - 1) for name, error in zip(METHODS, errors, strict=True)} | {
        "SURE/test": run.reading["risk"] / test[run.chosen],
        "score/test": run.reading["smoothed_risk"] / test[run.chosen],
        "df/n": run.reading["df"] / len(split.train_targets),
        "σ̂": run.reading["noise_std"],
        "doubted": run.doubted,
        "epochs run": run.epochs_run,
    }


def measure(table: str, seed: int, **setting: Any) -> dict[str, Any]:
    return compare_stops(split_table(table, seed), seed=seed, **setting)


def report(results: pd.DataFrame) -> list[str]:
    results["network"] = results[["width", "activation", "lr"]].astype(str).agg(" ".join, axis=1)
    ours, folds, hold_out = results[METHODS[:3]].mean()
    gap = mean_and_error(results["torchsure"] - results["5-fold"])
    overall = results[METHODS].agg([mean_and_error, lambda values: f"{values.median():.2f}"])
    return [
        f"Test error above the best epoch's, in percent, over {len(results)} runs",
        markdown(overall.set_axis(pd.Index(["mean", "median"], name=""))),
        means_by(results, "table", METHODS[:3], digits=1),
        means_by(results, "network", METHODS[:3], digits=1),
        verdict(f"{ours:.2f}%, against half of the hold-out's {hold_out:.2f}%", ours <= hold_out / 2),
        verdict(f"{ours:.2f}%, against 5-fold's {folds:.2f}% (paired difference {gap})", ours <= folds),
        *(losses(results, ["table", "network"], "torchsure", method) for method in METHODS[1:3]),
        f"Training stopped after {results['epochs run'].mean():.0f} epochs on average, and "
        f"{results['doubted'].sum()} choices came with a doubt.",
        "The estimates at the chosen epoch, over the error on new rows",
        means_by(results, "table", ["df/n", "SURE/test", "score/test"]),
    ]
