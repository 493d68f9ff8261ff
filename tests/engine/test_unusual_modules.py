"""Modules that cannot be copied, or that reach for the trainer's tools, work as any other."""

import importlib
import threading

import lightning as L
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.nn import functional as F

from tests.cases import Regressor, fit, loader, momentum, table, with_step
from tests.oracles import assert_df_matches_refit, assert_path, assert_same_curves, refused
from torchsure import SUREMonitor

X, Y = table()


def test_a_module_that_cannot_be_copied(vectorize):
    def step(self, x, y):
        with self.lock:
            return F.mse_loss(self(x), y)

    def make():
        module = with_step(step)()
        module.lock = threading.Lock()
        return module

    assert_df_matches_refit(make, vectorize, stacks=True)


def test_a_lazy_layer_that_never_runs():
    def make(runs_once):
        module = Regressor(optimizer=momentum)
        module.spare = nn.LazyLinear(2)
        if runs_once:
            module.spare(torch.ones(3))
        return module

    refused("lazy layer", make(runs_once=False), steps=1)
    assert_df_matches_refit(lambda: make(runs_once=True), None)


def test_a_step_that_uses_the_loggers_folder(vectorize):
    def step(self, x, y):
        self.figure_path = self.logger.log_dir + "/figure.png"
        return F.mse_loss(self(x), y)

    assert_df_matches_refit(with_step(step), vectorize, logger=CSVLogger("."))


def test_the_pytorch_profiler():
    profiled, reference = SUREMonitor(0.5, 1), SUREMonitor(0.5, 1)
    fit(Regressor(), loader(batch_size=48), profiled, profiler="pytorch")
    fit(Regressor(), loader(batch_size=48), reference)
    assert_same_curves(profiled.history, reference.history)


USERS_FILE = """
from tests.cases import Regressor

class Model(Regressor):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.network[0].weight.data.clamp_(-0.2, 0.2)
"""


def test_a_users_file_named_like_lightning(tmp_path, monkeypatch):
    (tmp_path / "pytorch_lightning_model.py").write_text(USERS_FILE)
    monkeypatch.syspath_prepend(tmp_path)
    assert_df_matches_refit(importlib.import_module("pytorch_lightning_model").Model, None)


def test_a_subclass_that_calls_super_in_every_training_hook():
    def passing_on(name):
        return lambda self, *args, **kwargs: getattr(SUREMonitor, name)(self, *args, **kwargs)

    hooks = [name for name in vars(L.Callback) if name.startswith(("on_train", "on_before", "on_after"))]
    subclassed = type("Subclass", (SUREMonitor,), {name: passing_on(name) for name in hooks})()
    reference = SUREMonitor()
    for monitor in (subclassed, reference):
        fit(Regressor(), loader(), monitor, epochs=3)
    assert_same_curves(subclassed.history, reference.history)
    assert_path(subclassed, stacked=True)
