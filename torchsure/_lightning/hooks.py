"""What the callbacks do at Lightning's hooks: start a fit, end it, and keep its results between fits."""

from dataclasses import replace
from typing import Any

from torchsure._engine.endings import check_final_weights
from torchsure._engine.results import Results
from torchsure._lightning import checkpoints, dashboard, preflight
from torchsure._lightning.base import Callback
from torchsure._lightning.fit import Fit
from torchsure._lightning.handover import Handover
from torchsure._reports import Readings
from torchsure._settings import Settings, StopSettings
from torchsure.errors import UnsupportedSetupError


class RunCallback(Readings, Callback):
    def __init__(self, settings: Settings, verbose: bool) -> None:
        self.settings, self.verbose = settings, verbose
        self._stop: StopSettings | None = None
        self._leader = self
        """The callback that runs the twins, when a monitor and an early stop are listed together."""
        self._results, self._handover = Results(), Handover()
        self._fit: Fit | None = None
        self._finished: Fit | None = None
        self._evaluating = False
        self._savers_of_choice: list[Any] = []

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._evaluating = stage != "fit"
        self._savers_of_choice = checkpoints.pointing_at(trainer, self._latest().best_model_path)
        if stage == "fit":
            if self._latest().stopped_epoch is not None:
                trainer.should_stop = False  # Lightning 2.4 would carry our request over to a second fit
            self._choose_leader([c for c in trainer.callbacks if isinstance(c, RunCallback)] or [self])
            preflight.check_trainer(trainer, self.settings.every_n_epochs)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # Testing another checkpoint, such as the last, has given each ModelCheckpoint its older state back.
        for saver in self._savers_of_choice if self._evaluating else ():
            saver.best_model_path = self._latest().best_model_path
        self._evaluating, self._savers_of_choice = False, []

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._leader is self:
            checkpoints.release(trainer)
            self._show_stored_reading(trainer)
            self._fit = Fit(trainer, self, self.settings, self._stop, self._results)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit is not None:
            self._fit.begin_epoch()

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._fit is not None:
            self._fit.end_step(outputs)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit is not None:
            self._fit.end_epoch()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit is not None and (self._fit.has_begun or self._was_left_unfinished(trainer)):
            self._results = self._fit.finish()
            self._fit, self._finished = None, self._fit
            if self._results.best_model_path is not None:
                checkpoints.save(trainer, self._results.best_model_path)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if self._leader is self and not (self._fit or self._finished) and self._was_left_unfinished(trainer):
            # A resumed run with nothing left to do gets no other hook, and is already back on the CPU.
            trainer.strategy.model_to_device()
            self._fit = Fit(trainer, self, self.settings, self._stop, self._results)
            RunCallback.on_train_end(self, trainer, pl_module)
            pl_module.cpu()
        finished = self._close()
        if finished is None or not self._results.summary:
            self._show_stored_reading(trainer)
            return
        check_final_weights(finished.run, self._results)
        if trainer.is_global_zero and self._handover.in_child and trainer.strategy.launcher is not None:
            self._handover.send(self.state_dict())
        if self.verbose and trainer.is_global_zero:
            self._print_summary()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        try:
            if self._fit is not None and not isinstance(exception, UnsupportedSetupError):
                self._results = self._fit.saved(for_good=True)
        except UnsupportedSetupError:
            pass  # the user's own error matters more
        finally:
            self._close()

    def state_dict(self) -> dict[str, Any]:
        self._latest()
        results = self._results if self._fit is None else self._fit.saved()
        return results.state_dict() if results.run or results.history.num_readings else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        loaded = Results.from_state_dict(state_dict)
        if self._evaluating and self._results.summary:
            # The finished run is still the one to report, but a later fit needs these weights' twins.
            loaded = replace(self._results, run=loaded.run)
        self._results = loaded

    def __getstate__(self) -> dict[str, Any]:
        """Some libraries copy their callbacks, or keep them among the module's hyperparameters."""
        results = self._results if self._fit is None else self._fit.results
        return vars(self) | {"_fit": None, "_finished": None, "_results": results}

    def _latest(self) -> Results:
        if self._leader is not self:
            return self._leader._latest()
        if self._fit is not None:
            return self._fit.results
        if (state := self._handover.receive()) is not None:
            self._results = Results.from_state_dict(state)
        return self._results

    def _choose_leader(self, monitors: list["RunCallback"]) -> None:
        """One set of twins serves a monitor and an early stop together, since both log the same names."""
        given = [monitor.settings for monitor in monitors if monitor.settings != Settings()]
        stoppers = [monitor for monitor in monitors if monitor._stop is not None]
        if len(stoppers) > 1 or any(settings != given[0] for settings in given):
            raise UnsupportedSetupError(
                "Several torchsure callbacks with different arguments would log different values under the "
                "same names. Use one: SUREEarlyStopping takes all of SUREMonitor's arguments."
            )
        self._leader = (stoppers or monitors)[0]
        if given and self._leader is self:
            self.settings = given[0]

    def _close(self) -> Fit | None:
        """Give the trainer its own list of callbacks back. Returns the fit, if it ran to its end."""
        if fit := self._fit or self._finished:
            fit.close()
        finished, self._fit, self._finished = self._finished, None, None
        return finished

    def _show_stored_reading(self, trainer: Any) -> None:
        """A fit starts with no metrics, but in one that goes on, others may look before the next reading."""
        results, history = self._results, self._results.history
        if trainer.global_step > 0 and history.num_readings:
            restored = results.summary and results.best_weights is not None and history.best_epoch is not None
            dashboard.show(trainer, history.at(history.best_epoch) if restored else history.reading(-1))

    def _was_left_unfinished(self, trainer: Any) -> bool:
        """Whether a fit that took no step holds an earlier one's results, which have yet to be delivered."""
        results = self._results
        if results.run is None or results.run["global_step"] != trainer.global_step:
            return False
        if not trainer.global_step or trainer.train_dataloader is None:
            return False
        on_disk = results.best_weights is None or checkpoints.is_in_place(trainer, results.best_model_path)
        return not (results.summary and on_disk)
