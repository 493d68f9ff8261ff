"""Degrees of freedom, SURE and early stopping without a validation split, as Lightning callbacks."""

from torchsure import covariance, criteria, noise, smoothers
from torchsure._callbacks import SUREEarlyStopping, SUREMonitor
from torchsure._divergence import divergence
from torchsure._tracker import SURETracker
from torchsure.errors import UnsupportedSetupError
from torchsure.held_out import HeldOut
from torchsure.history import History, Leverages

__all__ = [
    "HeldOut",
    "History",
    "Leverages",
    "SUREEarlyStopping",
    "SUREMonitor",
    "SURETracker",
    "UnsupportedSetupError",
    "covariance",
    "criteria",
    "divergence",
    "noise",
    "smoothers",
]
