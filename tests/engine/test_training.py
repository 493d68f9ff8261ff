"""Every way of training gives the df that refitting gives."""

import copy
from functools import partial
from types import SimpleNamespace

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
from tests.oracles import assert_df_matches_refit
from torchsure import SUREEarlyStopping, SUREMonitor

OPTIMIZERS = {
    "SGD": {"lr": 0.05, "momentum": 0.9, "nesterov": True, "weight_decay": 0.01},
    "Adam": {"lr": 0.02, "amsgrad": True},
    "AdamW": {"lr": 0.02},
    "Adagrad": {"lr": 0.1},
    "Adadelta": {"lr": 3.0},
    "Adamax": {"lr": 0.03},
    "ASGD": {"lr": 0.1},
    "NAdam": {"lr": 0.02},
    "RAdam": {"lr": 0.1},
    "RMSprop": {"lr": 0.005, "centered": True, "momentum": 0.5},
    "Rprop": {"lr": 0.02},
    "Adafactor": {"lr": 0.1},
    "LBFGS": {"lr": 0.3, "max_iter": 2, "line_search_fn": "strong_wolfe"},
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer(name, vectorize):
    optimizer = partial(getattr(optim, name), **OPTIMIZERS[name])
    stacks = name not in ("Adafactor", "LBFGS")
    assert_df_matches_refit(lambda: Regressor(optimizer=optimizer), vectorize, stacks=stacks, epochs=5)


def scheduled(scheduler, interval):
    def configure(parameters):
        parameters = list(parameters)
        optimizer = optim.Adam([{"params": parameters[:2], "lr": 0.01}, {"params": parameters[2:]}], lr=0.04)
        return [optimizer], [{"scheduler": scheduler(optimizer), "interval": interval}]

    return lambda: Regressor(optimizer=configure)


class Manual(Regressor):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            with optimizer.toggle_model():
                self.manual_backward(F.mse_loss(self(batch[0]), batch[1]))
                self.clip_gradients(optimizer, 0.5)
                optimizer.step()
                optimizer.zero_grad()
        self.lr_schedulers().step()

    def configure_optimizers(self):
        first, last = (
            optim.Adam(self.network[0].parameters(), 0.02),
            optim.SGD(self.network[-1].parameters(), 0.2),
        )
        return [first, last], [optim.lr_scheduler.ExponentialLR(first, 0.9)]


def clamp(self, *_):
    self.network[0].weight.data = self.network[0].weight.data.clamp(-0.2, 0.2)


def warm_up(self, epoch, batch_idx, optimizer, closure):
    for group in optimizer.param_groups:
        group["lr"] = 0.005 * (1 + self.trainer.global_step)
    optimizer.step(closure=closure)


def anneal(self):
    self.strength = 0.1 * self.current_epoch


def annealed(self, x, y):
    return F.mse_loss(self(x), y) + getattr(self, "strength", 0) * self.network[0].weight.square().sum()


def with_weight_noise(parameters):
    def add_noise(optimizer, args, kwargs):
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.data += 0.01 * torch.randn_like(parameter)

    optimizer = optim.Adam(parameters, 0.02)
    optimizer.register_step_post_hook(add_noise)
    return optimizer


class Configured(Regressor):
    """Anneals a penalty from the third epoch on, after the early audits, through nested settings."""

    def __init__(self):
        super().__init__()
        self.config, self.factor = {"penalty": SimpleNamespace(weight=0.0)}, torch.zeros(())

    def on_train_epoch_start(self):
        self.config["penalty"].weight = self.hparams["weight"] = float(self.current_epoch > 1)
        self.factor.fill_(0.3 * (self.current_epoch > 1))

    def training_step(self, batch, batch_idx):
        weight = self.config["penalty"].weight * self.hparams["weight"] * self.factor
        return F.mse_loss(self(batch[0]), batch[1]) + weight * self.network[0].weight.square().sum()


class OwnAverage(Regressor):
    def __init__(self):
        super().__init__()
        self.average = copy.deepcopy(self.network).requires_grad_(False)

    def forward(self, x):
        return (self.network if self.training else self.average)(x)[:, 0]

    def on_train_batch_end(self, outputs, batch, batch_idx):
        for average, parameter in zip(self.average.parameters(), self.network.parameters(), strict=True):
            average.lerp_(parameter.detach(), 0.3)


MODULES = {
    "settings changed in place": Configured,
    "an average that the module keeps": OwnAverage,
    "one cycle": scheduled(lambda o: optim.lr_scheduler.OneCycleLR(o, 0.05, total_steps=9), "step"),
    "step decay": scheduled(lambda o: optim.lr_scheduler.StepLR(o, 1, 0.3), "epoch"),
    "tensor rate": lambda: Regressor(optimizer=lambda p: optim.Adam(p, lr=torch.tensor(0.02), foreach=False)),
    "hook on the optimiser": lambda: Regressor(optimizer=with_weight_noise),
    "manual": Manual,
    "clamp at batch end": with_step(None, on_train_batch_end=clamp),
    "clamp at batch start": with_step(None, on_train_batch_start=clamp),
    "clamp at epoch start": with_step(None, on_train_epoch_start=clamp),
    "clamp at epoch end": with_step(None, on_train_epoch_end=clamp),
    "clamp before the update": with_step(None, on_before_optimizer_step=clamp),
    "warm-up in optimizer_step": with_step(None, optimizer_step=warm_up),
    "annealed penalty": with_step(annealed, on_train_epoch_start=anneal),
    "initialised at train start": with_step(None, on_train_start=clamp),
}


@pytest.mark.parametrize("name", MODULES)
def test_module(name, vectorize):
    stacks = name in ("one cycle", "step decay", "annealed penalty", "initialised at train start")
    assert_df_matches_refit(MODULES[name], vectorize, stacks=stacks or None)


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
