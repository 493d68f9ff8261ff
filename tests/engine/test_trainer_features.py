"""The Trainer's options, other callbacks and other stages, beside the twins."""

from functools import partial

import lightning as L
import pytest
import pytorch_lightning as pl
import torch
from lightning.pytorch.callbacks import BaseFinetuning, GradientAccumulationScheduler, LearningRateMonitor
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from torch import nn, optim
from torch.nn import functional as F

from tests.cases import ACCELERATOR, Hook, Regressor, fit, loader, mlp, table, trainer, with_step
from tests.engine.test_training import annealed
from tests.oracles import assert_df_matches_refit
from torchsure import SUREEarlyStopping, SUREMonitor

OPTIONS = {
    "accumulation": {"accumulate_grad_batches": 2},
    "clipping by norm": {"gradient_clip_val": 0.3},
    "clipping by value": {"gradient_clip_val": 0.05, "gradient_clip_algorithm": "value"},
    "float64": {"precision": "64-true"},
    "max_steps": {"epochs": -1, "max_steps": 8},
    "barebones": {"barebones": True},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_trainer_option(name, vectorize):
    assert_df_matches_refit(Regressor, vectorize, stacks=True, **OPTIONS[name])


def test_bfloat16():
    # The oracle predicts in float32, and the readout in bfloat16.
    assert_df_matches_refit(Regressor, None, precision="bf16-mixed", rel=0.05)


def test_float16_with_a_loss_scale():
    monitor, reference = SUREMonitor(0.5, 4), SUREMonitor(0.5, 4)
    scaler = torch.amp.GradScaler(ACCELERATOR, init_scale=256, growth_interval=4)
    fit(Regressor(), loader(), monitor, plugins=[MixedPrecision("16-mixed", ACCELERATOR, scaler)], epochs=3)
    fit(Regressor(), loader(), reference, epochs=3)
    assert scaler.get_scale() == 1024
    assert monitor.history["df"] == pytest.approx(reference.history["df"], rel=0.03)


class Thaw(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.network[:2], train_bn=False)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.network[:2], optimizer, lr=0.05)


def set_rate(trainer, module):
    trainer.optimizers[0].param_groups[0]["lr"] = 0.02 * (1 + trainer.global_step)


def set_dropout(trainer, module):
    module.network[2].p = 0.2 * trainer.current_epoch


@pytest.mark.parametrize(
    "extra",
    [
        lambda: [Thaw()],
        lambda: [GradientAccumulationScheduler({1: 2})],
        lambda: [Hook(on_train_batch_start=set_rate)],
        lambda: [Hook(on_train_epoch_start=set_dropout)],
    ],
    ids=["fine-tuning", "accumulation schedule", "rate", "dropout schedule"],
)
def test_other_callbacks(extra, vectorize):
    def optimizer(parameters):
        return optim.SGD([p for p in parameters if p.requires_grad], lr=0.1, momentum=0.5)

    assert_df_matches_refit(
        lambda: Regressor(lambda: mlp(nn.BatchNorm1d(16), nn.Dropout(0.1)), optimizer), vectorize, extra=extra
    )


def test_scalar_buffer_set_by_a_callback(vectorize):
    class Weighted(with_step(annealed)):
        def __init__(self):
            super().__init__()
            self.register_buffer("strength", torch.tensor(0.0))

    hook = Hook(
        on_train_epoch_start=lambda trainer, module: module.strength.fill_(0.1 * trainer.current_epoch)
    )
    assert_df_matches_refit(Weighted, vectorize, extra=lambda: [hook])


def test_validation_loader_beside_it(vectorize):
    def validation_step(self, batch, batch_idx):
        self.last_prediction = self(batch[0])
        self.log("val_loss", F.mse_loss(self.last_prediction, batch[1]))

    make = partial(with_step(None, validation_step=validation_step), lambda: mlp(nn.Dropout(0.2)))
    validation = loader(*table(seed=1), shuffle=False)
    assert_df_matches_refit(make, vectorize, validation=validation, val_check_interval=2)


def test_plateau_scheduler_can_monitor_the_risk():
    def configure(parameters):
        optimizer = optim.Adam(parameters, 0.05)
        scheduler = optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "sure/risk"}

    callbacks = SUREMonitor(), LearningRateMonitor()
    fitted = fit(Regressor(optimizer=configure), loader(), *callbacks, epochs=20, logger=CSVLogger("."))
    assert fitted.optimizers[0].param_groups[0]["lr"] < 0.05


def test_pytorch_lightning_package(vectorize):
    methods = {name: vars(Regressor)[name] for name in ("forward", "training_step", "configure_optimizers")}

    class Other(type("Base", (pl.LightningModule,), methods)):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.network, self.loss, self.make_optimizer = mlp(), F.mse_loss, partial(optim.Adam, lr=0.02)

    assert_df_matches_refit(Other, vectorize, stacks=True, package=pl)


class Tunable(Regressor):
    lr, batch_size = 0.02, 16

    def configure_optimizers(self):
        return optim.Adam(self.parameters(), self.lr)

    def train_dataloader(self):
        return loader(batch_size=self.batch_size)


def test_tuner():
    tuned, reference, module = SUREEarlyStopping(), SUREEarlyStopping(), Tunable()
    fitter = trainer(tuned, epochs=3)
    Tuner(fitter).scale_batch_size(module, max_trials=1, init_val=8)
    Tuner(fitter).lr_find(module, num_training=5, update_attr=False)
    torch.manual_seed(1)
    fitter.fit(module)
    fresh = Tunable()
    fresh.batch_size = module.batch_size
    torch.manual_seed(1)
    trainer(reference, epochs=3).fit(fresh)
    assert tuned.history["df"] == pytest.approx(reference.history["df"], rel=1e-3)


def test_fast_dev_run_and_other_stages():
    stop, module = SUREEarlyStopping(), with_step(None, test_step=lambda self, batch: None)()
    fitter = L.Trainer(callbacks=[stop], fast_dev_run=True, accelerator=ACCELERATOR, devices=1)
    fitter.fit(module, loader())
    fitter.test(module, loader(shuffle=False))
    assert stop.history["epoch"].tolist() == [0]
