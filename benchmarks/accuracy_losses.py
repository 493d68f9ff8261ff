"""Losses other than squared error, against 5-fold on the same loss."""

from typing import Any

import pandas as pd

from benchmarks import scores
from benchmarks.reporting import mean_and_error, means_by
from benchmarks.stops import make_cases, run_alternatives, run_torchsure
from benchmarks.tables import TABLES, split_table

# Loss: its tables, and the runs on each.
PROBLEMS = {
    "Gaussian likelihood": (TABLES, 1),
    "quantile": (TABLES[::-1], 1),
    "Poisson": (("bioChemists", "DoctorVisits", "RecreationDemand"), 4),
    "classes": (("OJ", "Pima.te", "fgl", "credit_data", "breast cancer"), 2),
}


def cases(quick: bool, device: str) -> list[dict[str, Any]]:
    listed = []
    for loss, (tables, runs) in PROBLEMS.items():
        problems = [dict(table=table, loss=loss) for table in tables[: 2 if quick else None]]
        listed += make_cases(problems, runs, quick)
    return listed


def alternatives(table: str, loss: str, seed: int, **setting: Any) -> dict[str, Any]:
    return run_alternatives(split_table(table, seed, loss), seed, loss=loss, **setting)


def measure(table: str, loss: str, seed: int, **setting: Any) -> dict[str, Any]:
    return run_torchsure(split_table(table, seed, loss), seed, loss=loss, **setting)


def report(results: pd.DataFrame) -> list[str]:
    results = scores.score(results)
    chosen, best = (mean_and_error(results[name].dropna(), 1) for name in ("own, chosen", "own, best"))
    lines = [
        f"Test loss above the best epoch's, over {len(results)} runs: in 0.01 nats for the Gaussian "
        "likelihood, whose new_risk/test is exp(2 × their difference), and otherwise in percent",
        means_by(results, "loss", scores.METHODS, digits=1),
        f"The Gaussian networks' own 90% intervals cover {chosen}% at the chosen epoch, {best}% at the best.",
    ]
    for loss, runs in results.groupby("loss", sort=False):
        lines += [scores.level(runs, loss), *scores.honest(runs, loss)]
    return lines
