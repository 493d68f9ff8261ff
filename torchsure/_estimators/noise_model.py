"""What is known or assumed of the noise before training: its size at each value, and its correlation."""

import math
from functools import lru_cache

import numpy as np

from torchsure._data.alignment import Array
from torchsure._data.census import Census
from torchsure._data.layout import Rows, RowShapes, to_numpy
from torchsure._estimators.picture_noise import PictureNoise, contradicts, estimate_noise
from torchsure._estimators.risk import Targets
from torchsure._settings import Settings
from torchsure.errors import UnsupportedSetupError


class NoiseModel:
    """The unit in which each value is perturbed is its σ where that is known, and else its output's spread."""

    def __init__(self, census: Census, settings: Settings, may_be_coloured: bool) -> None:
        self._census, self._noise_std = census, settings.noise_std
        self._by_position = lru_cache(maxsize=64)(self._units_by_position)
        self.picture: PictureNoise | None = None
        """Set where a picture's noise is not white."""
        variance, pilot, evenness = None, None, 1.0
        if census.layout.error_bars is not None:
            variance = census.mean_squared_error_bar
        elif settings.noise_std is not None:
            total = sum(table[0] @ self._by_position(shapes) ** 2 for shapes, table in census.moments.items())
            variance = float(total) / census.size
        found = self._from_picture(settings, may_be_coloured) if census.layout.error_bars is None else None
        table = census.table
        if table is not None and found is not None:
            variances = self._as_table(found.variance)
            if found.kind != "white":
                self.picture, variance = found, float(variances[table.observed].mean())
            elif variance is None:
                groups = np.broadcast_to(census.outputs.of(table.shapes), variances.shape)[table.observed]
                pilot = (np.bincount(groups, variances[table.observed]) / np.bincount(groups)).tolist()
        if variance is None and not census.outputs.std.any():
            raise UnsupportedSetupError(
                "The targets are constant, so their noise cannot be estimated. Give noise_std."
            )
        if table is not None and variance is not None:
            squares = (self.table_units()[table.observed] / math.sqrt(variance)) ** 2
            evenness = float(squares.mean() ** 2 / (squares**2).mean())
        self.targets = Targets(census.outputs.count, census.outputs.std, variance, pilot, evenness)
        self.description = found.describe() if found and (self.picture or variance is None) else None

    def units(self, rows: Rows) -> Array:
        """Units that broadcast to the targets' shape."""
        if self.picture is not None:
            return self._as_table(np.sqrt(self.picture.variance))[self._census.roll.find(rows.keys)]
        if rows.error_bars is None:
            return self._by_position(rows.shapes)
        bars = to_numpy(rows.error_bars)
        return np.where(np.isfinite(bars) & (bars > 0), bars, 1)

    def table_units(self) -> Array:
        table = self._census.table
        assert table is not None
        if self.picture is not None:
            return self._as_table(np.sqrt(self.picture.variance))
        given_bars = self._census.layout.error_bars is not None
        return (
            table.error_bars
            if given_bars
            else np.broadcast_to(self._by_position(table.shapes), table.values.shape)
        )

    def colour(self, signs: Array) -> Array:
        """Probes for the whole table, given the noise's own correlation."""
        if self.picture is None:
            return signs
        planes = signs.reshape(len(signs), -1)[:, self._census.picture]
        return np.stack([self._as_table(plane) for plane in self.picture.colour(planes)])

    def _from_picture(self, settings: Settings, may_be_coloured: bool) -> PictureNoise | None:
        positions, table = self._census.picture, self._census.table
        gain, correlation = settings.noise_gain, settings.noise_correlation
        if positions is None or table is None:
            if gain is not None or correlation is not None:
                raise UnsupportedSetupError(
                    "noise_gain and noise_correlation describe one whole picture, at least 24 pixels on each "
                    "side, and the training set is not one. Leave them out; error_bars= gives a σ for each value."
                )
            return None
        planes, observed = table.values.ravel()[positions], table.observed.ravel()[positions]
        std = None if self._noise_std is None else self.table_units().ravel()[positions]
        if self._census.source.is_complex and gain is None and correlation is None:
            gain = correlation = 0  # the smooth peak of k-space would pass for either
        if not may_be_coloured:
            return estimate_noise(planes, gain=0, correlation=0) if std is None and observed.all() else None
        if std is not None and gain is None and (message := contradicts(std, planes, observed)):
            raise UnsupportedSetupError(message)
        return estimate_noise(planes, observed, noise_std=std, gain=gain, correlation=correlation)

    def _as_table(self, planes: Array) -> Array:
        assert self._census.table is not None
        table = np.empty(self._census.table.values.shape)
        table.ravel()[self._census.picture] = planes
        return table

    def _units_by_position(self, shapes: RowShapes) -> Array:
        outputs = self._census.outputs
        groups = outputs.of(shapes)
        if self._noise_std is None:
            # A constant output spends degrees of freedom like any other.
            return np.where(outputs.std > 0, outputs.std, outputs.std.max())[groups]
        given = np.asarray(self._noise_std, dtype=np.float64)
        shape = shapes[0] if len(shapes) == 1 else groups.shape
        if given.size in (1, len(groups)):
            return np.broadcast_to(given.ravel(), groups.shape)
        if given.ndim == 1 and shape.count(given.size) == 1:
            return given[np.indices(shape)[shape.index(given.size)].ravel()]
        raise UnsupportedSetupError(
            f"noise_std has {given.size} values, but a row of targets has shape {shape}. Give one value, or "
            "one for each output. For one a row, put them in the batch and pass error_bars=<field>."
        )
