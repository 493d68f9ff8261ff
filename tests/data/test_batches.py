"""Every form of batch and loader gives tr(S) of a linear model, worked out from the batches it met."""

import random
from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import lightning as L
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data

from tests.cases import Regressor, assert_within_error, fit, loader, same_weights, table, trainer
from tests.oracles import assert_df_matches_refit, sgd_smoother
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


def formed(form, **options):
    return loader(X, Y, batch_size=25, collate_fn=lambda rows: form(*data.default_collate(rows)), **options)


Pair = namedtuple("Pair", "x y")


@dataclass
class Sample:
    features: torch.Tensor
    target: torch.Tensor


@dataclass(frozen=True)
class FrozenSample:
    x: torch.Tensor
    y: torch.Tensor

    def to(self, device, **options):
        return FrozenSample(self.x.to(device), self.y.to(device))


class Custom(SimpleNamespace):
    def to(self, device, **options):
        return Custom(**{name: value.to(device) for name, value in vars(self).items()})


FORMS = {
    "tuple": (lambda x, y: (x, y), tuple, {}),
    "column of targets": (lambda x, y: [x, y[:, None]], tuple, {}),
    "dict": (lambda x, y: {"name": ["a"] * len(x), "y": y, "x": x}, lambda b: (b["x"], b["y"]), {}),
    "dict with other keys": (lambda x, y: {"a": x, "b": y}, lambda b: (b["a"], b["b"]), {"target": "b"}),
    "nested": (lambda x, y: (x, {"mass": y}), lambda b: (b[0], b[1]["mass"]), {"target": "1.mass"}),
    "named tuple": (Pair, tuple, {}),
    "dataclass": (Sample, lambda b: (b.features, b.target), {}),
    "frozen dataclass": (FrozenSample, lambda b: (b.x, b.y), {}),
    "custom class": (lambda x, y: Custom(x=x, y=y), lambda b: (b.x, b.y), {}),
    "target first": (lambda x, y: (y, x), lambda b: b[::-1], {"target": 0}),
    "extra field": (lambda x, y: (x, y, x[:, 0].long()), lambda b: b[:2], {"target": -2}),
    "named input": (lambda x, y: (x[:, :2], x, y), lambda b: b[1:], {"target": 2, "inputs": 1}),
    "predict_fn": (
        lambda x, y: (x.view(-1, 6, 10), y),
        lambda b: (b[0].flatten(1), b[1]),
        {"predict_fn": lambda module, batch: module(batch[0].flatten(1))},
    ),
    "huge targets": (lambda x, y: (x, 1e6 * y + 1e7), tuple, {}),
    "tiny targets": (lambda x, y: (x, 1e-7 * y), tuple, {}),
}


@pytest.mark.parametrize("name", FORMS)
def test_form(name, vectorize):
    form, unpack, arguments = FORMS[name]
    check(Linear(unpack), formed(form), vectorize, **arguments)


def test_several_inputs(vectorize):
    class TwoInputs(Linear):
        def forward(self, left, right):
            return self.layer(torch.cat([left, right], dim=1))

        def training_step(self, batch):
            return F.mse_loss(self(*batch[:2])[:, 0], batch[2])

    module = TwoInputs(lambda b: (torch.cat(b[:2], dim=1), b[2]))
    check(module, formed(lambda x, y: (x[:, :9], x[:, 9:], y)), vectorize, target=2)


def test_image_shaped_targets(vectorize):
    pictures = torch.randn(100, 2, 3, 2, generator=torch.Generator().manual_seed(1))
    check(Linear(outputs=12), loader(X, pictures, batch_size=25), vectorize)


def test_several_target_fields_in_different_units(vectorize):
    module = Linear(lambda b: (b[0], torch.stack(list(b[1:]), dim=1)), outputs=2)
    batches = loader(X, Y, 1000 * Y.flip(0), batch_size=25)
    monitor = check(module, batches, vectorize, target=[1, 2], noise_std=[0.5, 500])
    history, df = monitor.history, module.leverages.sum()
    penalty = history["risk"][-1] - history["train_mse"][-1]
    assert penalty == pytest.approx(
        2 * (0.5**2 + 500**2) * df / 200, abs=4 * 2 * 500**2 * history["df_stderr"][-1] / 200
    )


