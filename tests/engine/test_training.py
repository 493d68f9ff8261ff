"""Every way of training gives the df that refitting gives."""

import copy
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import optim
from torch.nn import functional as F

from tests.cases import Regressor, with_step
from tests.oracles import assert_df_matches_refit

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
