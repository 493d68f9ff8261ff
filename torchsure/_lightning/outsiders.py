"""Where code that the twins do not run could change the model."""

from typing import Any

from torchsure._lightning.packages import overrides

TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")

_WITHIN_STEP = ("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step")
_AROUND_STEP = ("on_train_batch_start", "on_train_batch_end")
_HARMLESS_CALLBACKS = (
    "TQDMProgressBar",
    "RichProgressBar",
    "ModelCheckpoint",
    "LearningRateMonitor",
    "Timer",
)


def run_between_steps(trainer: Any) -> bool:
    """Whether any such code runs within an epoch."""
    module = trainer.lightning_module
    validates_within_epoch = trainer.enable_validation and trainer.val_check_interval != 1.0
    return (
        validates_within_epoch
        or type(trainer.val_check_interval) is int
        or any(overrides(module, hook) for hook in ("on_train_batch_end", *TRANSFER_HOOKS))
        or _callbacks_use(trainer, _AROUND_STEP + _WITHIN_STEP)
    )


def run_within_steps(trainer: Any) -> bool:
    return _callbacks_use(trainer, _WITHIN_STEP)


def _callbacks_use(trainer: Any, hooks: tuple[str, ...]) -> bool:
    others = (
        callback for callback in trainer.callbacks if type(callback).__name__ not in _HARMLESS_CALLBACKS
    )
    return any(_is_foreign(getattr(callback, hook), hook) for callback in others for hook in hooks)


def _is_foreign(method: Any, hook: str) -> bool:
    is_ours = method is None or getattr(method, "__module__", "").startswith("torchsure.")
    return not is_ours and getattr(method, "__qualname__", "") != f"Callback.{hook}"
