"""One call of ``Trainer.fit``: Lightning's hooks, turned into the steps of a run."""

from dataclasses import replace
from typing import Any

from torchsure._engine import summary
from torchsure._engine.results import Results
from torchsure._engine.run import Run
from torchsure._lightning import checkpoints, dashboard, stock
from torchsure._lightning.averaging import averaging_callbacks
from torchsure._lightning.base import LateCallback, SilentCallback
from torchsure._lightning.learner import LightningLearner
from torchsure._lightning.packages import is_lightning, overrides
from torchsure._settings import Settings, StopSettings

_HOOKS_BETWEEN_STEPS = ("on_train_batch_end", "on_train_epoch_end", "on_train_epoch_start")


class Fit:
    """The twins must see the model before the first callback touches it after a step, and as the last leaves
    it before the next. So while training runs, the user's callback stands first in the list and a helper last.
    """

    def __init__(
        self, trainer: Any, first: Any, settings: Settings, stop: StopSettings | None, earlier: Results
    ) -> None:
        self._trainer, self._arguments, self._earlier = trainer, (settings, stop), earlier
        self._run: Run | None = None
        self._dashboard: dashboard.Dashboard | None = None
        module = trainer.lightning_module
        self._hooks = {hook for hook in _HOOKS_BETWEEN_STEPS if overrides(module, hook)}
        self._moves_at_epoch_end = "on_train_epoch_end" in self._hooks or bool(averaging_callbacks(trainer))
        self._validation_hooks = stock.ValidationHooks(trainer)
        self._has_followers = bool(stock.followers(trainer))
        self._user_callbacks = trainer.callbacks
        self._steps_before = 0
        self._is_unpublished = False
        others = [callback for callback in trainer.callbacks if callback is not first]
        savers = [callback for callback in others if is_lightning(callback, "Checkpoint")]
        late = [_AfterModule(self)] if self._moves_at_epoch_end else []
        trainer.callbacks = [first, *(c for c in others if c not in savers), *late, *savers, _Last(self)]

    @property
    def results(self) -> Results:
        return self._earlier if self._run is None else self._run.results

    @property
    def run(self) -> Run:
        """Made on first use, because the optimisers are restored from a checkpoint only after the callbacks."""
        if self._run is None:
            self._learner = LightningLearner(self._trainer)
            self._run = Run(self._learner, *self._arguments, self._earlier, self._learner.moment())
        return self._run

    @property
    def has_begun(self) -> bool:
        return self._dashboard is not None

    def saved(self, for_good: bool = False) -> Results:
        if self._run is None:
            return self._earlier
        moment = self._learner.moment()
        return self._run.set_aside(moment) if for_good else self._run.saved(moment)

    def close(self) -> None:
        self._trainer.callbacks = self._user_callbacks
        self._validation_hooks.give_back()

    def begin_epoch(self) -> None:
        self._complete_best_metrics(self.run)

    def announce(self, hook: str, batch_idx: int = 0) -> None:
        if hook in self._hooks:
            method, after_step = getattr(self._trainer.lightning_module, hook), hook == "on_train_batch_end"

            def call(output: Any, batch: Any) -> None:
                method(*((output, batch, batch_idx) if after_step else ()))

            self.run.announce(hook, call, self._learner.moment(batch_idx), after_step)

    def begin_step(self, batch: Any, batch_idx: int) -> None:
        trainer, run = self._trainer, self.run
        moment = self._learner.moment(batch_idx)
        if self._is_unpublished:
            self._commit()
        if self._dashboard is None:
            self._prepare()
        ends_epoch = batch_idx + 1 == trainer.num_training_batches
        last_epoch = (
            moment.epoch + 1 == trainer.max_epochs
            or trainer.should_stop
            or (ends_epoch and run.may_stop_at_next_reading())
        )
        self._steps_before = moment.global_step
        is_last = (ends_epoch and last_epoch) or moment.global_step + 1 == trainer.max_steps
        run.begin_step(moment, batch, is_last)

    def end_step(self, output: Any) -> None:
        trainer = self._trainer
        optimizes = (
            trainer.global_step > self._steps_before or not trainer.lightning_module.automatic_optimization
        )
        self.run.end_step(trainer.current_epoch, output, optimizes)

    def after_step(self, batch_idx: int) -> None:
        """Every callback has now seen the step, but the module has not."""
        if self.run.is_due_after_step(self._trainer.global_step):
            epoch_end_follows = self._moves_at_epoch_end and self._trainer.is_last_batch
            self._read(waits="on_train_batch_end" in self._hooks or epoch_end_follows)
        self.announce("on_train_batch_end", batch_idx)

    def end_epoch(self) -> None:
        trainer, run = self._trainer, self.run
        if self._dashboard is None:
            self._prepare()
        is_last = (
            trainer.current_epoch + 1 == trainer.max_epochs or 0 < trainer.max_steps <= trainer.global_step
        )
        is_last |= trainer.should_stop and stock.may_stop(trainer)
        # A stock callback looks at the end of each epoch, whichever step that is.
        is_watched = self._has_followers and run.schedule.unit == "step"
        if run.is_due_after_epoch(trainer.current_epoch, is_last or is_watched):
            self._read(waits=self._moves_at_epoch_end)
        elif run.results.unread_epoch is not None:
            stock.excuse_epoch(trainer)
        if not self._moves_at_epoch_end:
            self.after_epoch()

    def after_epoch(self) -> None:
        if self._is_unpublished:
            self._commit()

    def finish(self) -> Results:
        trainer, run = self._trainer, self.run
        if self._dashboard is None:
            self._prepare()
        assert self._dashboard is not None
        self._complete_best_metrics(run)
        count = run.results.history.num_readings
        restored = run.conclude(self._learner.moment(), lambda: checkpoints.let_savers_finish(trainer))
        results, history = run.results, run.results.history
        if not history.num_readings:
            return results
        if history.num_readings > count:
            self._dashboard.publish(history)
            if history.best_step == history["step"][-1]:
                results.best_metrics = dashboard.own_metrics(trainer)
        dashboard.show(trainer, history.at(history.best_epoch) if restored else history.reading(-1))
        if restored and history.best_epoch is not None:
            trainer.callback_metrics.update(results.best_metrics)
            results.best_model_path = checkpoints.path_for(trainer, history.best_epoch)
            on_disk = summary.files(results.best_model_path, checkpoints.monitors(trainer))
            results.summary = f"{results.summary} {on_disk}".strip()
        self._dashboard.conclude(history, results.summary)
        # A fast_dev_run is too short to count.
        return results if trainer.fast_dev_run else self.saved(for_good=True)

    def _prepare(self) -> None:
        run, moment = self.run, self._learner.moment()
        run.prepare(moment)
        self._dashboard = dashboard.Dashboard(self._trainer, run.schedule.unit)
        # Lightning never ends the epoch of a checkpoint that was written on its last batch.
        epoch = run.results.unread_epoch
        if epoch is not None and epoch < moment.epoch and run.is_due_after_epoch(epoch, is_last=False):
            run.read(replace(moment, epoch=epoch))
            self._dashboard.publish(run.results.history)
            dashboard.show(self._trainer, run.latest)

    def _read(self, waits: bool) -> None:
        """``waits`` says that a hook or an average may yet move the weights before anything can be saved."""
        self._note(self.run.read(self._learner.moment(), may_read_again=waits))
        self._is_unpublished = True
        if not waits:
            self._commit()

    def _note(self, is_best: bool) -> None:
        dashboard.show(self._trainer, self.run.latest)
        if is_best:
            self.run.results.best_metrics = dashboard.own_metrics(self._trainer)

    def _commit(self) -> None:
        trainer, run = self._trainer, self.run
        assert self._dashboard is not None
        if (is_best := run.read_again_if_moved(self._learner.moment())) is not None:
            self._note(is_best)
        self._is_unpublished = False
        self._dashboard.publish(run.results.history)
        # Lightning would remember an earlier request, and stop at min_epochs even after an improvement.
        if (reason := run.reason_to_stop()) and stock.may_stop(trainer):
            trainer.should_stop = True
            run.results.stopped_epoch, run.stop_reason = trainer.current_epoch, reason
        self._validation_hooks.call(trainer)

    def _complete_best_metrics(self, run: Run) -> None:
        """The module's ``on_train_epoch_end`` logs after the reading, so look again before the next step."""
        if self._dashboard is not None and run.results.history.best_step == self._trainer.global_step:
            run.results.best_metrics = run.results.best_metrics | dashboard.own_metrics(self._trainer)


class _Last(SilentCallback):
    """Lightning calls each of the module's hooks straight after this callback's."""

    def __init__(self, fit: Fit) -> None:
        self._fit = fit

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._fit.announce("on_train_epoch_start")

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._fit.begin_step(batch, batch_idx)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._fit.after_step(batch_idx)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._fit.announce("on_train_epoch_end")


class _AfterModule(LateCallback):
    def __init__(self, fit: Fit) -> None:
        self._fit = fit

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._fit.after_epoch()
