"""lightning-uq-box: a plain regression, and one that turns from squared error to a Gaussian likelihood."""

import sys
from functools import partial
from unittest.mock import MagicMock

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.libraries.case import EPOCHS, QUIET, Case, table

# The library imports all of its methods at once. These packages serve only its Laplace and picture
# methods, and PyPI's torchvision does not load beside a CPU build of torch, so placeholders stand in.
UNUSED = ["laplace", "torchvision", "torchvision.utils", "torchseg", "torchseg.base", "torchseg.base.modules"]
sys.modules.update({name: MagicMock() for name in UNUSED})
try:
    from lightning_uq_box.models import MLP
    from lightning_uq_box.uq_methods import DeterministicRegression, MVERegression
finally:
    for name in UNUSED:
        del sys.modules[name]

X, Y = table()
ADAM = partial(torch.optim.Adam, lr=0.01)


def network(outputs):
    return MLP(n_inputs=X.shape[1], n_hidden=[32, 32], n_outputs=outputs, activation_fn=nn.Tanh())


def deterministic():
    return DeterministicRegression(network(1), nn.MSELoss(), optimizer=ADAM)


def mean_and_variance():
    return MVERegression(network(2), burnin_epochs=EPOCHS // 3, optimizer=ADAM)


def fit(targets, callbacks, make):
    L.seed_everything(0)
    x, model = torch.tensor(X), make()
    rows = [{"input": row, "target": y} for row, y in zip(x, torch.tensor(targets), strict=True)]
    L.Trainer(max_epochs=EPOCHS, callbacks=callbacks, **QUIET).fit(model, DataLoader(rows, 32, shuffle=True))
    return model.eval().predict_step(x)["pred"].numpy()


CASES = [
    Case("deterministic", Y, partial(fit, make=deterministic)),
    Case("mean and variance", Y, partial(fit, make=mean_and_variance)),
]
