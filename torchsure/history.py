"""What a run measured: one row of metrics a reading, and each training row's leverage."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from torchsure._extras import require
from torchsure._plots import plot_history

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["History", "Leverages"]

FORMAT_VERSION = 2

METRICS = (
    "df",
    "df_stderr",
    "df_lower",
    "df_upper",
    "train_mse",
    "risk",
    "smoothed_risk",
    "signal_mse",
    "noise_std",
    "gcv",
    "train_loss",
    "new_risk",
    "new_risk_stderr",
)
COLUMNS = ("epoch", *METRICS, "step")


@dataclass(frozen=True)
class Leverages:
    """How far each row's fit follows its own targets: near 0 it is ignored, near 1 an output memorised.

    ``values`` sum to df. One row's value is far noisier than that sum, so read it beside ``stderr``, which
    is NaN with a single probe. ``index`` is the row's index in the data set, or its place in a stream.
    """

    index: NDArray[np.int64]
    values: NDArray[np.float32]
    stderr: NDArray[np.float32]

    def to_dataframe(self) -> "pd.DataFrame":
        columns = {"leverage": self.values, "stderr": self.stderr}
        return require("pandas", "plot").DataFrame(columns, index=self.index).rename_axis("row")


class History(Mapping[str, NDArray[Any]]):
    """Maps ``"epoch"``, ``"step"`` and each metric's name to an array with one value a reading.

    A value that is unknown is NaN. ``step`` is the number of optimiser steps taken.

    >>> history = History()
    >>> history.append(0, {"df": 2.5}, step=10)
    >>> history["step"], history.at(0)["df"]
    (array([10]), 2.5)
    """

    def __init__(self, table: Any = (), best_epoch: int | None = None, best_step: int | None = None) -> None:
        self._buffer = np.array(table, dtype=np.float64).reshape(-1, len(COLUMNS))
        self.num_readings = len(self._buffer)
        self.best_epoch, self.best_step = best_epoch, best_step

    @classmethod
    def from_columns(
        cls, columns: Mapping[str, Any], best_epoch: int | None, best_step: int | None
    ) -> "History":
        """Columns that an older format lacks are NaN, but for the training loss, which was squared error."""
        columns = {"train_loss": columns["train_mse"], **columns}
        unknown = [math.nan] * len(columns["epoch"])
        return cls(
            np.array([columns.get(name, unknown) for name in COLUMNS], dtype=np.float64).T,
            best_epoch,
            best_step,
        )

    def __getitem__(self, name: str) -> NDArray[Any]:
        if name.removeprefix("sure/") not in COLUMNS:
            raise KeyError(f"{name!r} is not in the history, which holds {', '.join(COLUMNS)}.")
        column = self.table[:, COLUMNS.index(name.removeprefix("sure/"))]
        return column.astype(
            np.int64 if name in ("epoch", "step") and np.isfinite(column).all() else np.float64
        )

    def __iter__(self) -> Iterator[str]:
        return iter(COLUMNS)

    def __len__(self) -> int:
        return len(COLUMNS)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, History) or (self.best_epoch, self.best_step) != (
            other.best_epoch,
            other.best_step,
        ):
            return False
        return np.array_equal(self.table, other.table, equal_nan=True)

    def __repr__(self) -> str:
        return f"History({self.num_readings} readings of {', '.join(METRICS)})"

    @property
    def table(self) -> NDArray[np.float64]:
        return self._buffer[: self.num_readings]

    def append(self, epoch: int, metrics: Mapping[str, float], step: float = math.nan) -> None:
        if self.num_readings == len(self._buffer):
            self._buffer = np.resize(self._buffer, (2 * self.num_readings + 16, len(COLUMNS)))
        self._buffer[self.num_readings] = [epoch, *(metrics.get(name, math.nan) for name in METRICS), step]
        self.num_readings += 1

    def at(self, epoch: int | None = None, *, step: int | None = None) -> dict[str, float]:
        """The metrics of the reading at one step, or of an epoch's: the chosen one if it lies there, or its last."""
        if step is None and epoch == self.best_epoch:
            step = self.best_step
        name, wanted = ("epoch", epoch) if step is None else ("step", step)
        rows = np.flatnonzero(self[name] == wanted)
        if not len(rows):
            raise KeyError(
                f"There is no reading for {name} {wanted}; history['{name}'] lists those that have one."
            )
        return self.reading(int(rows[-1]))

    def reading(self, number: int) -> dict[str, float]:
        """The metrics of a reading by its position, as -1 for the latest."""
        return dict(zip(METRICS, self.table[number, 1:-1].tolist(), strict=True))

    def to_dataframe(self) -> "pd.DataFrame":
        """One row a reading, with ``epoch`` as the first column."""
        return require("pandas", "plot").DataFrame(dict(self))

    def plot(self, axes: Any = None) -> Any:
        """Draw the risk and df curves on a pair of matplotlib axes, or on a new figure, and return the pair."""
        if len(set(self["epoch"].tolist())) < self.num_readings:
            return plot_history(self, "step", self.best_step, axes)
        return plot_history(self, "epoch", self.best_epoch, axes)

    def save(self, path: str | PathLike[str]) -> None:
        """Write a JSON file that ``History.load`` reads back exactly."""
        columns = {name: [v if math.isfinite(v) else None for v in self[name].tolist()] for name in COLUMNS}
        best = {"best_epoch": self.best_epoch, "best_step": self.best_step}
        content = {"torchsure_history": FORMAT_VERSION, **best, "columns": columns}
        Path(path).write_text(json.dumps(content) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, path: str | PathLike[str]) -> "History":
        try:
            content = json.loads(Path(path).read_bytes())
            if (version := content["torchsure_history"]) not in range(1, FORMAT_VERSION + 1):
                raise ValueError(f"its format is {version!r}; a newer torchsure may read it")
            names = COLUMNS if version > 1 else COLUMNS[: COLUMNS.index("train_loss")]
            best = (
                None if (at := content.get(key)) is None else int(at) for key in ("best_epoch", "best_step")
            )
            return cls.from_columns({name: content["columns"][name] for name in names}, *best)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"{path} is not a file from History.save that can be read here: {error!r}."
            ) from error
