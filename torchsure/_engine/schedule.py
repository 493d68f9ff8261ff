"""When to take a reading."""

import math
from dataclasses import dataclass

from torchsure._engine.experiment import Experiment
from torchsure._engine.planning import is_costly
from torchsure._settings import Settings

_FEW_EPOCHS = 10
_LONG_EPOCH, _LONG_EPOCH_OF_UNKNOWN_RUN = 32, 100  # steps
_READINGS, _COSTLY_READINGS = 40, 8
_MIN_INTERVAL = 4


@dataclass(frozen=True)
class Schedule:
    every_n_epochs: int = 1
    every_n_steps: int | None = None
    reads_epoch_ends: bool = True
    thins_out: bool = False
    """For a run of unknown length: the interval grows to a tenth of the steps taken."""

    @property
    def unit(self) -> str:
        return "epoch" if self.every_n_steps is None else "step"

    def is_due_after_step(self, step: int, last_read: float) -> bool:
        if self.every_n_steps is None:
            return False
        if self.thins_out:
            return step - last_read >= max(self.every_n_steps, step / 10)
        return step // self.every_n_steps > last_read // self.every_n_steps

    def is_due_after_epoch(self, epoch: int) -> bool:
        return self.reads_epoch_ends and (epoch + 1) % self.every_n_epochs == 0


def choose_schedule(settings: Settings, experiment: Experiment) -> Schedule:
    if settings.every_n_steps is not None or settings.every_n_epochs > 1:
        return Schedule(
            settings.every_n_epochs, settings.every_n_steps, reads_epoch_ends=not settings.every_n_steps
        )
    survey, learner = experiment.survey, experiment.learner
    batches = learner.ranks.gather(len(experiment.census.equals) / len(survey.first) / learner.ranks.size)[0]
    epoch_steps, total_steps = learner.planned_steps(batches)
    # Where every batch is the whole training set, each step is really an epoch.
    if batches <= 1 < epoch_steps and (
        survey.ignores_batch or len(experiment.census.equals) == 1 or experiment.census.roll.listings > 1
    ):
        return Schedule(every_n_steps=1)
    costly = is_costly(survey)
    if math.isinf(total_steps):
        if _LONG_EPOCH_OF_UNKNOWN_RUN <= epoch_steps < math.inf:
            return Schedule(every_n_steps=int(epoch_steps) // (5 if costly else 20), thins_out=True)
        return Schedule()
    interval = max(int(total_steps) // (_COSTLY_READINGS if costly else _READINGS), _MIN_INTERVAL)
    is_few_and_long = epoch_steps >= _LONG_EPOCH and total_steps < _FEW_EPOCHS * epoch_steps
    return Schedule(every_n_steps=interval) if is_few_and_long and 2 * interval <= epoch_steps else Schedule()
