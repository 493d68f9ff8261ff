"""Fits a few models on one or two CPU processes, and writes down what each process then knows."""

import json
import os
import sys
from functools import partial

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.cases import Regressor, fit, loader, mlp, table
from torchsure import SUREEarlyStopping, SUREMonitor

ROWS = 45


def momentum(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.8)


def normed():
    return mlp(nn.BatchNorm1d(16), nn.Dropout(0.1))


CASES = {
    "vectorized": ({"vectorize": True}, {"gradient_clip_val": 1.0}, mlp),
    "general": ({"vectorize": False}, {"accumulate_grad_batches": 2}, mlp),
    "batch norm": ({}, {}, normed),
}


def run(case, strategy):
    arguments, options, network = CASES[case]
    rows = TensorDataset(*table(rows=ROWS, noise=1.0))
    if strategy == "auto":
        # What two ranks see together: DDP fills the last batch with the first row.
        order = [*range(ROWS), 0]
        batches = DataLoader(rows, batch_sampler=[order[start : start + 16] for start in range(0, ROWS, 16)])
    else:
        sampler = torch.utils.data.DistributedSampler(rows, 2, 0, shuffle=False)
        batches = DataLoader(rows, 8, sampler=sampler)
    stop, module = (
        SUREEarlyStopping(patience=3, num_probes=4, verbose=False, **arguments),
        Ranked(network, momentum),
    )
    devices = 1 if strategy == "auto" else 2
    fit(module, batches, stop, strategy=strategy, devices=devices, accelerator="cpu", epochs=40, **options)
    assert stop.state_dict()
    x, y = rows.tensors
    return {
        "history": stop.history.table.tolist(),
        "epochs": [stop.best_epoch, stop.stopped_epoch],
        "path": stop.path,
        "leverages": stop.leverages.values.tolist(),
        "train_mse": (module.eval()(x) - y).square().mean().item(),
    }


def shuffled_and_resumed():
    """Lightning's own shuffling sampler, on a linear model that converges to its 21 coefficients."""
    batches, options = loader(*table(rows=101, columns=20), batch_size=26), {"strategy": "ddp", "devices": 2}

    def train(epochs, **more):
        monitor = SUREMonitor(num_probes=64, verbose=False)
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


class Ranked(Regressor):
    def on_train_start(self):
        self.trainer.train_dataloader.sampler.rank = self.global_rank


if __name__ == "__main__":
    strategy, *cases = sys.argv[1:]
    results = {case: run(case, strategy) if case in CASES else shuffled_and_resumed() for case in cases}
    with open(f"rank{os.environ.get('LOCAL_RANK', 0)}.json", "w") as file:
        json.dump(results, file)
