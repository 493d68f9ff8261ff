"""From the runs in ``stops`` to each method's loss above the best epoch's, and the verdicts on it."""

from typing import Any

import numpy as np
import pandas as pd

from benchmarks.reporting import markdown, mean_and_error, means_by, verdict

METHODS = ["torchsure", "5-fold", "bagged 5-fold", "hold-out", "hold-out, refit", "no stop"]
ESTIMATES = ["new_risk/test", "covered"]


def _score(run: pd.Series) -> dict[str, Any]:
    plain, ours, reading = np.array(run["plain loss"]), run["test loss"][run["chosen"]], run["reading"]
    theirs = plain[run["5-fold epoch"]], run["bagged loss"], run["hold-out loss"]
    reached, best = np.array([ours, *theirs, plain[run["hold-out epoch"]], plain[-1]]), np.nanmin(plain)
    if run.get("loss") == "Gaussian likelihood":
        # A log density has no natural zero. With the variance fitted, exp(2 loss) goes as the squared error.
        above, ratio = reached - best, np.exp(2 * (reading["new_risk"] - ours))
    else:
        above, ratio = reached / best - 1, reading["new_risk"] / ours
    return dict(zip(METHODS, 100 * above, strict=True)) | {
        "new_risk/test": ratio,
        "SURE/test": reading["risk"] / ours,
        "df/n": reading["df"] / run["values"],
        "network": f"{run['width']} {run['activation']} {run['lr']}",
    }


def score(results: pd.DataFrame) -> pd.DataFrame:
    """Add each method's test loss above the plain run's best: in percent, or 0.01 nats for a log density."""
    return results.join(results.apply(_score, axis=1, result_type="expand"))


def overall(results: pd.DataFrame) -> list[str]:
    table = results[METHODS].agg([mean_and_error, lambda values: f"{values.median():.2f}"])
    return [
        f"Test loss above the best epoch's, in percent, over {len(results)} runs. "
        f"torchsure stopped after {results['epochs run'].mean():.0f} epochs on average.",
        markdown(table.set_axis(pd.Index(["mean", "median"], name=""))),
    ]


def by_problem(results: pd.DataFrame, key: str) -> list[str]:
    return [
        means_by(results, key, METHODS, digits=1),
        "At the chosen epoch, with the percentage of test targets that the 90% intervals covered",
        means_by(results, key, ["df/n", "SURE/test", *ESTIMATES]),
    ]


def at_most(results: pd.DataFrame, share: float) -> str:
    """Whether our mean is at most that share of 5-fold's. The ratio's error is by the delta method."""
    ours, theirs = results["torchsure"], results["5-fold"]
    ratio = ours.mean() / theirs.mean()
    error = (ours - ratio * theirs).sem() / theirs.mean()
    claim = f"{ours.mean():.2f} is {ratio:.2f} ± {error:.2f} of 5-fold's {theirs.mean():.2f}, against {share}"
    return verdict(claim, ours.mean() <= share * theirs.mean())


def level(results: pd.DataFrame, name: str) -> str:
    """Level means behind by no more than one standard error of the paired difference."""
    gap = results["torchsure"] - results["5-fold"]
    ours, theirs = results[METHODS[:2]].mean()
    claim = f"{name}: {ours:.2f}, level with 5-fold's {theirs:.2f} (paired difference {mean_and_error(gap)})"
    return verdict(claim, gap.mean() <= np.nan_to_num(gap.sem()))


def honest(results: pd.DataFrame, name: str) -> list[str]:
    """The verdicts on ``new_risk`` and, where the loss has them, on the intervals."""
    ratio, covered = results["new_risk/test"], results["covered"].dropna()
    claim = f"{name}: new_risk is {mean_and_error(ratio)} of the test loss, against 0.9 to 1.1"
    lines = [verdict(claim, 0.9 <= ratio.mean(skipna=False) <= 1.1)]
    if len(covered):
        claim = f"{name}: 90% intervals cover {mean_and_error(covered, 1)}%, against 87 to 93"
        lines.append(verdict(claim, 87 <= covered.mean() <= 93))
    return lines
