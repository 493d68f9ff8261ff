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


def image_prior(size=64):
    def build():
        module = pictures.ConvolutionalPrior(width=32)
        return module, module.loader(pictures.add_noise(pictures.load_picture("camera", size), 0.1, seed=0))

    return build


def frozen_backbone() -> nn.Module:
    """Ten million frozen weights, 41 MB, under a small head."""
    backbone = mlp(64, 1840, 4)[:-1].requires_grad_(False)
    return nn.Sequential(backbone, nn.Linear(1840, 1))


def frozen_convolutions() -> nn.Module:
    blocks = [nn.Unflatten(1, (1, 32, 32))]
    for inputs, outputs in ((1, 32), (32, 64), (64, 128)):
        blocks += [nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(nn.Sequential(*blocks, nn.Flatten()).requires_grad_(False), nn.Linear(2048, 1))


class LowRank(nn.Module):
    def __init__(self, frozen: nn.Linear, rank: int = 4) -> None:
        super().__init__()
        self.frozen, self.down = frozen, nn.Linear(frozen.in_features, rank, bias=False)
        self.up = nn.Linear(rank, frozen.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.frozen(x) + self.up(self.down(x))


class AdaptedTransformer(nn.Module):
    """MiniLM with adapters on its queries and values."""

    def __init__(self) -> None:
        from transformers import AutoModel

        super().__init__()
        self.encoder = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").requires_grad_(
            False
        )
        for layer in self.encoder.encoder.layer:
            own = layer.attention.self
            own.query, own.value = LowRank(own.query), LowRank(own.value)
        self.head = nn.Linear(self.encoder.config.hidden_size, 1)
        self.train()

    def forward(self, tokens):
        return self.head(self.encoder(tokens).last_hidden_state.mean(dim=1))


def sentences():
    tokens = torch.randint(2000, 2200, (128, 16))
    scores = (tokens % 7).float().mean(dim=1, keepdim=True) + 0.3 * torch.randn(128, 1)
    return Regressor(AdaptedTransformer()), DataLoader(TensorDataset(tokens, scores), 16, shuffle=True)


class GraphNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.update, self.head = nn.Linear(10, 64), nn.Linear(64, 64), nn.Linear(64, 1)

    def forward(self, graphs):
        nodes, (sources, sinks) = self.embed(graphs["nodes"]).relu(), graphs["edges"]
        nodes = self.update(nodes.index_add(0, sinks, nodes[sources])).relu()
        totals = nodes.new_zeros(int(graphs["graph"].max()) + 1, 64).index_add(0, graphs["graph"], nodes)
        return self.head(totals)


def rings():
    """Graphs of 5 to 24 nodes, joined into one for each batch."""

    def collate(samples):
        sizes = torch.tensor([len(nodes) for nodes, _ in samples])
        parts = torch.arange(int(sizes.sum())).split(sizes.tolist())
        edges = torch.cat([torch.stack([part, part.roll(1)]) for part in parts], dim=1)
        graph = torch.arange(len(samples)).repeat_interleave(sizes)
        nodes, targets = zip(*samples, strict=True)
        return {"nodes": torch.cat(nodes), "edges": edges, "graph": graph}, torch.stack(targets)

    graphs = [torch.randn(int(size), 10) for size in torch.randint(5, 25, (400,))]
    samples = [(nodes, nodes[:, :1].sum(dim=0) + torch.randn(1)) for nodes in graphs]
    return Regressor(GraphNetwork()), DataLoader(samples, 32, shuffle=True, collate_fn=collate)


class Validated(Regressor):
    def validation_step(self, batch, batch_idx):
        self.log("error", nn.functional.mse_loss(self(batch[0]), batch[1]))


def with_validation():
    return Validated(mlp()), table()()[1], table(count=100, batch_size=100)()[1]


@dataclass(frozen=True)
class Case:
    build: Callable[[], tuple[Any, ...]]
    epochs: int
    monitor: dict[str, Any] = field(default_factory=dict)
    target: float | None = None
    bare: bool = False


_LARGE = table(lambda: mlp(64, 768, 3), count=4096, columns=64, batch_size=256)
_IN_TRAIN_MODE = {"predict_mode": "train"}
FROZEN = table(frozen_backbone, columns=64)

TARGETS = {
    "Small table: 64×64 network, 400 rows": Case(table(), 100, target=1.5),
    "Image prior, 64×64": Case(image_prior(), 300, _IN_TRAIN_MODE, 3.2),
    "Compute-bound: 768×768×768 network, 4,096 rows": Case(_LARGE, 5, target=2.3),
    "A head on a frozen 41 MB backbone": Case(FROZEN, 10, target=3),
    "Low-rank adapters in MiniLM, 128 sentences": Case(sentences, 4, target=5),
}
UNTUNED = {
    "Small table, bare Trainer": Case(table(), 50, bare=True),
    "Graph batches": Case(rings, 15),
    "Convolution": Case(table(convolution, columns=64), 20),
    "Attention": Case(table(attention), 20),
    "Batch norm and dropout": Case(
        table(lambda: mlp(extra=lambda n: [nn.BatchNorm1d(n), nn.Dropout(0.1)])), 30
    ),
    "2,000 inputs": Case(table(lambda: mlp(2000), columns=2000), 20),
    "With a validation loader": Case(with_validation, 30),
    "A head on frozen convolutions with batch norm": Case(table(frozen_convolutions, columns=1024), 10),
    "Image prior, 128×128": Case(image_prior(128), 60, _IN_TRAIN_MODE),
    "100,000 rows": Case(table(count=100_000, batch_size=256), 2),
    "1,000,000 rows": Case(table(count=1_000_000, batch_size=1024), 1),
}
