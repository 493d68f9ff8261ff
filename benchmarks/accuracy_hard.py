"""Simulated tables whose noise is not what SURE assumes."""

from typing import Any

import pandas as pd

from benchmarks import scores
from benchmarks.simulated_tables import simulate
from benchmarks.stops import make_cases, run_alternatives, run_torchsure

PROBLEMS = ("heavy tails", "noise varies by row")


def cases(quick: bool, device: str) -> list[dict[str, Any]]:
    return make_cases([dict(problem=problem) for problem in PROBLEMS], 4, quick)


def alternatives(problem: str, seed: int, **setting: Any) -> dict[str, Any]:
    return run_alternatives(simulate(problem, seed), seed, **setting)


def measure(problem: str, seed: int, **setting: Any) -> dict[str, Any]:
    return run_torchsure(simulate(problem, seed), seed, **setting)


def report(results: pd.DataFrame) -> list[str]:
    results = scores.score(results)
    return [*scores.overall(results), *scores.by_problem(results, "problem")]
