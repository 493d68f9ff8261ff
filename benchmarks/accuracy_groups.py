"""Panels, copies, replicate scans and windows, against folds that are told the groups or the time.

torchsure is given ``groups`` for the panels. It must find the rest by itself.
"""

from functools import partial
from typing import Any

import pandas as pd

from benchmarks import scores
from benchmarks.grouped_tables import panel, repeated, windows
from benchmarks.stops import make_cases, run_alternatives, run_torchsure

PROBLEMS = {
    "PSID7682": partial(panel, "PSID7682"),
    "Guns": partial(panel, "Guns"),
    "copies": partial(repeated, times=4, jitter=0.0),
    "replicate scans": partial(repeated, times=3, jitter=0.2),
    "windows": partial(windows, relative=False),
    "relative windows": partial(windows, relative=True),
}


def cases(quick: bool, device: str) -> list[dict[str, Any]]:
    return make_cases([dict(problem=problem) for problem in PROBLEMS], 4, quick)


def alternatives(problem: str, seed: int, **setting: Any) -> dict[str, Any]:
    return run_alternatives(PROBLEMS[problem](seed), seed, **setting)


def measure(problem: str, seed: int, **setting: Any) -> dict[str, Any]:
    return run_torchsure(PROBLEMS[problem](seed), seed, **setting)


def report(results: pd.DataFrame) -> list[str]:
    results = scores.score(results)
    return [
        *scores.overall(results),
        *scores.by_problem(results, "problem"),
        scores.level(results, "all problems"),
        *scores.honest(results, "all problems"),
    ]
