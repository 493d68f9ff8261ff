"""Timing the other ways to choose an epoch, and to get a df curve."""

import copy
import time

import lightning as L
import numpy as np
import torch
from torch.func import functional_call, grad, jvp, vmap
from tqdm import tqdm

from benchmarks.folds import Copies, cross_validate
from torchsure import SUREEarlyStopping, SUREMonitor


class Record(L.Callback):
    """Predicts some rows after each epoch, which is cheaper than Lightning's validation loop."""

    def __init__(self, inputs):
        self.inputs, self.predictions = inputs, []

    @torch.no_grad()
    def on_train_epoch_end(self, trainer, module):
        self.predictions.append(module(self.inputs.to(module.device)).cpu())


def choosing_a_model(timer, quick: bool) -> None:
    """The folds train for just as many epochs as torchsure did, which a user could not know beforehand."""
    from benchmarks.tables import TABLES, Split, TableNetwork, split_table

    class Validated(TableNetwork):
        def validation_step(self, batch):
            self.log("error", self.training_step(batch, 0))

        def on_validation_end(self):
            self.errors.append(self.trainer.callback_metrics["error"].item())

    seconds = np.zeros(3)
    for name in tqdm(TABLES[:2] if quick else TABLES, leave=False):
        split = split_table(name, seed=0)
        x, y = split.train_inputs, split.train_targets
        stop = SUREEarlyStopping(verbose=False)
        torch.manual_seed(0)
        seconds[0] += timer.fit(TableNetwork(x.shape[1]), split.loader(), epochs=200, callbacks=[stop])
        epochs, errors = len(stop.history["epoch"]), []
        for held in torch.arange(len(x)).tensor_split(5):
            kept, module = ~torch.isin(torch.arange(len(x)), held), Validated(x.shape[1])
            module.errors = []
            loaders = Split(x[kept], y[kept], x, y).loader(), Split(x[held], y[held], x, y).loader(len(held))
            seconds[1] += timer.fit(module, *loaders, epochs=epochs, num_sanity_val_steps=0)
            errors.append(module.errors)
        best = int(np.mean(errors, axis=0).argmin())
        seconds[1] += timer.fit(TableNetwork(x.shape[1]), split.loader(), epochs=best + 1)

        start, network = time.perf_counter(), TableNetwork(x.shape[1]).layers
        best = int(
            np.argmin([fold.mean() for fold, _ in cross_validate(network, x, y, lr=0.001, epochs=epochs)])
        )
        refit = Copies(network, 1, lr=0.001)
        for _ in range(best + 1):
            refit.train_epoch(x[None], y[None], 32, torch.randperm(len(x)))
        seconds[2] += time.perf_counter() - start
    names = (
        "`SUREEarlyStopping()`",
        "5-fold and a refit under Lightning",
        "5-fold under `vmap` and a refit, no Lightning",
    )
    _print_table("From data to the chosen model and its error, all tables", names, seconds)


def df_curve(timer, case) -> None:
    torch.manual_seed(0)
    module, loader = case.build()
    x, y = loader.dataset.tensors
    signs = torch.randint(2, (8, *y.shape)) * 2.0 - 1
    ours = timer.case(case, SUREMonitor(0.5, 8, verbose=False))
    refitting = 0.0
    for offsets in (0, *(0.15 * signs)):
        batches = torch.utils.data.DataLoader(
            torch.utils.data.TensorDataset(x, y + offsets), 32, shuffle=True
        )
        torch.manual_seed(0)
        refitting += timer.fit(copy.deepcopy(module), batches, epochs=case.epochs, callbacks=[Record(x)])
    start = time.perf_counter()
    unrolled(module.network, x, y, signs, case.epochs)
    names = (
        "`SUREMonitor(num_probes=8)`",
        "Refitting for each probe",
        "Unrolled differentiation, no Lightning",
    )
    _print_table("The df curve with 8 probes", names, (ours, refitting, time.perf_counter() - start))


def unrolled(network, x, y, signs, epochs: int) -> torch.Tensor:
    """Each epoch's df by forward-mode differentiation through Adam, with all probes under one ``vmap``."""
    shapes = {name: p.shape for name, p in network.named_parameters()}

    def predict(flat, inputs):
        parts = flat.split([shape.numel() for shape in shapes.values()])
        return functional_call(
            network, {n: p.view(shapes[n]) for n, p in zip(shapes, parts, strict=True)}, inputs
        )

    def train(targets):
        weights = torch.nn.utils.parameters_to_vector(network.parameters()).detach()
        mean, square, step, fits = 0, 0, 0, []
        for order in orders:
            for rows in order.split(32):
                gradient = grad(lambda w, rows=rows: (predict(w, x[rows]) - targets[rows]).square().mean())(
                    weights
                )
                mean, square, step = (
                    0.9 * mean + 0.1 * gradient,
                    0.999 * square + 0.001 * gradient**2,
                    step + 1,
                )
                weights = (
                    weights - 0.001 / (1 - 0.9**step) * mean / (square / (1 - 0.999**step) + 1e-16).sqrt()
                )
            fits.append(predict(weights, x))
        return torch.stack(fits)

    orders = [torch.randperm(len(x)) for _ in range(epochs)]
    changes = vmap(lambda probe: jvp(train, (y,), (probe,))[1])(signs)
    return (changes * signs[:, None]).sum(dim=(2, 3)).mean(dim=0)


def _print_table(title: str, names, seconds) -> None:
    print(f"| {title} | Time | Over torchsure |\n|---|---|---|")
    for name, value in zip(names, seconds, strict=True):
        print(f"| {name} | {value:.1f} s | {value / seconds[0]:.2f}× |")
    print(flush=True)
