"""chemprop: a message-passing network that trains on scaled targets and predicts in the original units."""

from itertools import product

import lightning as L
import numpy as np
import torch
from chemprop import data, featurizers, models, nn
from sklearn.preprocessing import StandardScaler

from benchmarks.libraries.case import EPOCHS, QUIET, Case, noisy

HEADS = ["C", "O", "N", "F", "Cl", "S", "c1ccccc1", "C1CC1"]
TAILS = ["O", "N", "C(=O)O", "C#N"]
SMILES = [head + "C" * length + tail for head, length, tail in product(HEADS, (1, 2, 4), TAILS)]
MEASURED = 50 + 10 * noisy(np.array([[0.4 * s.count("C") - s.count("O")] for s in SMILES]))
# Fitted once, so that a refit's targets stay in the same units.
SCALER = StandardScaler().fit(MEASURED)
MOLECULES = [data.MoleculeDatapoint.from_smi(smiles).mol for smiles in SMILES]


def fit(targets, callbacks):
    L.seed_everything(0)
    measured = SCALER.inverse_transform(targets)
    points = [data.MoleculeDatapoint(molecule, y=y) for molecule, y in zip(MOLECULES, measured, strict=True)]
    dataset = data.MoleculeDataset(points, featurizers.SimpleMoleculeMolGraphFeaturizer())
    dataset.normalize_targets(SCALER)
    dataset.cache = True
    unscale = nn.UnscaleTransform.from_standard_scaler(SCALER)
    head = nn.RegressionFFN(input_dim=32, hidden_dim=32, output_transform=unscale)
    metrics = [nn.metrics.RMSE(), nn.metrics.MAE()]
    model = models.MPNN(nn.BondMessagePassing(d_h=32), nn.MeanAggregation(), head, True, metrics, max_lr=0.01)
    trainer = L.Trainer(max_epochs=EPOCHS, callbacks=callbacks, **QUIET)
    trainer.fit(model, data.build_dataloader(dataset, batch_size=32))
    return SCALER.transform(torch.cat(trainer.predict(model, data.build_dataloader(dataset, shuffle=False))))


CASES = [Case("scaled targets", SCALER.transform(MEASURED), fit)]
