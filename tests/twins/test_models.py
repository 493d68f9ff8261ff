"""Every kind of layer and step gives the df that refitting gives."""

from functools import partial

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F

from tests.cases import ACCELERATOR, Hook, Regressor, fit, loader, mlp, table, with_step
from tests.oracles import assert_df_matches_refit
from torchsure import SUREEarlyStopping, SUREMonitor
from torchsure.twins.packing import unbundle, unpack
from torchsure.twins.tuning import tune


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


def momentum(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.8)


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
    monitor = assert_df_matches_refit(lambda: Regressor(network, momentum), vectorize)
    if stacks is not None:
        assert monitor.path == ("vectorized" if stacks and vectorize else "general"), monitor.path_reason


def test_sparse_gradients():
    make = partial(Regressor, lambda: Embedded(sparse=True), lambda p: torch.optim.SGD(p, lr=0.2))
    assert "sparse" in assert_df_matches_refit(make, True).path_reason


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


@pytest.mark.parametrize(
    ("layer", "reason"),
    [(OwnGenerator, "generator of its own"), (OwnTrain, "model's own gradient"), (GrowingBuffer, "buffer")],
)
def test_layers_with_state_of_their_own(layer, reason):
    assert reason in assert_df_matches_refit(lambda: Regressor(lambda: mlp(layer())), True).path_reason


def test_a_step_that_changes_every_time_leaves_the_stack():
    module = with_step(lambda self, x, y: F.mse_loss(self(x), y) * (1 + self.global_step % 2))
    assert "changes too often" in assert_df_matches_refit(module, True, epochs=10).path_reason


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
    assert monitor.history.table == pytest.approx(reference.history.table, rel=1e-4)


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
    monitor = assert_df_matches_refit(lambda: Regressor(lambda: mlp(nn.BatchNorm1d(16))), vectorize, rel=0.3)
    assert monitor.path == ("vectorized" if vectorize else "general")


def test_batch_norm_read_in_train_mode(vectorize):
    make = partial(Regressor, lambda: mlp(nn.BatchNorm1d(16)), momentum)
    one_batch = partial(loader, batch_size=48, shuffle=False)
    assert_df_matches_refit(make, vectorize, batches=one_batch, monitor={"predict_mode": "train"}, epochs=6)


def penalised(loss):
    return lambda self, x, y: loss(self(x), y) + 0.01 * sum(p.abs().sum() for p in self.parameters())


def keeps_loss(self, x, y):
    self.last_loss = F.mse_loss(self(x), y)
    self.total = getattr(self, "total", 0.0) + self.last_loss.item()
    self.log_dict({"total": self.total})
    return {"loss": self.last_loss, "extra": y}


def branches(self, x, y):
    loss = F.mse_loss(self(x), y)
    return loss if loss > 0.6 else 0.3 * loss


def branches_on_item(self, x, y):
    loss = F.mse_loss(self(x), y)
    return loss if 2 * loss.item() > 1.2 else 0.3 * loss


def normalised_by_running_loss(self, x, y):
    loss = F.mse_loss(self(x), y)
    scale, self.running = getattr(self, "running", 1.0), 0.5 * getattr(self, "running", 1.0) + loss.detach()
    return loss / scale


def logs_with_numpy(self, x, y):
    self.log("mean", float(y.cpu().numpy().mean()))
    return F.mse_loss(self(x), y)


def changes_batch_in_place(self, x, y):
    loss = F.mse_loss(self(x.clone()), y.clone())
    x.zero_()
    y.zero_()
    return loss


STEPS = {
    "huber with a penalty": (penalised(F.huber_loss), True),
    "l1 with a penalty": (penalised(F.l1_loss), True),
    "item and a kept loss": (keeps_loss, True),
    "weight that depends on the epoch": (
        lambda self, x, y: F.mse_loss(self(x), y) / (1 + self.current_epoch),
        True,
    ),
    "jittered inputs": (lambda self, x, y: F.mse_loss(self(x + 0.05 * torch.randn_like(x)), y), True),
    "skips some batches": (
        lambda self, x, y: None if self.global_step == 4 else F.mse_loss(self(x), y),
        None,
    ),
    "changes its batch": (changes_batch_in_place, True),
    "branches": (branches, False),
    "branches on item": (branches_on_item, False),
    "state in an attribute": (normalised_by_running_loss, False),
    "numpy": (logs_with_numpy, False),
}


