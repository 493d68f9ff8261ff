"""Cross-validation done the long way: a real refit for each fold, in plain torch."""

import numpy as np
import torch


def in_row_order(held_out, name):
    return np.asarray(getattr(held_out, name))[np.argsort(held_out.index)]


def refit_without(make, x, y, held, batch_size, epochs):
    """The module after the model's own steps, with the ``held`` rows dropped from each batch."""
    module = make()
    optimizer = module.configure_optimizers()
    for rows in torch.arange(len(x)).split(batch_size) * epochs:
        rows = rows[~held[rows]]
        optimizer.zero_grad()
        module.loss(module(x[rows]), y[rows]).backward()
        optimizer.step()
    return module.eval().requires_grad_(False)


def fold_refits(make, x, y, held_out, batch_size, epochs):
    """For each fold, which rows it holds out and the module refitted without them."""
    folds = torch.as_tensor(in_row_order(held_out, "fold"))
    return [(folds == k, refit_without(make, x, y, folds == k, batch_size, epochs)) for k in folds.unique()]


def optimism(refits, x, y):
    """The mean loss of a row under the refit that never saw it, less that under the refits that did."""

    def total(module, rows):
        return float(module.loss(module(x[rows]), y[rows])) * int(rows.sum())

    unseen = sum(total(module, held) for held, module in refits)
    seen = sum(total(module, ~held) for held, module in refits) / (len(refits) - 1)
    return (unseen - seen) / len(x) * (1 - 0.5 / len(refits))  # corrected for the refits' fewer rows
