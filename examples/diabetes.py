"""A network on scikit-learn's diabetes table stops by itself, beside the same network left to overfit.

The unseen rows only score the two results; training never looks at them.
"""

import argparse
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from sklearn.datasets import load_diabetes
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from torchsure import SUREEarlyStopping


class Network(L.LightningModule):
    def __init__(self, width: int = 64, weight_decay: float = 0.0):
        super().__init__()
        self.weight_decay = weight_decay
        hidden = nn.Linear(10, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
        self.layers = nn.Sequential(*hidden, nn.Linear(width, 1))

    def forward(self, x):
        return self.layers(x)

    def training_step(self, batch, batch_idx):
        x, y = batch
        return nn.functional.mse_loss(self(x), y)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.001, weight_decay=self.weight_decay)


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
    epochs, data = 60 if arguments.quick else 300, Diabetes()

    L.seed_everything(0)
    stopped, stop = Network(), SUREEarlyStopping()
    logger = TensorBoardLogger(arguments.out, name="diabetes")
    L.Trainer(max_epochs=epochs, callbacks=[stop], logger=logger, devices=1, log_every_n_steps=9).fit(
        stopped, data
    )

    L.seed_everything(0)
    overfitted = Network()
    L.Trainer(max_epochs=epochs, logger=False, enable_checkpointing=False, devices=1).fit(overfitted, data)

    best = stop.history.at(stop.best_epoch)
    print(f"\n{'':18}{'epoch':>6}{'df':>7}{'SURE':>8}{'error on unseen rows':>23}")
    numbers = f"{stop.best_epoch:6}{best['df']:7.1f}{best['risk']:8.3f}{data.unseen_error(stopped):23.3f}"
    print(f"{'stopped by SURE':18}{numbers}")
    print(f"{'left to overfit':18}{epochs - 1:6}{'':15}{data.unseen_error(overfitted):23.3f}")
    stop.history.plot()[0].figure.savefig(arguments.out / "diabetes.png", dpi=110)
    print(
        f"\nThe curves are in {arguments.out / 'diabetes.png'}, and in: tensorboard --logdir {arguments.out}"
    )


if __name__ == "__main__":
    main()
