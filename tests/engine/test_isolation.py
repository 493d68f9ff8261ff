"""Twins step through the user's own objects, and whatever state those keep, the user's run must not show it."""

import csv
import itertools
import threading
from dataclasses import dataclass
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from torch.nn import functional as F

from tests.cases import Regressor, fit, loader, same_weights, table, with_step
from tests.oracles import assert_df_matches_refit, own_warnings, refused
from torchsure import SUREMonitor

X, Y = table()


def weighted_by(make_state, draw):
    """A module whose loss is scaled by ``draw(state)``, a number that depends on all earlier draws."""

    class Module(with_step(lambda self, x, y: F.mse_loss(self(x), y) * (1 + float(draw(self.kept)) % 3))):
        def __init__(self):
            super().__init__(optimizer=lambda parameters: torch.optim.SGD(parameters, 0.03))
            self.kept = make_state()

    return Module


@dataclass(slots=True)
class Slotted:
    count: int = 0


class Locked:
    def __init__(self):
        self.count, self.lock = 0, threading.Lock()


def count_up(counter):
    counter.count += 1
    return counter.count


def add_to_one_entry(values):
    values[1] += 1
    return values[1]


def rotate(entries):
    key = next(iter(entries))
    entries[key] = entries.pop(key)
    return entries[key]


STATES = {
    "slots": (Slotted, count_up),
    "a helper with a lock": (Locked, count_up),
    "a large array": (lambda: np.zeros((200, 200), order="F"), lambda a: add_to_one_entry(a[0])),
    "a large tensor, through data": (lambda: torch.zeros(100_000), lambda t: add_to_one_entry(t.data)),
    "a long list that is edited": (lambda: [0] * 2000, add_to_one_entry),
    "a long list that is used up": (lambda: list(range(2000)), list.pop),
    "a bound method": (lambda: list(range(50)).pop, lambda pop: pop()),
    "a long dict": (lambda: dict.fromkeys(range(2000), 0), add_to_one_entry),
    "the order of a dict": (lambda: {"a": 0, "b": 1, "c": 2, "d": 4}, rotate),
    "a Sobol sequence": (lambda: torch.quasirandom.SobolEngine(1), lambda engine: engine.draw()),
    "a loader's generator": (
        lambda: loader(generator=torch.Generator().manual_seed(0)),
        lambda batches: next(iter(batches))[1][0],
    ),
}


@pytest.mark.parametrize("name", STATES)
def test_state_that_the_step_changes(name):
    assert_df_matches_refit(weighted_by(*STATES[name]), vectorize=None, epochs=2)


def test_a_generator_on_the_data_module():
    class Data(L.LightningDataModule):
        def __init__(self, x, y):
            super().__init__()
            self.rng, self.train_dataloader = np.random.default_rng(0), lambda: loader(x, y)

    class Module(Regressor):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * (1 + self.trainer.datamodule.rng.random())

    assert_df_matches_refit(Module, vectorize=None, batches=Data, epochs=2)


ITERATORS = {
    "count": (itertools.count, next),
    "cycle, in a list": (lambda: [itertools.cycle([0, 1])], lambda kept: next(kept[0])),
    "in a tuple": (lambda: (itertools.count(),), lambda kept: next(kept[0])),
    "a generator": (lambda: (number for number in range(99)), next),
    "a loader's": (lambda: iter(loader(batch_size=1)), lambda batches: next(batches)[1]),
    "a bound next": (lambda: itertools.count().__next__, lambda draw: draw()),
}


@pytest.mark.parametrize("name", ITERATORS)
def test_an_iterator_is_refused_before_it_has_moved(name):
    make_state, draw = ITERATORS[name]
    module = weighted_by(make_state, draw)
    first = draw(module().kept)
    refused("iterator 'kept.*count in a plain attribute", watched := module())
    assert name == "a loader's" or draw(watched.kept) == first


def test_an_iterator_that_is_first_used_late_costs_only_the_readings(vectorize):
    def step(self, x, y):
        return F.mse_loss(self(x), y) * (1 + next(self.counter) if self.current_epoch else 1)

    plain, watched = (with_step(step, counter=itertools.count())() for _ in range(2))
    monitor = SUREMonitor(0.5, 1, vectorize=vectorize)
    fit(plain, loader(shuffle=False), epochs=3)
    with own_warnings() as warned:
        fit(watched, loader(shuffle=False), monitor, epochs=3)
    assert same_weights(watched, plain)
    assert len(warned) == 1, warned
    assert "iterator" in warned[0]
    assert np.isnan(monitor.history["df"][1:]).all()


def test_files_hold_only_the_models_lines():
    def step(self, x, y):
        print(self.global_step, file=text)
        rows.writerow([self.global_step])
        return F.mse_loss(self(x), y)

    with open("log.txt", "w") as text, open("log.csv", "w", newline="") as file:
        rows = csv.writer(file)
        fit(with_step(step)(), loader(), SUREMonitor(0.5, 1, vectorize=False))
    assert Path("log.txt").read_text().split() == Path("log.csv").read_text().split() == list("012345")


def test_an_iterator_in_the_data_set_is_refused():
    class Jittered(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            return X[index] + 0.01 * next(self.counter), Y[index], index

    rows = Jittered(X, Y)
    rows.counter = itertools.count()
    refused("iterator 'dataset.counter'", batches=torch.utils.data.DataLoader(rows, 16), sample_id=2)
    assert next(rows.counter) == 16  # the model's own first batch
