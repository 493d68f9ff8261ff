"""The networks and data that the speed benchmark times."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, StackDataset, TensorDataset

from benchmarks import pictures


class Regressor(L.LightningModule):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, x):
        return self.network(x)

    def training_step(self, batch, batch_idx):
        x, y = batch.values() if isinstance(batch, dict) else batch
        loss = nn.functional.mse_loss(self(x), y)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.001)


def mlp(inputs=10, width=64, depth=2, extra=lambda width: []) -> nn.Module:
    layers = []
    for size in [inputs] + [width] * (depth - 1):
        layers += [nn.Linear(size, width), *extra(width), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(width, 1))


def convolution() -> nn.Module:
    blocks = [nn.Conv1d(1, 16, 5), nn.ReLU(), nn.MaxPool1d(2), nn.Conv1d(16, 16, 5), nn.ReLU(), nn.Flatten()]
    return nn.Sequential(nn.Unflatten(1, (1, 64)), *blocks, nn.Linear(16 * 26, 1))


def attention() -> nn.Module:
    encoder = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    return nn.Sequential(nn.Unflatten(1, (10, 1)), nn.Linear(1, 16), encoder, nn.Flatten(), nn.Linear(160, 1))


def rows(count: int, columns: int = 10) -> tuple[torch.Tensor, torch.Tensor]:
    x = torch.randn(count, columns)
    return x, x[:, :1].sin() + x[:, 1:2] + 0.5 * torch.randn(count, 1)


def table(network=mlp, count=400, columns=10, batch_size=32, as_dict=False):
    def build():
        x, y = rows(count, columns)
        dataset = StackDataset(x=x, y=y) if as_dict else TensorDataset(x, y)
        return Regressor(network()), DataLoader(dataset, batch_size, shuffle=True)

    return build


def image_prior():
    module = pictures.ConvolutionalPrior()
    return module, module.loader(pictures.add_noise(pictures.load_picture("camera"), 0.1, seed=0))


@dataclass(frozen=True)
class Case:
    build: Callable[[], tuple[L.LightningModule, DataLoader]]
    epochs: int
    monitor: dict[str, Any] = field(default_factory=dict)
    target: float | None = None
    bare: bool = False


_LARGE = table(lambda: mlp(64, 768, 3), count=4096, columns=64, batch_size=256)

TARGETS = {
    "64×64 network, 400 rows": Case(table(), 100, {"num_probes": 8}, 1.5),
    "the same, bare Trainer": Case(table(), 100, {"num_probes": 8}, 1.5, bare=True),
    "768×768×768 network, 4,096 rows": Case(_LARGE, 30, {"num_probes": 1}, 2.5),
    "the same, read every tenth epoch": Case(_LARGE, 30, {"num_probes": 1, "every_n_epochs": 10}, 2.1),
    "Image prior, 128×128": Case(image_prior, 500, {"num_probes": 1, "predict_mode": "train"}, 2.3),
}
UNTUNED = {
    "Convolution": Case(table(convolution, columns=64), 30),
    "Attention": Case(table(attention), 30),
    "Batch norm and dropout": Case(
        table(lambda: mlp(extra=lambda n: [nn.BatchNorm1d(n), nn.Dropout(0.1)])), 50
    ),
    "Dict batches": Case(table(as_dict=True), 50),
    "2,000 inputs": Case(table(lambda: mlp(2000), columns=2000), 30),
    "64 probes": Case(table(), 30, {"num_probes": 64}),
    "100,000 rows": Case(table(count=100_000, batch_size=256), 2),
    "1,000,000 rows": Case(table(count=1_000_000, batch_size=1024), 1),
}
