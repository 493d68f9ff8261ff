"""The callback against theory: tr(S) for a linear model, and Efron's covariance formula for a network."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.cases import Regressor, assert_within_error, fit, loader, table
from torchsure import SUREMonitor


def linear(lr, columns):
    return Regressor(lambda: nn.Linear(columns, 1), lambda parameters: torch.optim.SGD(parameters, lr=lr))


def test_gradient_descent_follows_the_closed_form(vectorize):
    x, y = table(rows=120, columns=30)
    monitor = SUREMonitor(0.5, 48, vectorize=vectorize)
    fit(linear(0.1, 30), loader(x, y, batch_size=120), monitor, epochs=20)
    design = np.column_stack([x, np.ones(120)])
    eigenvalues = np.linalg.eigvalsh(2 * design.T @ design / 120)
    exact = [np.sum(1 - (1 - 0.1 * eigenvalues) ** steps) for steps in range(1, 21)]
    assert_within_error(monitor.history, exact, reading=slice(None))


def test_shuffled_batches_converge_to_the_number_of_coefficients(vectorize):
    monitor = SUREMonitor(num_probes=128, folds=0, every_n_epochs=20, vectorize=vectorize)
    fit(linear(0.06, 40), loader(*table(rows=200, columns=40), batch_size=50), monitor, epochs=20)
    assert_within_error(monitor.history, 41)


def test_leverages_are_the_diagonal_of_the_hat_matrix():
    x, y = table(rows=60, columns=8)
    x[:5] *= 3
    monitor = SUREMonitor(0.5, 256, every_n_epochs=40)
    fit(linear(0.2, 8), loader(x, y, batch_size=60), monitor, epochs=40)
    exact = np.sum(np.linalg.qr(np.column_stack([x, np.ones(60)]))[0] ** 2, axis=1)
    leverages = monitor.leverages
    scores = (leverages.values - exact[leverages.index]) / leverages.stderr
    assert np.abs(scores).max() < 4
    assert np.mean(scores**2) == pytest.approx(1, abs=4 * np.sqrt(2 / 60))
    assert leverages.values.sum() == pytest.approx(monitor.history["df"][-1], rel=1e-5)


ROWS, BATCH, EPOCHS, SIGMA = 96, 32, 15, 0.5


def relu_network():
    return nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1))


def refit_many(x, targets, lr, order):
    """Each row of ``targets`` fitted from the same start on the same batches, in plain torch."""
    network = Regressor(relu_network).network
    weights = {
        name: p.detach().expand(len(targets), *p.shape).clone().requires_grad_()
        for name, p in network.named_parameters()
    }
    predict = torch.func.vmap(
        lambda own, x: torch.func.functional_call(network, own, x)[:, 0], in_dims=(0, None)
    )
    optimizer = torch.optim.Adam(weights.values(), lr=lr, fused=True)
    for rows in order * EPOCHS:
        optimizer.zero_grad()
        (predict(weights, x[rows]) - targets[:, rows]).square().mean(dim=1).sum().backward()
        optimizer.step()
    return predict(weights, x).detach().double()


@pytest.mark.parametrize("lr", [0.001, 0.01])
def test_relu_network_matches_the_covariance_formula(lr):
    x, signal = table(rows=ROWS, noise=0)
    generator = torch.Generator().manual_seed(1)
    order = torch.randperm(ROWS, generator=generator).view(-1, BATCH).tolist()
    noise = SIGMA * torch.randn(1500, ROWS, generator=generator)
    fits = refit_many(x, signal + noise, lr, order)
    covariances = (noise * (fits - fits.mean(dim=0))).sum(dim=1) / SIGMA**2
    fresh_errors = (fits - signal).square().mean(dim=1) + SIGMA**2

    readings, misses = [], []
    for draw in range(24):
        monitor = SUREMonitor(SIGMA, 32, seed=draw, every_n_epochs=EPOCHS)
        module = Regressor(relu_network, lambda parameters: torch.optim.Adam(parameters, lr=lr))
        batches = loader(x, signal + noise[draw], batch_size=1, shuffle=False, batch_sampler=order)
        fit(module, batches, monitor, epochs=EPOCHS)
        readings.append(monitor.history["df"][-1])
        # Taking out the draw's own noise power, whose mean is known, leaves a much sharper test.
        misses.append(
            monitor.history["risk"][-1] - noise[draw].square().mean() + SIGMA**2 - fresh_errors[draw]
        )

    expected = covariances.mean().item()
    stderr = np.hypot(np.std(readings, ddof=1) / np.sqrt(24), covariances.std().item() / np.sqrt(1500))
    assert stderr < 0.025 * expected
    assert np.mean(readings) == pytest.approx(expected, rel=0.05)
    assert abs(np.mean(misses)) < 3 * np.std(misses, ddof=1) / np.sqrt(24)
