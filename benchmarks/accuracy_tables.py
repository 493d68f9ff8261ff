"""How far above the best epoch's test error each stop leaves a network on a real table."""

from typing import Any

import pandas as pd

from benchmarks import scores
from benchmarks.reporting import losses, means_by
from benchmarks.stops import make_cases, run_alternatives, run_torchsure
from benchmarks.tables import TABLES, split_table


def cases(quick: bool, device: str) -> list[dict[str, Any]]:
    return make_cases([dict(table=table) for table in TABLES[: 3 if quick else None]], 4, quick)


def alternatives(table: str, seed: int, **setting: Any) -> dict[str, Any]:
    return run_alternatives(split_table(table, seed), seed, **setting)


def measure(table: str, seed: int, **setting: Any) -> dict[str, Any]:
    return run_torchsure(split_table(table, seed), seed, **setting)


def report(results: pd.DataFrame, share: float = 0.85) -> list[str]:
    results = scores.score(results)
    return [
        *scores.overall(results),
        means_by(results, "network", scores.METHODS, digits=1),
        *scores.by_problem(results, "table"),
        scores.at_most(results, share),
        *scores.honest(results, "all tables"),
        losses(results, ["table"], "torchsure", "5-fold"),
    ]
