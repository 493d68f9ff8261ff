"""Trying the user's step on the user's data, before any number is shown."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch

from torchsure._data import trees
from torchsure._data.alignment import Alignment, Array
from torchsure._data.census import Census, Source
from torchsure._data.checks import check_inputs_are_not_targets
from torchsure._data.identifying import identify_rows
from torchsure._data.layout import Rows, is_held, to_numpy
from torchsure._engine import audit, coverage
from torchsure._engine.aligner import Aligner
from torchsure._engine.choosing_predictor import choose_predictor
from torchsure._engine.finding_targets import add_held_copies, find_first_batch
from torchsure._engine.learner import Moment
from torchsure._engine.output_average import OutputAverage
from torchsure._engine.trials import Trials
from torchsure._engine.twins import Twins
from torchsure._engine.work import work_of
from torchsure._settings import Settings
from torchsure._step.input_slices import input_slices
from torchsure._step.predictor import Predictor
from torchsure.errors import UnsupportedSetupError

_CHUNK_ELEMENTS = 2**21  # activations in one forward pass of a reading, where batches can be merged
_MAX_MERGE = 256
_MAX_MERGED_WIDTH = 256
_MAX_FILLERS = 4


class Survey:
    """Finds the target and the prediction, and then reads the training set once."""

    census: Census
    alignment: Alignment
    """That of the first batch."""
    sees_targets: bool
    """Whether the network takes the noisy targets as an input, as a denoiser does."""
    ignores_batch: bool
    """Whether every step is the same whatever the loader yields, as with a dummy loader."""

    def __init__(self, twins: Twins, settings: Settings, moment: Moment) -> None:
        self.twins, self.trials, self._settings = twins, Trials(twins, moment, settings.seed), settings
        self._aligner, self._rechecks = Aligner(self.trials), 0
        self.output_average: OutputAverage | None = None
        with twins.state.thoroughly(copying=True), self.backstage(moment):
            self.data = twins.learner.training_set()
            found = find_first_batch(self.trials, self.data, settings.fields)
            self.first, self.layout, self._starts_data = found.rows, found.rows.layout, not found.number
            self.predictor = self._choose()
            self._lay_out_rows()
            self.ignores_batch = found.only_held and not self.layout.is_picked_by_batch
            self._picks_by_index = self.layout.is_picked_by_batch and not found.only_held
            check_inputs_are_not_targets(self.first, self.predictor.objective.inputs)
            if (len(self.first) == 1 or self.ignores_batch) and self.predictor.call is None:
                self.output_average = OutputAverage.find(self.trials, self.first)
            if average := self.output_average:
                self.predictor = replace(self.predictor, averaged=(average.site, average.name))
            trace = self.trials.trace(self.first.batch, self.predictor.mode, batch_idx=self.first.batch_idx)
            self.work = work_of(trace, twins)
            slices = input_slices(trace, self.predictor.objective, self.first, self.alignment)
            self.sees_targets, self.layout.input_slices = slices is None, slices or frozenset()
            self._first_outputs = self._outputs(self.first, self.alignment)

    @property
    def own_units(self) -> bool:
        """Whether errors are reported in the loss's units, because those are no fixed line in the batch's."""
        return bool(self._aligner.own_units) or self.layout.mixture is not None

    def explained_share(self) -> float:
        """How much of the first batch's variance the weights that the run starts from account for."""
        alignment = self.alignment
        if not self.predictor.objective.is_regression:
            return 0.1  # unknown: enough to look for an earlier checkpoint, and too little to warn
        if self.sees_targets or alignment.observed.sum() < 8:
            return 0.0
        values = np.ma.masked_array(alignment.values, ~alignment.observed)
        spread = ((values - values.mean(axis=0 if len(values) > 2 else None)) ** 2).sum()
        error = ((alignment.fits(self._first_outputs)[0] - values) ** 2).sum()
        return float(1 - error / spread) if spread else 0.0

    def take_census(self, ties_repeats: bool) -> Census:
        with self.backstage(self.trials.moment):
            source = Source(
                self.data,
                self.layout,
                lambda rows: self._aligner.align_unless_plain(self.predictor, rows),
                self.predictor.objective.inputs,
                merge=self._merge_factor(),
                limit=1 if self.ignores_batch else None,
                is_complex=self.first.leaves[self.layout.targets[0]].is_complex(),
            )
            self.trials.random.restore()
            self.census = Census(source, self.twins.learner.ranks, ties_repeats)
        return self.census

    @contextmanager
    def backstage(self, moment: Moment) -> Iterator[None]:
        with self.twins.backstage():
            self.trials.moment = moment
            self.trials.look_around()
            self.trials.random.restore()
            yield

    def recheck(self, moment: Moment) -> bool:
        """Look at the step again, since it may have changed. Returns whether it has."""
        with self.backstage(moment):
            self._rechecks += 1
            before, self.predictor = self.predictor, replace(self._choose(), averaged=self.predictor.averaged)
            alignment = self.align(self.first)
            has_changed = self.predictor != before or not alignment.is_close_to(self.alignment)
            if has_changed:
                self.census.realign()
                self.alignment = alignment
        return has_changed

    def align(self, rows: Rows) -> Alignment:
        return self._aligner.align(self.predictor, rows)

    def check_equal_rows(self) -> None:
        """Call it backstage, once the network has trained a little: at first it may predict the same for all rows."""
        census, predictor = self.census, self.predictor
        if not census.roll.has_equal_rows or predictor.draws or not predictor.objective.is_regression:
            return
        lowest, highest = (np.full(len(census.equals), end) for end in (np.inf, -np.inf))
        for chunk in census.chunks():
            own = (chunk.places >= 0) & chunk.alignment.observed.any(axis=1)
            totals = self._predictions(chunk.rows, chunk.alignment).mean(axis=1)[own]
            found = census.roll.find(chunk.rows.keys[own])
            np.minimum.at(lowest, found, totals)
            np.maximum.at(highest, found, totals)
        seen = np.isfinite(highest)
        rounding = 10 * audit.tolerance(self.twins.learner) * np.abs(highest[seen]).max(initial=0)
        # A few in a thousand, such as isomers with one target, do no harm.
        if ((highest - lowest)[seen] > rounding + 1e-6 * census.outputs.magnitude.max()).mean() > 0.01:
            raise UnsupportedSetupError(
                "Rows that look equal in the batch get different predictions, so something that the batch does "
                "not show tells them apart. Return an id with each row, and name it with sample_id=<field>."
            )

    def _choose(self) -> Predictor:
        evaluates = self._settings.predict_mode == "eval"
        return choose_predictor(self.trials, self.first, evaluates, self._rechecks)

    def _lay_out_rows(self) -> None:
        """Complete the layout, now that the step is understood. The rows' keys must not change after this."""
        layout, objective, batch = self.layout, self.predictor.objective, self.first.batch
        layout.perturbs_integers = objective.is_regression
        add_held_copies(self.trials, self.first, objective.inputs)
        self._read_first()
        values, observed = to_numpy(self.first.targets), self.alignment.observed
        if not observed.all() and not objective.mixes_targets:
            self._look_beyond_first_step()
        if self.first.observed is None and not layout.is_picked_by_batch:
            gaps = np.setdiff1d(values[~observed], values[observed])
            layout.fillers = gaps.tolist() if len(gaps) <= _MAX_FILLERS else []
        regrouped = self.data.first_regrouped() if self._starts_data else None
        identify_rows(layout, batch, regrouped, self.data.has_one_sample)
        if layout.axis:
            self._read_first()
        else:
            self.first = layout.read(batch, self.first.batch_idx)

    def _look_beyond_first_step(self) -> None:
        """The targets that one step leaves out may be gaps, or the share of a later step."""
        trials, predictor, layout = self.trials, self.predictor, self.layout
        used = coverage.used_by(trials, predictor, self.first)
        if layout.holds_targets and coverage.batches_pick_targets(
            trials, predictor, self.first, used, self.data
        ):
            layout.is_picked_by_batch, layout.one_row = True, False
            self._read_first()
            used = coverage.used_by(trials, predictor, self.first)
        if not predictor.draws:
            coverage.check_picks_from_batch_alone(trials, predictor, self.first, used)

    def _read_first(self) -> None:
        number = self.trials.moment.batch_idx if self.layout.is_picked_by_batch else None
        self.first = self.layout.read(self.first.batch, number)
        self.alignment = self.align(self.first)

    def _outputs(self, rows: Rows, alignment: Alignment) -> Array:
        """The model's outputs, without the summands of its loss."""
        learner = self.twins.learner
        self.trials.enter(self.predictor.mode)
        with learner.forward_context(), torch.compiler.set_stance("force_eager"):
            batch = trees.cloned(rows.batch)
            outputs, _ = self.predictor.outputs(self.trials.step, learner.module, batch, rows, None)
        self.twins.rest()
        return alignment.split(to_numpy(outputs)[None])[0]

    def _predictions(self, rows: Rows, alignment: Alignment) -> Array:
        return np.nan_to_num(alignment.predictions_by_case(self._outputs(rows, alignment), len(rows))[0])

    def _merge_factor(self) -> int:
        """How many batches a reading can take at once without changing a prediction."""
        rows, data = self.first, self.data
        own = [leaf for path, leaf in rows.leaves.items() if torch.is_tensor(leaf) and not is_held(path)]
        elements = self.work.all_elements + sum(leaf.numel() for leaf in own)
        merge = min(_MAX_MERGE, _CHUNK_ELEMENTS // max(elements, 1), len(data.index_batches or ()))
        is_plain = data.can_merge and self._starts_data and self.alignment.gain is None
        is_small = rows.targets.shape[1] < _MAX_MERGED_WIDTH
        has_rows = self._picks_by_index or not self.layout.held
        if merge < 2 or not (is_plain and is_small and has_rows and self.predictor.mode.evaluates):
            return 1
        counted = np.flatnonzero(self.alignment.observed.any(axis=1))
        try:
            merged = self.layout.read(data.first(2))
            together = self._predictions(merged, self.align(merged))[counted]
        except Exception:
            return 1  # the module wants its own batch size; any other fault shows again without merging
        alone = self._predictions(rows, self.alignment)[counted]
        limit = audit.tolerance(self.twins.learner)
        agrees = audit.agree([torch.from_numpy(together)], [torch.from_numpy(alone)], limit)
        return merge if agrees and merged.objective is None else 1
