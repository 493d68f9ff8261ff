"""Each row's prediction by the twin that never trained on it."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from torchsure._extras import require
from torchsure._plots import plot_parity

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["HeldOut"]


@dataclass(frozen=True)
class HeldOut:
    """Cross-validated predictions at one reading, in the order of the data set.

    Attributes:
        index: Each row's index in the data set, or its place in a stream.
        fold: The fold that it was held out with.
        targets: Shape (rows, outputs), with NaN where none is observed.
        predictions: What the loss compares the targets with: values, or else quantiles, logits or log rates.
        risk: For each output, the model's estimated error on new rows.
        risk_stderr: The standard errors of those.
        predicts_targets: Whether there is one prediction of each target, in its units.
    """

    index: NDArray[np.int64]
    fold: NDArray[np.int64]
    targets: NDArray[np.float64]
    predictions: NDArray[np.float64]
    risk: NDArray[np.float64]
    risk_stderr: NDArray[np.float64]
    predicts_targets: bool = True

    def interval(self, level: float = 0.9) -> NDArray[np.float64]:
        """For each output, the half-width around a prediction that covers a new target with this probability.

        It is the conformal quantile of the held-out errors, and infinite where there are too few rows for it.

        >>> errors = np.arange(1.0, 20)[:, None]
        >>> HeldOut(*[np.arange(19)] * 2, errors, 0 * errors, *[np.zeros(1)] * 2).interval(0.9)
        array([18.])
        """
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, as 0.9 does, not {level!r}.")
        self._check_predicts_targets("interval")
        widths = []
        for errors in np.abs(self.targets - self.predictions).T:
            ranked = np.append(np.sort(errors[~np.isnan(errors)]), math.inf)
            widths.append(ranked[math.ceil(len(ranked) * level - 1e-9) - 1])
        return np.array(widths)

    def to_dataframe(self) -> "pd.DataFrame":
        """Columns ``fold``, ``target`` and ``prediction``; the last two are numbered if there are several."""
        columns: dict[str, Any] = {"fold": self.fold}
        for name, table in (("target", self.targets), ("prediction", self.predictions)):
            columns |= {
                name if table.shape[1] == 1 else f"{name}_{n}": column for n, column in enumerate(table.T)
            }
        return require("pandas", "plot").DataFrame(columns, index=self.index).rename_axis("row")

    def plot(self, ax: Any = None) -> Any:
        """Draw predictions against targets on matplotlib axes, or on a new figure, and return the axes."""
        self._check_predicts_targets("parity plot")
        return plot_parity(self.targets, self.predictions, ax)

    def _check_predicts_targets(self, wanted: str) -> None:
        if not self.predicts_targets:
            raise ValueError(
                f"There is no {wanted} for this loss, because its predictions are quantiles, logits or rates "
                "and not one value for each target. Work from to_dataframe()."
            )
