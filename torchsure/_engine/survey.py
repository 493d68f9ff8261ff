"""Trying the user's step on the user's data, before any number is shown."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsure._data import trees
from torchsure._data.alignment import Alignment
from torchsure._data.census import Census, Source
from torchsure._data.checks import check_inputs_are_not_targets
from torchsure._data.identifying import identify_rows
from torchsure._data.layout import Layout, Rows, is_copy, is_held, to_numpy
from torchsure._engine import audit
from torchsure._engine.choosing_predictor import choose_predictor
from torchsure._engine.learner import Moment
from torchsure._engine.output_average import OutputAverage
from torchsure._engine.trials import TRAINING, Trials
from torchsure._engine.twins import Twins
from torchsure._engine.work import work_of
from torchsure._settings import Settings
from torchsure._step.aligning import align, gaps_never_drawn, used_targets
from torchsure._step.capturing import StepChanged
from torchsure._step.meetings import find_meetings
from torchsure._step.objective import targets_among
from torchsure._step.predictor import Predictor
from torchsure.errors import UnsupportedSetupError

_CHUNK_ELEMENTS = 2**21  # activations in one forward pass of a reading, where batches can be merged
_MAX_MERGE = 256
_MAX_EMPTY_BATCHES = 16
_MAX_DRAWS = 64
_MAX_FILLERS = 4


class Survey:
    """Finds the target and the prediction, and then reads the training set once."""

    census: Census

    def __init__(self, twins: Twins, settings: Settings, moment: Moment) -> None:
        self.twins, self.trials, self._settings = twins, Trials(twins, moment, settings.seed), settings
        self.own_units: bool | None = None
        """Whether errors are reported in the loss's units, because the step's are no fixed line in the batch's."""
        self._rechecks = 0
        with twins.state.thoroughly(copying=True), self.backstage(moment):
            self.data = twins.learner.training_set()
            self.first = self._first_rows_with_targets()
            self.layout, batch = self.first.layout, self.first.batch
            self.predictor = self._choose()
            self.layout.perturbs_integers = self.predictor.objective.is_regression
            inputs = {
                path: self.trials.held[path] for path in self.predictor.objective.inputs if is_held(path)
            }
            targets = [self.first.leaves[path] for path in self.layout.targets]
            copies = {
                p: (t, q)
                for p, t in inputs.items()
                for q, y in zip(self.layout.targets, targets, strict=True)
                if is_copy(t, y) and p != q
            }
            self.layout.held |= {path: tensor for path, (tensor, _) in copies.items()}
            self.layout.copies |= {path: target for path, (_, target) in copies.items()}
            self.first = self.layout.read(batch)
            self.alignment = self.align(self.first)
            one_sample = sum(map(np.size, self.data.index_batches or [[0, 0]])) == 1
            identify_rows(
                self.layout, batch, self.data.first_regrouped() if self._is_first else None, one_sample
            )
            self.first = self.layout.read(batch)
            self.alignment = self.alignment if not self.layout.axis else self.align(self.first)
            check_inputs_are_not_targets(self.first, self.predictor.objective.inputs)
            self.output_average = None
            if (len(self.first) == 1 or self.ignores_batch) and self.predictor.call is None:
                self.output_average = OutputAverage.find(self.trials, self.first)
            if self.output_average is not None:
                self.predictor = replace(
                    self.predictor, averaged=(self.output_average.site, self.output_average.name)
                )
            self.work = work_of(self.trials.trace(batch, self.predictor.mode), twins)
            self.trials.enter(self.predictor.mode)
            self._first_outputs = self._only_outputs(self._outputs(self.first), self.alignment)

    def explained_share(self) -> float:
        """How much of the first batch's variance the weights that the run starts from account for."""
        alignment = self.alignment
        if not self.predictor.objective.is_regression or self.sees_targets or alignment.observed.sum() < 8:
            return 0.0 if self.predictor.objective.is_regression else 0.1
        values = np.ma.masked_array(alignment.values, ~alignment.observed)
        spread = ((values - values.mean(axis=0 if len(values) > 2 else None)) ** 2).sum()
        return (
            float(1 - ((alignment.fits(self._first_outputs)[0] - values) ** 2).sum() / spread)
            if spread
            else 0.0
        )

    def take_census(self, ties_repeats: bool) -> Census:
        with self.backstage(self.trials.moment):
            merge, limit = self._merge_factor(), 1 if self.ignores_batch else None
            self.trials.random.restore()
            source = Source(
                self.data,
                self.layout,
                self.align,
                self.predictor.objective.inputs,
                merge,
                limit,
                self.first.leaves[self.layout.targets[0]].is_complex(),
            )
            self.census = Census(source, self.twins.learner.ranks, ties_repeats)
        return self.census

    @property
    def sees_targets(self) -> bool:
        """Whether the network takes the noisy targets as an input, as a denoiser does."""
        return any(
            path in self.predictor.objective.inputs for path in (*self.layout.targets, *self.layout.copies)
        )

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
            predictor = replace(self._choose(), averaged=self.predictor.averaged)
            changed, self.predictor = predictor != self.predictor, predictor
            alignment = self.align(self.first)
            pairs = zip(vars(alignment).values(), vars(self.alignment).values(), strict=True)
            if changed := changed or not all(_is_close(a, b) for a, b in pairs):
                self.alignment = alignment
                self.census.realign()
        return changed

    def align(self, rows: Rows) -> Alignment:
        predictor, trials = self.predictor, self.trials
        values = to_numpy(rows.targets)
        trace = trials.trace(rows.batch, predictor.mode)
        if trace.loss is None:  # the step skips a batch with nothing to train on
            return Alignment(
                np.zeros(values.shape, dtype=bool), np.zeros(values.shape), position=np.zeros(0, np.intp)
            )
        if (
            not np.isfinite(values).all()
            and np.isfinite(values).any()
            and not trace.loss.value.isfinite().all()
        ):
            raise UnsupportedSetupError(
                "The targets hold NaN or infinite values, and they reach the loss. Remove those rows, or leave "
                "them out in the step: loss(prediction[keep], target[keep])."
            )
        if predictor.objective.mixes_targets:
            alignment = Alignment(np.isfinite(values), values)
        else:
            alignment, self.own_units = align(trace, predictor.objective, rows, self.own_units)
        if predictor.draws and not predictor.objective.mixes_targets:
            alignment = self._over_draws(alignment, rows, values)
        if predictor.call is not None:
            self.own_units = False
            observed = (
                alignment.observed
                if rows.observed is None
                else alignment.observed & rows.observed.cpu().numpy()
            )
            alignment = replace(alignment, offset=0.0, factor=1.0, position=None, gain=None)
            alignment.observed, alignment.values = observed, np.where(observed, values, 0)
        self._note_fillers(values, alignment.observed)
        self.twins.rest()
        return alignment

    def _first_rows_with_targets(self) -> Rows:
        errors = []
        self.data.first()
        with closing(self.data.batches(1, _MAX_EMPTY_BATCHES)) as batches:  # type: ignore[type-var]
            for number, (_, batch) in enumerate(batches):
                self._is_first = not number
                try:
                    return self._find_targets(batch).read(batch)
                except UnsupportedSetupError as error:
                    errors.append(error)
                finally:
                    self.twins.rest()
        raise errors[0]

    def _find_targets(self, batch: Any) -> Layout:
        fields = self._settings.fields
        roots = [trees.locate(batch, field, "target") for field in fields.named("target")]
        given = [path for path in trees.flatten(batch) if any(path[: len(root)] == root for root in roots)]
        trace = self.trials.trace(batch, TRAINING)
        meetings, candidates = find_meetings(trace, given)
        targets = [path for path in given if path in candidates] or targets_among(trace, meetings, candidates)
        if unused := [root for root in roots if not any(path[: len(root)] == root for path in targets)]:
            raise UnsupportedSetupError(
                f"target= names {trees.name(unused[0])}, which the loss does not compare with the network. Leave it out."
            )
        assert trace.loss is not None
        self.ignores_batch = all(map(is_held, (*trace.loss.fields, *trace.loss.selectors)))
        held = {path: self.trials.held[path] for path in targets if is_held(path)}
        one_row = self.data.single_samples
        if held:
            # Held targets are rows of a table if the batch picks from them, or the inputs have as many.
            shape = trace.sources[targets[0]].value.shape
            inputs = (trace.sources[path].value for path in meetings[0].prediction.fields)
            is_table = (
                len(shape) < 3 and shape[1:].numel() <= 8 and any(t.shape[:1] == shape[:1] for t in inputs)
            )
            one_row = not is_table and all(map(is_held, meetings[0].target.selectors))
        return Layout(fields, batch, targets, held, one_row)

    def _choose(self) -> Predictor:
        evaluates = self._settings.predict_mode == "eval"
        return choose_predictor(self.trials, self.first, evaluates, checks_random_call=self._rechecks < 2)

    def _over_draws(self, alignment: Alignment, rows: Rows, values: Any) -> Alignment:
        """A step that trains on a random subset has all its targets as data, but for fillers."""
        predictor, mode = self.predictor, replace(self.predictor.mode, calm=False)

        def draws() -> Iterator[Any]:
            for draw in range(_MAX_DRAWS):
                try:
                    trace = self.trials.trace(rows.batch, mode, again=draw > 0)
                    yield used_targets(trace, predictor.objective, rows)
                except StepChanged:
                    continue

        sample = draws()
        if all(np.array_equal(next(sample, alignment.observed), alignment.observed) for _ in range(2)):
            return alignment
        observed = ~gaps_never_drawn(values, sample) & np.isfinite(values)
        if predictor.call is not None:
            return replace(alignment, observed=observed)
        trace = self.trials.trace(rows.batch, predictor.mode)
        return align(trace, predictor.objective, rows, self.own_units, observed)[0]

    def _note_fillers(self, values: Any, observed: Any) -> None:
        """Only before the census, since keys must not change."""
        if not hasattr(self, "alignment") and self.first.observed is None:
            gaps = np.setdiff1d(values[~observed], values[observed])
            self.layout.fillers = gaps.tolist() if len(gaps) <= _MAX_FILLERS else []

    def _outputs(self, rows: Rows) -> Tensor:
        predictor, learner = self.predictor, self.twins.learner
        with learner.forward_context(), torch.compiler.set_stance("force_eager"):
            return predictor.outputs(self.trials.step, learner.module, trees.cloned(rows.batch), rows, None)[
                0
            ]

    def _only_outputs(self, outputs: Tensor, alignment: Alignment) -> Any:
        return alignment.split(to_numpy(outputs)[None])[0]

    def _predictions(self, rows: Rows, alignment: Alignment) -> Any:
        self.trials.enter(self.predictor.mode)
        outputs = self._only_outputs(self._outputs(rows), alignment)
        self.twins.rest()
        return np.nan_to_num(alignment.predictions_by_case(outputs, len(rows))[0])

    def _merge_factor(self) -> int:
        """How many batches a reading can take at once without changing a prediction."""
        rows, data = self.first, self.data
        size = self.work.all_elements + sum(
            leaf.numel() for leaf in rows.leaves.values() if torch.is_tensor(leaf)
        )
        merge = min(_MAX_MERGE, _CHUNK_ELEMENTS // max(size, 1), len(data.index_batches or ()))
        simple = data.can_merge and self._is_first and self.predictor.mode.evaluates and not self.layout.held
        if merge < 2 or not simple or self.own_units or rows.targets.shape[1] >= 256:
            return 1
        try:
            merged = self.layout.read(data.first(2))
            together = self._predictions(merged, self.align(merged))[: len(rows)]
        except Exception:
            return 1  # the module wants its own batch size; any other fault shows again without merging
        alone = self._predictions(rows, self.alignment)
        limit = audit.tolerance(self.twins.learner)
        return merge if audit.agree([torch.from_numpy(together)], [torch.from_numpy(alone)], limit) else 1

    def check_equal_rows(self) -> None:
        """Call it backstage, once the network has trained a little: at first it may predict the same for all rows."""
        census = self.census
        if (
            not census.roll.has_equal_rows
            or self.predictor.draws
            or not self.predictor.objective.is_regression
        ):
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


def _is_close(a: Any, b: Any) -> bool:
    if a is None or b is None:
        return a is b
    return np.shape(a) == np.shape(b) and bool(np.allclose(a, b, rtol=1e-4, atol=0, equal_nan=True))
