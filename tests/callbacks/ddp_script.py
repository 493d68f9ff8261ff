"""Fits a few models on one or two CPU processes, and writes down what each process then knows."""

import json
import os
import sys
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.callbacks import chosen_script
from tests.cases import Hook, Regressor, are_perturbed, fit, loader, mlp, same_weights, table, with_step
from tests.oracles import own_warnings
from torchsure import SUREEarlyStopping, SUREMonitor

ROWS = 45


def momentum(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.8)


def normed():
    return mlp(nn.BatchNorm1d(16), nn.Dropout(0.1))


CASES = {
    "vectorized": ({"vectorize": True, "folds": 0}, {"gradient_clip_val": 1.0}, mlp),
    "general": ({"vectorize": False, "folds": 0}, {"accumulate_grad_batches": 2}, mlp),
    "batch norm": ({}, {}, normed),
    "groups, vectorized": ({"vectorize": True, "groups": 2, "folds": 3}, {}, mlp),
    "groups, general": ({"vectorize": False, "groups": 2, "folds": 3}, {}, mlp),
}


def run(case, strategy):
    arguments, options, network = CASES[case]
    # A group is two neighbours, one on each rank, so that each rank's batch loses the same share to a fold.
    count = ROWS + ("groups" in arguments)
    x, y = table(rows=count, noise=1.0)
    rows = TensorDataset(x, y, torch.arange(count) // 2) if "groups" in arguments else TensorDataset(x, y)
    if strategy == "auto":
        # What two ranks see together: DDP fills the last batch with the first row.
        order = [*range(count), 0][: ROWS + 1]
        batches = DataLoader(rows, batch_sampler=[order[start : start + 16] for start in range(0, ROWS, 16)])
    else:
        sampler = torch.utils.data.DistributedSampler(rows, 2, 0, shuffle=False)
        batches = DataLoader(rows, 8, sampler=sampler)
    stop, module = (
        SUREEarlyStopping(patience=2, num_probes=2, verbose=False, **arguments),
        Ranked(network, momentum),
    )
    devices = 1 if strategy == "auto" else 2
    fit(module, batches, stop, strategy=strategy, devices=devices, accelerator="cpu", epochs=40, **options)
    assert stop.state_dict()
    return {
        "history": stop.history.table.tolist(),
        "epochs": [stop.best_epoch, stop.stopped_epoch],
        "path": stop.path,
        "leverages": stop.leverages.values.tolist(),
        "held_out": [] if stop.held_out is None else stop.held_out.predictions.ravel().tolist(),
        "train_mse": (module.eval()(x) - y).square().mean().item(),
    }


def shuffled_and_resumed():
    """Lightning's own shuffling sampler, on a linear model that converges to its 21 coefficients."""
    batches, options = loader(*table(rows=101, columns=20), batch_size=26), {"strategy": "ddp", "devices": 2}

    def train(epochs, **more):
        monitor = SUREMonitor(num_probes=64, folds=0, verbose=False)
        module = Regressor(lambda: nn.Linear(20, 1), partial(torch.optim.SGD, lr=0.15))
        return monitor, fit(module, batches, monitor, accelerator="cpu", epochs=epochs, **options, **more)

    train(10)[1].save_checkpoint("half.ckpt")
    straight, resumed = train(20)[0], train(20, ckpt_path="half.ckpt")[0]
    history = {name: values.tolist() for name, values in resumed.history.items()}
    return {
        "history": history,
        "same": resumed.history == straight.history,
        "rows": len(resumed.leverages.index),
    }


def trouble_on_one_rank(where, vectorize):
    """From the third epoch on, something that the twins cannot follow happens on the second rank alone."""

    def is_due(module):
        return module.global_rank == 1 and module.current_epoch >= 2

    def step(self, x, y):
        assert not (where == "in a twin's step" and is_due(self) and are_perturbed(y, table()[1]))
        return nn.functional.mse_loss(self(x), y)

    def shrink(trainer, module):
        if is_due(module):
            module.network[0].weight.data.mul_(0.9)

    def train(*callbacks):
        module, hooks = with_step(step)(), Hook(**{where: shrink} if where.startswith("on_") else {})
        fit(
            module,
            loader(batch_size=12),
            hooks,
            *callbacks,
            strategy="ddp",
            devices=2,
            accelerator="cpu",
            epochs=4,
        )
        return module

    stop = SUREEarlyStopping(num_probes=1, folds=2, vectorize=vectorize, verbose=False)
    with own_warnings() as warned:
        watched = train(stop)
    known = np.isfinite(stop.history["df"]).tolist()
    return {
        "warned": warned,
        "known": known,
        "best": stop.best_epoch,
        "plain": same_weights(watched, train()),
    }


TROUBLES = {"on_train_epoch_start": True, "on_train_batch_end": True, "in a twin's step": False}


def outcome(case, strategy):
    if case == "chosen file":  # the second run has nothing left to do
        return [chosen_script.run(strategy), chosen_script.run(strategy, "run/last.ckpt")]
    if case in TROUBLES:
        return trouble_on_one_rank(case, TROUBLES[case])
    return run(case, strategy) if case in CASES else shuffled_and_resumed()


class Ranked(Regressor):
    def on_train_start(self):
        self.trainer.train_dataloader.sampler.rank = self.global_rank


if __name__ == "__main__":
    strategy, *cases = sys.argv[1:]
    results = {case: outcome(case, strategy) for case in cases}
    with open(f"rank{os.environ.get('LOCAL_RANK', 0)}.json", "w") as file:
        json.dump(results, file)
