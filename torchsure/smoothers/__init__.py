"""Linear smoothers, ŷ = Sy, whose degrees of freedom are known exactly: df = tr(S)."""

from torchsure.smoothers._base import Criteria, LinearSmoother
from torchsure.smoothers._gradient_descent import GradientDescent
from torchsure.smoothers._kernel_ridge import KernelRidge
from torchsure.smoothers._least_squares import LeastSquares
from torchsure.smoothers._neighbors import KNeighbors
from torchsure.smoothers._ridge import Ridge
from torchsure.smoothers._spline import SmoothingSpline
from torchsure.smoothers._tuning import TunableSmoother, Tuning

__all__ = [
    "Criteria",
    "GradientDescent",
    "KNeighbors",
    "KernelRidge",
    "LeastSquares",
    "LinearSmoother",
    "Ridge",
    "SmoothingSpline",
    "TunableSmoother",
    "Tuning",
]
