"""Modules, steps and mid-run changes drawn at random give the df that refitting gives, on both paths."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F

from tests.cases import ACCELERATOR, Regressor, loader
from tests.oracles import refit

EPOCHS = 4
LAYERS = {
    "linear": lambda: nn.Linear(12, 12),
    "frozen": lambda: nn.Linear(12, 12).requires_grad_(False),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(12, 12)),
    "batch norm": lambda: nn.BatchNorm1d(12),
    "layer norm": lambda: nn.LayerNorm(12),
    "dropout": lambda: nn.Dropout(0.2),
    "gelu": nn.GELU,
}
OPTIMIZERS = {
    "sgd": partial(optim.SGD, lr=0.06, momentum=0.5),
    # A large eps keeps Adam from turning the rounding of a cancelled gradient into full steps.
    "adam": partial(optim.Adam, lr=0.03, eps=1e-3),
    "adamw": partial(optim.AdamW, lr=0.03, eps=1e-3, weight_decay=0.1),
}
INPUTS = {
    "as they are": lambda self, x: x,
    "torch jitter": lambda self, x: x + self.settings["jitter"] * torch.randn_like(x),
    "python jitter": lambda self, x: x + self.settings["jitter"] * random.gauss(0, 1),
    "own generator": lambda self, x: x + self.settings["jitter"] * self.rng.normal(),
}
OPTIONS = [{}, {}, {"gradient_clip_val": 0.5}, {"accumulate_grad_batches": 2}]
CHANGES = {
    "penalty": lambda self: self.weights.__setitem__(1, 0.05),
    "jitter": lambda self: self.settings.update(jitter=0.4),
    "criterion": lambda self: setattr(self, "criterion", partial(F.huber_loss, delta=0.5)),
    "rate": lambda self: self.trainer.optimizers[0].param_groups[0].update(lr=0.005),
    "dropout": lambda self: setattr(self.network[-2], "p", 0.3),
    "freeze": lambda self: self.network[0].requires_grad_(False),
    "thaw": lambda self: self.network.requires_grad_(True),
    "shrink": lambda self: self.network[-1].weight.data.mul_(0.5),
    "anchor": lambda self: setattr(self, "anchor", self.network[0].weight.detach().clone()),
    "layer hook": lambda self: self.network[1].register_forward_hook(
        lambda layer, inputs, output: output / 2
    ),
}


class Drawn(Regressor):
    def __init__(self, layers, optimizer, inputs, changes):
        def network():
            middle = [LAYERS[name]() for name in layers]
            return nn.Sequential(nn.Linear(6, 12), nn.Tanh(), *middle, nn.Dropout(0), nn.Linear(12, 1))

        super().__init__(network, OPTIMIZERS[optimizer])
        random.seed(0)
        self.inputs, self.changes, self.rng = inputs, changes, np.random.default_rng(0)
        self.weights, self.settings, self.criterion, self.anchor = [1.0, 0.01], {"jitter": 0.1}, F.mse_loss, 0

    def on_train_epoch_start(self):
        for name, epoch in self.changes.items():
            if epoch == self.current_epoch:
                CHANGES[name](self)

    def training_step(self, batch, batch_idx):
        error = self.criterion(self(INPUTS[self.inputs](self, batch[0])), batch[1])
        return (
            self.weights[0] * error + self.weights[1] * (self.network[0].weight - self.anchor).square().sum()
        )


@pytest.mark.parametrize("seed", range(12))
def test_a_drawn_setup(seed, vectorize):
    draw = random.Random(seed)
    setup = {
        "layers": draw.sample(list(LAYERS), draw.randint(0, 3)),
        "optimizer": draw.choice(list(OPTIMIZERS)),
        "inputs": draw.choice(list(INPUTS)),
        "changes": {name: draw.randrange(1, EPOCHS) for name in draw.sample(list(CHANGES), 3)},
    }
    batches, options = partial(loader, batch_size=draw.choice([8, 10, 12])), draw.choice(OPTIONS)
    print(setup, batches.keywords, options)  # shown if the test fails
    monitor, df, train_mse = refit(
        partial(Drawn, **setup), vectorize, batches=batches, epochs=EPOCHS, **options
    )
    # One probe can put df near zero, where only an absolute tolerance means anything.
    rel = 5e-3 if ACCELERATOR == "cpu" else 0.03
    assert monitor.history["df"][-1] == pytest.approx(df, rel=rel, abs=rel)
    assert monitor.history["train_mse"][-1] == pytest.approx(train_mse, rel=rel)
