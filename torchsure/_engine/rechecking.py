"""Reading the twins through a step that may have changed since it was last traced."""

from dataclasses import replace

from torch import Tensor

from torchsure._data import trees
from torchsure._data.alignment import Array
from torchsure._engine.learner import Moment
from torchsure._engine.lockstep import Lockstep
from torchsure._engine.readout import Readout
from torchsure._engine.steps import Curriculum
from torchsure._engine.survey import Survey
from torchsure._estimators.base import Tally
from torchsure._estimators.folds import Folds
from torchsure._step.capturing import StepChanged
from torchsure.errors import UnsupportedSetupError

_RECHECK_FACTOR = 8


class RecheckedReadout:
    """The step is traced again at readings 1, 8, 64 and so on, and whenever a reading fails."""

    def __init__(self, survey: Survey, curriculum: Curriculum, lockstep: Lockstep) -> None:
        self._survey, self._curriculum, self._lockstep = survey, curriculum, lockstep
        self._readout, self._ranks = Readout(survey, curriculum), survey.twins.learner.ranks
        self._readings, self._next_recheck = 0, 1

    def tally(self, tensors: dict[str, Tensor], moment: Moment) -> tuple[list[Tally], Array]:
        """As ``Readout.tally``."""
        self._readings += 1
        outcome = self._first_that_works(tensors, moment)
        if self._readings == 1:
            with self._survey.backstage(moment), self._ranks.together():
                self._survey.check_equal_rows()
        return outcome

    def _first_that_works(self, tensors: dict[str, Tensor], moment: Moment) -> tuple[list[Tally], Array]:
        # A step that would skip its batch at this moment is read as it was when it last took one.
        latest = self._lockstep.latest_with_loss
        moments = [moment] if latest is None else [replace(moment, batch_idx=latest.batch_idx), latest]
        is_due = self._readings >= self._next_recheck
        if is_due:
            self._next_recheck *= _RECHECK_FACTOR
        for at in moments:
            for rechecks in (True,) if is_due else (False, True):
                try:
                    if rechecks:
                        with self._ranks.together():
                            self._recheck(at)
                    self._check_kind_of_loss()
                    return self._readout.tally(tensors, at, self._lockstep.is_stacked)
                except (StepChanged, UnsupportedSetupError) as error:
                    failure = error
        if isinstance(failure, UnsupportedSetupError):
            raise failure
        raise UnsupportedSetupError(
            "The step computes its loss on other lines for different batches, or from state that changes at "
            f"every call, so {trees.name(self._survey.layout.targets[0])} cannot be followed to it. Compute the "
            "loss in one place."
        )

    def _recheck(self, moment: Moment) -> None:
        before = self._survey.predictor.objective
        self._readout.forget(tapes_too=self._survey.recheck(moment))
        objective = self._curriculum.objective = self._survey.predictor.objective
        for estimator in self._curriculum.estimators:
            if isinstance(estimator, Folds) and bool(objective.terms) != bool(before.terms):
                estimator.forget()

    def _check_kind_of_loss(self) -> None:
        if self._curriculum.objective.is_regression != ("probes" in self._curriculum.lanes):
            raise UnsupportedSetupError(
                "The step has changed to another kind of loss. Train each stage in a fit of its own."
            )
