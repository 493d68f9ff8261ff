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

from torchsure.extras import require

if TYPE_CHECKING:
    import pandas as pd

FORMAT_VERSION = 1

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
)
COLUMNS = ("epoch", *METRICS)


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
    """Maps ``"epoch"`` and each metric's name to an array with one value a reading; NaN where unknown."""

    def __init__(self, table: Any = (), best_epoch: int | None = None) -> None:
        self._buffer = np.array(table, dtype=np.float64).reshape(-1, len(COLUMNS))
        self.num_readings = len(self._buffer)
        self.best_epoch = best_epoch

    def __getitem__(self, name: str) -> NDArray[Any]:
        if name.removeprefix("sure/") not in COLUMNS:
            raise KeyError(f"{name!r} is not in the history, which holds {', '.join(COLUMNS)}.")
        column = self.table[:, COLUMNS.index(name.removeprefix("sure/"))]
        return column.astype(np.int64 if name == "epoch" else np.float64)

    def __iter__(self) -> Iterator[str]:
        return iter(COLUMNS)

    def __len__(self) -> int:
        return len(COLUMNS)

    def __eq__(self, other: object) -> bool:
        same_kind = isinstance(other, History) and self.best_epoch == other.best_epoch
        return same_kind and np.array_equal(self.table, other.table, equal_nan=True)  # type: ignore[attr-defined]

    def __repr__(self) -> str:
        return f"History({self.num_readings} readings of {', '.join(METRICS)})"

    @property
    def table(self) -> NDArray[np.float64]:
        return self._buffer[: self.num_readings]

    def append(self, epoch: int, metrics: Mapping[str, float]) -> None:
        if self.num_readings == len(self._buffer):
            self._buffer = np.resize(self._buffer, (2 * self.num_readings + 16, len(COLUMNS)))
        self._buffer[self.num_readings] = [epoch, *(metrics.get(name, math.nan) for name in METRICS)]
        self.num_readings += 1

    def at(self, epoch: int) -> dict[str, float]:
        """The metrics of one epoch's reading."""
        rows = self.table[self.table[:, 0] == epoch]
        if not len(rows):
            raise KeyError(
                f"There is no reading for epoch {epoch}; history['epoch'] lists those that have one."
            )
        return dict(zip(METRICS, rows[-1, 1:].tolist(), strict=True))

    def to_dataframe(self) -> "pd.DataFrame":
        """One row a reading, with ``epoch`` as the first column."""
        return require("pandas", "plot").DataFrame(dict(self))

    def plot(self, axes: Any = None) -> Any:
        """Draw the risk and df curves on a pair of matplotlib axes, or on a new figure, and return the pair."""
        from torchsure.plots import plot_history

        return plot_history(self, self.best_epoch, axes)

    def save(self, path: str | PathLike[str]) -> None:
        """Write a JSON file that ``History.load`` reads back exactly."""
        columns = {name: [v if math.isfinite(v) else None for v in self[name].tolist()] for name in COLUMNS}
        content = {"torchsure_history": FORMAT_VERSION, "best_epoch": self.best_epoch, "columns": columns}
        Path(path).write_text(json.dumps(content) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, path: str | PathLike[str]) -> "History":
        try:
            content = json.loads(Path(path).read_bytes())
            if (version := content["torchsure_history"]) != FORMAT_VERSION:
                raise ValueError(
                    f"its format is {version!r} and not {FORMAT_VERSION}; a newer torchsure may read it"
                )
            columns = np.array([content["columns"][name] for name in COLUMNS], dtype=np.float64)
            best = content["best_epoch"]
            return cls(columns.T, None if best is None else int(best))
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"{path} is not a file from History.save that can be read here: {error!r}."
            ) from error
