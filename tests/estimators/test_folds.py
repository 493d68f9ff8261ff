"""Fold twins are real cross-validation, beside a model that still trains on every row."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader

from tests.cases import Regressor, edited, fit, loader, mlp, momentum, same_weights, table
from tests.estimators.cases import fold_refits, in_row_order, optimism
from tests.oracles import assert_path, assert_same_curves, refused
from torchsure import SUREEarlyStopping, SUREMonitor

X, Y = table(rows=60, columns=6)
ROWS = torch.arange(60)


def in_order(*tensors, batch_size=20):
    return loader(*(tensors or (X, Y)), batch_size=batch_size, shuffle=False)


def linear(outputs=1):
    return Regressor(lambda: nn.Linear(6, outputs), lambda parameters: torch.optim.SGD(parameters, lr=0.1))


def refitted_predictions(make, held_out, x=X, y=Y, batch_size=20, epochs=3):
    predictions = torch.zeros_like(y)
    for held, module in fold_refits(make, x, y, held_out, batch_size, epochs):
        predictions[held] = module(x[held])
    return predictions.reshape(len(y), -1).numpy()


@pytest.mark.parametrize("make", [linear, Regressor], ids=["linear", "network under Adam"])
def test_held_out_predictions_are_those_of_real_refits(make, vectorize):
    # The noise is unknown, so the probes' step shrinks on the way, which must leave the folds alone.
    monitor = SUREMonitor(num_probes=2, vectorize=vectorize)
    fit(make(), in_order(), monitor, epochs=5)
    held_out = monitor.held_out
    expected = refitted_predictions(make, held_out, epochs=5)
    assert sorted(held_out.index) == list(range(60))
    assert np.unique(held_out.fold, return_counts=True)[1].tolist() == [12] * 5
    assert in_row_order(held_out, "targets") == pytest.approx(Y[:, None].numpy())
    assert in_row_order(held_out, "predictions") == pytest.approx(expected, abs=2e-4)
    assert_path(monitor, vectorize)


def test_new_risk_is_the_training_error_plus_the_refits_optimism(vectorize):
    monitor = SUREMonitor(num_probes=2, folds=3, vectorize=vectorize)
    fit(linear(), in_order(), monitor, epochs=1)
    expected, reading = (
        optimism(fold_refits(linear, X, Y, monitor.held_out, 20, 1), X, Y),
        monitor.history.at(0),
    )
    assert len(np.unique(monitor.held_out.fold)) == 3
    assert expected > 0.01
    assert reading["train_loss"] == pytest.approx(reading["train_mse"])
    assert reading["new_risk"] - reading["train_loss"] == pytest.approx(expected, rel=0.01)
    assert 0 < reading["new_risk_stderr"] < reading["new_risk"]


@pytest.mark.parametrize("named_by", ["sample_id", "groups"])
def test_a_held_out_target_never_reaches_its_twin(named_by, vectorize):
    results = []
    for y in (Y, edited(Y, 7, 5.0)):
        monitor = SUREMonitor(num_probes=2, vectorize=vectorize, **{named_by: 2})
        fit(Regressor(lambda: mlp(nn.Dropout(0.2))), loader(X, y, ROWS, batch_size=20), monitor, epochs=3)
        results.append([in_row_order(monitor.held_out, name) for name in ("fold", "predictions")])
    (folds, before), (folds_after, after) = results
    assert folds.tolist() == folds_after.tolist()
    change = np.abs(after - before)[:, 0]
    assert change[folds == folds[7]].max() < 1e-6
    assert all(change[folds == other].max() > 1e-3 for other in set(folds) - {folds[7]})


def test_both_paths_agree():
    stacked, general = (SUREMonitor(num_probes=2, vectorize=vectorize) for vectorize in (True, False))
    for monitor in (stacked, general):
        fit(Regressor(optimizer=momentum), loader(X, Y), monitor, epochs=4, gradient_clip_val=0.5)
        assert_path(monitor, monitor is stacked)
    assert np.isfinite(stacked.history["new_risk"]).all()
    assert_same_curves(stacked.history, general.history, rel=2e-3)
    assert stacked.held_out.predictions == pytest.approx(general.held_out.predictions, abs=1e-4)


def test_folds_change_neither_the_users_run_nor_df(vectorize):
    runs = []
    for folds in (None, 0, 5):
        monitor = SUREMonitor(num_probes=2, folds=folds, vectorize=vectorize)
        module = Regressor(lambda: mlp(nn.BatchNorm1d(16), nn.Dropout(0.3)), momentum)
        fit(module, loader(X, Y, batch_size=20), *([] if folds is None else [monitor]), epochs=3)
        runs.append((module, torch.rand(1).item(), monitor))
    (plain, draw, _), (_, _, without), (watched, draw_after, with_folds) = runs
    assert same_weights(watched, plain)
    assert draw_after == draw
    for name in ("df", "risk"):
        assert with_folds.history[name] == pytest.approx(without.history[name], rel=1e-3)


def test_folds_resume(vectorize):
    straight, first, resumed = (SUREMonitor(num_probes=2, vectorize=vectorize) for _ in range(3))
    fit(Regressor(), in_order(), straight, epochs=4)
    fit(Regressor(), in_order(), first, epochs=2).save_checkpoint("half.ckpt")
    fit(Regressor(), in_order(), resumed, epochs=4, ckpt_path="half.ckpt")
    assert np.isfinite(resumed.history["new_risk"]).all()
    assert_same_curves(resumed.history, straight.history)
    assert resumed.held_out.predictions == pytest.approx(straight.held_out.predictions, abs=1e-6)


@pytest.mark.parametrize(
    ("arguments", "folds"),
    [
        ({}, 5),
        ({"folds": 0}, 0),
        ({"noise_std": 0.5}, 0),
        ({"error_bars": 2}, 0),
        ({"noise_std": 0.5, "folds": 4}, 4),
        ({"noise_std": 0.5, "groups": 3}, 5),
    ],
    ids=str,
)
def test_when_there_are_folds(arguments, folds):
    monitor = SUREMonitor(num_probes=2, **arguments)
    fit(Regressor(), loader(X, Y, torch.full((60,), 0.5), ROWS // 3, batch_size=60), monitor, epochs=1)
    assert (0 if monitor.held_out is None else len(np.unique(monitor.held_out.fold))) == folds
    assert np.isfinite(monitor.history["new_risk"][0]) == bool(folds)


@pytest.mark.parametrize("name", [int, "site {}".format], ids=["numbers", "names"])
def test_a_group_is_held_out_whole(name):
    rows = [(X[row], Y[row], name(row % 15)) for row in range(60)]
    monitor = SUREMonitor(num_probes=2, groups=2)
    fit(linear(), DataLoader(rows, 20), monitor, epochs=3)
    folds = in_row_order(monitor.held_out, "fold").reshape(4, 15)
    assert (folds == folds[0]).all()
    assert len(np.unique(folds)) == 5
    expected = refitted_predictions(linear, monitor.held_out)
    assert in_row_order(monitor.held_out, "predictions") == pytest.approx(expected, abs=1e-4)


def test_groups_that_cannot_make_folds():
    refused("group", batches=loader(X, Y, torch.zeros(60, dtype=torch.long)), groups=2)
    refused("groups", batches=loader(X, Y), groups="site")


def test_copies_count_once():
    once, copied = SUREMonitor(), SUREMonitor()
    fit(Regressor(), in_order(batch_size=60), once, epochs=6)
    fit(Regressor(), in_order(X.repeat(4, 1), Y.repeat(4), batch_size=240), copied, epochs=6)
    assert_same_curves(copied.history, once.history, rel=2e-3)


def test_scans_with_one_lab_value_share_a_fold():
    scans = X.repeat(3, 1) + 0.05 * torch.randn(180, 6, generator=torch.Generator().manual_seed(1))
    monitor = SUREMonitor(num_probes=2)
    fit(Regressor(), loader(scans, Y.repeat(3), batch_size=60), monitor, epochs=1)
    held_out = monitor.held_out
    assert len(set(zip(np.asarray(held_out.index) % 60, held_out.fold, strict=True))) == 60


def test_held_out_is_of_the_chosen_epoch_and_is_shown():
    stop, logger = SUREEarlyStopping(num_probes=2, min_delta=1e9), CSVLogger(".")
    fit(linear(), in_order(), stop, epochs=3, logger=logger)
    assert stop.best_epoch == 0
    expected = refitted_predictions(linear, stop.held_out, epochs=1)
    assert in_row_order(stop.held_out, "predictions") == pytest.approx(expected, abs=1e-4)
    rows = np.genfromtxt(f"{logger.log_dir}/metrics.csv", delimiter=",", names=True, deletechars="")
    assert rows["sure/new_risk"][:3] == pytest.approx(stop.history["new_risk"])
    assert "new rows" in stop.summary


NOISE = torch.tensor([0.5, 2.0])


def two_outputs(rows, seed):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, 6, generator=generator)
    return x, x[:, :2] + NOISE * torch.randn(rows, 2, generator=generator)


@pytest.fixture(scope="module")
def converged():
    """A fitted linear model's held-out rows, and its residuals on many new ones."""
    monitor, module, (x, y) = SUREMonitor(num_probes=2), linear(2), two_outputs(20_000, seed=1)
    fit(module, loader(*two_outputs(600, seed=0), batch_size=200), monitor, epochs=15)
    return monitor.held_out, (module(x) - y).detach().numpy()


