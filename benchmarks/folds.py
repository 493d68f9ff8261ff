"""Cross-validation as an expert would write it without Lightning: all folds in one vectorised loop."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.func import functional_call, stack_module_state, vmap


class Copies:
    """Copies of a network that start from its present weights and train side by side with Adam."""

    def __init__(self, network: nn.Module, count: int, lr: float) -> None:
        self.network = network
        self.weights, _ = stack_module_state([network] * count)
        self.optimizer = torch.optim.Adam(self.weights.values(), lr=lr, fused=True)
        self.forward = vmap(lambda weights, inputs: functional_call(network, weights, inputs))

    def train_epoch(self, inputs: Tensor, targets: Tensor, batch_size: int, order: Tensor) -> None:
        """One pass through the rows in ``order``. Inputs and targets have shape (copies, rows, ...)."""
        for rows in order.split(batch_size):
            errors = self.forward(self.weights, inputs[:, rows]) - targets[:, rows]
            self.optimizer.zero_grad()
            errors.square().flatten(1).mean(1).sum().backward()
            self.optimizer.step()

    @torch.no_grad()
    def predict(self, inputs: Tensor) -> Tensor:
        return self.forward(self.weights, inputs)

    def first(self, inputs: Tensor) -> Tensor:
        """The first copy's predictions alone."""
        return functional_call(self.network, {name: stack[0] for name, stack in self.weights.items()}, inputs)


def cross_validate(
    network: nn.Module,
    inputs: Tensor,
    targets: Tensor,
    *,
    lr: float,
    epochs: int,
    batch_size: int = 32,
    num_folds: int = 5,
    seed: int = 0,
) -> Iterator[tuple[Tensor, Copies]]:
    """After each epoch, yield every fold's error on its held-out rows, and the folds' networks.

    Each fold alone is a hold-out split. The few rows that do not fill a fold are always trained on.
    """
    generator = torch.Generator().manual_seed(seed)
    shuffled = torch.randperm(len(inputs), generator=generator)
    size = len(inputs) // num_folds
    rows = torch.stack([shuffled.roll(-fold * size) for fold in range(num_folds)])
    held_inputs, kept_inputs = inputs[rows].tensor_split([size], dim=1)
    held_targets, kept_targets = targets[rows].tensor_split([size], dim=1)
    folds = Copies(network, num_folds, lr)
    for _ in range(epochs):
        order = torch.randperm(len(inputs) - size, generator=generator)
        folds.train_epoch(kept_inputs, kept_targets, batch_size, order)
        yield (folds.predict(held_inputs) - held_targets).square().flatten(1).mean(1), folds
