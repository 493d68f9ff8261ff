"""Ways of training that would give a wrong number are refused before the first reading, and the remedy works."""

from types import SimpleNamespace

import lightning as L
import psutil
import pytest
from lightning.pytorch import callbacks as stock
from lightning.pytorch import strategies
from torch import nn
from torch.nn import functional as F

from tests.cases import ACCELERATOR, Hook, Regressor, are_perturbed, fit, loader, mlp, table, with_step
from tests.oracles import assert_df_matches_refit, refused
from torchsure import SUREEarlyStopping, SUREMonitor, UnsupportedSetupError
from torchsure._lightning import preflight

X, Y = table()


def scale_weights(module, *_):
    module.network[0].weight.data.mul_(0.99)


def shift_gradient(module, *_):
    module.network[0].weight.grad.add_(0.1)


EDITS = {
    "weights after each step": ("on_train_batch_end", scale_weights),
    "weights within the step": ("on_before_optimizer_step", scale_weights),
    "gradients": ("on_before_optimizer_step", shift_gradient),
}


@pytest.mark.parametrize("name", EDITS)
def test_a_callback_that_edits_from_the_start_belongs_in_the_module(name, vectorize):
    hook, edit = EDITS[name]
    outsider = Hook(**{hook: lambda trainer, module: edit(module)})
    refused("callback|hook", callbacks=[outsider], steps=3, vectorize=vectorize)
    assert_df_matches_refit(with_step(None, **{hook: edit}), vectorize)


def test_a_step_that_rejects_perturbed_targets():
    def step(self, x, y):
        assert y.requires_grad or (y >= 0).all()
        return F.mse_loss(self(x), y)

    refused("twin", with_step(step)(), loader(X, Y.clamp(min=0)), steps=3)
    assert_df_matches_refit(Regressor, None, lambda: (X, Y.clamp(min=0)))


def test_dataloader_iter():
    refused("dataloader_iter", with_step(None, training_step=lambda self, dataloader_iter: None)())


def test_pruning():
    refused("(?i)pruning", callbacks=[stock.ModelPruning("l1_unstructured")])


@pytest.mark.parametrize("strategy", [strategies.FSDPStrategy, strategies.DeepSpeedStrategy])
def test_sharded_strategies(strategy):
    # Neither can be set up without a GPU, and only the class matters.
    fitter = L.Trainer(accelerator="cpu")
    fitter._accelerator_connector.strategy = object.__new__(strategy)
    fitter.strategy._lightning_module = Regressor()
    with pytest.raises(UnsupportedSetupError, match=strategy.__name__):
        SUREMonitor().setup(fitter, fitter.lightning_module, "fit")


STALE = {
    "check_on_train_epoch_end": (stock.EarlyStopping, {}, True, {"check_val_every_n_epoch": 2}),
    "save_on_train_epoch_end": (stock.ModelCheckpoint, {}, True, {"val_check_interval": 2}),
    "every_n_epochs": (stock.ModelCheckpoint, {"every_n_train_steps": 2}, 1, {}),
}


@pytest.mark.parametrize("remedy", STALE)
def test_stock_callbacks_that_would_read_a_stale_risk(remedy):
    kind, arguments, value, options = STALE[remedy]
    options = options | {"enable_checkpointing": True}
    refused(remedy, callbacks=[kind(monitor="sure/risk", **arguments)], options=options)
    monitor, mended = SUREMonitor(0.5, 2), kind(monitor="sure/risk", **{remedy: value})
    fit(Regressor(), loader(), monitor, mended, **options)
    best = mended.best_score if kind is stock.EarlyStopping else mended.best_model_score
    assert float(best) == pytest.approx(monitor.history["risk"].min())


def test_callbacks_that_disagree():
    refused("arguments", callbacks=[SUREEarlyStopping(seed=1)])


@pytest.mark.skipif(ACCELERATOR != "cpu", reason="stands in for the host's memory")
def test_twins_that_do_not_fit_in_memory(monkeypatch):
    memory = SimpleNamespace(**psutil.virtual_memory()._asdict() | {"available": 200_000_000})
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    module = Regressor(lambda: mlp(nn.Linear(1100, 1100), width=1100))
    refused("num_probes", module, noise_std=0.5, num_probes=64)
    monitor = SUREMonitor(0.5, 1)
    fit(module, loader(batch_size=48), monitor, epochs=1)
    assert monitor.history["train_mse"][0] == pytest.approx(F.mse_loss(module(X), Y).item(), rel=1e-3)


def test_a_static_graph():
    trainer = SimpleNamespace(
        strategy=strategies.DDPStrategy(static_graph=True), lightning_module=Regressor(), callbacks=[]
    )
    with pytest.raises(UnsupportedSetupError, match=r"static_graph.*Leave it out"):
        preflight.check_trainer(trainer, every_n_epochs=1)
    trainer.strategy = strategies.DDPStrategy()
    preflight.check_trainer(trainer, every_n_epochs=1)


def test_a_constraint_in_a_hook_that_fails_on_a_twin():
    def constrain_and_check(self, outputs, batch, batch_idx):
        scale_weights(self)
        assert not are_perturbed(batch[1], Y)

    refused(
        "a hook that does nothing else", with_step(None, on_train_batch_end=constrain_and_check)(), steps=1
    )
    assert_df_matches_refit(with_step(None, on_train_batch_end=scale_weights), vectorize=None)
