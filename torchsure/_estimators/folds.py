"""The error on new rows, from twins that each train without one fold.

Only their *optimism* is used: the loss on held-out rows minus that on rows which they train on. It changes
slowly, so it can be steadied over time. Added to the model's own training loss, it keeps the model's real
jitter from epoch to epoch, which ordinary cross-validation cannot see (compare Burman 1989).
"""

import math
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from torchsure._data.alignment import Array
from torchsure._data.census import Census, Chunk
from torchsure._data.layout import Rows
from torchsure._estimators.base import Fits, Reading, Tally, Tasks
from torchsure._estimators.fold_assignment import Cases
from torchsure._estimators.trend import Clock, Trend
from torchsure.held_out import HeldOut


class Folds:
    name, estimates, holds_out = "folds", "the error on new rows", True

    def __init__(self, census: Census, cases: Cases, num_twins: int, seed: int) -> None:
        self.census, self.cases, self.num_twins = census, cases, num_twins
        self.fold = cases.folds(num_twins, seed)
        self._clock, self._trends = Clock(), [Trend() for _ in census.outputs.count]

    def tasks(self, rows: Rows) -> Tasks:
        fold = self.fold.reshape(-1, self.cases.per_row)[self.census.roll.find(rows.keys)]
        fold = fold.repeat(rows.targets.shape[1] // self.cases.per_row, axis=1)
        held, cases = fold == np.arange(self.num_twins)[:, None, None], fold >= 0
        masks = (torch.from_numpy(mask).to(rows.targets.device) for mask in (held, cases))
        return Tasks(rows.targets.expand(self.num_twins, -1, -1), *masks)

    def new_tally(self) -> Tally:
        cases, outputs = len(self.fold), len(self.census.outputs.count)
        return {
            "losses": np.zeros((1 + self.num_twins, cases, outputs)),  # the model's, then each twin's
            "weights": np.zeros((cases, outputs)),
        }

    def add(self, tally: Tally, chunk: Chunk, model: Fits, twins: Fits) -> None:
        per_row, alignment = self.cases.per_row, chunk.alignment
        count, outputs = len(chunk.rows) * per_row, tally["weights"].shape[1]
        case = (chunk.places[:, None] * per_row + np.arange(per_row)).ravel()
        own = np.flatnonzero(case >= 0)
        case = case[own]
        cells = np.arange(count).repeat(chunk.weights.size // count) * outputs
        cells += np.tile(self.census.outputs.of(chunk.rows.shapes), len(chunk.rows))

        def by_case(values: Array) -> Array:
            totals = np.bincount(cells, values.ravel(), count * outputs).astype(np.float64, copy=False)
            return totals.reshape(count, outputs)[own]

        weights = chunk.weights
        if alignment.loss_position is not None:
            # The user's loss is for a whole case, however many values that has.
            values = np.maximum(alignment.observed.reshape(count, -1).sum(axis=1), 1)
            tally["weights"][case] = by_case(weights) / values[own, None]
        else:
            tally["weights"][case] = by_case(weights)
        for lane, losses in enumerate([model.losses, *twins.losses]):
            tally["losses"][lane, case] = by_case(weights * losses)
        if self.census.table is not None:
            predictions = alignment.predictions_by_case(twins.outputs, count)[self.fold[case], own]
            targets = np.where(alignment.observed, alignment.values, np.nan).reshape(count, -1)[own]
            for name, table in (("predictions", predictions), ("targets", targets)):
                if name not in tally or tally[name].shape[1] < table.shape[1]:
                    known = tally.get(name, np.zeros((len(self.fold), 0)))
                    tally[name] = np.pad(known, [(0, 0), (0, table.shape[1] - known.shape[1])])
                tally[name][case, : table.shape[1]] = table

    def read(self, tally: Tally, alive: NDArray[np.bool_], tick: int) -> Reading:
        losses, weights = tally["losses"], tally["weights"]
        total = weights.sum(axis=0)
        train_loss = float(losses[0].sum() / total.sum())
        if alive.sum() < 2:
            return Reading({"train_loss": train_loss})
        used = np.flatnonzero((self.fold >= 0) & alive[self.fold])
        held = losses[1 + self.fold[used], used]
        in_fold = (losses[1:][alive][:, used].sum(axis=0) - held) / (alive.sum() - 1)
        # Twins train on (K − 1)/K of the rows. That raises a smoother's optimism by K/(K − 1), and hardly raises
        # that of a network which interpolates, so it is corrected by half as much.
        optimism = (held - in_fold).sum(axis=0) / weights[used].sum(axis=0) * (1 - 0.5 / self.num_twins)
        gap = self._clock.advance(tick)
        fade = self._clock.fade(gap, self.num_twins)
        steady = np.array(
            [
                trend.add(value, fade, gap)
                for trend, value in zip(self._trends, optimism.tolist(), strict=True)
            ]
        )
        # A model is not expected to do better on new rows than on its own.
        risks = losses[0].sum(axis=0) / total + np.maximum(steady, 0)
        cluster = self.cases.cluster[used]
        metrics = {
            "train_loss": train_loss,
            "new_risk": float(risks @ total / total.sum()),
            "new_risk_stderr": self._stderr(held.sum(axis=1), weights[used].sum(axis=1), cluster),
        }
        if "predictions" not in tally:
            return Reading(metrics)
        stderrs = np.array(
            [self._stderr(*columns, cluster) for columns in zip(held.T, weights[used].T, strict=True)]
        )
        index = self.census.roll.indices[used] if self.cases.per_row == 1 else used
        order = np.argsort(index, kind="stable")
        rows = used[order]
        held_out = HeldOut(
            index[order], self.fold[rows], tally["targets"][rows], tally["predictions"][rows], risks, stderrs
        )
        return Reading(metrics, {"held_out": held_out})

    def forget(self) -> None:
        """Start the optimism's trend afresh, because it is now of another loss."""
        self._trends = [Trend() for _ in self._trends]

    def state_dict(self) -> dict[str, Any]:
        return {"clock": asdict(self._clock), "trends": [asdict(trend) for trend in self._trends]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._clock, self._trends = Clock(**state["clock"]), [Trend(**trend) for trend in state["trends"]]

    def _stderr(self, losses: Array, weights: Array, cluster: NDArray[np.int64]) -> float:
        """Of the mean loss, with each cluster as one draw. A series counts as twenty stretches."""
        if self.cases.in_time:
            cluster = cluster * 20 // self.cases.num_clusters
        deviations = np.bincount(cluster, losses - weights * losses.sum() / weights.sum())
        draws = np.count_nonzero(np.bincount(cluster, weights))
        return math.sqrt(deviations @ deviations * draws / max(draws - 1, 1)) / float(weights.sum())
