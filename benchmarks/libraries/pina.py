"""PINA: its own Trainer, loader and batch of named conditions, with plain or labelled tensors."""

from functools import partial

import lightning as L
import torch
from pina import LabelTensor, Trainer
from pina.model import FeedForward
from pina.optim import TorchOptimizer
from pina.problem.zoo import SupervisedProblem
from pina.solver import SupervisedSingleModelSolver

from benchmarks.libraries.case import EPOCHS, QUIET, Case, table

X, Y = table()
NAMES = [f"x{column}" for column in range(X.shape[1])]


def fit(targets, callbacks, labelled, batch_size):
    L.seed_everything(0)
    x, y = torch.tensor(X), torch.tensor(targets)
    if labelled:
        x, y = LabelTensor(x, NAMES), LabelTensor(y, ["u"])
    problem = SupervisedProblem(x, y, NAMES, ["u"]) if labelled else SupervisedProblem(x, y)
    model = FeedForward(input_dimensions=len(NAMES), output_dimensions=1, layers=[32, 32])
    solver = SupervisedSingleModelSolver(
        problem, model, TorchOptimizer(torch.optim.Adam, lr=0.01), use_lt=labelled
    )
    Trainer(solver, batch_size=batch_size, max_epochs=EPOCHS, callbacks=callbacks, **QUIET).train()
    with torch.no_grad():
        return solver.eval()(x).numpy()


CASES = [
    Case("supervised, one batch", Y, partial(fit, labelled=False, batch_size=None)),
    Case("supervised, `LabelTensor`s in batches", Y, partial(fit, labelled=True, batch_size=32)),
]
