"""Every kind of loader gives tr(S) of a linear model, worked out from the batches it met."""

import random

import lightning as L
import numpy as np
import pytest
import torch
from torch.utils import data

from tests.cases import Regressor, assert_within_error, fit, loader, same_weights
from tests.data.cases import LR, PROBES, Linear, X, Y, check
from tests.oracles import sgd_smoother
from torchsure import SUREMonitor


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
    monkeypatch.setattr("torchsure._data.census.MAX_CACHED_BYTES", 0)
    fit(Regressor(), loader(collate_fn=lambda rows: data.default_collate(rows)), streamed)
    assert streamed.history.table == pytest.approx(held.history.table, rel=1e-4)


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
