"""df, its interval and σ̂ on simulated tables, against the known truth. The callback is not told σ.

In each cell the inputs, the starting weights and the order of the batches are fixed, and three kinds of job
run: "formula" refits to many draws of the noise without twins, "draw" runs the callback on one draw, and
"probes" runs it on the first draw again with other probes, or with many.
"""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.folds import Copies
from benchmarks.reporting import markdown, mean_and_error, verdict
from benchmarks.tables import TableNetwork
from benchmarks.tracking import track
from torchsure._estimators.risk import default_num_probes


class Size(NamedTuple):
    batch_size: int
    epochs: int
    formula_draws: int
    draws: int
    probe_seeds: int


SIZES = {
    100: Size(32, 150, 800, 30, 12),
    1000: Size(64, 60, 200, 16, 12),
    20000: Size(256, 20, 60, 12, 12),
}
QUICK_SIZES = {100: Size(32, 20, 100, 3, 3)}
NOISE_LEVELS = (0.05, 0.5, 2.0)
_LR = 0.003
_MANY = 24  # times the default number of probes


def signal(inputs: Tensor) -> Tensor:
    """A smooth function of four columns, with unit variance."""
    a, b, c, d = inputs[:, :4].T
    values = (1.5 * a).sin() + 0.5 * b * c + 0.5 * c + 0.3 * d**2
    return ((values - values.mean()) / values.std())[:, None]


def cases(quick: bool, device: str) -> list[dict[str, Any]]:
    listed = []
    for (rows, size), noise in itertools.product((QUICK_SIZES if quick else SIZES).items(), NOISE_LEVELS):
        jobs = [("formula", size.formula_draws), ("many probes", 0)]
        jobs += [("draw", draw) for draw in range(size.draws)]
        jobs += [("probes", seed) for seed in range(size.probe_seeds)]
        cell = dict(rows=rows, noise=noise, batch_size=size.batch_size, epochs=size.epochs)
        listed += [cell | dict(job=job, number=number) for job, number in jobs]
    return listed


def measure(rows: int, noise: float, batch_size: int, epochs: int, job: str, number: int) -> dict[str, Any]:
    torch.manual_seed(rows)
    inputs = (2 * torch.rand(rows, 4) - 1) * 3**0.5
    clean, network = signal(inputs), TableNetwork(4, 32, "relu", _LR)
    if job == "formula":
        return covariance_formula(network, inputs, clean, noise, batch_size, epochs, number)
    rng = np.random.default_rng([rows, round(100 * noise), number if job == "draw" else 0])
    targets = clean + noise * torch.from_numpy(rng.standard_normal(clean.shape, dtype=np.float32))
    arguments: dict[str, Any] = {"seed": int(rng.integers(2**20)) + (job == "probes") * (number + 1)}
    if job == "many probes":
        arguments = {"num_probes": _MANY * default_num_probes(rows), "seed": 2**21}
    run = track(network, DataLoader(TensorDataset(inputs, targets), batch_size), epochs, folds=0, **arguments)
    curves = {name: run.stop.history[name].tolist() for name in ("df", "df_lower", "df_upper")}
    return curves | {"σ̂/σ": run.reading["noise_std"] / noise}


def covariance_formula(
    network: TableNetwork,
    inputs: Tensor,
    clean: Tensor,
    noise: float,
    batch_size: int,
    epochs: int,
    draws: int,
) -> dict[str, Any]:
    """Efron's Σ cov(yᵢ, ŷᵢ)/σ² after each epoch, and the error against the clean signal over σ²."""
    errors = noise * torch.randn(draws, *clean.shape)
    copies, inputs = Copies(network, draws, _LR), inputs.expand(draws, -1, -1)
    curves = []
    for _ in range(epochs):
        copies.train_epoch(inputs, clean + errors, batch_size, torch.arange(len(clean)))
        fits = copies.predict(inputs)
        terms = (errors * (fits - fits.mean(dim=0))).sum(dim=(1, 2)) * draws / (draws - 1)
        curves.append([terms.mean(), terms.std() / math.sqrt(draws), (fits - clean).square().mean()])
    columns = (torch.tensor(curves).T / noise**2).tolist()
    return dict(zip(("df", "df_stderr", "clean_error"), columns, strict=True))


def _cell(jobs: pd.DataFrame) -> dict[str, Any]:
    """Everything is compared at the epoch whose true error is lowest on average."""
    formula, many = (jobs[jobs["job"] == job].iloc[0] for job in ("formula", "many probes"))
    draws, probes = (jobs[jobs["job"] == job] for job in ("draw", "probes"))
    best = int(np.argmin(formula["clean_error"]))
    df, truth = draws["df"].str[best], formula["df"][best]
    lower, upper = (np.array(probes[name].tolist()) for name in ("df_lower", "df_upper"))
    covered = (lower <= many["df"]) & (many["df"] <= upper)
    return {
        "formula": truth,
        "ratio": df.mean() / truth,
        "ratio_stderr": math.hypot(df.sem(), formula["df_stderr"][best] * df.mean() / truth) / truth,
        "clean_error": formula["clean_error"][best],
        "noise_ratios": draws["σ̂/σ"],
        "covered": pd.Series(100 * covered.mean(axis=1)),
        "covered_at_best": pd.Series(100 * covered[:, best]),
    }


def report(results: pd.DataFrame) -> list[str]:
    groups = results.groupby(["rows", "noise"])
    cells = pd.DataFrame([_cell(jobs) for _, jobs in groups], groups.size().index)
    table = {
        "df by formula": cells["formula"].round(1),
        "df/formula": cells.apply(lambda cell: f"{cell['ratio']:.3f} ± {cell['ratio_stderr']:.3f}", axis=1),
        "clean error/σ²": cells["clean_error"].round(2),
        "σ̂/σ": cells["noise_ratios"].map(mean_and_error),
        "readings covered, %": cells["covered"].map(lambda runs: mean_and_error(runs, 0)),
    }
    close = (cells["ratio"] - 1).abs() <= 0.05
    pooled = f"{cells['ratio'].mean():.3f} ± {math.hypot(*cells['ratio_stderr']) / len(cells):.3f}"
    fitted = cells.loc[cells["clean_error"] <= 1, "noise_ratios"]
    right = fitted.map(lambda ratios: abs(ratios.mean() - 1) <= 0.15)
    covered = pd.concat(list(cells["covered_at_best"]))
    return [
        markdown(pd.DataFrame(table)),
        verdict(f"df within 5% in {close.sum()} of {len(cells)} cells; mean ratio {pooled}", close.all()),
        verdict(
            f"σ̂ within 15% in {right.sum()} of {len(right)} cells with a clean error below σ²", right.all()
        ),
        verdict(
            f"the interval at the best epoch covers in {mean_and_error(covered, 1)}% of {len(covered)} runs",
            90 <= covered.mean() <= 99,
        ),
    ]
