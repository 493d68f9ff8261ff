"""The Lightning callbacks, and their arguments."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from torchsure._lightning.hooks import RunCallback
from torchsure._reports import Choices
from torchsure._settings import Fields, Settings, StopSettings, flag


class SUREMonitor(RunCallback):
    """Logs a regression network's degrees of freedom (df), training error and SURE after each epoch.

    Hidden twins of the model train beside it on slightly perturbed targets, and df is how far their
    predictions follow. SURE = training error + 2σ²·df/n estimates the error on fresh targets. On small tables,
    other twins each train without one fold of the rows, which gives the error on new rows.

    Args:
        noise_std: σ, the noise's standard deviation in the targets' units: one number, or one for each
            output. None estimates it.
        num_probes: How many twins measure df. None chooses from the size of the data and the network.
        seed: Chooses the twins' perturbations and the folds.
        folds: How many folds estimate the error on new rows; 0 for SURE alone. None chooses.
        groups: The field that names each row's subject, site or stretch of time, which is held out whole.
        every_n_epochs: Read this often, and after the first and last epochs.
        every_n_steps: Read by optimiser step instead. None does so where epochs are few and long.
        target: The position or key of the target in a batch; a dotted name such as ``"labels.y"`` if it
            is nested; a list for several. By default it is read from the step.
        inputs: Predict by calling the module with these fields, and not by running the step.
        predict_fn: ``(module, batch) -> predictions``, to predict in that way instead.
        predict_mode: ``"train"`` if you will predict in train mode, as image priors with batch norm do.
        mask: The field that is true where a target is observed.
        missing_value: The value, such as NaN, that marks a target as missing.
        error_bars: The field that holds each row's or each value's σ.
        noise_gain: For one picture: the noise's variance per unit of intensity, as with photon counts.
        noise_correlation: For one picture: the noise's correlation between neighbours, or its autocorrelation.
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
        folds: int | None = None,
        groups: int | str | None = None,
        every_n_epochs: int = 1,
        every_n_steps: int | None = None,
        target: int | str | list[int | str] | None = None,
        inputs: int | str | list[int | str] | None = None,
        predict_fn: Callable[[Any, Any], Any] | None = None,
        predict_mode: Literal["eval", "train"] = "eval",
        mask: int | str | None = None,
        missing_value: float | None = None,
        error_bars: int | str | None = None,
        noise_gain: float | None = None,
        noise_correlation: float | list[list[float]] | None = None,
        sample_id: int | str | None = None,
        vectorize: bool | None = None,
        verbose: bool = True,
    ) -> None:
        fields = Fields(target, inputs, mask, error_bars, sample_id, groups, missing_value, predict_fn)
        settings = Settings(
            noise_std,
            num_probes,
            seed,
            every_n_epochs,
            predict_mode,
            vectorize,
            fields,
            folds=folds,
            every_n_steps=every_n_steps,
            noise_gain=noise_gain,
            noise_correlation=noise_correlation,
        )
        super().__init__(settings, flag("verbose", verbose))


class SUREEarlyStopping(Choices, SUREMonitor):
    """Stops training when the estimated risk no longer falls, and keeps the best epoch's weights.

    It needs no validation split, and takes every argument of :class:`SUREMonitor` too.

    Args:
        patience: Stop after this many readings without improvement. None waits longer the longer the run.
        restore_best: Put the best epoch's weights back when training ends, for whatever reason but an error,
            and save them as the best file of any ``ModelCheckpoint`` that has no ``monitor``.
        min_delta: The fall in ``sure/smoothed_risk`` that counts as an improvement.
    """

    def __init__(
        self, patience: int | None = None, restore_best: bool = True, *, min_delta: float = 0.0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self._stop = StopSettings(patience, restore_best, min_delta)
        self.patience, self.restore_best, self.min_delta = vars(self._stop).values()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._stop = StopSettings(self.patience, self.restore_best, self.min_delta)
        super().setup(trainer, pl_module, stage)

    @property
    def best_model_path(self) -> str | None:
        """The checkpoint that holds the restored weights, or None if none was written."""
        return self._latest().best_model_path