def test_error_bars_weight_the_penalty(vectorize):
    # Rows of high leverage get the wide error bars, so an unweighted penalty would be far too small.
    x = X * torch.linspace(0.1, 1.2, 100)[:, None]
    bars = torch.linspace(0.1, 1.2, 100) ** 3
    monitor, module = SUREMonitor(num_probes=64, error_bars=2, vectorize=vectorize), Linear()
    fit(module, loader(x, Y, bars, batch_size=100), monitor, epochs=4)
    smoother, variance = sgd_smoother(x, [np.arange(100)] * 4, LR), bars.double().numpy() ** 2
    weighted = np.sqrt(np.outer(variance, variance)) * smoother
    stderr = np.sqrt(2 * (np.sum(weighted**2) - np.sum(np.diag(weighted) ** 2)) / 64)
    covariance = 50 * (monitor.history["risk"][-1] - monitor.history["train_mse"][-1])
    assert covariance == pytest.approx(np.trace(weighted), abs=4 * stderr)
    assert abs(np.trace(weighted) - variance.mean() * np.trace(smoother)) > 8 * stderr
    assert monitor.history["noise_std"][-1] == pytest.approx(np.sqrt(variance.mean()))


@pytest.mark.parametrize("marker", ["mask", float("nan"), -999.0])
def test_missing_targets(marker, vectorize):
    observed = torch.arange(100) % 4 > 0

    class Masked(Linear):
        def training_step(self, batch):
            x, y = batch[:2]
            keep = batch[2] if marker == "mask" else ~y.isnan() & (y != -999)
            return torch.where(keep, self(x)[:, 0] - torch.where(keep, y, 0), 0).square().sum() / 75

    y = torch.where(observed, Y, 0.0 if marker == "mask" else marker)
    tensors, arguments = (
        ((X, y, observed), {"mask": 2}) if marker == "mask" else ((X, y), {"missing_value": marker})
    )
    monitor, module = SUREMonitor(num_probes=PROBES, vectorize=vectorize, **arguments), Masked()
    fit(module, loader(*tensors, batch_size=100), monitor, epochs=5)
    assert_within_error(monitor.history, np.trace(sgd_smoother(X[observed], [np.arange(75)] * 5, LR)))
    assert monitor.history["train_mse"][-1] == pytest.approx(
        F.mse_loss(module(X)[observed, 0], Y[observed]).item(), rel=1e-4
    )


def test_equal_rows(vectorize):
    x, y = X[:40].repeat(4, 1), (2 * Y[:40]).round().repeat(4)
    monitor = SUREMonitor(num_probes=PROBES, vectorize=vectorize)
    fit(Linear(), loader(x, y, batch_size=160), monitor, epochs=5)
    assert_within_error(monitor.history, np.trace(sgd_smoother(x, [np.arange(160)] * 5, LR)))


class Stream(data.IterableDataset):
    def __init__(self):
        self.order, self.random = list(range(100)), random.Random(0)

    def __iter__(self):
        self.random.shuffle(self.order)
        return ((X[row], Y[row]) for row in self.order)


class OddRows(data.Sampler):
    def __len__(self):
        return 2

    def __iter__(self):
        return iter((2 * torch.randperm(50) + 1).view(2, 25).tolist())


class PlainIterable:
    def __iter__(self):
        return ((X[rows], Y[rows]) for rows in torch.randperm(100).split(25))


ROWS = data.TensorDataset(X, Y)


def sampled(sampler):
    return data.DataLoader(ROWS, 25, sampler=sampler)


