"""Outputs in different units each get their own noise level."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.cases import Regressor, fit, loader, table
from torchsure import SUREMonitor


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((2,), 0), ((40,), 0), ((2, 10), 0), ((10, 2), 1)],
    ids=["table", "wide", "first", "last"],
)
@pytest.mark.parametrize("given", [True, False])
def test_the_penalty_weights_each_output_by_its_own_noise(shape, axis, given):
    """The loud outputs are fitted and the quiet ones all but frozen, so one pooled σ would halve the penalty."""
    x, _ = table(rows=2000, columns=20)
    levels = np.repeat([100.0, 0.01], shape[axis] // 2)
    sigma = torch.tensor(levels[np.indices(shape)[axis]], dtype=torch.float32)

    class HalfFrozen(Regressor):
        def forward(self, x):
            return self.network(x).view(-1, *shape) * torch.where(sigma > 1, 1, 1e-3).to(x)

    y = sigma * torch.randn(2000, *shape, generator=torch.Generator().manual_seed(1))
    size = sigma.numel()
    module = HalfFrozen(lambda: nn.Linear(20, size, bias=False), lambda p: torch.optim.SGD(p, lr=size / 3))
    monitor = SUREMonitor(levels.tolist() if given else None, num_probes=max(16, 256 // size), folds=0)
    fit(module, loader(x, y, batch_size=2000), monitor, epochs=10)
    reading, df = monitor.history.at(9), 20 * size / 2
    stderr = np.hypot(reading["df_stderr"] / df, 0 if given else np.sqrt(2 / (1980 * size / 2)))
    assert reading["risk"] - reading["train_mse"] == pytest.approx(
        2 * 100**2 * df / (2000 * size), rel=4 * stderr
    )
    assert 4 * stderr < 0.2
