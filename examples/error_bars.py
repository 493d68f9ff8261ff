"""Fit a spectrum whose points come with error bars, and see which points the network follows most."""

import argparse
from pathlib import Path

import lightning as L
import matplotlib.pyplot as plt
import torch
from torch import nn
from torch.utils.data import DataLoader, StackDataset

from torchsure import SUREEarlyStopping


class Curve(L.LightningModule):
    def __init__(self, frequencies: int = 24):
        super().__init__()
        self.register_buffer("frequencies", torch.linspace(1, 50, frequencies))
        self.scales = nn.Parameter(self.frequencies.reciprocal().repeat(2))
        self.layers = nn.Sequential(nn.Linear(2 * frequencies, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, x):
        phases = x[:, None] * self.frequencies
        return self.layers(self.scales * torch.cat([phases.sin(), phases.cos()], dim=1))[:, 0]

    def training_step(self, batch, batch_idx):
        return ((self(batch["x"]) - batch["y"]) / batch["sigma"]).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.003)


class Spectrum(L.LightningDataModule):
    """Two simulated peaks, measured less precisely towards the right."""

    def __init__(self, points: int = 150):
        super().__init__()
        self.x = torch.linspace(-1, 1, points)
        self.clean = (-30 * (self.x + 0.4) ** 2).exp() + 0.7 * (-12 * (self.x - 0.4) ** 2).exp()
        self.sigma = 0.12 + 0.07 * self.x
        self.y = self.clean + self.sigma * torch.randn(points, generator=torch.Generator().manual_seed(1))

    def train_dataloader(self):
        return DataLoader(StackDataset(x=self.x, y=self.y, sigma=self.sigma), batch_size=len(self.x))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="fewer epochs")
    parser.add_argument("--out", type=Path, default="results")
    arguments = parser.parse_args(argv)

    L.seed_everything(0)
    data, curve, stop = Spectrum(), Curve(), SUREEarlyStopping(error_bars="sigma", num_probes=64)
    epochs = 20 if arguments.quick else 2000
    L.Trainer(max_epochs=epochs, callbacks=[stop], logger=False, enable_checkpointing=False, devices=1).fit(
        curve, data
    )

    fitted = curve(data.x).detach()
    estimate = stop.history.at(stop.best_epoch)["signal_mse"]
    print(
        f"Error against the clean curve: {(fitted - data.clean).square().mean():.4f}, estimated as {estimate:.4f}."
    )
    figure, (top, bottom) = plt.subplots(2, sharex=True, height_ratios=[2, 1], layout="constrained")
    top.errorbar(data.x, data.y, data.sigma, fmt=".", color="0.6", linewidth=0.6, label="measured")
    top.plot(data.x, fitted, zorder=3, label=f"fit at epoch {stop.best_epoch}")
    top.plot(data.x, data.clean, "k--", zorder=3, linewidth=1, label="clean")
    top.legend()
    leverages = stop.leverages
    bottom.errorbar(data.x[leverages.index], leverages.values, leverages.stderr, fmt=".", linewidth=0.6)
    bottom.set(xlabel="x", ylabel="leverage")
    arguments.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(arguments.out / "error_bars.png")


if __name__ == "__main__":
    main()