@pytest.mark.parametrize("name", STEPS)
def test_step(name, vectorize):
    step, stacks = STEPS[name]
    monitor = assert_df_matches_refit(lambda: with_step(step)(optimizer=momentum), vectorize)
    if stacks is not None:
        assert monitor.path == ("vectorized" if stacks and vectorize else "general"), monitor.path_reason


@pytest.mark.parametrize(
    "others", [[], [Hook(on_train_batch_end=lambda *_: None)]], ids=["waiting", "at once"]
)
def test_a_step_that_starts_to_draw_from_numpy_late(others):
    """The stacked path saves only torch's streams, so for a few steps twins draw their own: noise, not bias."""

    def step(self, x, y):
        return F.mse_loss(self(x), y) * (np.random.rand() if self.global_step >= 5 else 1)  # noqa: NPY002

    stacked, general = SUREMonitor(0.5, 32, vectorize=True), SUREMonitor(0.5, 32, vectorize=False)
    for monitor in (stacked, general):
        np.random.seed(0)  # noqa: NPY002
        fit(with_step(step)(optimizer=momentum), loader(), monitor, *others, epochs=5)
    assert stacked.path == "general"
    assert stacked.history["df"][-1] == pytest.approx(
        general.history["df"][-1], abs=stacked.history["df_stderr"][-1]
    )


class Picture(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(1, 4, 3, padding=1), middle, nn.Tanh(), nn.Conv2d(4, 2, 3, padding=1)
        )
        self.head = nn.Linear(12, 1)

    def forward(self, x):
        return self.head(self.layers(x.view(-1, 1, 2, 3)).flatten(1))


class NoiseInMemoryOrder(nn.Module):
    def forward(self, x):
        noise = torch.randn(x.numel()).as_strided(x.shape, x.stride())
        return x + 0.3 * self.training * noise


class Viewing(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1).view(x.shape)


@pytest.mark.skipif(ACCELERATOR != "cpu", reason="large twins are tuned only on a CPU")
@pytest.mark.parametrize(
    ("network", "tuning"),
    [
        (mlp, "fused"),
        (lambda: Picture(nn.BatchNorm2d(4, affine=False, momentum=1.0)), "channels last"),
        (lambda: Picture(NoiseInMemoryOrder()), None),
        (lambda: Picture(Viewing()), None),
    ],
)
def test_large_twins_take_a_faster_form_only_where_it_is_the_same_step(network, tuning, monkeypatch):
    monkeypatch.setattr("torchsure.twins.choosing.stacking_pays", lambda *_: False)
    used = set()
    monkeypatch.setattr("torchsure.twins.lockstep.tune", lambda twin, how: used.add(how) or tune(twin, how))
    optimizer = momentum if tuning == "channels last" else None
    assert_df_matches_refit(lambda: Regressor(network, optimizer), None)
    assert used == {tuning} - {None}


class WithMetrics(Regressor):
    def __init__(self):
        super().__init__()
        self.r2, self.rank = torchmetrics.R2Score(), torchmetrics.SpearmanCorrCoef()
        self.outputs = []

    def training_step(self, batch, batch_idx):
        prediction = self(batch[0])
        self.r2(prediction, batch[1])
        self.rank.update(prediction, batch[1])
        self.log("r2", self.r2, on_epoch=True)
        self.log("rank", self.rank, on_step=False, on_epoch=True)
        self.outputs.append(prediction.detach())
        print("step")
        return F.mse_loss(prediction, batch[1])

    def on_train_epoch_end(self):
        with open("epochs.txt", "a") as file:
            file.write(f"{len(torch.cat(self.outputs))}\n")
        self.outputs.clear()


