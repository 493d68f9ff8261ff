"""The losses that the table networks train on, each a mean over rows, as a user would write it."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

Loss = Callable[[Tensor, Tensor], Tensor]


def mean_and_variance(outputs: Tensor) -> tuple[Tensor, Tensor]:
    return outputs[:, :1], F.softplus(outputs[:, 1:]) + 1e-3


def gaussian(outputs: Tensor, targets: Tensor) -> Tensor:
    mean, variance = mean_and_variance(outputs)
    return F.gaussian_nll_loss(mean, targets, variance)


def quantile(outputs: Tensor, targets: Tensor) -> Tensor:
    """The pinball loss of the 0.9 quantile."""
    errors = targets - outputs
    return torch.maximum(0.9 * errors, -0.1 * errors).mean()


def poisson(outputs: Tensor, targets: Tensor) -> Tensor:
    """With the log-factorial term, which keeps the loss positive, so that a percentage of it has a meaning."""
    return F.poisson_nll_loss(outputs, targets, full=True)


LOSSES: dict[str, Loss] = {
    "squared": F.mse_loss,
    "Gaussian likelihood": gaussian,
    "quantile": quantile,
    "Poisson": poisson,
    "classes": F.cross_entropy,
}
