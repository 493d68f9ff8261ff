"""Print the table: ``python -m benchmarks.libraries [names]``. Exits with 1 unless every case agrees."""

import argparse
import contextlib
import importlib
import logging
import math
import sys
import tempfile
import time
import traceback
import warnings
from importlib.metadata import version

import numpy as np
import pandas as pd
import torch

from benchmarks.libraries.case import Case
from benchmarks.reporting import markdown
from torchsure import SUREEarlyStopping, SUREMonitor

LIBRARIES = {
    "chemprop": "chemprop",
    "pina": "pina-mathlab",
    "geometric": "torch-geometric",
    "tabular": "pytorch-tabular",
    "darts": "darts",
    "uq_box": "lightning-uq-box",
}
"""Each file in this folder, and the distribution that it tries."""
COLUMNS = [
    "Library",
    "Case",
    "df",
    "df by refitting",
    "Training error",
    "By the library",
    "Kept epoch",
    "Its error",
    "Its error by the library",
    "Verdict",
]


def same_error(ours: float, theirs: float) -> bool:
    return math.isclose(ours, theirs, rel_tol=1e-3)


def compare(case: Case, refits: int, row: dict) -> list[str]:
    """Fill in the row, oracles first so that they outlive a failure of ours, and list what disagrees."""
    plain = case.predictions()
    error = case.training_error(plain)
    row["By the library"] = f"{error:.4f}"
    if case.has_df:
        refitted, refitted_stderr = case.refitted_df(plain, refits)
        row["df by refitting"] = f"{refitted:.1f} ± {refitted_stderr:.1f}"

    monitor = SUREMonitor()
    watched = case.predictions(monitor)
    df, stderr, ours = (monitor.history[name][-1] for name in ("df", "df_stderr", "train_mse"))
    row |= {"df": f"{df:.1f} ± {stderr:.1f}", "Training error": f"{ours:.4f}"}
    checks = {"the run": np.array_equal(watched, plain), "training error": same_error(ours, error)}
    if case.has_df:
        checks["df"] = abs(df - refitted) < 3 * math.hypot(stderr, refitted_stderr)

    stop = SUREEarlyStopping()
    kept = case.training_error(case.predictions(stop))
    ours = math.nan if stop.best_epoch is None else stop.history.at(stop.best_epoch)["train_mse"]
    row |= {
        "Kept epoch": stop.best_epoch,
        "Its error": f"{ours:.4f}",
        "Its error by the library": f"{kept:.4f}",
    }
    checks["the kept model"] = same_error(ours, kept)
    return [name for name, passed in checks.items() if not passed]


def failure(error: Exception) -> str:
    traceback.print_exception(error)
    return f"FAILED: {type(error).__name__}: {' '.join(str(error).replace('|', '/').split())[:120]}"


def rows_of(name: str, refits: int) -> list[dict]:
    library = LIBRARIES[name]
    try:
        library += f" {version(library)}"
        cases = importlib.import_module(f"benchmarks.libraries.{name}").CASES
    except Exception as error:
        return [{"Library": library, "Verdict": failure(error)}]
    # Set after the import, since a library may turn every warning back on.
    warnings.simplefilter("ignore")
    warnings.filterwarnings("default", message="torchsure")
    rows = [{"Library": library, "Case": case.name} for case in cases]
    for case, row in zip(cases, rows, strict=True):
        start = time.perf_counter()
        try:
            wrong = compare(case, refits, row)
            row["Verdict"] = f"DIFFERS: {', '.join(wrong)}" if wrong else "agrees"
        except Exception as error:
            row["Verdict"] = failure(error)
        print(f"{library}, {case.name} ({time.perf_counter() - start:.0f} s): {row['Verdict']}")
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(LIBRARIES)}; by default all")
    parser.add_argument("--refits", type=int, default=16, help="how many refits give each oracle's df")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(LIBRARIES):
        parser.error(f"no library named {', '.join(sorted(unknown))}; choose from {', '.join(LIBRARIES)}")
    if arguments.refits < 2:
        parser.error("--refits must be at least 2 to give a standard error")

    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    # Libraries write logs where they run, and print; standard output is kept for the table.
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.chdir(scratch),
        contextlib.redirect_stdout(sys.stderr),
    ):
        rows = [row for name in arguments.names or LIBRARIES for row in rows_of(name, arguments.refits)]

    print(markdown(pd.DataFrame(rows, columns=COLUMNS, dtype=object).fillna("–").set_index("Library")))
    print(f"\ntorch {version('torch')}, Lightning {version('lightning')}; {arguments.refits} refits a case.")
    print("A case agrees if df is within three standard errors, the training errors within 0.1%,")
    print("and the model trained beside the monitor predicts exactly as the one trained alone.")
    return int(any(row["Verdict"] != "agrees" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