def test_metrics_and_gathered_outputs(vectorize):
    monitor = assert_df_matches_refit(WithMetrics, vectorize)
    assert monitor.path == ("vectorized" if vectorize else "general"), monitor.path_reason


def test_twins_neither_print_nor_repeat_hooks_nor_hoard(vectorize, capsys, tmp_path):
    monitor, held = SUREMonitor(num_probes=2, vectorize=vectorize, verbose=False), []

    class Watched(WithMetrics):
        def on_train_epoch_end(self):
            twin = monitor._run.lockstep.lanes[1].module
            held.append(max(len(twin.outputs), len(twin.rank.preds)))
            super().on_train_epoch_end()

    fit(Watched(), loader(), monitor, epochs=4)
    assert capsys.readouterr().out == "step\n" * 12
    assert (tmp_path / "epochs.txt").read_text() == "48\n" * 4
    assert max(held) <= 3


class WithClosure(Regressor):
    def __init__(self):
        super().__init__()
        self.error = lambda x, y: F.mse_loss(self(x), y)

    def training_step(self, batch):
        return self.error(*batch)


def test_lambda_over_self(vectorize):
    assert_df_matches_refit(WithClosure, vectorize)


def compiled_whole():
    # torch.compile cannot trace self.log, with or without torchsure.
    return torch.compile(with_step(lambda self, x, y: F.mse_loss(self(x), y))(), backend="aot_eager")


def compiled_inside():
    module = Regressor(lambda: mlp(nn.Dropout(0.2)))
    module.network = torch.compile(module.network, backend="aot_eager")
    return module


def compiled_in_place():
    module = Regressor()
    module.network.compile(backend="aot_eager")
    return module


@pytest.mark.parametrize("make", [compiled_whole, compiled_inside, compiled_in_place])
def test_compiled(make, vectorize):
    torch.compiler.reset()
    assert_df_matches_refit(make, vectorize)


def test_module_without_forward_uses_its_only_network():
    class NoForward(Regressor.__base__):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.model = mlp()

        def training_step(self, batch):
            return F.mse_loss(self.model(batch[0]), batch[1][:, None])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.02)

    with_forward, without = SUREMonitor(), SUREMonitor()
    fit(Regressor(), loader(), with_forward)
    fit(NoForward(), loader(), without)
    assert without.history["df"] == pytest.approx(with_forward.history["df"], rel=1e-3)


@pytest.mark.skipif(ACCELERATOR != "cpu", reason="needs bit-for-bit repeatable kernels")
def test_unperturbed_twin_equals_the_model(monkeypatch):
    monkeypatch.setattr(
        "torchsure.data.perturbation.Perturbation.root_repeats", lambda self, rows: float("inf")
    )
    monitor = SUREMonitor(0.5, 2, vectorize=False, every_n_epochs=100)
    monkeypatch.setattr("torchsure.run.Run.read", lambda self: ({}, None))
    module = Regressor(lambda: mlp(nn.BatchNorm1d(16), nn.Dropout(0.3)))
    fit(module, loader(*table()), monitor, epochs=5, gradient_clip_val=0.5, accumulate_grad_batches=2)
    packed = unbundle(monitor.state_dict())["run"]["twins"]["packed"]
    for number in (0, 1):
        twin = unpack(packed, number)["weights"]
        assert all(torch.equal(twin[name], tensor) for name, tensor in module.state_dict().items())


@pytest.mark.parametrize("counter", ["current_epoch", "global_step"])
def test_forward_that_depends_on_the_trainers_progress(counter, vectorize):
    def forward(self, x):
        return self.network(x)[:, 0] * (1 + min(getattr(self, counter), 12) / 12)

    monitor, errors, (x, y) = SUREMonitor(0.5, vectorize=vectorize), [], table()
    measure = Hook(
        on_train_epoch_end=lambda _, module: errors.append(
            F.mse_loss(module(x.to(module.device)).cpu(), y).item()
        )
    )
    fit(with_step(None, forward=forward)(), loader(), monitor, measure, epochs=5)
    assert monitor.history["train_mse"] == pytest.approx(errors, rel=1e-3)
