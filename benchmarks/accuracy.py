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

PARTS = ("tables", "pictures", "simulated", "hard")


def load(part: str) -> ModuleType:
    """A part's module, which lists its ``cases``, can ``measure`` one, and can ``report`` on all."""
    return importlib.import_module(f"benchmarks.accuracy_{part}")


def measure(part: str, case: dict[str, Any]) -> dict[str, Any]:
    torch.set_num_threads(1)
    return {"case": case, "result": load(part).measure(**case)}


def run(part: str, options: argparse.Namespace) -> pd.DataFrame:
    cases = load(part).cases(options.quick, options.device)
    file = options.save and options.save / f"{part}.jsonl"
    saved = map(json.loads, file.read_text().splitlines() if file and file.exists() else [])
    records = [record for record in saved if record["case"] in cases]
    done = [record["case"] for record in records]
    jobs = [delayed(measure)(part, case) for case in cases if case not in done]
    finished = Parallel(options.jobs, return_as="generator_unordered", batch_size=1)(jobs)
    for record in tqdm(finished, part, len(cases), initial=len(done)):
        records.append(record)
        if file:
            with file.open("a") as stream:
                print(json.dumps(record), file=stream)
    records.sort(key=lambda record: cases.index(record["case"]))
    return pd.DataFrame([record["case"] | record["result"] for record in records])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--quick", action="store_true", help="a few short runs, to see that it works")
    parser.add_argument("--jobs", type=int, default=1, help="processes, of one thread each")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="for the pictures")
    parser.add_argument("--save", type=Path, help="a folder that keeps finished runs, to go on from them")
    options = parser.parse_args()
    if options.save:
        options.save.mkdir(parents=True, exist_ok=True)
    for part in options.parts:
        print(f"## {part}", *load(part).report(run(part, options)), sep="\n\n", end="\n\n", flush=True)


if __name__ == "__main__":
    main()
