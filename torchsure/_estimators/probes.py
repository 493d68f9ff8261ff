"""Degrees of freedom from twins that train on slightly perturbed targets.

A twin's targets are y + δ, where δᵢ = ±εᵢ is fixed for the run. Then δᵢ·Δŷᵢ/εᵢ² estimates ∂ŷᵢ/∂yᵢ, and their
sum estimates df (Ramani, Blu and Unser 2008).
"""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchsure._data.alignment import Array
from torchsure._data.census import Census, Chunk
from torchsure._data.layout import Rows, RowShapes, to_numpy
from torchsure._estimators.base import Fits, Reading, Tally, Tasks
from torchsure._estimators.noise_model import NoiseModel
from torchsure._estimators.risk import RiskEstimator, Sums
from torchsure._signs import position_keys, probe_signs
from torchsure.errors import UnsupportedSetupError
from torchsure.history import Leverages

_MAX_TABULATED = 2**23
_POSITION_SALT = 1 << 32  # apart from the salts that hash rows
_ROUNDING_MARGIN = 16  # a step this many times the targets' rounding can be shrunk in proportion


class Probes:
    name, estimates, holds_out = "probes", "df", False

    def __init__(self, census: Census, noise: NoiseModel, num_twins: int, seed: int, first: Rows) -> None:
        self.census, self.noise, self.num_twins, self._seed = census, noise, num_twins, seed
        self.risk = RiskEstimator(noise.targets)
        self.scale = self.risk.step_scale
        """ε over each value's unit."""
        self.moves_input = False
        """Whether the network sees the targets, so that a twin must be read on its own."""
        self._positions = lru_cache(maxsize=64)(_positions)
        self._moves = self._tabulate(first.targets)
        self._coefficients: dict[Chunk, tuple[float, Array, Array]] = {}
        self._finest = self._finest_scale(first)
        if self.scale < self._finest:
            raise UnsupportedSetupError(
                f"The noise is too small to register in {first.targets.dtype} targets of this size. Subtract "
                "their mean in the data set, or use a wider type."
            )

    @property
    def wanted_scale(self) -> float:
        """It falls as the noise level becomes known, and never rises."""
        return min(self.scale, max(self.risk.step_scale, _ROUNDING_MARGIN * self._finest))

    def tasks(self, rows: Rows) -> Tasks:
        places = self.census.roll.find(rows.keys)
        if self._moves is not None:
            moves = self._moves.index_select(1, torch.from_numpy(places).to(self._moves.device))
            return Tasks(torch.add(rows.targets, moves.to(rows.targets.device), alpha=self.scale))
        signs = probe_signs(rows.keys[:, None] + self._positions(rows.shapes), self.num_twins, self._seed)
        steps = self.scale * self.noise.units(rows) / np.sqrt(self.census.equals[places])[:, None]
        moved = rows.targets + torch.from_numpy(signs * steps).to(rows.targets.dtype).to(rows.targets.device)
        movable = rows.layout.movable(rows)
        return Tasks(moved if movable is None else torch.where(movable, moved, rows.targets))

    def offsets(self) -> Tensor:
        """How far each probe moves each target, as ``(probes, rows, width)`` in the data set's order."""
        chunks = list(self.census.chunks())
        moves = torch.cat(
            [
                (self.tasks(c.rows).targets - c.rows.targets)[:, torch.from_numpy(c.places >= 0)]
                for c in chunks
            ],
            dim=1,
        )
        return moves.cpu()[:, np.argsort(self.census.roll.indices, kind="stable")]

    def new_tally(self) -> Tally:
        probes, outputs = self.num_twins, len(self.census.outputs.count)
        shapes = {
            "rss": (outputs,),
            "df": (probes, outputs),
            "df_squares": (probes,),
            "covariance": (probes,),
        }
        return {name: np.zeros(shape) for name, shape in shapes.items()} | {
            "leverages": np.zeros((probes, len(self.census.equals)), dtype=np.float32)
        }

    def add(self, tally: Tally, chunk: Chunk, model: Fits, twins: Fits) -> None:
        assert model.fitted is not None
        assert twins.fitted is not None
        rows, weights, own = chunk.rows, chunk.weights, chunk.places >= 0
        groups, count = self.census.outputs.of(rows.shapes), len(tally["rss"])
        tally["rss"] += np.bincount(
            groups, (weights * (model.fitted - chunk.alignment.values) ** 2).sum(axis=0), count
        )
        moves, coefficients = self._coefficients_of(chunk)
        change = twins.fitted - model.fitted
        samples = coefficients * (
            change + moves if self.moves_input and chunk.alignment.is_residual else change
        )
        weighted = samples * weights
        tally["df"] += np.stack(
            [np.bincount(groups, by_position, count) for by_position in weighted.sum(axis=1)]
        )
        # Equal rows share a probe, so their errors add up before they are squared.
        tally["df_squares"] += (weighted * samples).sum(axis=2) @ self.census.equals[chunk.places]
        if self.noise.targets.noise_variance is not None:
            tally["covariance"] += (weighted * self.noise.units(rows) ** 2).sum(axis=(1, 2))
        tally["leverages"][:, chunk.places[own]] = weighted.sum(axis=2)[:, own]

    def read(self, tally: Tally, alive: NDArray[np.bool_], tick: int) -> Reading:
        if not alive.any():
            return Reading({"train_mse": float(tally["rss"].sum()) / self.census.size})
        sums = Sums(tally["rss"], *(tally[name][alive] for name in ("df", "df_squares", "covariance")))
        order = np.argsort(self.census.roll.indices, kind="stable")  # ranks meet the rows interleaved
        by_row = tally["leverages"][alive][:, order]
        spread = by_row.std(axis=0, ddof=1) if len(by_row) > 1 else np.full_like(by_row[0], np.nan)
        leverages = Leverages(
            self.census.roll.indices[order], by_row.mean(axis=0), spread / len(by_row) ** 0.5
        )
        return Reading(self.risk.update(tick, sums), {"leverages": leverages})

    def state_dict(self) -> dict[str, Any]:
        return self.risk.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.risk.load_state_dict(state)

    def _coefficients_of(self, chunk: Chunk) -> tuple[Array, Array]:
        """δ as the targets' type rounds it, and what turns a change in the fit into ∂ŷᵢ/∂yᵢ."""
        if (known := self._coefficients.get(chunk)) is None or known[0] != self.scale:
            rows, gain = chunk.rows, chunk.alignment.gain
            moves = np.nan_to_num(to_numpy(self.tasks(rows).targets - rows.targets))
            moves = (
                moves if gain is None else np.divide(moves, gain, out=np.zeros_like(moves), where=gain != 0)
            )
            is_coloured = self.noise.picture is not None and self.noise.picture.kind == "correlated"
            power = (self.scale * self.noise.units(rows)) ** 2 if is_coloured else moves**2
            power = power * self.census.equals[chunk.places][:, None]
            known = self.scale, moves, np.divide(moves, power, out=np.zeros_like(moves), where=moves != 0)
            if self._moves is not None:
                self._coefficients[chunk] = known
        return known[1:]

    def _tabulate(self, like: Tensor) -> Tensor | None:
        """Every value's moves at scale one, in the batch's units.

        m equal rows share one probe, scaled by 1/√m: their mean then moves as it would with m probes.
        """
        census, table = self.census, self.census.table
        if table is None:
            return None
        is_plain = census.repeats is None and self.noise.picture is None and (table.gain == 1).all()
        if is_plain and table.values.size * self.num_twins > _MAX_TABULATED:
            return None
        keys = census.roll.keys[:, None] + self._positions(table.shapes)
        if census.repeats is not None:
            # One measurement has one probe wherever it stands.
            lowest = np.full(keys.size, np.iinfo(np.uint64).max, dtype=np.uint64)
            np.minimum.at(lowest, census.repeats.measurement, keys)
            keys = lowest[census.repeats.measurement]
        directions = self.noise.colour(probe_signs(keys, self.num_twins, self._seed).astype(np.float32))
        steps = self.noise.table_units() * table.gain * table.observed / np.sqrt(census.equals)[:, None]
        return torch.from_numpy(directions * steps).to(like.dtype).to(like.device)

    def _finest_scale(self, rows: Rows) -> float:
        """The scale below which the targets' floating-point type would round the step away."""
        outputs = self.census.outputs
        rounding = torch.finfo(rows.targets.dtype).eps * outputs.magnitude[outputs.of(rows.shapes)]
        return float(np.quantile(rounding / self.noise.units(rows), 0.99))


def _positions(shapes: RowShapes) -> NDArray[np.uint64]:
    # Targets of shape (n,) and (n, 1) get the same probes.
    keys = [position_keys(shape or (1,), _POSITION_SALT + field) for field, shape in enumerate(shapes)]
    return np.concatenate(keys)
