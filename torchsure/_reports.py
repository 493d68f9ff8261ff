"""The attributes through which the callbacks and the tracker show a run."""

import textwrap

from torchsure._engine.results import Results
from torchsure.held_out import HeldOut
from torchsure.history import History, Leverages


class Readings:
    def _latest(self) -> Results:
        raise NotImplementedError

    @property
    def history(self) -> History:
        """Every reading so far: ``history["df"]`` is an array with one value for each."""
        return self._latest().history

    @property
    def leverages(self) -> Leverages | None:
        """Each training row's share of df: at the best reading where one is chosen, and else at the last."""
        return self._latest().details.get("leverages")

    @property
    def held_out(self) -> HeldOut | None:
        """Each row's prediction by the twin that never saw it, at that same reading. None without folds."""
        return self._latest().details.get("held_out")

    @property
    def reads(self) -> str | None:
        """One line on what was taken as the target and the prediction. None before training."""
        return self._latest().reads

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

    def _print_summary(self) -> None:
        print(
            textwrap.fill(f"torchsure: {self.summary}", 100, break_long_words=False, break_on_hyphens=False)
        )


class Choices(Readings):
    @property
    def best_epoch(self) -> int | None:
        """The epoch with the lowest estimated risk so far, counted from 0 as Lightning does."""
        return self.history.best_epoch

    @property
    def best_step(self) -> int | None:
        """The number of optimiser steps that had been taken at the best reading."""
        return self.history.best_step

    @property
    def best_score(self) -> float | None:
        """``sure/smoothed_risk``, the curve that the stop follows, at the best reading."""
        return None if self.best_epoch is None else self.history.at(self.best_epoch)["smoothed_risk"]

    @property
    def stopped_epoch(self) -> int | None:
        """The epoch in which the risk said to stop training, or None if it did not."""
        return self._latest().stopped_epoch
