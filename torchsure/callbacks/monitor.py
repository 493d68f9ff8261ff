"""The callback that measures df and SURE."""

import textwrap
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

from torchsure.callbacks import checkpoints, dashboard, stock, summary
from torchsure.callbacks.base import LightCallback
from torchsure.callbacks.reporter import Reporter
from torchsure.callbacks.results import Results
from torchsure.data.fields import Fields
from torchsure.errors import UnsupportedSetupError, changed_outside_step
from torchsure.history import Leverages
from torchsure.run import Run, weights_fingerprint
from torchsure.settings import Settings, flag
from torchsure.twins import preflight


class SUREMonitor(Reporter):
    """Logs a regression network's degrees of freedom (df), training error and SURE after each epoch.

    Hidden twins of the model train beside it on slightly perturbed targets, and df is how far their
    predictions follow. SURE = training error + 2σ²·df/n estimates the error on fresh targets.

    Args:
        noise_std: σ, the noise's standard deviation in the targets' units: one number, or one for each
            output. None estimates it.
        num_probes: How many twins to train. None chooses from the number of target values.
        seed: Chooses the twins' perturbations.
        every_n_epochs: Read this often, and after the first and last epochs.
        target: The position or key of the target in a batch; a dotted name such as ``"labels.y"`` if it
            is nested; a list for several. By default the second of two fields, or a key such as ``"y"``.
        inputs: The fields to call the module with. By default the others that ``forward`` takes.
        predict_fn: ``(module, batch) -> predictions``, where calling the module is not enough.
        predict_mode: ``"train"`` if you will predict in train mode, as image priors with batch norm do.
        mask: The field that is true where a target is observed.
        missing_value: The value, such as NaN, that marks a target as missing.
        error_bars: The field that holds each row's or each value's σ.
        sample_id: The field that identifies a row whose inputs are augmented or padded.
        vectorize: Whether to step the twins as one stacked network where that gives the same step. None
            does so where it is also faster.
        verbose: Print a summary when training ends.
    """

    def __init__(
        self,
        noise_std: float | Sequence[float] | None = None,
        num_probes: int | None = None,
        seed: int = 0,
        *,
        every_n_epochs: int = 1,
        target: int | str | list[int | str] | None = None,
        inputs: int | str | list[int | str] | None = None,
        predict_fn: Callable[[Any, Any], Any] | None = None,
        predict_mode: Literal["eval", "train"] = "eval",
        mask: int | str | None = None,
        missing_value: float | None = None,
        error_bars: int | str | None = None,
        sample_id: int | str | None = None,
        vectorize: bool | None = None,
        verbose: bool = True,
    ) -> None:
        super().__init__()
        fields = Fields(target, inputs, mask, error_bars, sample_id, missing_value, predict_fn)
        self.settings = Settings(noise_std, num_probes, seed, every_n_epochs, predict_mode, vectorize, fields)
        self.verbose = flag("verbose", verbose)
        self._validation_hooks: stock.ValidationHooks | None = None
        self._user_callbacks: list[Any] | None = None
        self._read_weights: set[int] = set()
        """Fingerprints of the weights that this fit's readings describe."""

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit":
            self._choose_leader([c for c in trainer.callbacks if isinstance(c, SUREMonitor)] or [self])
            preflight.check_trainer(trainer, stock.problems(trainer, self.settings.every_n_epochs))
            self._read_weights = set()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._leader is not self:
            return
        checkpoints.release(trainer)
        self._show_stored_reading(trainer)
        self._validation_hooks = stock.ValidationHooks(trainer)
        # The twins must see the model as the last callback leaves it before a step, and before the
        # first touches it afterwards.
        self._user_callbacks = trainer.callbacks
        others = [callback for callback in trainer.callbacks if callback is not self]
        trainer.callbacks = [self, *others, _BeforeStep(self)]

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._run is not None:
            self._run.lockstep.begin_epoch()

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._run is not None:
            self._run.lockstep.end_step(outputs)
            self._results.unread_epoch = trainer.current_epoch

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._leader is not self:
            return
        run = self._started(trainer)
        run.lockstep.end_epoch()
        self._results.path, self._results.path_reason = run.lockstep.path()
        epoch = trainer.current_epoch
        is_last = epoch + 1 == trainer.max_epochs or 0 < trainer.max_steps <= trainer.global_step
        if self._reading_is_due(epoch, is_last or (trainer.should_stop and stock.may_stop(trainer))):
            self._read(trainer, run, epoch)
            self._consider_stopping(trainer)
            if self._validation_hooks is not None:
                self._validation_hooks.call(trainer)
        else:
            stock.excuse_epoch(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._run is not None or self._was_left_unfinished(trainer):
            self._finish(trainer)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self._leave(trainer)
        if not self._read_weights and self._was_left_unfinished(trainer):
            # A resumed run with nothing left to do gets no other hook, and is already back on the CPU.
            trainer.strategy.model_to_device()
            self._finish(trainer)
            pl_module.cpu()
        if not self._read_weights:
            self._show_stored_reading(trainer)
            return
        if trainer.is_global_zero and self._handover.in_child and trainer.strategy.launcher is not None:
            self._handover.send(self.state_dict())
        if weights_fingerprint(pl_module) not in self._read_weights:
            raise changed_outside_step("the weights after the last reading")
        if self.verbose and trainer.is_global_zero:
            text = f"torchsure: {self.summary}"
            print(textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False))

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._run is not None and not isinstance(exception, UnsupportedSetupError):
            with suppress(UnsupportedSetupError):  # the user's own error matters more
                self._results.run = self._run.state_dict()
        self._leave(trainer)

    def _started(self, trainer: Any) -> Run:
        if self._run is None:
            self._run = run = Run(trainer, self.settings, self._results.run)
            going_on = replace(self._results, run=None, summary="", best_model_path=None)
            self._results = going_on if run.resumed else Results()
            self._on_start(run)
            # Lightning never ends the epoch of a checkpoint that was written on its last batch.
            epoch = self._results.unread_epoch
            if epoch is not None and epoch < trainer.current_epoch and self._reading_is_due(epoch):
                self._read(trainer, run, epoch)
        return self._run

    def _reading_is_due(self, epoch: int, is_last: bool = False) -> bool:
        table = self._results.history.table
        if not len(table):
            return True  # so that stock callbacks find a value after the first epoch
        return table[-1, 0] != epoch and (is_last or (epoch + 1) % self.settings.every_n_epochs == 0)

    def _read(self, trainer: Any, run: Run, epoch: int) -> None:
        metrics, leverages = run.read(epoch)
        self._results.history.append(epoch, metrics)
        self._results.unread_epoch = None
        dashboard.publish(trainer, epoch, metrics, first=not self._read_weights)
        self._read_weights.add(weights_fingerprint(trainer.lightning_module))
        self._on_reading(trainer, run, epoch, leverages)

    def _finish(self, trainer: Any) -> None:
        run = self._started(trainer)
        results = self._results
        run.lockstep.settle()
        if (epoch := results.unread_epoch) is not None:
            # Steps that a resumed run added to an epoch that was already read count as the next one.
            self._read(trainer, run, epoch if self._reading_is_due(epoch, is_last=True) else epoch + 1)
        if not results.history.num_readings:
            return
        sentences = self._conclude(trainer, run)
        if contradiction := run.estimator.contradiction():
            warnings.warn(f"torchsure: {contradiction}", stacklevel=1)
        results.summary = " ".join(filter(None, [*sentences, contradiction]))
        results.run, self._run = run.finish(), None
        self._read_weights.add(weights_fingerprint(trainer.lightning_module))
        dashboard.conclude(trainer, results.history, results.summary)
        if results.best_model_path is not None:
            checkpoints.save(trainer, results.best_model_path)

    def _on_start(self, run: Run) -> None:
        pass

    def _on_reading(self, trainer: Any, run: Run, epoch: int, leverages: Leverages | None) -> None:
        self._results.leverages = leverages

    def _consider_stopping(self, trainer: Any) -> None:
        pass

    def _conclude(self, trainer: Any, run: Run) -> list[str | None]:
        """Finish the run, and return the sentences of its summary."""
        epoch = int(self.history["epoch"][-1])
        return [summary.ending(epoch, None), self._describe(run, epoch)]

    def _describe(self, run: Run, epoch: int) -> str:
        targets = run.estimator.targets
        return summary.describe(
            self.history.at(epoch), targets.count.sum(), targets.noise_variance is not None
        )

    def _choose_leader(self, monitors: list["SUREMonitor"]) -> None:
        """One set of twins serves a monitor and an early stop together, since both log the same names."""
        given = [monitor.settings for monitor in monitors if monitor.settings != Settings()]
        stoppers = [monitor for monitor in monitors if hasattr(monitor, "patience")]
        if len(stoppers) > 1 or any(settings != given[0] for settings in given):
            raise UnsupportedSetupError(
                "Several torchsure callbacks with different arguments would log different values under the "
                "same names. Use one: SUREEarlyStopping takes all of SUREMonitor's arguments."
            )
        self._leader = (stoppers or monitors)[0]
        if given and self._leader is self:
            self.settings = given[0]

    def _leave(self, trainer: Any) -> None:
        if self._user_callbacks is not None:
            trainer.callbacks = self._user_callbacks
        if self._validation_hooks is not None:
            self._validation_hooks.give_back()
        self._run = self._user_callbacks = self._validation_hooks = None


class _BeforeStep(LightCallback):
    """Stands last in the list of callbacks while training runs."""

    on_train_batch_end = None  # type: ignore[assignment]

    def __init__(self, monitor: SUREMonitor) -> None:
        self.monitor = monitor

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self.monitor._started(trainer).lockstep.begin_step(batch, batch_idx)