def test_each_outputs_risk_is_its_error_on_new_rows(converged):
    held_out, residuals = converged
    error = np.mean(residuals**2, axis=0)
    # A squared Gaussian residual has a standard deviation of √2 times its mean.
    assert held_out.risk_stderr == pytest.approx(error * np.sqrt(2 / 600), rel=0.4)
    assert np.all(np.abs(held_out.risk - error) < 4 * error * np.sqrt(2 / 600))


@pytest.mark.parametrize("level", [0.5, 0.9])
def test_the_interval_covers_new_rows(converged, level):
    held_out, residuals = converged
    covered = np.mean(np.abs(residuals) < held_out.interval(level), axis=0)
    assert covered == pytest.approx([level, level], abs=4 * np.sqrt(level * (1 - level) / 600))


@pytest.mark.parametrize("level", [0, 1, 90])
def test_a_level_that_is_no_share(converged, level):
    with pytest.raises(ValueError, match="level"):
        converged[0].interval(level)


def test_the_dataframe_and_the_parity_plot():
    monitor = SUREMonitor(num_probes=2)
    fit(linear(), in_order(), monitor)
    held_out, (_, axes) = monitor.held_out, plt.subplots()
    frame = held_out.to_dataframe()
    assert frame.index.tolist() == list(held_out.index)
    for values in (held_out.fold, held_out.targets[:, 0], held_out.predictions[:, 0]):
        assert any(np.allclose(frame[column], values) for column in frame.select_dtypes("number"))
    assert held_out.plot(axes) is axes
    drawn = [part.get_offsets() for part in axes.collections] + [part.get_xydata() for part in axes.lines]
    (points,) = [np.asarray(part) for part in drawn if len(part) == 60]
    pairs = np.column_stack([held_out.targets, held_out.predictions])
    assert np.allclose(points, pairs) or np.allclose(points, pairs[:, ::-1])


def test_both_parts_of_a_complex_value_are_held_out_together(vectorize):
    """Each value has a weight of its own, so a twin learns nothing of one that it holds out."""

    class Spectrum(Regressor):
        def training_step(self, batch, batch_idx):
            return (torch.view_as_complex(self.network.weight) - batch[0][0]).abs().square().sum()

    measured = torch.complex(*table(rows=2, columns=30)[0])
    module = Spectrum(lambda: nn.Linear(2, 30), lambda parameters: torch.optim.SGD(parameters, lr=0.2))
    nn.init.zeros_(module.network.weight)
    monitor = SUREMonitor(0.5, 1, folds=3, vectorize=vectorize)
    fit(module, loader(measured[None]), monitor)
    assert monitor.held_out.predictions == pytest.approx(np.zeros((30, 2)), abs=1e-6)
