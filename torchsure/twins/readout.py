"""One reading: every lane predicts the whole training set, and the differences are summed."""

import numpy as np
import torch
from numpy.typing import NDArray

from torchsure.data import trees
from torchsure.data.census import Chunk
from torchsure.data.layout import to_numpy
from torchsure.data.perturbation import Perturbation
from torchsure.history import Leverages
from torchsure.probes import leverage_samples
from torchsure.randomness import RandomState, seeded
from torchsure.risk import Sums
from torchsure.twins.predicting import Traits, predicting
from torchsure.twins.twin import Twin, backstage


class Readout:
    def __init__(self, perturbation: Perturbation, mode: str) -> None:
        self.perturbation, self.census, self.mode = perturbation, perturbation.census, mode
        self.ranks = self.census.ranks
        # The same draw at every reading, for data that is augmented as it is read.
        self._random = seeded(self.ranks.device, perturbation.seed)

    def __call__(self, lanes: list[Twin], traits: Traits) -> tuple[Sums, Leverages]:
        """Sums over all ranks, with one probe for each twin that is alive."""
        alive = [number for number, twin in enumerate(lanes[1:]) if twin.alive]
        used = [lanes[0], *(lanes[number + 1] for number in alive)]
        groups, probes = len(self.census.groups.count), len(alive)
        shapes = [(groups,), (probes, groups), (probes,), (probes,), (2, len(self.census.indices))]
        totals = [np.zeros(shape) for shape in shapes]
        with backstage(self.ranks.device), predicting(used, self.mode), np.errstate(all="ignore"):
            # DDP's model ends up with the first rank's batch-norm statistics.
            self.ranks.take_first_([buffer for lane in used for buffer in lane.weights.buffers()])
            if traits.is_random or self.census.cached is None:
                self._random.restore()
            for chunk in self.census.chunks():
                self._add(totals, chunk, self._predictions(chunk, used, alive, traits), alive)
        flat = self.ranks.sum(np.concatenate([total.ravel() for total in totals]))
        parts = np.split(flat, np.cumsum([total.size for total in totals])[:-1])
        *sums, per_row = (part.reshape(shape) for part, shape in zip(parts, shapes, strict=True))
        return Sums(*sums), Leverages(self.census.indices, *per_row.astype(np.float32))

    def _predictions(
        self, chunk: Chunk, lanes: list[Twin], alive: list[int], traits: Traits
    ) -> NDArray[np.float64]:
        layout, rows = self.census.layout, chunk.rows
        targets = self.perturbation.targets(rows) if traits.target_is_input or layout.copies else None
        start = RandomState(self.ranks.device) if traits.is_random else None
        predictions = []
        with torch.no_grad(), lanes[0].precision.forward_context():
            for lane, number in zip(lanes, [-1, *alive], strict=True):
                if start is not None:
                    start.restore()
                own = {} if targets is None else layout.target_leaves(rows.leaves, targets[number + 1])
                predictions.append(layout.predict(lane.module, trees.cloned(rows.batch, own), rows.targets))
        return np.where(chunk.counted, to_numpy(torch.stack(predictions)), 0)

    def _add(
        self,
        totals: list[NDArray[np.float64]],
        chunk: Chunk,
        predictions: NDArray[np.float64],
        alive: list[int],
    ) -> None:
        rss, df, df_squares, covariance, per_row = totals
        perturbation, rows = self.perturbation, chunk.rows
        groups = self.census.groups.of(rows.shapes)
        rss += np.bincount(groups, ((predictions[0] - chunk.values) ** 2).sum(axis=0), len(rss))
        if not alive:
            return
        units = perturbation.units(rows)
        roots = perturbation.root_repeats(rows)
        step = perturbation.scale * units * roots
        samples = leverage_samples(perturbation.signs(rows)[alive], predictions[1:] - predictions[0], step)
        df += [np.bincount(groups, by_position, len(rss)) for by_position in samples.sum(axis=1)]
        # Equal rows share a probe, so their errors add up before they are squared.
        df_squares += ((samples * roots) ** 2).sum(axis=(1, 2))
        if perturbation.units.variance is not None:
            covariance += (samples * units**2).sum(axis=(1, 2))
        own = chunk.places >= 0
        by_row = samples.sum(axis=2)[:, own]
        per_row[0, chunk.places[own]] = by_row.mean(axis=0)
        per_row[1, chunk.places[own]] = (
            by_row.std(axis=0, ddof=1) / np.sqrt(len(alive)) if len(alive) > 1 else np.nan
        )
