"""The runs behind the stored files, and the script that wrote them with torchsure 0.1.0 (commit 5fc0ff8):

    PYTHONPATH=<a checkout of that commit> python tests/released/runs.py

The files stand for what users already have on disk, so never write them again with a later version.
"""

import json
import shutil
import tempfile
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from torchsure import SUREEarlyStopping, SUREMonitor

FOLDER = Path(__file__).with_name("version_1")
EPOCHS = 24

# The callback, its arguments, the network or data, and the step of the checkpoint. An epoch has three steps.
RUNS = {
    "vectorized_given": (SUREEarlyStopping, {"vectorize": True, "noise_std": 1.0}, "plain", 12),
    "vectorized_unknown": (SUREEarlyStopping, {"vectorize": True, "patience": 12}, "plain", 36),
    "general_given": (SUREEarlyStopping, {"vectorize": False, "noise_std": 1.0, "patience": 6}, "plain", 36),
    "general_unknown": (SUREEarlyStopping, {"vectorize": False, "patience": 12}, "plain", 12),
    "vectorized_batch_norm": (SUREEarlyStopping, {"vectorize": True}, "batch norm", 36),
    "general_batch_norm": (SUREEarlyStopping, {"vectorize": False, "noise_std": 1.0}, "batch norm", 12),
    "duplicated_rows": (SUREEarlyStopping, {"vectorize": True}, "duplicated rows", 12),
    "mid_epoch": (SUREEarlyStopping, {"vectorize": True, "noise_std": 1.0}, "plain", 13),
    "monitor": (SUREMonitor, {"vectorize": False, "every_n_epochs": 3}, "plain", 12),
}


class Network(L.LightningModule):
    def __init__(self, batch_norm):
        super().__init__()
        torch.manual_seed(0)
        norm = nn.BatchNorm1d(12) if batch_norm else nn.Identity()
        self.layers = nn.Sequential(nn.Linear(6, 12, bias=not batch_norm), norm, nn.Tanh(), nn.Linear(12, 1))

    def forward(self, x):
        return self.layers(x).squeeze(1)

    def training_step(self, batch, batch_idx):
        return nn.functional.mse_loss(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.03)


def train(name, *savers, ckpt_path=None):
    """Returns the callback, and the training error of the weights that the fit leaves."""
    kind, arguments, variant, _ = RUNS[name]
    x, y = torch.load(FOLDER / "rows.pt", weights_only=True)
    if variant == "duplicated rows":
        x[40:], y[40:] = x[:8], y[:8]
    callback, network = kind(num_probes=2, verbose=False, **arguments), Network(variant == "batch norm")
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    L.Trainer(
        max_epochs=EPOCHS,
        callbacks=[callback, *savers],
        accelerator="cpu",
        enable_checkpointing=bool(savers),
        **quiet,
    ).fit(network, DataLoader(TensorDataset(x, y), 16), ckpt_path=ckpt_path)
    return callback, nn.functional.mse_loss(network.eval()(x), y).item()


def write():
    FOLDER.mkdir()
    torch.manual_seed(0)
    x = torch.randn(48, 6)
    torch.save((x, x[:, 0].sin() + x[:, 1] + torch.randn(48)), FOLDER / "rows.pt")
    for name, (*_, step) in RUNS.items():
        with tempfile.TemporaryDirectory() as scratch:
            when = {"every_n_train_steps": step} if step % 3 else {}
            train(name, ModelCheckpoint(scratch, "{step}", save_top_k=-1, **when))
            path = shutil.copy(Path(scratch, f"step={step}.ckpt"), FOLDER / f"{name}.ckpt")
        callback, error = train(name, ckpt_path=path)
        resumed = {
            "best_epoch": callback.history.best_epoch,
            "stopped_epoch": getattr(callback, "stopped_epoch", None),
            "path": callback.path,
            "error": error,
            "columns": {column: values.tolist() for column, values in callback.history.items()},
        }
        (FOLDER / f"{name}.json").write_text(json.dumps(resumed) + "\n")
        if name == "general_unknown":
            callback.history.save(FOLDER / "history.json")


if __name__ == "__main__":
    write()
