import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.nn import functional as F

from tests.cases import Hook, Regressor, fit, loader, mlp, table
from torchsure import SUREEarlyStopping, SUREMonitor

X, Y = table(noise=1.0)


def overfitter():
    return Regressor(lambda: mlp(torch.nn.ReLU(), width=64))


def train_mse(module):
    return F.mse_loss(module.eval()(X), Y).item()


def test_stops_by_itself_says_why_and_restores_the_best(vectorize, capsys):
    stop, module = SUREEarlyStopping(vectorize=vectorize), overfitter()
    fitter = fit(module, loader(X, Y), stop, epochs=1000)
    assert stop.best_epoch < stop.stopped_epoch == fitter.current_epoch - 1 < 200
    assert train_mse(module) == pytest.approx(stop.history["train_mse"][stop.best_epoch], rel=1e-5)
    printed = " ".join(capsys.readouterr().out.split())
    assert f"Stopped after epoch {stop.stopped_epoch} because" in printed
    assert f"best epoch, {stop.best_epoch}" in printed
    assert stop.leverages.values.sum() == pytest.approx(stop.history["df"][stop.best_epoch], rel=1e-4)


@pytest.mark.parametrize("restore", [True, False])
def test_ending_at_max_epochs(restore):
    stop, module = SUREEarlyStopping(patience=100, restore_best=restore), overfitter()
    fit(module, loader(X, Y), stop, epochs=30)
    assert stop.stopped_epoch is None
    assert stop.best_epoch < 29
    assert train_mse(module) == pytest.approx(
        stop.history["train_mse"][stop.best_epoch if restore else -1], rel=1e-5
    )


def test_patience_counts_readings():
    stop = SUREEarlyStopping(patience=2, every_n_epochs=5)
    fit(overfitter(), loader(X, Y), stop, epochs=200)
    assert stop.history["epoch"][-3] == stop.best_epoch


def test_a_plateau_before_min_epochs_does_not_stop_a_later_improvement():
    def rate(trainer, module):
        trainer.optimizers[0].param_groups[0]["lr"] = 0.001 * (trainer.current_epoch >= 8)

    stop = SUREEarlyStopping(patience=2, noise_std=0.5, min_delta=1e-4)
    fitter = fit(Regressor(), loader(), stop, Hook(on_train_epoch_start=rate), epochs=20, min_epochs=12)
    assert fitter.current_epoch == 20
    assert stop.best_epoch == 19


def test_a_model_that_diverges_is_stopped_and_restored(vectorize):
    def rate(trainer, module):
        trainer.optimizers[0].param_groups[0]["lr"] = 1e30 if trainer.current_epoch == 3 else 0.05

    stop, module = SUREEarlyStopping(vectorize=vectorize), Regressor(optimizer=torch.optim.SGD)
    fit(module, loader(X, Y), stop, Hook(on_train_epoch_start=rate), epochs=20)
    assert (stop.best_epoch, stop.stopped_epoch) == (2, 3)
    assert "no longer finite" in stop.summary
    assert train_mse(module) == pytest.approx(stop.history["train_mse"][2], rel=1e-5)


@pytest.mark.parametrize("order", [1, -1])
def test_stock_callbacks_act_on_the_current_risk(order):
    monitor, best = SUREMonitor(), ModelCheckpoint(monitor="sure/risk")
    callbacks = [monitor, EarlyStopping("sure/risk", patience=3), best][::order]
    fit(overfitter(), loader(X, Y), *callbacks, epochs=200, enable_checkpointing=True)
    chosen = np.argmin(monitor.history["risk"])
    assert monitor.history["epoch"][-1] == chosen + 3
    loaded = Regressor.load_from_checkpoint(best.best_model_path, "cpu", network=lambda: overfitter().network)
    assert train_mse(loaded) == pytest.approx(monitor.history["train_mse"][chosen], rel=1e-5)
