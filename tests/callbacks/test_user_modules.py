"""Modules in the styles of Lightning's documentation and of public regression projects, with one line added."""

import lightning as L
import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, random_split

from tests.cases import ACCELERATOR, Regressor, fit, loader, table, with_step
from tests.oracles import assert_same_curves
from torchsure import SUREEarlyStopping, SUREMonitor


class AutoEncoder(L.LightningModule):
    """A tutorial's module: no forward, a label that it ignores, and a reshape in the step."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 3))
        self.decoder = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 16))

    def training_step(self, batch, batch_idx):
        pictures, _ = batch
        flat = pictures.view(pictures.size(0), -1)
        loss = F.mse_loss(self.decoder(self.encoder(flat)), flat)
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)


@pytest.mark.parametrize("target", [None, 0])
def test_tutorial_autoencoder(target, vectorize):
    pictures = table(columns=16)[0].view(-1, 1, 4, 4)
    batches, module = loader(pictures, torch.arange(48)), AutoEncoder()
    stop = SUREEarlyStopping(target=target, vectorize=vectorize)
    fit(module, batches, stop, epochs=5)
    error = F.mse_loss(module.decoder(module.encoder(pictures.flatten(1))), pictures.flatten(1))
    assert stop.history.at(stop.best_epoch)["train_mse"] == pytest.approx(error.item(), rel=1e-4)


class Houses(Dataset):
    """Rows as pandas gives them: float64 arrays, in a dict."""

    def __init__(self):
        self.x, self.y = (part.double().numpy() for part in table(rows=80))

    def __len__(self):
        return len(self.y)

    def __getitem__(self, row):
        return {"id": f"house-{row}", "features": self.x[row], "target": self.y[row]}


class HouseData(L.LightningDataModule):
    def setup(self, stage):
        self.train, self.val = random_split(Houses(), [64, 16], torch.Generator().manual_seed(0))

    def train_dataloader(self):
        return DataLoader(self.train, 16, shuffle=True, drop_last=True)

    def val_dataloader(self):
        return DataLoader(self.val, 16)


class Tabular(L.LightningModule):
    """A project template's module: hyperparameters, a shared step that casts, metrics and a scheduler."""

    def __init__(self, width=16, dropout=0.1, lr=0.01):
        super().__init__()
        self.save_hyperparameters()
        hidden = nn.Linear(6, width), nn.BatchNorm1d(width), nn.GELU(), nn.Dropout(dropout)
        self.model, self.criterion = nn.Sequential(*hidden, nn.Linear(width, 1)), nn.SmoothL1Loss()
        metrics = torchmetrics.MetricCollection([torchmetrics.MeanAbsoluteError(), torchmetrics.R2Score()])
        self.metrics = nn.ModuleDict({f"{stage}_": metrics.clone(f"{stage}/") for stage in ("train", "val")})
        self.best = torchmetrics.MinMetric()
        self.example_input_array = torch.zeros(2, 6)

    def forward(self, x):
        return self.model(x)

    def _shared_step(self, batch, stage):
        prediction, target = self.forward(batch["features"].float()).view(-1), batch["target"].float()
        loss = self.criterion(prediction, target)
        self.log(f"{stage}/loss", loss, prog_bar=True, on_epoch=True, batch_size=len(target))
        self.log_dict(self.metrics[f"{stage}_"](prediction, target), batch_size=len(target))
        return {"loss": loss, "predictions": prediction.detach()}

    def training_step(self, batch, batch_idx):
        return self._shared_step(batch, "train")

    def validation_step(self, batch, batch_idx):
        return self._shared_step(batch, "val")

    def on_validation_epoch_end(self):
        self.log("val/best", self.best(self.trainer.callback_metrics["val/loss"]))

    def on_train_epoch_end(self):
        for name, parameter in self.named_parameters():
            self.logger.experiment.add_histogram(name, parameter, self.current_epoch)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.lr)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val/loss"}}


def test_project_template():
    stop, module, data = SUREEarlyStopping(), Tabular(), HouseData()
    callbacks = [ModelCheckpoint(monitor="val/loss", save_last=True), LearningRateMonitor(), stop]
    L.Trainer(max_epochs=6, callbacks=callbacks, accelerator=ACCELERATOR, devices=1).fit(module, data)
    rows = data.train.indices
    fitted = module.eval()(torch.tensor(data.train.dataset.x[rows]).float()).detach().numpy()[:, 0]
    error = np.mean((fitted - data.train.dataset.y[rows]) ** 2)
    assert stop.history.at(stop.best_epoch)["train_mse"] == pytest.approx(error, rel=1e-4)
    assert stop.path == "vectorized", stop.path_reason
    assert Tabular.load_from_checkpoint(callbacks[0].best_model_path).hparams.width == 16


class Spectra(pl.LightningModule):
    """An older research module: the other package, an LSTM with a permute, and its own running totals."""

    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(1, 8, num_layers=2, dropout=0.1), nn.Linear(8, 1)
        self.losses, self.epoch_losses = [], []

    def forward(self, sequence):
        output, _ = self.lstm(sequence)
        return self.head(output[-1]), output

    def training_step(self, batch, batch_nb):
        x, y = batch
        prediction, _ = self(x.unsqueeze(-1).permute(1, 0, 2))
        loss = torch.sqrt(F.mse_loss(prediction, y.unsqueeze(1)))
        self.losses.append(loss.item())
        return {"loss": loss, "log": {"train_loss": loss}}

    def on_train_epoch_end(self):
        self.epoch_losses.append(np.mean(self.losses))
        self.losses = []

    def configure_optimizers(self):
        optimizer = torch.optim.RMSprop(self.parameters(), lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs)]


def test_research_module():
    (x, y), stop, module = table(), SUREEarlyStopping(), Spectra()
    fit(module, loader(x, y), stop, package=pl, epochs=4, gradient_clip_val=1.0)
    error = F.mse_loss(module.eval()(x.T[..., None])[0][:, 0], y)
    assert stop.history.at(stop.best_epoch)["train_mse"] == pytest.approx(error.item(), rel=1e-3)
    assert len(module.epoch_losses) == 4


def test_inputs_scaled_in_the_step_give_the_df_of_inputs_scaled_in_the_data(vectorize):
    (x, y), order = table(), torch.arange(48)
    in_step, in_data = (SUREMonitor(0.5, target=1, sample_id=2, vectorize=vectorize) for _ in range(2))
    fit(with_step(lambda self, x, y, _: F.mse_loss(self(x / 4), y))(), loader(4 * x, y, order), in_step)
    fit(Regressor(), loader(x, y, order), in_data)
    assert_same_curves(in_step.history, in_data.history)
