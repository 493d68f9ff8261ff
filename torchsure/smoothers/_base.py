"""What every linear smoother ŷ = Sy offers."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchsure import criteria
from torchsure._arrays import Array, as_matrix, as_positive, check_fits, like
from torchsure._inputs import Inputs, read_inputs
from torchsure._labels import align_rows, positions, row_labels


@dataclass(frozen=True)
class Criteria:
    """One fit's criteria, per target value, as defined in `torchsure.criteria`.

    Those that need σ are None without it. One that the fit leaves undefined, by interpolating, is infinite.
    """

    df: float
    train_mse: float
    gcv: float
    loo: float
    aic: float
    bic: float
    optimism: float | None
    sure: float | None


class LinearSmoother(ABC):
    """A fit that is linear in its targets, ŷ = Sy, with S fixed by the inputs.

    Targets have shape (n,), or (n, outputs) to smooth each column alike; df is then per column. Where both
    sides are pandas objects, targets meet their rows, and new inputs their columns, by label.
    """

    def __init__(self, inputs: Inputs | Array) -> None:
        table = inputs if isinstance(inputs, Inputs) else read_inputs(inputs, "X", shift=False)
        self.n, self._num_inputs = table.values.shape
        self._layout = table.layout

    def __call__(self, y: Any) -> Any:
        """The fitted values Sy, in the shape of ``y`` and as the same kind of object."""
        fitted = self._fit(self._targets(y))
        if (order := positions(row_labels(y), self._layout.index, "y", "the inputs")) is not None:
            fitted = fitted[np.argsort(order)]
        return like(fitted.reshape(np.shape(y)), y)

    def predict(self, X_new: Any, y: Any) -> Any:
        """Fit to the training targets ``y`` and predict at new inputs. A tensor ``y`` gives a tensor."""
        inputs = self._layout.read(X_new, "X_new")
        predictions = self._predict(inputs, self._targets(y)).reshape(len(inputs), *np.shape(y)[1:])
        # The training rows' index does not describe new rows.
        return predictions if hasattr(y, "iloc") else like(predictions, y)

    @property
    def df(self) -> float:
        """The exact degrees of freedom, tr(S)."""
        return float(self.leverages.sum())

    @property
    @abstractmethod
    def leverages(self) -> Array:
        """The diagonal of S: how far each fitted value follows its own target."""

    def matrix(self) -> Array:
        """S as a dense n × n array."""
        check_fits(self.n, self.n, "S", "The fit, df, leverages and criteria do not need it.")
        # In slices, so that the working arrays stay small beside S.
        matrix = np.empty((self.n, self.n))
        for start in range(0, self.n, 256):
            matrix[:, start : start + 256] = self._fit(np.eye(self.n, min(256, self.n - start), -start))
        return matrix

    def criteria(self, y: Any, noise_std: float | None = None) -> Criteria:
        """The training error and the estimates of risk for these targets. SURE needs ``noise_std``."""
        targets = self._targets(y)
        std = None if noise_std is None else as_positive(noise_std, "noise_std")
        mse, df = self._train_mse(targets), self.df
        totals = (df * targets.shape[1], targets.size)
        has_likelihood = std is not None or mse > 0
        return Criteria(
            df=df,
            train_mse=mse,
            gcv=self._gcv(mse),
            loo=self._loo(targets),
            aic=criteria.gaussian_aic(mse, *totals, std) if has_likelihood else math.inf,
            bic=criteria.gaussian_bic(mse, *totals, std) if has_likelihood else math.inf,
            optimism=None if std is None else criteria.optimism(*totals, std),
            sure=None if std is None else criteria.sure(mse, *totals, std),
        )

    @abstractmethod
    def _fit(self, y: Array) -> Array:
        """Sy for a matrix y."""

    @abstractmethod
    def _predict(self, inputs: Array, y: Array) -> Array: ...

    def _targets(self, y: Any) -> Array:
        return as_matrix(align_rows(y, self._layout.index, "y", "the inputs"), "y", self.n)

    # Near interpolation y − Sy and 1 − Sᵢᵢ cancel to rounding error, so smoothers compute them directly.

    def _residuals(self, y: Array) -> Array:
        return y - self._fit(y)

    def _slack(self) -> Array:
        """1 − Sᵢᵢ."""
        return 1 - self.leverages

    def _residual_df(self) -> float:
        return float(self._slack().sum())

    def _train_mse(self, y: Array) -> float:
        return float(np.mean(self._residuals(y) ** 2))

    def _gcv(self, train_mse: float) -> float:
        share = self._residual_df() / self.n
        return train_mse / share / share if share > 0 else math.inf

    def _loo(self, y: Array) -> float:
        return leave_one_out(self._residuals(y), self._slack())


def leave_one_out(residuals: Array, slack: Array) -> float:
    """The mean squared error at rows left out, from the fit's residuals and 1 − Sᵢᵢ."""
    return float(np.mean((residuals / slack[:, None]) ** 2)) if slack.all() else math.inf
