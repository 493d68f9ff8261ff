"""Modules, data and a quiet Trainer that the callback tests share."""

import lightning as L
import numpy as np
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

ACCELERATOR = "cuda" if torch.cuda.is_available() else "cpu"
"""Where there is a GPU, every callback test runs on it."""
QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def trainer(*callbacks, package=L, epochs=2, **options):
    defaults = QUIET | {"accelerator": ACCELERATOR, "devices": 1, "max_epochs": epochs}
    return package.Trainer(callbacks=list(callbacks), **(defaults | options))


def fit(module, data, *callbacks, ckpt_path=None, validation=None, **options):
    fitter = trainer(*callbacks, **options)
    fitter.fit(module, data, validation, ckpt_path=ckpt_path)
    return fitter


def table(rows=48, columns=6, noise=0.5, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, columns, generator=generator)
    return x, x[:, 0].sin() + x[:, 1] + noise * torch.randn(rows, generator=generator)


def loader(*tensors, batch_size=16, shuffle=True, **options):
    return DataLoader(TensorDataset(*(tensors or table())), batch_size, shuffle=shuffle, **options)


def mlp(*middle, inputs=6, width=16, outputs=1):
    return nn.Sequential(nn.Linear(inputs, width), *middle, nn.Tanh(), nn.Linear(width, outputs))


class Regressor(L.LightningModule):
    """A module as a user would write it. Making one seeds torch, so two of a kind train alike."""

    def __init__(self, network=mlp, optimizer=None, loss=nn.functional.mse_loss):
        super().__init__()
        torch.manual_seed(0)
        self.network, self.loss = network(), loss
        self.make_optimizer = optimizer or adam

    def forward(self, x):
        return self.network(x).squeeze(-1)

    def training_step(self, batch, batch_idx):
        loss = self.loss(self(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def adam(parameters):
    return torch.optim.Adam(parameters, lr=0.02)


def with_step(step, base=Regressor, **methods):
    """A ``Regressor`` class with another ``training_step(self, x, y)`` and other methods."""
    if step is not None:
        methods["training_step"] = lambda self, batch, batch_idx: step(self, *batch)
    return type("Custom", (base,), methods)


def same_weights(a, b):
    pairs = zip(a.state_dict().values(), b.state_dict().values(), strict=True)
    return all(torch.equal(p.cpu(), q.cpu()) for p, q in pairs)


def assert_within_error(history, expected, reading=-1):
    """Within four standard errors, which must be few enough to expose a df that is wrong by a quarter."""
    df, stderr = history["df"][reading], history["df_stderr"][reading]
    assert np.all(np.abs(df - expected) < 4 * stderr), (df, stderr, expected)
    assert np.all(4 * stderr < 0.2 * np.asarray(expected)), (stderr, expected)


class Hook(L.Callback, pl.Callback):
    """A callback from functions of the trainer and the module."""

    def __init__(self, **hooks):
        for name, hook in hooks.items():
            setattr(self, name, lambda trainer, module, *_, hook=hook: hook(trainer, module))


def momentum(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.8)


def edited(tensor, index, value):
    tensor = tensor.clone()
    tensor[index] = value
    return tensor


def collated(form, *tensors, **options):
    """A loader whose batches are ``form(*fields)``."""
    return loader(*tensors, collate_fn=lambda rows: form(*default_collate(rows)), **options)


def are_perturbed(targets, original):
    """Whether a step is a twin's, told as a user could tell it."""
    return not torch.isin(targets.detach().cpu(), original).all()
