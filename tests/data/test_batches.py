"""Every form of batch gives tr(S) of a linear model, worked out from the batches it met."""

from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data

from tests.cases import Regressor, assert_within_error, fit, loader, table, trainer
from tests.data.cases import LR, PROBES, Linear, X, Y, check
from tests.oracles import assert_df_matches_refit, sgd_smoother
from torchsure import SUREMonitor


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
    observed, y = torch.arange(100) % 4 > 0, torch.stack([Y, table(rows=100, seed=1)[1]], dim=1)

    class Masked(Linear):
        def training_step(self, batch):
            return (self(batch[0]) - batch[1])[batch[2]].square().sum() / 75

    monitor = SUREMonitor(num_probes=PROBES, mask=2)
    fit(Masked(outputs=2), loader(X, y, observed, batch_size=100), monitor, epochs=5)
    assert_within_error(monitor.history, 2 * np.trace(sgd_smoother(X[observed], [np.arange(75)] * 5, LR)))
