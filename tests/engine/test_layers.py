"""Every kind of layer gives the df that refitting gives."""

from functools import partial

import pytest
import torch
from torch import nn

from tests.cases import Regressor, fit, loader, mlp, momentum, table, with_step
from tests.oracles import assert_df_matches_refit, assert_same_curves
from torchsure import SUREEarlyStopping, SUREMonitor


class Sequence(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.embed, self.layer, self.head = nn.Linear(1, 8), layer(), nn.Linear(8, 1)

    def forward(self, x):
        hidden = self.layer(self.embed(x[..., None]))
        return self.head((hidden[0] if isinstance(hidden, tuple) else hidden).mean(dim=1))


class Embedded(nn.Module):
    def __init__(self, sparse=False):
        super().__init__()
        self.embedding, self.head = nn.Embedding(8, 4, sparse=sparse), nn.Linear(4, 1)

    def forward(self, x):
        return self.head(self.embedding((2 * x[:, 1]).clamp(-4, 3).long() + 4))


def tied():
    network = mlp(nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16))
    network[4].weight = network[2].weight
    return network


def frozen():
    network = mlp()
    network[0].requires_grad_(False)
    return network


def unused():
    network = Embedded()
    network.spare = nn.Linear(3, 3)
    return network


def convolution():
    layers = (nn.Conv1d(1, 4, 3), nn.ReLU(), nn.MaxPool1d(2), nn.Flatten(), nn.Linear(8, 1))
    return nn.Sequential(nn.Unflatten(1, (1, 6)), *layers)


def normed(norm):
    return nn.Sequential(norm(nn.Linear(6, 16)), nn.Tanh(), nn.Linear(16, 1))


def attention(dropout):
    return Sequence(lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout, batch_first=True))


# Each network, and whether it can be stacked.
NETWORKS = {
    "plain": (mlp, True),
    "dropout": (lambda: mlp(nn.Dropout(0.3)), None),
    "batch norm": (lambda: mlp(nn.BatchNorm1d(16)), True),
    "convolution": (convolution, True),
    "lstm": (lambda: Sequence(lambda: nn.LSTM(8, 8, batch_first=True)), False),
    "gru": (lambda: Sequence(lambda: nn.GRU(8, 8, batch_first=True)), False),
    "attention": (lambda: attention(0.0), None),
    "attention with dropout": (lambda: attention(0.2), None),
    "embedding": (Embedded, True),
    "tied": (tied, True),
    "frozen": (frozen, True),
    "unused": (unused, True),
    "lazy": (
        lambda: nn.Sequential(nn.LazyLinear(16), nn.LazyBatchNorm1d(), nn.Tanh(), nn.LazyLinear(1)),
        True,
    ),
    "old weight_norm": (lambda: normed(nn.utils.weight_norm), None),
    "weight_norm": (lambda: normed(nn.utils.parametrizations.weight_norm), None),
    "spectral_norm": (lambda: normed(nn.utils.parametrizations.spectral_norm), None),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_network(name, vectorize):
    network, stacks = NETWORKS[name]
    assert_df_matches_refit(lambda: Regressor(network, momentum), vectorize, stacks=stacks)


def test_sparse_gradients():
    make = partial(Regressor, lambda: Embedded(sparse=True), lambda p: torch.optim.SGD(p, lr=0.2))
    assert assert_df_matches_refit(make, True, stacks=False).path_reason


class OwnGenerator(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, x):
        return x + 0.1 * self.training * torch.randn(x.shape, generator=self.generator).to(x)


class OwnTrain(nn.Module):
    scale = 1.0

    def train(self, mode=True):
        self.scale = 1.0 if mode else 0.5
        return super().train(mode)

    def forward(self, x):
        return self.scale * x


class GrowingBuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("means", torch.zeros(0))

    def forward(self, x):
        if self.training:
            self.means = torch.cat([self.means, x.detach().mean()[None]])
        return x


@pytest.mark.parametrize("layer", [OwnGenerator, OwnTrain, GrowingBuffer])
def test_layers_with_state_of_their_own(layer):
    assert_df_matches_refit(lambda: Regressor(lambda: mlp(layer())), True)


def test_dropout_that_stays_on_is_read_with_one_mask():
    monitor = SUREMonitor(0.5, predict_mode="train")
    fit(Regressor(lambda: mlp(nn.Dropout(0.5)), lambda p: torch.optim.SGD(p, lr=0)), loader(), monitor)
    assert monitor.history["df"].tolist() == [0, 0]
    assert monitor.history["train_mse"][0] == monitor.history["train_mse"][1]


def test_a_module_that_takes_only_its_own_batch_size():
    fixed = with_step(None, forward=lambda self, x: self.network(x.view(16, 6))[:, 0])
    monitor, reference = SUREMonitor(), SUREMonitor()
    fit(fixed(), loader(*table(rows=56), drop_last=True), monitor)
    fit(Regressor(), loader(*table(rows=56), drop_last=True), reference)
    assert_same_curves(monitor.history, reference.history)


def test_sparse_buffer():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("neighbours", (torch.eye(6) + torch.eye(6).roll(1, 0)).to_sparse())
            self.layers = mlp()

        def forward(self, x):
            return self.layers((self.neighbours @ x.T).T)

    assert_df_matches_refit(lambda: Regressor(Mixed), True)
    stop = SUREEarlyStopping()
    fit(Regressor(Mixed), loader(), stop)
    assert stop.best_epoch == 1


def test_adam_with_a_bias_that_batch_norm_cancels(vectorize):
    # That bias's gradient is pure rounding, which Adam turns into full steps that no check may trip on.
    rel = 0.3 if vectorize else 0.1  # stacked twins round differently from a refit
    monitor = assert_df_matches_refit(lambda: Regressor(lambda: mlp(nn.BatchNorm1d(16))), vectorize, rel=rel)
    assert monitor.path == ("vectorized" if vectorize else "general")


def test_batch_norm_read_in_train_mode(vectorize):
    make = partial(Regressor, lambda: mlp(nn.BatchNorm1d(16)), momentum)
    one_batch = partial(loader, batch_size=48, shuffle=False)
    assert_df_matches_refit(
        make, vectorize, batches=one_batch, stacks=True, monitor={"predict_mode": "train"}, epochs=6
    )
