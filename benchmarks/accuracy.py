"""Does the default stop give a better model than the alternatives? Run ``python -m benchmarks.accuracy``."""

import argparse
import importlib
import json
from pathlib import Path
from types import ModuleType
from typing import Any

import pandas as pd
import torch
from joblib import Parallel, delayed
from tqdm import tqdm

PARTS = ("tables", "averaged", "wide", "groups", "losses", "hard", "pictures", "simulated")


def load(part: str) -> ModuleType:
    """A part's module, which lists its ``cases``, can ``measure`` one, and can ``report`` on all.

    If it has ``alternatives``, that measures whatever in a case needs no torchsure.
    """
    return importlib.import_module(f"benchmarks.accuracy_{part}")


def work(part: str, job: str, case: dict[str, Any]) -> dict[str, Any]:
    torch.set_num_threads(1)
    return {"case": case, "result": getattr(load(part), job)(**case)}


def collect(part: str, job: str, name: str, options: argparse.Namespace) -> pd.DataFrame:
    """The job's result for each of the part's cases, in order. Those saved under ``name`` are not run again."""
    cases = load(part).cases(options.quick, options.device)
    file = options.save and options.save / f"{name}.jsonl"
    saved = map(json.loads, file.read_text().splitlines() if file and file.exists() else [])
    results = {cases.index(record["case"]): record["result"] for record in saved if record["case"] in cases}
    jobs = [delayed(work)(part, job, case) for index, case in enumerate(cases) if index not in results]
    finished = Parallel(options.jobs, return_as="generator_unordered", batch_size=1)(jobs)
    for record in tqdm(finished, f"{part}, {job}", len(cases), initial=len(results)):
        results[cases.index(record["case"])] = record["result"]
        if file:
            with file.open("a") as stream:
                print(json.dumps(record), file=stream)
    return pd.DataFrame([case | results[index] for index, case in enumerate(cases)])


def run(part: str, options: argparse.Namespace) -> None:
    # The alternatives are saved apart from our runs, because a change to torchsure leaves them valid.
    has_alternatives = hasattr(load(part), "alternatives")
    theirs = collect(part, "alternatives", "alternatives", options) if has_alternatives else pd.DataFrame()
    if not options.only_alternatives:
        ours = collect(part, "measure", part, options)
        results = ours.join(theirs[theirs.columns.difference(ours.columns)])
        print(f"## {part}", *load(part).report(results), sep="\n\n", end="\n\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--quick", action="store_true", help="a few short runs, to see that it works")
    parser.add_argument("--jobs", type=int, default=1, help="processes, of one thread each")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="for the pictures")
    parser.add_argument("--save", type=Path, help="a folder that keeps finished runs, to go on from them")
    parser.add_argument("--only-alternatives", action="store_true", help="save what needs no torchsure")
    options = parser.parse_args()
    if options.only_alternatives and not options.save:
        parser.error("--only-alternatives prints nothing, so give it a folder with --save")
    if options.save:
        options.save.mkdir(parents=True, exist_ok=True)
    for part in options.parts:
        run(part, options)


if __name__ == "__main__":
    main()
