"""With no argument, the stop and the error on new rows follow the user's own loss."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.cases import Regressor, adam, fit, loader, mlp, momentum, same_weights, table
from tests.estimators.cases import fold_refits, in_row_order, optimism
from tests.oracles import assert_df_matches_refit, assert_path
from torchsure import SUREEarlyStopping, SUREMonitor

X, Y = table(rows=60, columns=30)
COUNTS = torch.poisson((0.5 * Y).exp(), torch.Generator().manual_seed(0))
CLASSES = torch.bucketize(Y, torch.tensor([-0.5, 0.5]))


def gaussian(output, y):
    return F.gaussian_nll_loss(output[:, 0], y, F.softplus(output[:, 1]) + 0.1)


def gaussian_by_hand(output, y):
    return ((y - output[:, 0]).square() * (-output[:, 1]).exp() + output[:, 1]).mean() / 2


def gaussian_distribution(output, y):
    return -torch.distributions.Normal(output[:, 0], F.softplus(output[:, 1]) + 0.1).log_prob(y).mean()


def pinball(error, level):
    return torch.maximum(level * error, (level - 1) * error).mean()


def quantiles(output, y):
    return sum(pinball(y - output[:, k], level) for k, level in enumerate((0.1, 0.5, 0.9))) / 3


def correlated_gaussian(output, y):
    scale = torch.diag_embed(F.softplus(output[:, 2:]) + 0.3)
    return -torch.distributions.MultivariateNormal(output[:, :2], scale_tril=scale).log_prob(y).mean()


def mixture(output, y):
    return -(output[:, :2].log_softmax(1) - (y[:, None] - output[:, 2:]).square() / 2).logsumexp(1).mean()


def weighted_classes(output, y):
    return F.cross_entropy(output, y, weight=output.new_tensor([1, 4, 0.5]))


# The loss, the network's outputs, the targets, and whether df has a meaning.
LOSSES = {
    "gaussian": (gaussian, 2, Y, True),
    "gaussian by hand": (gaussian_by_hand, 2, Y, True),
    "gaussian from a distribution": (gaussian_distribution, 2, Y, True),
    "one quantile": (lambda output, y: pinball(y - output, 0.9), 1, Y, True),
    "three quantiles": (quantiles, 3, Y, False),
    "poisson": (F.poisson_nll_loss, 1, COUNTS, False),
    "poisson as two means": (lambda output, y: output.exp().mean() - (y * output).mean(), 1, COUNTS, False),
    "mixture": (mixture, 4, Y, False),
    "smoothed labels": (lambda output, y: F.cross_entropy(output, y, label_smoothing=0.1), 3, CLASSES, False),
    "three classes": (F.cross_entropy, 3, CLASSES, False),
    "two classes": (F.binary_cross_entropy_with_logits, 1, (Y > 0).float(), False),
}


def maker(name, optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.2)):
    loss, outputs = LOSSES[name][:2]
    return lambda: Regressor(lambda: mlp(inputs=30, outputs=outputs), optimizer, loss)


@pytest.mark.parametrize("name", LOSSES)
def test_the_first_reading_is_that_of_real_refits(name, vectorize):
    (loss, _, y, has_df), make = LOSSES[name], maker(name)
    monitor, module = SUREMonitor(num_probes=2, vectorize=vectorize), make()
    fit(module, loader(X, y, batch_size=20, shuffle=False), monitor, epochs=1)
    reading, expected = (
        monitor.history.at(0),
        optimism(fold_refits(make, X, y, monitor.held_out, 20, 1), X, y),
    )
    assert expected > 0.005
    assert reading["train_loss"] == pytest.approx(loss(module(X), y).item(), rel=1e-4)
    assert_path(monitor, vectorize)
    assert reading["new_risk"] - reading["train_loss"] == pytest.approx(expected, rel=0.01)
    if has_df:
        location = module.network(X)[:, 0]
        assert reading["train_mse"] == pytest.approx(F.mse_loss(location, y).item(), rel=1e-4)
        assert np.isfinite(reading["df"])
    else:
        assert np.isnan([reading["df"], reading["risk"], reading["train_mse"]]).all()


def test_a_likelihood_with_a_covariance_is_not_a_squared_error():
    y = X[:, :2] + Y[:, None]
    monitor = SUREMonitor(num_probes=1)
    module = Regressor(lambda: mlp(inputs=30, outputs=4), loss=correlated_gaussian)
    fit(module, loader(X, y, batch_size=20), monitor, epochs=1)
    assert monitor.history["train_loss"][0] == pytest.approx(module.loss(module(X), y).item(), rel=1e-4)


def test_class_weights_are_normalised_over_the_rows_that_a_twin_keeps(vectorize):
    def make():
        return Regressor(lambda: mlp(inputs=30, outputs=3), momentum, weighted_classes)

    monitor = SUREMonitor(vectorize=vectorize)
    fit(make(), loader(X, CLASSES, batch_size=20, shuffle=False), monitor, epochs=2)
    predictions = in_row_order(monitor.held_out, "predictions")
    for held, refit in fold_refits(make, X, CLASSES, monitor.held_out, 20, 2):
        assert predictions[held] == pytest.approx(refit(X[held]).numpy(), abs=1e-5)
    assert monitor.path == ("vectorized" if vectorize else "general"), monitor.path_reason


@pytest.mark.parametrize("name", ["gaussian", "one quantile"])
def test_df_keeps_its_meaning(name):
    monitor = assert_df_matches_refit(
        maker(name), None, lambda: (X, Y), predict=lambda module, x: module.network(x)[:, 0]
    )
    assert monitor.held_out is not None  # although the noise is given


@pytest.mark.parametrize("name", ["gaussian", "three quantiles", "poisson", "three classes"])
def test_the_stop_follows_the_loss(name):
    (loss, _, y, has_df), make = LOSSES[name], maker(name, adam)
    stop, module = SUREEarlyStopping(num_probes=2, patience=3), make()
    fit(module, loader(X, y, batch_size=20), stop, epochs=80)
    assert stop.stopped_epoch == stop.best_epoch + 3
    assert stop.best_score == stop.history["smoothed_risk"].min()
    assert stop.history["smoothed_risk"][0] == pytest.approx(stop.history["new_risk"][0])
    assert loss(module(X), y).item() == pytest.approx(
        stop.history.at(stop.best_epoch)["train_loss"], rel=1e-4
    )
    assert has_df or "SURE" in stop.summary
    plain = make()
    fit(plain, loader(X, y, batch_size=20), epochs=stop.best_epoch + 1)
    assert same_weights(module, plain)


@pytest.mark.parametrize("loss", [nn.L1Loss(), nn.HuberLoss(delta=0.5)], ids=["l1", "huber"])
def test_symmetric_losses_are_scored_by_squared_error(loss):
    monitor, module = SUREMonitor(num_probes=2), Regressor(lambda: mlp(inputs=30), loss=loss)
    fit(module, loader(X, Y), monitor)
    assert monitor.history["train_loss"][-1] == pytest.approx(F.mse_loss(module(X), Y).item(), rel=1e-4)
