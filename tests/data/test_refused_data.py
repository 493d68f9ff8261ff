"""Data and losses that would give a wrong number are refused by their cause, and the remedy works."""

import itertools

import pytest
import torch
from torch.nn import functional as F
from torch.utils import data

from tests.cases import Regressor, collated, edited, fit, loader, with_step
from tests.linear import X, Y, assert_reads_the_line, line, whole
from tests.oracles import refused
from torchsure import SUREMonitor, UnsupportedSetupError

ROWS = torch.arange(100)
BARS = torch.full((100,), 0.5)
EVERY = torch.ones(100, dtype=torch.bool)

# The words of the refusal; the fields and arguments that are refused; those that follow the advice.
BAD_ARGUMENTS = {
    "no such target": ("target", ((X, Y), {"target": "mass"}), ((X, Y), {"target": 1})),
    "a target that the loss does not use": (
        "target",
        ((X, Y, Y.flip(0)), {"target": 2}),
        ((X, Y, Y.flip(0)), {}),
    ),
    "noise of the wrong length": (
        "noise_std",
        ((X, Y), {"noise_std": [1, 2, 3]}),
        ((X, Y), {"noise_std": [0.5]}),
    ),
    "an error bar of zero": (
        "error_bars",
        ((X, Y, edited(BARS, 3, 0)), {"error_bars": 2}),
        ((X, Y, BARS), {"error_bars": 2}),
    ),
    "a mask of the wrong shape": ("mask", ((X, Y, X > 0), {"mask": 2}), ((X, Y, EVERY), {"mask": 2})),
    "a mask that leaves nothing": (
        "mask|observed",
        ((X, Y, ~EVERY), {"mask": 2}),
        ((X, Y, EVERY), {"mask": 2}),
    ),
    "the target among the inputs": ("input", ((edited(X, (slice(None), 2), Y), Y), {}), ((X, Y), {})),
}


@pytest.mark.parametrize("name", BAD_ARGUMENTS)
def test_bad_argument(name):
    match, (fields, arguments), (mended_fields, mended_arguments) = BAD_ARGUMENTS[name]
    refused(match, line(), whole(*fields), steps=1, **arguments)
    assert_reads_the_line(line(), whole(*mended_fields), **mended_arguments)


def test_a_predict_fn_that_the_loss_contradicts():
    def make():
        return line(lambda self, x, y: F.mse_loss(self(x / 3), y))

    # From a zero start the two agree, so this can only be seen after a step.
    refused("predict_fn", make(), whole(3 * X, Y), steps=1, predict_fn=lambda module, batch: module(batch[0]))
    assert_reads_the_line(make(), whole(3 * X, Y), predict_fn=lambda module, batch: module(batch[0] / 3))


def test_an_error_in_predict_fn_is_the_users_own():
    with pytest.raises(ZeroDivisionError):
        fit(Regressor(), loader(), SUREMonitor(predict_fn=lambda module, batch: 1 / 0))


def test_an_error_in_the_step_is_the_users_own():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        fit(Regressor(), whole(), SUREMonitor())


def test_a_loss_that_broadcasts():
    refused("broadcast", line(lambda self, x, y: (self.network(x) - y).square().mean()), whole(), steps=1)
    assert_reads_the_line(line(lambda self, x, y: (self.network(x) - y[:, None]).square().mean()), whole())


def test_nan_targets_that_reach_the_loss():
    y = edited(Y, 40, float("nan"))
    refused("NaN", line(), whole(X, y))
    module = line(lambda self, x, y: F.mse_loss(self(x)[~y.isnan()], y[~y.isnan()]))
    assert_reads_the_line(module, whole(X, y), X[ROWS != 40], Y[ROWS != 40], missing_value=float("nan"))


def test_constant_targets():
    y = torch.full_like(Y, 2.0)
    refused("constant", line(), whole(X, y))
    assert_reads_the_line(line(), whole(X, y), y=y, noise_std=0.5)


def test_noise_below_the_rounding_of_the_targets():
    def make():
        return line(lambda self, x, y: F.mse_loss(self(x), (y - 1e7).float()))

    refused("float32", make(), whole(X, Y + 1e7), noise_std=0.5)
    assert_reads_the_line(make(), whole(X, Y.double() + 1e7), noise_std=0.5)


