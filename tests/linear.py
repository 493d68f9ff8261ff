"""A linear model under full-batch gradient descent, whose df and training error are known exactly."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.cases import assert_within_error, fit, loader, table, with_step
from tests.oracles import sgd_smoother
from torchsure import SUREMonitor

X, Y = table(rows=100, columns=60)
LR, STEPS = 0.15, 4


def zero_layer(outputs=1):
    layer = nn.Linear(60, outputs, bias=False)
    nn.init.zeros_(layer.weight)
    return layer


def line(step=None, outputs=1, lr=LR, **methods):
    """The model, with another ``training_step(self, *batch)`` if given. Each output learns at ``lr``."""
    return with_step(step, **methods)(lambda: zero_layer(outputs), lambda p: torch.optim.SGD(p, lr * outputs))


def whole(*tensors, **options):
    """A loader of one batch."""
    return loader(*(tensors or (X, Y)), batch_size=100, shuffle=False, **options)


def smoother(x=X, steps=STEPS, lr=LR):
    return sgd_smoother(x, [np.arange(len(x))] * steps, lr)


def assert_reads_the_line(module, batches, x=X, y=Y, rel=1e-3, **arguments):
    """The monitor shows tr(S) and the error of Sy, for the inputs and targets that count."""
    exact, y = smoother(x), y.double().numpy().reshape(len(x), -1)
    monitor = SUREMonitor(**{"num_probes": 32} | arguments)
    fit(module, batches, monitor, epochs=STEPS)
    assert_within_error(monitor.history, y.shape[1] * np.trace(exact))
    assert monitor.history["train_mse"][-1] == pytest.approx(np.mean((exact @ y - y) ** 2), rel=rel)
    return monitor