LOADERS = {
    "drop_last": (lambda: loader(X, Y, batch_size=30, drop_last=True), range(100)),
    "drop_last in order": (lambda: loader(X, Y, batch_size=30, drop_last=True, shuffle=False), range(90)),
    "workers": (lambda: data.DataLoader(data.Subset(ROWS, range(100)), 25, True, num_workers=1), range(100)),
    "persistent workers": (
        lambda: loader(X, Y, batch_size=25, num_workers=1, persistent_workers=True),
        range(100),
    ),
    "own generator": (
        lambda: loader(X, Y, batch_size=25, generator=torch.Generator().manual_seed(3)),
        range(100),
    ),
    "replacement": (lambda: sampled(data.RandomSampler(ROWS, replacement=True)), range(100)),
    "weighted": (lambda: sampled(data.WeightedRandomSampler([1] * 75 + [0] * 25, 100)), range(75)),
    "subset sampler": (lambda: sampled(data.SubsetRandomSampler(range(25, 100))), range(25, 100)),
    "batch sampler": (lambda: data.DataLoader(ROWS, batch_sampler=OddRows()), range(1, 100, 2)),
    "sampler of batches": (lambda: data.DataLoader(ROWS, None, sampler=OddRows()), range(1, 100, 2)),
    "stream": (lambda: data.DataLoader(Stream(), 25), range(100)),
    "plain iterable": (PlainIterable, range(100)),
}


@pytest.mark.parametrize("name", LOADERS)
def test_loader(name, vectorize):
    make, rows = LOADERS[name]
    watched, alone = Linear(), Linear()
    torch.manual_seed(0)
    check(watched, make(), vectorize, rows)
    torch.manual_seed(0)
    fit(alone, make())
    assert same_weights(watched, alone)


@pytest.mark.parametrize(("shuffle", "rows"), [(True, range(100)), (False, range(75))])
def test_limit_train_batches(shuffle, rows, vectorize):
    batches = loader(X, Y, batch_size=25, shuffle=shuffle)
    check(Linear(), batches, vectorize, rows, options={"limit_train_batches": 3})


def test_one_unbatched_sample(vectorize):
    monitor = SUREMonitor(num_probes=PROBES, vectorize=vectorize)
    fit(Linear(), data.DataLoader([(X, Y.round())], batch_size=None), monitor, epochs=8)
    assert_within_error(monitor.history, np.trace(sgd_smoother(X, [np.arange(100)] * 8, LR)))


def test_data_module_with_transfer_hooks(vectorize):
    class Data(L.LightningDataModule):
        def train_dataloader(self):
            return loader(X / 8, Y, batch_size=25)

        def on_before_batch_transfer(self, batch, dataloader_idx):
            return 2 * batch[0], batch[1]

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return 4 * batch[0], batch[1] - 1

    check(Linear(), Data(), vectorize)


def test_too_large_to_hold_is_streamed(vectorize, monkeypatch):
    held, streamed = (SUREMonitor(vectorize=vectorize) for _ in range(2))
    fit(Regressor(), loader(collate_fn=lambda rows: data.default_collate(rows)), held)
    monkeypatch.setattr("torchsure.data.census.MAX_CACHED_BYTES", 0)
    fit(Regressor(), loader(collate_fn=lambda rows: data.default_collate(rows)), streamed)
    assert streamed.history == held.history


class Jittered(data.Dataset):
    def __init__(self, identify):
        self.generator, self.identify = np.random.default_rng(0), identify

    def __len__(self):
        return 100

    def __getitem__(self, row):
        return (
            X[row] + 0.01 * torch.tensor(self.generator.normal(size=60)).float(),
            Y[row],
            self.identify(row),
        )


@pytest.mark.parametrize("identify", [int, "file{}.png".format])
def test_augmentation_with_a_sample_id(identify, vectorize):
    watched, alone = Linear(), Linear()
    torch.manual_seed(0)
    check(watched, data.DataLoader(Jittered(identify), 25, True), vectorize, sample_id=2)
    torch.manual_seed(0)
    fit(alone, data.DataLoader(Jittered(identify), 25, True))
    assert same_weights(watched, alone)


