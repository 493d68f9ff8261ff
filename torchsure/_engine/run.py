"""One monitored fit, in its order: step, audit, read, choose, save. Callbacks and the tracker wrap it.

Before the first reading a problem is raised. After it the run must not be lost, so the twins are given up
with one warning, and training goes on without them.
"""

import warnings
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from typing import Any

from torchsure._data import trees
from torchsure._engine import summary
from torchsure._engine.choice import Choice, has_diverged, is_scored
from torchsure._engine.experiment import Experiment
from torchsure._engine.guard import Guard
from torchsure._engine.lazy import LazyStart
from torchsure._engine.learner import Learner, Moment
from torchsure._engine.provenance import LEDGER
from torchsure._engine.results import Results
from torchsure._engine.schedule import Schedule, choose_schedule
from torchsure._engine.weights import has_lazy_weights
from torchsure._isolation.signals import signals_deferred
from torchsure._settings import Settings, StopSettings
from torchsure.errors import UnsupportedSetupError


class Run:
    def __init__(
        self,
        learner: Learner,
        settings: Settings,
        stop: StopSettings | None,
        earlier: Results,
        moment: Moment,
    ) -> None:
        """``earlier`` is what a checkpoint or an earlier fit left. Without ``stop``, nothing is chosen."""
        self.learner, self.settings, self._stop = learner, settings, stop
        self.results = earlier
        self.choice: Choice | None = None
        self.schedule = Schedule(settings.every_n_epochs, settings.every_n_steps)
        self.stop_reason: str | None = None
        self.read_weights: set[int | None] = set()
        """Checksums of the weights that this fit's readings describe."""
        self._experiment: Experiment | None = None
        self._lazy: tuple[LazyStart, Moment, Any] | None = None
        self._before_reading: Any = None
        self._guard = Guard(learner.ranks, self._give_up)
        self._last_read = float(moment.global_step)
        if earlier.withdrawn is None or not moment.global_step:
            self.results = replace(earlier, withdrawn=None)
            if not has_lazy_weights(learner.module):
                self._experiment = Experiment(learner, settings, earlier.run, moment.global_step)

    @property
    def experiment(self) -> Experiment | None:
        """None before the first step, and once the twins have been given up."""
        return self._experiment if self._experiment is not None and self._experiment.is_prepared else None

    @property
    def latest(self) -> dict[str, float]:
        return self.results.history.reading(-1)

    def announce(
        self, name: str, run: Callable[[Any, Any], Any], moment: Moment, after_step: bool = False
    ) -> None:
        if self._experiment is not None:
            with self._guard.alone():
                self._experiment.announce(name, run, moment, after_step)

    def prepare(self, moment: Moment, initial: Any = None) -> None:
        if self._experiment is None or self._experiment.is_prepared:
            return
        with signals_deferred():
            self._experiment.prepare(moment, initial)
            experiment = self._experiment
            going_on = replace(self.results, run=None, summary="", best_model_path=None, stopped_epoch=None)
            self.results = going_on if experiment.resumed else Results()
            self.schedule = choose_schedule(self.settings, experiment)
            self.results.reads = summary.what_is_read(experiment)
            if self._stop is not None:
                self.choice = Choice(self._stop, self.results, experiment.census.size, self.schedule.unit)

    def begin_step(self, moment: Moment, batch: Any, is_last: bool = False) -> None:
        if self._experiment is None and self.results.withdrawn is None:
            self._lazy = LazyStart(self.learner), moment, trees.cloned(batch)
        self.prepare(moment)
        if self._experiment is not None:
            with self._guard.together():
                self._experiment.lockstep.begin_step(moment, batch, is_last)

    def end_step(self, epoch: int, output: Any, optimizes: bool) -> None:
        with signals_deferred(), self._guard.together():
            if self._lazy is not None:
                (start, moment, batch), self._lazy = self._lazy, None
                initial = start.initial_values()
                self._experiment = Experiment(self.learner, self.settings, None, 0)
                self.prepare(moment, initial)
                self._experiment.lockstep.take_missed_step(moment, batch, start.random, optimizes)
            elif self._experiment is not None:
                self._experiment.lockstep.end_step(output, optimizes)
            self.results.unread_epoch = epoch

    def may_stop_at_next_reading(self) -> bool:
        gap = self.schedule.every_n_epochs
        return self.choice is not None and self.choice.rule.is_nearly_out_of_patience(gap)

    def is_due_after_step(self, step: int) -> bool:
        return self.schedule.is_due_after_step(step, self._last_read)

    def is_due_after_epoch(self, epoch: int, is_last: bool) -> bool:
        """The first epoch is always read, so that other callbacks find a value."""
        is_first = not self.results.history.num_readings
        is_due = is_first or is_last or self.schedule.is_due_after_epoch(epoch)
        return is_due and self.results.unread_epoch is not None

    def read(self, moment: Moment, may_read_again: bool = False) -> bool:
        """Take a reading, and return whether it is the best so far."""
        results, experiment, improved = self.results, self.experiment, False
        history, count = results.history, results.history.num_readings
        with signals_deferred():
            if experiment is not None and may_read_again:
                self._before_reading = (
                    replace(results, history=deepcopy(history)),
                    experiment.estimator_states(),
                )
            results.tick = max(results.tick + 1, moment.epoch if self.schedule.unit == "epoch" else 0)
            if experiment is not None:
                with self._guard.together():
                    improved = self._record(experiment, moment)
            if history.num_readings == count:
                history.append(moment.epoch, {}, moment.global_step)
            results.unread_epoch, self._last_read = None, moment.global_step
        return improved

    def read_again_if_moved(self, moment: Moment) -> bool | None:
        """Replace the latest reading if hooks or an average have moved the weights since. None if they have not."""
        before, self._before_reading = self._before_reading, None
        with signals_deferred(), self._guard.together():
            if before is not None and (experiment := self.experiment) and experiment.lockstep.settle(moment):
                vars(self.results).update(vars(before[0]))
                experiment.load_estimator_states(before[1])
                if self.choice is not None:
                    self.choice.reload()
                return self.read(moment)
        return None

    def reason_to_stop(self) -> str | None:
        if self.choice is None or self.experiment is None:
            return None
        return self.choice.reason_to_stop(self.latest)

    def conclude(self, moment: Moment, before_restoring: Callable[[], None] = lambda: None) -> bool:
        """Give the last weights a reading, and write the summary. Returns whether the best were restored."""
        results, restored = self.results, False
        with signals_deferred():
            with self._guard.together():
                if self.experiment is not None:
                    self.experiment.lockstep.settle(moment)
            if (epoch := results.unread_epoch) is not None:
                self.read(replace(moment, epoch=epoch))
            if not results.history.num_readings:
                return False
            # With no twin left, later epochs may well have been better.
            if not (is_scored(self.latest) or has_diverged(self.latest)):
                results.history.best_epoch = results.history.best_step = None
            if self.experiment is not None:
                with self._guard.together():
                    restored = self._deliver(self.experiment, before_restoring)
            results.summary = summary.of_run(
                results, self.experiment, self.choice, self.schedule.unit, self.stop_reason, restored
            )
        return restored

    def saved(self, moment: Moment) -> Results:
        """The results with the twins' state, from which the run can go on."""
        with signals_deferred(), self._guard.alone():
            if (experiment := self.experiment) is not None:
                state, best = experiment.state_dict(moment), self.results.best_weights
                return replace(self.results, run=state, best_weights=best and experiment.completed(best))
        return self.results

    def set_aside(self, moment: Moment) -> Results:
        """As ``saved``, and a new callback on this module will go on from it too."""
        results = self.saved(moment)
        if results.run is not None and self.experiment is not None:
            LEDGER.finished[self.learner.module] = results.run
        return results

    def _record(self, experiment: Experiment, moment: Moment) -> bool:
        results, scored_own_loss = self.results, experiment.scores_own_loss
        reading = experiment.read(moment, results.tick)
        results.history.append(moment.epoch, reading.metrics, moment.global_step)
        results.path = "vectorized" if experiment.lockstep.is_stacked else "general"
        results.path_reason = experiment.lockstep.path_reason
        self.read_weights.add(experiment.checksum())
        if self.choice is None:
            results.details = reading.details
            return False
        if experiment.scores_own_loss != scored_own_loss:
            self.choice.start_over()
        return self.choice.observe(reading, moment.epoch, moment.global_step, experiment.delivered_weights)

    def _deliver(self, experiment: Experiment, before_restoring: Callable[[], None]) -> bool:
        """Give the model the best weights, or else the average that was read. Returns whether it got the best."""
        best = None if self.results.history.best_epoch is None else self.results.best_weights
        if self._stop is None or not self._stop.restore_best:
            best = None
        if best is not None or experiment.lockstep.averages.will_be_delivered():
            before_restoring()
            experiment.go_back(best or experiment.delivered_weights())
        if best is not None and self.choice is not None:
            self.choice.go_back()
        self.read_weights.add(experiment.checksum())
        return best is not None

    def _give_up(self, error: Exception) -> None:
        if self.experiment is None or not self.results.history.num_readings:
            raise error
        cause = (
            str(error) if isinstance(error, UnsupportedSetupError) else f"The twins failed with {error!r}."
        )
        self.results.withdraw(cause, min(self.learner.ranks.gather(self.experiment.lockstep.audited_up_to)))
        self._experiment = None
        warnings.warn(f"torchsure: {summary.withdrawal(cause)}", stacklevel=1)
