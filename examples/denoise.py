"""Denoise one picture by fitting a network to it, and stop before the network learns the noise too."""

import argparse
from pathlib import Path

import lightning as L
import matplotlib.pyplot as plt
import skimage
import torch
from torch import nn
from torch.utils.data import DataLoader

from torchsure import SUREEarlyStopping


def hourglass(width: int = 32):
    """A network from a fixed random code to a picture."""

    def block(inputs, stride=1):
        convolution = nn.Conv2d(inputs, width, 3, stride, padding=1, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(width), nn.LeakyReLU(0.2))

    down = block(8, 2), block(width, 2), block(width, 2)
    up = [nn.Sequential(nn.Upsample(scale_factor=2, mode="bilinear"), block(width)) for _ in range(3)]
    return nn.Sequential(*down, *up, nn.Conv2d(width, 1, 1), nn.Sigmoid())


class Prior(L.LightningModule):
    def __init__(self, width: int = 32):
        super().__init__()
        self.layers = hourglass(width)

    def forward(self, code):
        return self.layers(code)

    def training_step(self, batch, batch_idx):
        code, noisy = batch
        return nn.functional.mse_loss(self(code), noisy)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


class Picture(L.LightningDataModule):
    """A part of scikit-image's cameraman, with Gaussian noise."""

    def __init__(self, size: int = 64, noise_std: float = 0.1):
        super().__init__()
        part = skimage.transform.resize(skimage.data.camera()[48:240, 150:342], (size, size))
        generator = torch.Generator().manual_seed(1)
        self.clean = torch.tensor(part, dtype=torch.float32)[None]
        self.noisy = self.clean + noise_std * torch.randn(self.clean.shape, generator=generator)
        self.code = 0.1 * torch.rand(8, size, size, generator=generator)

    def train_dataloader(self):
        return DataLoader([(self.code, self.noisy)])


def denoise(picture, steps, *callbacks):
    L.seed_everything(0)
    prior = Prior()
    options = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False, "devices": 1}
    L.Trainer(max_epochs=steps, callbacks=list(callbacks), **options).fit(prior, picture)
    return prior(picture.code[None])[0]


def show(panels, clean, path):
    """Draw pictures side by side, each with its peak signal-to-noise ratio."""
    figure, axes = plt.subplots(1, len(panels), figsize=(3 * len(panels), 3.3), layout="constrained")
    for ax, (name, image) in zip(axes, panels.items(), strict=True):
        title = f"{name}: {-10 * (image - clean).detach().square().mean().log10():.1f} dB"
        print(title)
        ax.imshow(image[0].detach().numpy(), cmap="gray", vmin=0, vmax=1)
        ax.set_title(title, fontsize=11)
        ax.axis("off")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a smaller picture and fewer steps")
    parser.add_argument("--out", type=Path, default="results")
    arguments = parser.parse_args(argv)
    picture, steps = (Picture(size=24), 10) if arguments.quick else (Picture(), 2000)

    # Batch norm stays in train mode when this network predicts. The noise level is not given.
    stop = SUREEarlyStopping(predict_mode="train")
    stopped, overfitted = denoise(picture, steps, stop), denoise(picture, steps)

    panels = {
        "noisy": picture.noisy,
        f"chosen by SURE, step {stop.best_step}": stopped,
        f"step {steps}": overfitted,
    }
    show(panels, picture.clean, arguments.out / "denoise.png")


if __name__ == "__main__":
    main()
