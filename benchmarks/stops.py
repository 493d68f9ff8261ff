"""Every way of stopping, applied to one network on one split of a table."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging
from torch import Tensor

from benchmarks.folds import cross_validate
from benchmarks.losses import mean_and_variance
from benchmarks.tables import Split, TableNetwork
from benchmarks.tracking import track

NETWORKS = ((64, "relu", 0.001), (32, "tanh", 0.01), (128, "silu", 0.003), (64, "relu", 0.01))
# An average over about 100 steps. Lightning's default of 0.999 would span half of the longest run.
DECAY = 0.99
_NORMAL_90 = 1.6449


def make_cases(problems: Iterable[dict[str, str]], runs: int, quick: bool) -> list[dict[str, Any]]:
    """So many runs of each problem, with the networks in turn. Each run has its own split and weights."""
    listed = []
    for run, (number, problem) in itertools.product(range(1 if quick else runs), enumerate(problems)):
        width, activation, lr = NETWORKS[(run + number) % len(NETWORKS)]
        network = dict(width=width, activation=activation, lr=lr)
        listed.append(problem | network | dict(seed=len(listed), epochs=4 if quick else 200))
    return listed


def _network(split: Split, seed: int, loss: str, **setting: Any) -> TableNetwork:
    if loss == "classes":
        outputs = int(max(split.train_targets.max(), split.test_targets.max())) + 1
    else:
        outputs = 2 if loss == "Gaussian likelihood" else split.train_targets.shape[1]
    torch.manual_seed(seed)
    return TableNetwork(split.train_inputs.shape[1], outputs=outputs, loss=loss, **setting)


def run_alternatives(
    split: Split, seed: int, epochs: int, loss: str = "squared", **setting: Any
) -> dict[str, Any]:
    """What needs no torchsure: the epochs that the folds choose, and the test losses of their own networks.

    For bagging each fold's network is kept at its own best epoch, and their outputs are averaged.
    """
    network = _network(split, seed, loss, **setting)
    data = split.train_inputs, split.train_targets
    options = dict(lr=network.lr, epochs=epochs, seed=seed, loss=network.loss, groups=split.groups)
    curves, lowest, kept = [], torch.tensor(torch.inf), torch.tensor(torch.nan)
    for held_out, folds in cross_validate(network, *data, **options):
        curves.append(held_out)
        if (better := held_out < lowest).any():
            outputs = folds.predict(split.test_inputs.expand(len(held_out), -1, -1))
            lowest, kept = held_out.where(better, lowest), outputs.where(better[:, None, None], kept)
    validation = torch.stack(curves).nan_to_num(torch.inf)
    return {
        "5-fold epoch": int(validation.mean(dim=1).argmin()),
        "hold-out epoch": int(validation[:, 0].argmin()),
        "bagged loss": float(network.loss(kept.mean(dim=0), split.test_targets)),
        "hold-out loss": float(network.loss(kept[0], split.test_targets)),
    }


def run_torchsure(
    split: Split, seed: int, epochs: int, loss: str = "squared", averaged: bool = False, **setting: Any
) -> dict[str, Any]:
    """The default stop's choice, with its whole history and the test loss after every epoch.

    ``plain loss`` is of the weights as trained, which neither torchsure nor averaging changes. ``test loss``
    is of the weights that the user would get.
    """
    network = _network(split, seed, loss, **setting)
    averaging = [EMAWeightAveraging(decay=DECAY)] if averaged else []
    plain: list[float] = []
    outputs: list[Tensor] = []

    @torch.no_grad()
    def test_loss(module: TableNetwork) -> float:
        outputs.append(module(split.test_inputs))
        plain.append(float(module.loss(outputs[-1], split.test_targets)))
        if averaged:  # Lightning has no public name for the average during a run
            outputs[-1] = averaging[0]._average_model(split.test_inputs)
        return float(module.loss(outputs[-1], split.test_targets))

    arguments = {"groups": 2} if split.named else {}
    run = track(network, split.loader(), epochs, test_loss, callbacks=averaging, **arguments)
    result = {"chosen": run.chosen, "epochs run": run.epochs_run, "covered": np.nan}
    if loss not in ("Poisson", "classes"):
        misses = (split.test_targets - outputs[run.chosen][:, : split.test_targets.shape[1]]).abs().numpy()
        result["covered"] = 100 * float(np.mean(misses <= np.asarray(run.held_out.interval(0.9))))
    if loss == "Gaussian likelihood":
        for name, epoch in ("own, chosen", run.chosen), ("own, best", int(np.nanargmin(plain))):
            mean, variance = mean_and_variance(outputs[epoch])
            inside = (split.test_targets - mean).abs() <= _NORMAL_90 * variance.sqrt()
            result[name] = 100 * float(inside.float().mean())
    history = {name: column.tolist() for name, column in run.stop.history.items()}
    curves = {"test loss": run.errors, "plain loss": plain, "history": history}
    return result | {"values": split.train_targets.numel(), "reading": run.reading} | curves
