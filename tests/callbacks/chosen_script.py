"""A network that soon overfits. ``run`` fits it on two processes, and reports what each then finds."""

import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.nn import functional as F

from tests.cases import Regressor, fit, loader, mlp, table
from torchsure import SUREEarlyStopping

X, Y = table(noise=1.0)


class Overfitter(Regressor):
    def __init__(self):
        super().__init__(lambda: mlp(torch.nn.ReLU(), width=64))

    def on_train_epoch_end(self):
        self.log("own_error", error_of(self))

    def test_step(self, batch, batch_idx):
        self.log("error", F.mse_loss(self(batch[0]), batch[1]), sync_dist=True)

    def predict_step(self, batch, batch_idx):
        return self(batch[0])


def batches():
    return loader(X, Y, shuffle=False)


def error_of(module):
    return F.mse_loss(module(X.to(module.device)).cpu(), Y).item()


def file_error(path):
    return error_of(Overfitter.load_from_checkpoint(path, "cpu"))


def run(strategy, ckpt_path=None):
    stop, module, saver = SUREEarlyStopping(100), Overfitter(), ModelCheckpoint("run", save_last=True)
    options = {"strategy": strategy, "devices": 2, "accelerator": "cpu", "enable_checkpointing": True}
    fitter = fit(module, batches(), stop, saver, epochs=20, ckpt_path=ckpt_path, **options)
    report = {"in_memory": error_of(module)}
    if ckpt_path is None:
        report["tested"] = fitter.test(dataloaders=batches(), verbose=False)[0]["error"]
    return report | {
        "path": stop.best_model_path,
        "savers_path": saver.best_model_path,
        "logged": stop.history.at(stop.best_epoch)["train_mse"],
        "last": stop.history["train_mse"][-1],
    }
