"""The callback that measures df and SURE."""

import textwrap
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Literal

import torch
from lightning.pytorch import Callback

from torchsure.callbacks import dashboard
from torchsure.callbacks.handover import Handover
from torchsure.callbacks.summary import describe
from torchsure.data.fields import Fields
from torchsure.errors import UnsupportedSetupError
from torchsure.history import History, Leverages
from torchsure.run import Run, weights_fingerprint
from torchsure.settings import Settings
from torchsure.twins import preflight
from torchsure.twins.following import CHANGED_OUTSIDE_STEP
from torchsure.twins.packing import bundle, unbundle

STATE_VERSION = 1


class _FewHooks(Callback):
    """Lightning skips a hook that is None. Calling empty ones would cost 3% of a small network's step."""

    on_before_zero_grad = on_before_backward = None  # type: ignore[assignment]
    on_after_backward = on_before_optimizer_step = None  # type: ignore[assignment]


class SUREMonitor(_FewHooks):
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
        fields = Fields(target, inputs, mask, error_bars, sample_id, missing_value, predict_fn)
        self.settings = Settings(noise_std, num_probes, seed, every_n_epochs, predict_mode, vectorize, fields)
        self.verbose = verbose
        self._leader = self
        """The callback that runs the twins, when a monitor and an early stop are listed together."""
        self._handover = Handover()
        self._run: Run | None = None
        self._saved_run: dict[str, Any] | None = None
        self._user_callbacks: list[Any] | None = None
        self._clear_results()

    @property
    def history(self) -> History:
        """Every reading so far: ``history["df"]`` is an array with one value for each."""
        return self._results()._history

    @property
    def leverages(self) -> Leverages | None:
        """Each training row's share of df: at the last reading or, for an early stop, at the best."""
        return self._results()._leverages

    @property
    def path(self) -> str | None:
        """How the twins step: ``"vectorized"`` or ``"general"``. None before training."""
        return self._results()._path

    @property
    def path_reason(self) -> str | None:
        """Why the twins step that way."""
        return self._results()._path_reason

    @property
    def summary(self) -> str:
        """The finished run in plain words."""
        return self._results()._summary

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            preflight.check_trainer(trainer)
            self._choose_leader(
                [callback for callback in trainer.callbacks if isinstance(callback, SUREMonitor)]
            )
            self._results()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        # The twins must see the model as the last callback leaves it before a step, and before the
        # first touches it afterwards.
        if self._leader is self:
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

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._leader is not self:
            return
        run, epoch = self._started(trainer), trainer.current_epoch
        run.lockstep.end_epoch()
        self._path, self._path_reason = run.lockstep.path()
        count = self._history.num_readings
        is_last = epoch + 1 == trainer.max_epochs or 0 < trainer.max_steps <= trainer.global_step
        due = not count or (epoch + 1) % self.settings.every_n_epochs == 0 or is_last
        if due and not (count and self._history.table[-1, 0] == epoch):
            metrics, leverages = run.read()
            self._history.append(epoch, metrics)
            self._read_weights.add(weights_fingerprint(pl_module))
            dashboard.publish(trainer, epoch, metrics, first=not self._published)
            self._published = True
            self._on_reading(trainer, run, metrics, leverages)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        run = self._run
        if run is None or not self._history.num_readings:
            return
        run.lockstep.settle()
        sentences = self._conclude(trainer, run)
        if contradiction := run.estimator.contradiction():
            warnings.warn(f"torchsure: {contradiction}", stacklevel=1)
        self._summary = " ".join(filter(None, [*sentences, contradiction]))
        self._read_weights.add(weights_fingerprint(pl_module))
        self._saved_run, self._run = run.state_dict(), None
        dashboard.conclude(trainer, self._history, self._summary)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        trained = self._user_callbacks is not None and self._published
        self._leave(trainer)
        if not trained:
            return
        if trainer.is_global_zero and self._handover.in_child and trainer.strategy.launcher is not None:
            self._handover.send(self.state_dict())
        if weights_fingerprint(pl_module) not in self._read_weights:
            raise UnsupportedSetupError(CHANGED_OUTSIDE_STEP.format("the weights after the last reading"))
        if self.verbose and trainer.is_global_zero:
            print(textwrap.fill(f"torchsure: {self._summary}", width=100))

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._run is not None and not isinstance(exception, UnsupportedSetupError):
            with suppress(UnsupportedSetupError):  # the user's own error matters more
                self._saved_run = self._run.state_dict()
        self._leave(trainer)

    def state_dict(self) -> dict[str, Any]:
        if self._leader is not self or not (self._run or self._saved_run or self._history.num_readings):
            return {}
        return {"version": STATE_VERSION, **bundle(self._state())}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict.get("version") != STATE_VERSION:
            raise UnsupportedSetupError(
                f"The checkpoint's torchsure state has version {state_dict.get('version')}, and this "
                f"torchsure reads version {STATE_VERSION}. Upgrade torchsure."
            )
        self._load_state(unbundle(state_dict))

    def _state(self) -> dict[str, Any]:
        leverages = self._leverages and {k: torch.from_numpy(v) for k, v in vars(self._leverages).items()}
        return {
            "run": self._saved_run if self._run is None else self._run.state_dict(),
            "history": torch.from_numpy(self._history.table.copy()),
            "best_epoch": self._history.best_epoch,
            "leverages": leverages,
            "path": [self._path, self._path_reason],
            "summary": self._summary,
        }

    def _load_state(self, state: dict[str, Any]) -> None:
        # The optimisers are restored after the callbacks, so the twins wait for the first batch.
        self._saved_run = state["run"]
        self._history = History(state["history"].cpu().numpy(), state["best_epoch"])
        leverages = state["leverages"]
        self._leverages = leverages and Leverages(**{k: v.cpu().numpy() for k, v in leverages.items()})
        self._path, self._path_reason = state["path"]
        self._summary = state["summary"]

    def _on_reading(
        self, trainer: Any, run: Run, metrics: dict[str, float], leverages: Leverages | None
    ) -> None:
        self._leverages = leverages

    def _conclude(self, trainer: Any, run: Run) -> list[str | None]:
        """Finish the run, and return the sentences of its summary."""
        epoch = int(self._history["epoch"][-1])
        return [f"Training ended after epoch {epoch}.", self._describe(run, epoch)]

    def _describe(self, run: Run, epoch: int) -> str:
        return describe(self._history.at(epoch), run.size, run.estimator.targets.noise_variance is not None)

    def _started(self, trainer: Any) -> Run:
        if self._run is None:
            self._run = Run(trainer, self.settings, self._saved_run)
            self._saved_run, self._published = None, False
            if not self._run.resumed:
                self._clear_results()
            self._on_start(self._run)
        return self._run

    def _on_start(self, run: Run) -> None:
        pass

    def _clear_results(self) -> None:
        self._history = History()
        self._leverages: Leverages | None = None
        self._path: str | None = None
        self._path_reason: str | None = None
        self._summary = ""
        self._published = False
        self._read_weights: set[int] = set()

    def _results(self) -> Any:
        if self._run is None and (state := self._handover.receive()) is not None:
            self.load_state_dict(state)
        return self if self._leader is self else self._leader._results()

    def _choose_leader(self, monitors: list["SUREMonitor"]) -> None:
        """One set of twins serves a monitor and an early stop together, since both log the same names."""
        given = [monitor.settings for monitor in monitors if monitor.settings != Settings()]
        stoppers = [monitor for monitor in monitors if hasattr(monitor, "best_epoch")]
        if len(stoppers) > 1 or any(settings != given[0] for settings in given):
            raise UnsupportedSetupError(
                "Several torchsure callbacks with different arguments would log different values under the same "
                "names. Use one: SUREEarlyStopping takes all of SUREMonitor's arguments."
            )
        self._leader = (stoppers or monitors)[0]
        if given and self._leader is self:
            self.settings = given[0]

    def _leave(self, trainer: Any) -> None:
        if self._user_callbacks is not None:
            trainer.callbacks = self._user_callbacks
        self._run = self._user_callbacks = None


class _BeforeStep(_FewHooks):
    """Stands last in the list of callbacks while training runs."""

    on_train_batch_end = None  # type: ignore[assignment]

    def __init__(self, monitor: SUREMonitor) -> None:
        self.monitor = monitor

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self.monitor._started(trainer).lockstep.begin_step(batch, batch_idx)
