"""Cross-validation as an expert would write it without Lightning: all folds in one vectorised loop."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.func import functional_call, stack_module_state, vmap

from benchmarks.losses import Loss


class Copies:
    """Copies of a network that start from its present weights and train side by side with Adam."""

    def __init__(
        self, network: nn.Module, count: int, lr: float, loss: Loss = nn.functional.mse_loss
    ) -> None:
        self.loss = loss
        self.weights, _ = stack_module_state([network] * count)
        self.optimizer = torch.optim.Adam(self.weights.values(), lr=lr, fused=True)
        self.forward = vmap(lambda weights, inputs: functional_call(network, weights, inputs))

    def train_epoch(self, inputs: Tensor, targets: Tensor, batch_size: int, order: Tensor) -> None:
        """One pass through the rows in ``order``. Inputs and targets have shape (copies, rows, ...)."""
        for rows in order.split(batch_size):
            outputs = self.forward(self.weights, inputs[:, rows])
            self.optimizer.zero_grad()
            # The sum over the copies of each one's mean loss.
            (len(outputs) * self.loss(outputs.flatten(0, 1), targets[:, rows].flatten(0, 1))).backward()
            self.optimizer.step()

    @torch.no_grad()
    def predict(self, inputs: Tensor) -> Tensor:
        return self.forward(self.weights, inputs)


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
    loss: Loss = nn.functional.mse_loss,
    groups: Tensor | None = None,
) -> Iterator[tuple[Tensor, Copies]]:
    """After each epoch, yield every fold's loss on its held-out rows, and the folds' networks.

    Each fold alone is a hold-out split. The few rows that do not fill a fold are always trained on. With
    ``groups`` the folds are equal stretches of the rows sorted by it: blocks of time, or whole subjects.
    """
    generator = torch.Generator().manual_seed(seed)
    size = len(inputs) // num_folds
    if groups is None:
        dealt = torch.randperm(len(inputs), generator=generator)
    else:
        dealt = groups.argsort(stable=True)
        if (groups[dealt].diff()[size - 1 :: size] == 0).any():
            raise ValueError(f"A group would span two folds. Use a multiple of {num_folds} equal groups.")
    rows = torch.stack([dealt.roll(-fold * size) for fold in range(num_folds)])
    held_inputs, kept_inputs = inputs[rows].tensor_split([size], dim=1)
    held_targets, kept_targets = targets[rows].tensor_split([size], dim=1)
    folds = Copies(network, num_folds, lr, loss)
    for _ in range(epochs):
        order = torch.randperm(len(inputs) - size, generator=generator)
        folds.train_epoch(kept_inputs, kept_targets, batch_size, order)
        yield torch.stack(list(map(loss, folds.predict(held_inputs), held_targets))), folds
