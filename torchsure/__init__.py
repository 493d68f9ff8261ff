"""Degrees of freedom, SURE and early stopping without a validation split, as Lightning callbacks."""

from torchsure import covariance, criteria, noise, smoothers
from torchsure._divergence import divergence
from torchsure.callbacks.early_stopping import SUREEarlyStopping
from torchsure.callbacks.monitor import SUREMonitor
from torchsure.errors import UnsupportedSetupError
from torchsure.history import History, Leverages

__all__ = [
    "History",
    "Leverages",
    "SUREEarlyStopping",
    "SUREMonitor",
    "UnsupportedSetupError",
    "covariance",
    "criteria",
    "divergence",
    "noise",
    "smoothers",
]
