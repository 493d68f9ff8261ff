"""Tables with many features or little noise, where a network nearly interpolates at its best epoch."""

from typing import Any

import pandas as pd

from benchmarks import scores
from benchmarks.reporting import mean_and_error, verdict
from benchmarks.simulated_tables import SIMULATED, simulate
from benchmarks.stops import make_cases, run_alternatives, run_torchsure
from benchmarks.tables import Split, split_table

PROBLEMS = ("meats", "permeability_qsar", "more features than rows", "few rows", "almost no noise")


def cases(quick: bool, device: str) -> list[dict[str, Any]]:
    return make_cases([dict(problem=problem) for problem in PROBLEMS], 8, quick)


def _split(problem: str, seed: int) -> Split:
    return (simulate if problem in SIMULATED else split_table)(problem, seed)


def alternatives(problem: str, seed: int, **setting: Any) -> dict[str, Any]:
    return run_alternatives(_split(problem, seed), seed, **setting)


def measure(problem: str, seed: int, **setting: Any) -> dict[str, Any]:
    return run_torchsure(_split(problem, seed), seed, **setting)


def report(results: pd.DataFrame) -> list[str]:
    results = scores.score(results)
    gaps = (results["torchsure"] - results["no stop"]).groupby(results["problem"], sort=False)
    return [
        *scores.overall(results),
        *scores.by_problem(results, "problem"),
        scores.at_most(results, 0.6),
        *(
            verdict(f"{name}: no worse than no stop (difference {mean_and_error(gap)})", gap.mean() <= 0)
            for name, gap in gaps
        ),
        *scores.honest(results, "all problems"),
    ]
