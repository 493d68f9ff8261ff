"""A small labelled table, shared by the toolkit's tests on pandas."""

import numpy as np
import pandas as pd
import pytest

from torchsure import smoothers

N = 60
rng = np.random.default_rng(0)
X = pd.DataFrame(rng.normal(size=(N, 4)), columns=list("abcd"), index=[f"row {i}" for i in range(N)])
Y = X["a"] - X["b"] + rng.normal(size=N)
ORDER = rng.permutation(N)
HOURS = np.sort(rng.choice(1000, N, replace=False))
SECONDS = 1_700_000_000 + 3600 * HOURS
DATES = pd.Series(pd.to_datetime(SECONDS, unit="s"))

every_smoother = pytest.mark.parametrize(
    "build",
    [
        smoothers.LeastSquares,
        smoothers.Ridge,
        smoothers.KernelRidge,
        smoothers.KNeighbors,
        lambda X: smoothers.GradientDescent(X, steps=5),
    ],
)
