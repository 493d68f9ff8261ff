"""How what is read from a step lines up with the targets of one batch."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]


@dataclass
class Alignment:
    """The step gives a flat vector of *outputs*. Each is the prediction ``offset + factor * output``.

    A position counts through the batch's targets, laid out as ``(rows, width)``; -1 is none.
    """

    observed: NDArray[np.bool_]
    values: Array
    """The targets in the units that are reported, and zero where they are not observed."""
    offset: Array | float = 0.0
    factor: Array | float = 1.0
    position: NDArray[np.intp] | None = None
    """Each output's target. None when they correspond one to one and in order."""
    gain: Array | None = None
    """Where the loss's units are reported: how far the batch's value moves for one of them."""
    loss_position: NDArray[np.intp] | None = None
    loss_weight: Array | None = None
    """For a loss of the user's own: each term's target, and its weight in that row's loss."""

    @classmethod
    def of_nothing(cls, shape: tuple[int, ...]) -> "Alignment":
        return cls(np.zeros(shape, dtype=bool), np.zeros(shape), position=np.zeros(0, np.intp))

    def is_close_to(self, other: "Alignment") -> bool:
        return all(_is_close(a, b) for a, b in zip(vars(self).values(), vars(other).values(), strict=True))

    @property
    def is_residual(self) -> bool:
        """Whether the outputs are taken from the targets, and so move with them."""
        return not isinstance(self.offset, float)

    @property
    def num_outputs(self) -> int:
        """With the summands of the user's own loss, which follow them."""
        terms = 0 if self.loss_position is None else len(self.loss_position)
        return terms + (self.values.size if self.position is None else len(self.position))

    def split(self, flat: Array) -> tuple[Array, Array]:
        """Each lane's outputs, and its summands."""
        count = self.values.size if self.position is None else len(self.position)
        return flat[:, :count], flat[:, count:]

    def fits(self, outputs: Array) -> Array:
        """Each lane's prediction of each target, as ``(lanes, rows, width)``. Several for one are averaged."""
        predictions = self.offset + self.factor * outputs
        if self.position is not None:
            size = self.values.size
            counts = np.maximum(_totals(np.ones((1, len(self.position))), self.position, size), 1)
            predictions = _totals(predictions, self.position, size) / counts
        return np.where(self.observed, predictions.reshape(-1, *self.values.shape), 0)

    def predictions_by_case(self, outputs: Array, cases: int) -> Array:
        """All that is predicted for each case, such as its quantiles or logits, as ``(lanes, cases, outputs)``."""
        predictions = self.offset + self.factor * outputs
        if self.position is None:
            return predictions.reshape(len(outputs), cases, -1)
        kept = np.flatnonzero(self.position >= 0)
        case = self.position[kept] // (self.values.size // cases)
        order = np.argsort(case, kind="stable")
        column = np.arange(len(case)) - np.searchsorted(case[order], case[order])
        table = np.full((len(outputs), cases, column.max(initial=0) + 1), np.nan)
        table[:, case[order], column] = predictions[:, kept[order]]
        return table

    def losses(self, terms: Array) -> Array:
        """The user's loss at each target, as ``(lanes, rows, width)``."""
        assert self.loss_position is not None
        assert self.loss_weight is not None
        weighted = np.where(self.loss_weight != 0, terms * self.loss_weight, 0)
        return _totals(weighted, self.loss_position, self.values.size).reshape(-1, *self.values.shape)


def _is_close(a: Any, b: Any) -> bool:
    if a is None or b is None:
        return a is b
    return np.shape(a) == np.shape(b) and bool(np.allclose(a, b, rtol=1e-4, atol=0, equal_nan=True))


def _totals(lanes: Array, position: NDArray[np.intp], size: int) -> Array:
    return np.stack([np.bincount(position + 1, lane, size + 1)[1:] for lane in lanes])