def test_sequences_padded_by_batch(vectorize):
    class PerPosition(Linear):
        def training_step(self, batch):
            return ((self(batch["x"])[..., 0] - batch["y"]) * batch["real"]).square().sum() / 25

        def on_train_batch_end(self, outputs, batch, batch_idx):
            rows = torch.cdist(batch["x"][batch["real"]].cpu(), X).argmin(dim=1).numpy()
            self.met.append(rows)

    def pad(members):
        x, y, real = ([part[rows] for rows in members] for part in (X, Y, torch.ones(100, dtype=torch.bool)))
        padded = {
            name: pad_sequence(part, batch_first=True)
            for name, part in {"x": x, "y": y, "real": real}.items()
        }
        return padded | {"id": torch.stack([rows[0] for rows in members])}

    sequences = torch.arange(100).split([1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 9])
    monitor, module = (
        SUREMonitor(num_probes=PROBES, mask="real", sample_id="id", vectorize=vectorize),
        PerPosition(),
    )
    torch.manual_seed(0)
    fit(module, data.DataLoader(sequences, 3, True, collate_fn=pad), monitor)
    rates = [LR * len(rows) / 25 for rows in module.met]
    assert_within_error(monitor.history, np.trace(sgd_smoother(X, module.met, rates)))


class Denoiser(Regressor):
    def __init__(self):
        super().__init__(lambda: nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 6)))

    def forward(self, noisy):
        return noisy / 2 + self.network(noisy)

    def training_step(self, batch, batch_idx):
        batch = batch if isinstance(batch, list) else [batch]
        return F.mse_loss(self(batch[0]), batch[-1])


@pytest.mark.parametrize(
    "batches",
    [lambda y: loader(y, y.clone()), loader, lambda y: data.DataLoader(y, 16, True)],
    ids=["copy", "one field", "bare tensor"],
)
def test_denoiser_gives_the_total_derivative(batches, vectorize):
    noisy = table()[0]
    assert_df_matches_refit(
        Denoiser, vectorize, lambda: (noisy, noisy), lambda _, y: batches(y), denoises=True
    )


def test_picture_prior_that_holds_its_own_input():
    class Prior(Regressor):
        def forward(self):
            return self.network.weight

        def training_step(self, batch):
            return F.mse_loss(self(), batch[0], reduction="sum")

    monitor = SUREMonitor(0.5, 1)
    module = Prior(lambda: nn.Linear(10, 10), lambda parameters: torch.optim.SGD(parameters, lr=0.1))
    trainer(monitor, epochs=3).fit(module, data.DataLoader([Y.view(10, 10)]))
    assert monitor.history["df"] == pytest.approx(100 * (1 - 0.8 ** np.arange(1, 4)), rel=1e-4)


def test_one_picture_listed_many_times_counts_once():
    many, once = SUREMonitor(0.5, 2), SUREMonitor(0.5, 2)
    fit(Regressor(), data.DataLoader([table()] * 5, batch_size=None), many, epochs=2)
    fit(Regressor(), data.DataLoader([table()], batch_size=None), once, epochs=10)
    for name in ("df", "train_mse", "risk"):
        assert many.history[name][-1] == pytest.approx(once.history[name][-1], rel=1e-3)


def test_one_probes_standard_error_allows_for_equal_rows():
    x, y = X[:40].repeat(4, 1), (2 * Y[:40]).round().repeat(4)
    monitor = SUREMonitor(0.5, 1)
    fit(Linear(), loader(x, y, batch_size=160), monitor, epochs=2)
    smoother = sgd_smoother(X[:40], [np.arange(40)] * 2, LR)
    exact = np.sqrt(2 * (np.sum(smoother**2) - np.sum(np.diag(smoother) ** 2)))
    assert exact < monitor.history["df_stderr"][-1] < 3 * exact


def test_one_mask_entry_for_all_outputs_of_a_row():
    observed, y = torch.arange(100) % 4 > 0, torch.stack([Y, Y.flip(0)], dim=1)

    class Masked(Linear):
        def training_step(self, batch):
            return (self(batch[0]) - batch[1])[batch[2]].square().sum() / 75

    monitor = SUREMonitor(num_probes=PROBES, mask=2)
    fit(Masked(outputs=2), loader(X, y, observed, batch_size=100), monitor, epochs=5)
    assert_within_error(monitor.history, 2 * np.trace(sgd_smoother(X[observed], [np.arange(75)] * 5, LR)))