def test_targets_with_different_row_counts():
    refused("rows|target", line(), collated(lambda x, y: (x, y, y[:3]), X, Y), target=[1, 2])


def test_a_sample_id_that_is_not_one_for_each_row():
    refused("sample_id", line(), collated(lambda x, y: (x, y, 7), X, Y), sample_id=2)
    assert_reads_the_line(line(), whole(X, Y, ROWS), sample_id=2)


def test_augmented_targets():
    def augmenting(of_inputs, of_targets):
        def form(x, y, row):
            return x + of_inputs * torch.rand(1), y + of_targets * torch.rand(1), row

        return collated(form, X, Y, ROWS, batch_size=100)

    refused("targets", line(), augmenting(0, 1), steps=1, sample_id=2)
    assert_reads_the_line(line(), augmenting(0.002, 0), rel=0.02, sample_id=2)


def test_augmented_inputs_with_tied_targets():
    def batches():
        return collated(
            lambda x, *rest: (x + 0.003 * torch.randn_like(x), *rest), X, Y.round(), batch_size=100
        )

    refused("sample_id", line(), batches(), steps=1)
    named = collated(
        lambda x, *rest: (x + 0.003 * torch.randn_like(x), *rest), X, Y.round(), ROWS, batch_size=100
    )
    assert_reads_the_line(line(), named, y=Y.round(), rel=0.02, sample_id=2)


def test_equal_looking_rows_whose_inputs_are_not_in_the_batch_are_right_or_refused():
    def make():
        return line(lambda self, y, *_: F.mse_loss(self(X.to(y)), y))

    y = (3 * Y).round()
    try:
        assert_reads_the_line(make(), whole(y), y=y)
    except UnsupportedSetupError:
        refused("sample_id", make(), whole(y), steps=1)
    assert_reads_the_line(make(), whole(y, ROWS), y=y, sample_id=1)


def test_padding_that_the_loss_takes_for_data():
    def pad(rows):
        width = 1 + rows[0] % 3
        return X[rows][:, None].expand(-1, width, -1), Y[rows][:, None].expand(-1, width), torch.tensor(rows)

    refused(
        "padding|mask", line(), data.DataLoader(range(100), 20, True, collate_fn=pad), steps=5, sample_id=2
    )


def test_a_copy_of_the_targets_held_as_an_input_moves_with_them():
    halves = with_step(None, forward=lambda self, x: self.network(x)[:, 0] + self.held / 2)
    module, monitor = (
        halves(optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0)),
        SUREMonitor(0.5, 2),
    )
    x, y = loader().dataset.tensors
    module.register_buffer("held", y.clone())
    fit(module, loader(x, y, batch_size=48, shuffle=False), monitor)
    assert monitor.history["df"] == pytest.approx([24, 24], rel=1e-4)


class Endless(data.IterableDataset):
    def __iter__(self):
        return itertools.cycle([(X[0], Y[0]), (X[1], Y[1])])


class Stream(data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class Cycle(data.Sampler):
    def __iter__(self):
        return itertools.cycle(range(100))


LOADERS = {
    "an endless stream": ("finite|endless|went on", lambda: data.DataLoader(Endless(), 4096)),
    "a stream that is read once": (
        "second|twice|again|once",
        lambda: data.DataLoader(Stream(pair for pair in zip(X, Y, strict=True)), 16),
    ),
    "an endless sampler": ("sampler", lambda: data.DataLoader(data.TensorDataset(X, Y), 16, sampler=Cycle())),
    "rows named by keys": ("integers", lambda: data.DataLoader({"a": (X[0], Y[0])}, sampler=["a"])),
    "an empty stream": ("no batch|empty", lambda: data.DataLoader(Stream(()))),
    "several loaders": ("loaders", lambda: {"a": whole(), "b": whole()}),
}


@pytest.mark.parametrize("name", LOADERS)
def test_bad_loader(name):
    match, batches = LOADERS[name]
    refused(match, line(), batches())


@pytest.mark.parametrize(
    "rows",
    [
        Stream(list(zip(X, Y, strict=True))),
        data.ConcatDataset([data.TensorDataset(X[:30], Y[:30]), data.TensorDataset(X[30:], Y[30:])]),
    ],
    ids=["a finite stream", "data sets joined"],
)
def test_the_remedies_for_a_bad_loader(rows):
    assert_reads_the_line(line(), data.DataLoader(rows, 100))
