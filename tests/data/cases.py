"""A linear model that notes the rows it meets, so that tr(S) can be worked out for any loader."""

import lightning as L
import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from tests.cases import assert_within_error, fit, table
from tests.oracles import sgd_smoother
from torchsure import SUREMonitor

X, Y = table(rows=100, columns=60)
LR = 0.15
PROBES = 32


class Linear(L.LightningModule):
    """Notes which rows it trains on. ``unpack`` gives the inputs and targets of a batch."""

    def __init__(self, unpack=lambda batch: batch[:2], outputs=1):
        super().__init__()
        self.unpack, self.outputs, self.met = unpack, outputs, []
        self.layer = nn.Linear(60, outputs, bias=False)
        nn.init.zeros_(self.layer.weight)

    def forward(self, x):
        return self.layer(x)

    def training_step(self, batch):
        x, y = self.unpack(batch)
        return F.mse_loss(self(x), y.reshape(len(x), -1)) * self.outputs

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.met.append(torch.cdist(self.unpack(batch)[0].cpu(), X).argmin(dim=1).numpy())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=LR)

    @property
    def leverages(self):
        return np.diag(sgd_smoother(X, self.met, LR))


def check(module, batches, vectorize, rows=range(100), options=None, **arguments):
    monitor = SUREMonitor(num_probes=PROBES, vectorize=vectorize, **arguments)
    fit(module, batches, monitor, **options or {})
    assert_within_error(monitor.history, module.outputs * module.leverages[rows].sum())
    assert len(monitor.leverages.values) == len(rows)
    assert monitor.path == ("vectorized" if vectorize else "general"), monitor.path_reason
    return monitor
