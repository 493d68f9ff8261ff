"""A network on scikit-learn's diabetes table stops by itself, beside the same network left to overfit.

The unseen rows only score the two results; training never looks at them.
"""

import argparse
import logging
import warnings
from pathlib import Path

import lightning as L
import matplotlib.pyplot as plt
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from sklearn.datasets import load_diabetes
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from torchsure import SUREEarlyStopping


class Network(L.LightningModule):
    def __init__(self, width: int = 64, weight_decay: float = 0.0, lr: float = 0.001):
        super().__init__()
        self.weight_decay, self.lr = weight_decay, lr
        hidden = nn.Linear(10, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
        self.layers = nn.Sequential(*hidden, nn.Linear(width, 1))

    def forward(self, x):
        return self.layers(x)

    def training_step(self, batch, batch_idx):
        x, y = batch
        return nn.functional.mse_loss(self(x), y)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.lr, weight_decay=self.weight_decay)


class Diabetes(L.LightningDataModule):
    """265 patients to train on and 177 unseen, standardised by the first group."""

    def __init__(self, batch_size: int = 32):
        super().__init__()
        self.batch_size = batch_size
        table = torch.column_stack([torch.tensor(part) for part in load_diabetes(return_X_y=True)]).float()
        table = table[torch.randperm(len(table), generator=torch.Generator().manual_seed(0))]
        table = (table - table[:265].mean(dim=0)) / table[:265].std(dim=0)
        self.train, self.unseen = table[:265], table[265:]

    def train_dataloader(self):
        return DataLoader(
            TensorDataset(self.train[:, :-1], self.train[:, -1:]), self.batch_size, shuffle=True
        )

    def unseen_error(self, network):
        return nn.functional.mse_loss(network(self.unseen[:, :-1]), self.unseen[:, -1:]).item()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="fewer epochs")
    parser.add_argument("--out", type=Path, default="results")
    arguments = parser.parse_args(argv)
    epochs, data = 40 if arguments.quick else 300, Diabetes()
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    quiet = {"max_epochs": epochs, "devices": 1, "enable_progress_bar": False, "enable_model_summary": False}

    L.seed_everything(0, verbose=False)
    overfitted = Network()
    L.Trainer(logger=False, enable_checkpointing=False, **quiet).fit(overfitted, data)

    L.seed_everything(0, verbose=False)
    stopped, stop = Network(), SUREEarlyStopping()
    logger = TensorBoardLogger(arguments.out, name="diabetes", default_hp_metric=False)
    L.Trainer(callbacks=[stop], logger=logger, **quiet).fit(stopped, data)

    figure, axes = plt.subplots(1, 3, figsize=(11, 3.2), width_ratios=[4, 3, 3], layout="constrained")
    stop.history.plot(axes[:2])
    stop.held_out.plot(axes[2])
    figure.savefig(arguments.out / "diabetes.png", dpi=100)
    print(f"\nThe chosen model: {stop.best_model_path}")
    print(f"The curves: {arguments.out / 'diabetes.png'}, or tensorboard --logdir {arguments.out}")

    best = stop.history.at(stop.best_epoch)
    estimate = f"{best['new_risk']:.3f} ± {best['new_risk_stderr']:.3f}"
    row = "{:20}{:>6}{:>7}{:>16}{:>23}".format
    print("\n" + row("", "epoch", "df", "new_risk", "error on unseen rows"))
    print(row("left to overfit", epochs - 1, "", "", f"{data.unseen_error(overfitted):.3f}"))
    error = f"{data.unseen_error(stopped):.3f}"
    print(row("chosen by torchsure", stop.best_epoch, f"{best['df']:.1f}", estimate, error))


if __name__ == "__main__":
    main()
