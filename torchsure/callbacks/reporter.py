"""What a callback reports of its run, and how that survives checkpoints, spawns and ``trainer.test()``."""

from dataclasses import replace
from typing import Any

from torchsure.callbacks import checkpoints, dashboard
from torchsure.callbacks.base import LightCallback
from torchsure.callbacks.handover import Handover
from torchsure.callbacks.results import Results
from torchsure.history import History, Leverages
from torchsure.run import Run


class Reporter(LightCallback):
    def __init__(self) -> None:
        self._leader = self
        """The callback that runs the twins, when a monitor and an early stop are listed together."""
        self._handover = Handover()
        self._results = Results()
        self._run: Run | None = None
        self._evaluating = False
        self._savers_of_choice: list[Any] = []

    @property
    def history(self) -> History:
        """Every reading so far: ``history["df"]`` is an array with one value for each."""
        return self._latest().history

    @property
    def leverages(self) -> Leverages | None:
        """Each training row's share of df: at the last reading or, for an early stop, at the best."""
        return self._latest().leverages

    @property
    def path(self) -> str | None:
        """How the twins step: ``"vectorized"`` or ``"general"``. None before training."""
        return self._latest().path

    @property
    def path_reason(self) -> str | None:
        """Why the twins step that way."""
        return self._latest().path_reason

    @property
    def summary(self) -> str:
        """The finished run in plain words."""
        return self._latest().summary

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._evaluating = stage != "fit"
        self._savers_of_choice = checkpoints.pointing_at(trainer, self._latest().best_model_path)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # Testing another checkpoint, such as the last, has given each ModelCheckpoint its older state back.
        for saver in self._savers_of_choice if self._evaluating else ():
            saver.best_model_path = self._latest().best_model_path
        self._evaluating, self._savers_of_choice = False, []

    def state_dict(self) -> dict[str, Any]:
        self._latest()
        results = self._results if self._run is None else replace(self._results, run=self._run.state_dict())
        return results.state_dict() if results.run or results.history.num_readings else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # The optimisers are restored after the callbacks, so the twins wait for the first batch.
        loaded = Results.from_state_dict(state_dict)
        if self._evaluating and self._results.summary:
            # The finished run is still the one to report, but a later fit needs these weights' twins.
            loaded = replace(self._results, run=loaded.run)
        self._results = loaded

    def _show_stored_reading(self, trainer: Any) -> None:
        """A fit starts with no metrics, but in one that goes on, others may look before the next reading."""
        results = self._results
        if trainer.global_step > 0 and results.history.num_readings:
            restored = results.summary and results.best_weights is not None
            best = results.history.best_epoch if restored else None
            dashboard.show(
                trainer, results.history.at(results.history["epoch"][-1] if best is None else best)
            )

    def _was_left_unfinished(self, trainer: Any) -> bool:
        """Whether a fit that took no step holds an earlier one's results, which have yet to be delivered."""
        results = self._results
        if results.run is None or results.run["global_step"] != trainer.global_step:
            return False
        if not trainer.global_step or trainer.train_dataloader is None:
            return False
        on_disk = results.best_weights is None or checkpoints.is_in_place(trainer, results.best_model_path)
        return not (results.summary and on_disk)

    def _latest(self) -> Results:
        if self._run is None and (state := self._handover.receive()) is not None:
            self._results = Results.from_state_dict(state)
        return self._results if self._leader is self else self._leader._latest()
