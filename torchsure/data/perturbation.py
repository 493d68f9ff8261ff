"""The probes of a batch: which way, and how far, each twin's targets move."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchsure.data.census import Census
from torchsure.data.layout import Rows, RowShapes, to_numpy
from torchsure.errors import UnsupportedSetupError
from torchsure.probes import position_keys, probe_signs

_MAX_TABULATED = 2**20
_POSITION_SALT = 1 << 32  # apart from the salts that hash rows


class NoiseUnits:
    """The unit in which each target value is perturbed: its given σ, or else its group's spread."""

    def __init__(self, census: Census, noise_std: Any) -> None:
        self.census, self.noise_std = census, noise_std
        self._of_shapes = lru_cache(maxsize=64)(self._by_position)
        self.variance: float | None = None
        """The mean of the given σᵢ², or None when σ is unknown."""
        if census.layout.error_bars is not None:
            self.variance = census.mean_squared_error_bar
        elif noise_std is not None:
            total = sum(table[0] @ self._of_shapes(shapes) ** 2 for shapes, table in census.moments.items())
            self.variance = float(total) / census.size
        elif not census.groups.std.all():
            raise UnsupportedSetupError(
                "One of the targets is constant, so its noise cannot be estimated. Leave it out, or give noise_std."
            )

    def __call__(self, rows: Rows) -> NDArray[np.float64]:
        """Units that broadcast to the targets' shape."""
        if rows.error_bars is None:
            return self._of_shapes(rows.shapes)
        bars = rows.error_bars if rows.observed is None else torch.where(rows.observed, rows.error_bars, 1)
        return to_numpy(bars)

    def _by_position(self, shapes: RowShapes) -> NDArray[np.float64]:
        groups = self.census.groups.of(shapes)
        if self.noise_std is None:
            return self.census.groups.std[groups]
        given = np.asarray(self.noise_std, dtype=np.float64)
        shape = shapes[0] if len(shapes) == 1 else groups.shape
        if given.size in (1, len(groups)):
            return np.broadcast_to(given.ravel(), groups.shape)
        if given.ndim == 1 and shape.count(given.size) == 1:
            return given[np.indices(shape)[shape.index(given.size)].ravel()]
        raise UnsupportedSetupError(
            f"noise_std has {given.size} values, but a row of targets has shape {shape}. Give one value, or "
            "one for each output. For one a row, put them in the batch and pass error_bars=<field>."
        )


class Perturbation:
    """Moves each target value by ``scale`` times its unit, up or down as its probe says."""

    def __init__(self, units: NoiseUnits, num_probes: int, seed: int, scale: float) -> None:
        self.census, self.units = units.census, units
        self.num_probes, self.seed, self.scale = num_probes, seed, scale
        self._positions = lru_cache(maxsize=64)(_positions)
        self._table = lru_cache(maxsize=1)(self._tabulate)
        census = self.census
        self._tabulated = census.cached is not None and len(census.moments) == 1 and census.ranks.size == 1
        self._tabulated &= census.size * num_probes <= _MAX_TABULATED

    def signs(self, rows: Rows) -> NDArray[np.int8]:
        return probe_signs(rows.keys[:, None] + self._positions(rows.shapes), self.num_probes, self.seed)

    def root_repeats(self, rows: Rows) -> NDArray[np.float64]:
        """√m for a row that the data set holds m times.

        Equal rows cannot be told apart, so they share one probe, scaled by 1/√m: their mean then moves as
        it would with m probes of their own.
        """
        return np.sqrt(self.census.repeats[self.census.find(rows.keys)])[:, None]

    def targets(self, rows: Rows) -> Tensor:
        """The model's targets and then each twin's, as ``(1 + probes, rows, width)``."""
        if self._tabulated and rows.shapes in self.census.moments and rows.observed is None:
            table = self._table(self.scale)
            return table.index_select(1, torch.from_numpy(self.census.find(rows.keys)).to(table.device))
        return self._moved(rows)

    def _moved(self, rows: Rows) -> Tensor:
        offsets = np.zeros((1 + self.num_probes, *rows.targets.shape))
        np.multiply(
            self.signs(rows), self.scale * self.units(rows) / self.root_repeats(rows), out=offsets[1:]
        )
        moved = rows.targets + torch.from_numpy(offsets).to(rows.targets)
        return moved if rows.observed is None else torch.where(rows.observed, moved, rows.targets)

    def _tabulate(self, _scale: float) -> Tensor:
        """All targets of a small training set in the order of its keys: looking up beats working out."""
        parts = [chunk.rows for chunk in self.census.chunks()]
        first = np.unique(np.concatenate([rows.keys for rows in parts]), return_index=True)[1]
        return torch.cat([self._moved(rows) for rows in parts], dim=1)[:, first]

    def finest_scale(self, rows: Rows) -> float:
        """The scale below which the targets' floating-point type would round the step away."""
        groups = self.census.groups
        rounding = torch.finfo(rows.targets.dtype).eps * groups.magnitude[groups.of(rows.shapes)]
        return float(np.quantile(rounding / self.units(rows), 0.99))

    def check_resolution(self, rows: Rows) -> None:
        if self.scale < self.finest_scale(rows):
            raise UnsupportedSetupError(
                f"The noise is too small to register in {rows.targets.dtype} targets of this size. Subtract "
                "their mean in the data set, or use a wider type."
            )


def _positions(shapes: RowShapes) -> NDArray[np.uint64]:
    # Targets of shape (n,) and (n, 1) get the same probes.
    keys = [position_keys(shape or (1,), _POSITION_SALT + field) for field, shape in enumerate(shapes)]
    return np.concatenate(keys)
