"""A step that takes a part of its data each time is read on all of them, or refused."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from tests.cases import fit, loader, mlp, table, with_step
from tests.data.plain import assert_matches_refit, assert_refused, draw
from tests.oracles import refused
from torchsure import SUREMonitor

X, Y = table()
CODE, PICTURE = draw(1, 4, 24, 24, seed=1), 0.5 + 0.3 * draw(1, 1, 24, 24, seed=2)


def predict(model):
    return model(X)[:, 0]


def holding(pick, batches):
    """The data are variables, and ``pick(batch)`` says which rows a step takes."""

    def setup(y):
        def loss_fn(model, batch):
            rows = pick(batch)
            return F.mse_loss(model(X[rows])[:, 0], y[rows])

        return mlp(), loss_fn, batches

    return setup


def third(number):
    return slice(16 * number, 16 * number + 16)


PICKS = {
    "a number": (third, range(3)),
    "a number in a tensor": (third, DataLoader(range(3))),
    "slices": (lambda rows: rows, [slice(0, 30), slice(30, 48)]),
    "arrays of indices": (lambda rows: rows, np.split(np.arange(48), 3)),
    "shuffled indices": (lambda rows: rows, DataLoader(range(48), 16, shuffle=True)),
    "random integers": (lambda _: torch.randint(48, (16,)), range(3)),
    "the start of a shuffle": (lambda _: torch.randperm(48)[:16], range(3)),
    "numpy's choice": (lambda _: np.random.choice(48, 16, replace=False), range(3)),  # noqa: NPY002
}


@pytest.mark.parametrize("name", PICKS)
def test_held_rows(name):
    assert_matches_refit(holding(*PICKS[name]), Y, predict)


def test_rows_that_are_never_drawn_are_not_data():
    setup = holding(lambda _: torch.randint(36, (16,)), range(3))
    assert_matches_refit(
        setup, Y, lambda model: predict(model)[:36], Y[:36], lambda offsets: Y + F.pad(offsets[:, 0], (0, 12))
    )


def test_a_random_part_of_the_batch():
    def loss_fn(model, batch):
        rows = torch.randperm(48)[:16]
        return F.mse_loss(model(batch[0][rows])[:, 0], batch[1][rows])

    assert_matches_refit(lambda y: (mlp(), loss_fn, [(X, y)]), Y, predict)


def picking(number):
    def training_step(self, batch, batch_idx):
        rows = third(number(self, batch_idx) % 3)
        return F.mse_loss(self(self.x[rows]), self.y[rows])

    module = with_step(None, training_step=training_step)()
    module.register_buffer("x", X.clone())
    module.register_buffer("y", Y.clone())
    return module


def test_rows_picked_by_batch_idx_are_read_as_the_same_batches_from_a_loader(vectorize):
    picked, loaded = (SUREMonitor(0.5, 32, vectorize=vectorize) for _ in range(2))
    fit(picking(lambda _, batch_idx: batch_idx), DataLoader([0] * 3), picked)
    fit(with_step(None)(), loader(X, Y, shuffle=False), loaded)
    assert picked.history["train_mse"] == pytest.approx(loaded.history["train_mse"], rel=1e-4)
    stderr = np.hypot(picked.history["df_stderr"][-1], loaded.history["df_stderr"][-1])
    assert abs(picked.history["df"][-1] - loaded.history["df"][-1]) < 4 * stderr


def counted(module, _):
    module.count = getattr(module, "count", -1) + 1
    return module.count


@pytest.mark.parametrize("number", [lambda module, _: module.global_step, counted], ids=["step", "own"])
def test_rows_picked_by_a_counter(number):
    # The remedy is followed in test_held_rows.
    refused("counter.*indices", picking(number), DataLoader([0] * 3), steps=1)


def cropping(corner, batches=range(3)):
    def setup(y):
        def loss_fn(model, batch):
            top, left = corner(batch)
            window = ..., slice(top, top + 12), slice(left, left + 12)
            return F.mse_loss(model(CODE[window]), y[window])

        return nn.Conv2d(4, 1, 1), loss_fn, batches

    return setup


@pytest.mark.parametrize("source", [lambda: torch.randint(13, (2,)), lambda: (13 * torch.rand(2)).long()])
def test_random_crops_of_a_held_picture(source):
    assert_matches_refit(cropping(lambda _: source().tolist()), PICTURE, lambda model: model(CODE))


def test_patches_of_a_held_picture_picked_by_the_loader():
    corners = [(0, 0), (0, 12), (12, 0), (12, 12)]
    assert_refused("parts themselves", cropping(lambda corner: corner, corners), PICTURE)

    def patches(picture):
        return torch.cat([picture[..., top : top + 12, left : left + 12] for top, left in corners])

    def setup(y):
        batches = loader(patches(CODE), y, batch_size=1)
        return nn.Conv2d(4, 1, 1), lambda model, batch: F.mse_loss(model(batch[0]), batch[1]), batches

    assert_matches_refit(setup, patches(PICTURE), lambda model: model(patches(CODE)))


def test_a_loop_over_rows_with_a_short_last_batch():
    def loss_fn(model, batch):
        return sum(F.mse_loss(model(x)[0], y) for x, y in zip(*batch, strict=True)) / 5

    def setup(y):
        return mlp(), loss_fn, loader(X[:12], y, batch_size=5)

    assert_matches_refit(setup, Y[:12], lambda model: predict(model)[:12])


def test_a_loop_over_the_tasks_that_a_batch_has():
    y = X[:, :3] + 0.5 * draw(48, 3, seed=3)
    y[:20, 0] = y[30:, 2] = torch.nan

    def loss_fn(model, batch):
        pairs = zip(model(batch[0]).T, batch[1].T, strict=True)
        return sum(F.mse_loss(p[~y.isnan()], y[~y.isnan()]) for p, y in pairs if not y.isnan().all())

    def setup(y):
        return mlp(outputs=3), loss_fn, loader(X, y, batch_size=8, shuffle=False)

    assert_matches_refit(setup, y, lambda model: model(X), observed=~y.isnan())
