"""Targets that the step computes from the batch, and predictions that are not the network's plain output."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from tests.cases import loader, mlp, table
from tests.data.plain import assert_matches_refit, assert_refused, draw, train

X, Y = table()
THREE = X[:, :3] + 0.5 * draw(48, 3, seed=1)
AXES = torch.linalg.qr(draw(3, 3, seed=2))[0][:, :2]


def making(target, outputs=1, **options):
    def loss_fn(model, batch):
        return F.mse_loss(model(batch[0]).squeeze(-1), target(batch[1]))

    return lambda y: (mlp(outputs=outputs), loss_fn, loader(X, y, **options))


def predict(model):
    return model(X).squeeze(-1)


# What the step makes of its targets, and a change to them that adds given offsets to that.
COMBINED = {
    "mean": (lambda y: y.mean(dim=1), lambda offsets: offsets),
    "differences": (lambda y: y.diff(), lambda offsets: F.pad(offsets.cumsum(1), (1, 0))),
    "principal components": (lambda y: (y - 0.3) @ AXES, lambda offsets: offsets @ AXES.T),
}


@pytest.mark.parametrize("name", COMBINED)
def test_combined_targets_are_read_in_the_losss_units(name):
    combine, lift = COMBINED[name]
    setup = making(combine, combine(THREE)[0].numel())
    tracker = assert_matches_refit(
        setup, THREE, predict, combine(THREE), lambda offsets: THREE + lift(offsets)
    )
    assert "loss's units" in tracker.reads


def test_folds_of_combined_targets_are_those_of_targets_combined_beforehand():
    inside = train(making(torch.diff, 2), THREE, folds=3, noise_std=0.5)[1]
    before = train(making(lambda y: y, 2), THREE.diff(), folds=3, noise_std=0.5)[1]
    assert inside.history["new_risk"] == pytest.approx(before.history["new_risk"], rel=1e-4)
    assert inside.held_out.predictions == pytest.approx(before.held_out.predictions, abs=1e-5)


def centred_if_short(y):
    return y.mean(dim=1) - float(len(y) < 20)


# The words of the refusal, what the step does, and the batch's targets.
BEFOREHAND = {
    "a length": ("Combine them beforehand", lambda y: y.norm(dim=1), THREE),
    "a map that changes": ("changes between batches", centred_if_short, THREE),
    "the root of zero": ("edge", torch.sqrt, Y.relu()),
}


@pytest.mark.parametrize("name", BEFOREHAND)
def test_targets_that_must_be_made_in_the_data_set(name):
    match, target, y = BEFOREHAND[name]
    assert_refused(match, making(target, batch_size=30, collate_fn=stacked), y)
    assert_matches_refit(making(lambda y: y), target(y), predict)


def stacked(rows):
    return [torch.stack(field) for field in zip(*rows, strict=True)]


def test_a_logarithm_of_targets_that_span_many_orders():
    assert_matches_refit(making(torch.log), (3 * Y).exp(), predict, 3 * Y, rel=0.03)


def test_targets_standardised_by_their_own_batch():
    def standardised(y):
        return (y - y.mean()) / y.std()

    assert_matches_refit(making(standardised, batch_size=48), 5 * Y + 3, predict, standardised(Y), rel=0.05)


class Running(nn.Sequential):
    def __init__(self):
        super().__init__(mlp())
        self.register_buffer("mean", torch.zeros(()))
        self.register_buffer("std", torch.ones(()))

    def loss(self, batch):
        x, y = batch
        self.mean.lerp_(y.mean(), 0.5)
        self.std.lerp_(y.std(), 0.5)
        return F.mse_loss(self(x)[:, 0], (y - self.mean) / self.std)


def test_a_running_normaliser_is_read_in_the_batchs_units():
    y = 3 * Y + 4
    model, tracker, _ = train(
        lambda y: (Running(), Running.loss, loader(X, y, batch_size=48)), y, 12, folds=0
    )
    error = F.mse_loss(predict(model) * model.std + model.mean, y)
    assert tracker.history["train_mse"][-1] == pytest.approx(error.item(), rel=2e-3)


def test_inputs_and_targets_in_one_tensor_get_folds():
    def loss_fn(model, batch):
        return F.mse_loss(model(batch[0][:, :-1])[:, 0], batch[0][:, -1])

    joined = train(lambda y: (mlp(), loss_fn, loader(torch.column_stack([X, y]))), Y, num_probes=1)[1]
    apart = train(making(lambda y: y), Y, num_probes=1)[1]
    assert joined.history["new_risk"] == pytest.approx(apart.history["new_risk"], rel=1e-4)


ATOMS = draw(48, 6, seed=3)


def energies_and_forces(model, positions):
    positions = positions.clone().requires_grad_()
    energies = model(positions).view(-1, 3).sum(dim=1)
    return energies, -torch.autograd.grad(energies.sum(), positions, create_graph=True)[0]


def molecular_loss(model, batch):
    energies, forces = energies_and_forces(model, batch["positions"].flatten(0, -2))
    return F.mse_loss(energies, batch["energy"]) / 5 + F.mse_loss(forces, batch["forces"].flatten(0, -2))


def test_energies_and_forces():
    def setup(y):
        rows = zip(ATOMS.view(16, 3, 6), y[:, 0], y[:, 1:].view(16, 3, 6), strict=True)
        samples = [dict(zip(("positions", "energy", "forces"), row, strict=True)) for row in rows]
        return mlp(), molecular_loss, DataLoader(samples, 8, shuffle=True)

    def both(model):
        energies, forces = energies_and_forces(model, ATOMS)
        return torch.column_stack([energies, forces.view(16, -1)])

    assert_matches_refit(setup, draw(16, 19, seed=4), both)


def test_a_target_for_each_molecule_beside_one_for_each_atom():
    def setup(y):
        return mlp(), molecular_loss, [{"positions": ATOMS, "energy": y, "forces": X}]

    assert_refused("target='energy'", setup, Y[:16])
    assert_matches_refit(setup, Y[:16], lambda model: energies_and_forces(model, ATOMS)[0], target="energy")


def test_samples_of_different_lengths_in_a_list():
    sizes = [10, 24, 14]

    def listed(model, batch):
        return F.mse_loss(model(torch.cat(batch[0]))[:, 0], torch.cat(batch[1]))

    def joined(y):
        samples = list(zip(X.split(sizes), y.split(sizes), strict=True))
        batches = DataLoader(samples, 2, collate_fn=lambda rows: [*map(torch.cat, zip(*rows, strict=True))])
        return mlp(), lambda model, batch: F.mse_loss(model(batch[0])[:, 0], batch[1]), batches

    assert_refused("collate_fn", lambda y: (mlp(), listed, [(X.split(sizes), y.split(sizes))]), Y)
    assert_matches_refit(joined, Y, predict)


CODE, PICTURE = draw(1, 4, 16, 16, seed=5), 0.5 + 0.3 * draw(1, 1, 16, 16, seed=6)
RAYS = draw(100, 256, seed=7).numpy() / 16


class Project(torch.autograd.Function):
    """A projector from another library, which works on arrays."""

    @staticmethod
    def forward(context, picture):
        return torch.from_numpy(RAYS @ picture.detach().numpy().ravel()).view(10, 10)

    @staticmethod
    def backward(context, gradient):
        return torch.from_numpy(RAYS.T @ gradient.numpy().ravel()).view(PICTURE.shape)


def prior(loss):
    return lambda y: (nn.Conv2d(4, 1, 3, padding=1), lambda model, _: loss(model(CODE), y), range(3))


def test_an_operator_that_leaves_torch():
    setup = prior(lambda picture, y: F.mse_loss(Project.apply(picture), y))
    assert_matches_refit(setup, Project.apply(PICTURE), lambda model: Project.apply(model(CODE)))


BOTH_SIDES = {
    "spectra": lambda a, b: (torch.fft.fft2(a) - torch.fft.fft2(b)).abs().square().mean() / 256,
    "overlapping patches": lambda a, b: F.mse_loss(F.unfold(a, 8, stride=4), F.unfold(b, 8, stride=4)),
}


@pytest.mark.parametrize("name", BOTH_SIDES)
def test_one_transform_of_both_pictures(name):
    assert_matches_refit(prior(BOTH_SIDES[name]), PICTURE, lambda model: model(CODE))
