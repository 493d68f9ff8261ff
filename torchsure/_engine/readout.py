"""One reading: every lane predicts the whole training set, and the estimators sum up the differences."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsure._data.alignment import Array
from torchsure._data.census import Chunk
from torchsure._data.layout import to_numpy
from torchsure._engine import audit
from torchsure._engine.learner import Moment
from torchsure._engine.stacked.reader import StackedReader
from torchsure._engine.steps import Curriculum
from torchsure._engine.survey import Survey
from torchsure._estimators.base import Fits, Tally
from torchsure._step.capturing import StepChanged

_MAX_TAPED_ELEMENTS = 2**26


class Readout:
    def __init__(self, survey: Survey, curriculum: Curriculum) -> None:
        self._survey, self._curriculum, self._census = survey, curriculum, curriculum.census
        self._twins, self._learner = survey.twins, survey.twins.learner
        batches = len(self._census.equals) / len(survey.first)
        fits = (
            self._census.cached is not None
            and batches * survey.work.own.elements * len(self._twins.lanes) <= _MAX_TAPED_ELEMENTS
        )
        self._reader = StackedReader(self._twins) if fits else None
        self._targets_seen: list[Tensor] = []
        self._channels_last: bool | None = None

    def forget(self, tapes_too: bool) -> None:
        """The step has been traced again."""
        self._targets_seen = []
        self._channels_last = None if tapes_too else self._channels_last
        if self._reader is not None and tapes_too:
            self._reader.forget()

    def tally(
        self, tensors: dict[str, Tensor], moment: Moment, is_stacked: bool
    ) -> tuple[list[Tally], Array]:
        """Each estimator's sums over all ranks, and for each lane how many of its predictions are not finite."""
        estimators, ranks = self._curriculum.estimators, self._learner.ranks
        tallies = [estimator.new_tally() for estimator in estimators]
        broken = np.zeros(len(self._twins.lanes))

        def add_chunks() -> None:
            for number, chunk in enumerate(self._census.chunks()):
                fits = self._fits(
                    chunk, self._outputs(chunk, tensors, moment, is_stacked, is_first=not number)
                )
                broken[:] += ~np.isfinite(fits.losses.sum(axis=(1, 2)))
                for estimator, tally in zip(estimators, tallies, strict=True):
                    estimator.add(tally, chunk, fits[0], fits[self._curriculum.lanes[estimator.name]])
                self._twins.rest()

        with (
            self._survey.backstage(moment),
            np.errstate(all="ignore"),
            torch.compiler.set_stance("force_eager"),
        ):
            # DDP's model ends up with the first rank's batch-norm statistics.
            ranks.take_first_(
                [tensors[name] for name, t in self._twins.model_tensors().items() if not t.requires_grad]
            )
            if is_stacked and self._reader is not None:
                self._reader.load(tensors)
            ranks.all_or_none(add_chunks)
        return [ranks.sum_each(tally) for tally in tallies], ranks.sum_each({"": broken})[""]

    def _outputs(
        self, chunk: Chunk, tensors: dict[str, Tensor], moment: Moment, is_stacked: bool, is_first: bool
    ) -> Array:
        """What the step gives for each lane, as ``(lanes, outputs)``."""
        lanes, survey = self._twins.lanes, self._survey
        if not chunk.alignment.observed.any():
            return np.zeros((len(lanes), chunk.alignment.num_outputs))
        targets = self._curriculum.tasks(chunk.rows).targets if survey.sees_targets else None
        control = self._in_turn(0, chunk, tensors, targets, moment, is_first) if is_first else None
        if control is not None and self._channels_last is None:
            self._try_channels_last(control, lambda: self._in_turn(0, chunk, tensors, targets, moment))
        if is_stacked and (stacked := self._stacked(chunk, targets, moment, control)) is not None:
            outputs = to_numpy(stacked)
        else:
            first = self._in_turn(0, chunk, tensors, targets, moment) if control is None else control
            others = (
                self._in_turn(n, chunk, tensors, targets, moment) if lanes[n].alive else first
                for n in range(1, len(lanes))
            )
            outputs = to_numpy(torch.stack([first, *others]))
        if outputs.shape[1] != chunk.alignment.num_outputs:
            raise StepChanged
        return outputs

    def _in_turn(
        self,
        lane: int,
        chunk: Chunk,
        tensors: dict[str, Tensor],
        targets: Tensor | None,
        moment: Moment,
        checks: bool = False,
    ) -> Tensor:
        rows, trials, predictor = chunk.rows, self._survey.trials, self._survey.predictor
        batch, held = rows.layout.with_targets(rows, None if targets is None else targets[lane])
        self._twins.try_out(lane, moment, tensors, held, bool(self._channels_last))
        if checks or predictor.draws:
            trials.random.restore()
        outputs, compared = self._predict(rows)(batch)
        if checks:
            # A step that has begun to jitter its inputs, or to scale its targets otherwise, must be traced again.
            compared, before = [tensor.detach().clone() for tensor in compared], self._targets_seen
            is_same = not before or (len(before) == len(compared) and audit.agree(compared, before, 1e-5))
            if not (is_same or predictor.objective.has_moving_target) or (
                not predictor.draws and trials.drew()
            ):
                raise StepChanged
            self._targets_seen = compared
        return outputs

    def _try_channels_last(self, control: Tensor, predict: Callable[[], Tensor]) -> None:
        """On a CPU, convolutions predict a third faster in that layout. It can break a ``view``, or change a mask."""
        is_plain_cpu = self._twins.device.type == "cpu" and not self._survey.predictor.draws
        self._channels_last = is_plain_cpu and any(stack.ndim == 5 for stack in self._twins.tensors.values())
        try:
            self._channels_last = self._channels_last and audit.agree(
                [predict()], [control], audit.tolerance(self._learner)
            )
        except RuntimeError:
            self._channels_last = False

    def _stacked(
        self, chunk: Chunk, targets: Tensor | None, moment: Moment, control: Tensor | None
    ) -> Tensor | None:
        """None if it cannot be done. ``control`` is what lane 0 must give, where that has been worked out."""
        predictor, predict = self._survey.predictor, self._predict(chunk.rows)
        if self._reader is None or predictor.draws:
            return None
        for _ in range(2):
            try:
                outputs = self._reader.outputs(chunk, targets, moment, lambda batch: predict(batch)[0])
            except Exception:
                break
            limit = audit.tolerance(self._learner)
            if control is None or audit.agree([outputs[0]], [control], limit):
                return outputs
            self._reader.forget()  # a tape freezes Python's choices, such as a gain that grows with the epoch
        self._reader = None
        return None

    def _predict(self, rows: Any) -> Callable[[Any], tuple[Tensor, list[Tensor]]]:
        survey, module = self._survey, self._learner.module

        def predict(batch: Any) -> tuple[Tensor, list[Tensor]]:
            predictor = survey.predictor
            slot = None if predictor.averaged is None else self._twins.slots.get(predictor.averaged[1])
            average = None if slot is None else slot.tensor.clone()
            predictor.mode.set(module)
            with self._learner.forward_context():
                return predictor.outputs(survey.trials.step, module, batch, rows, average)

        return predict

    def _fits(self, chunk: Chunk, flat: Array) -> Fits:
        alignment, objective = chunk.alignment, self._survey.predictor.objective
        outputs, terms = alignment.split(flat)
        fitted = alignment.fits(outputs) if objective.is_regression else None
        if alignment.loss_position is not None:
            return Fits(outputs, fitted, alignment.losses(terms))
        return Fits(
            outputs,
            fitted,
            np.zeros((len(flat), *chunk.weights.shape))
            if fitted is None
            else (fitted - alignment.values) ** 2,
        )
