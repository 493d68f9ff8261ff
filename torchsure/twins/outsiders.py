"""Where code that the twins do not run could change the model."""

from typing import Any

from torchsure.data.loading import TRANSFER_HOOKS
from torchsure.packages import overrides
from torchsure.twins.twin import Twin

_WITHIN_STEP = ("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step")
_AROUND_STEP = ("on_train_batch_start", "on_train_batch_end")
_HARMLESS_CALLBACKS = ("TQDMProgressBar", "RichProgressBar", "ModelCheckpoint", "LearningRateMonitor")
# Torch offers no public way to list hooks.
_MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_OPTIMIZER_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")


def run_between_steps(trainer: Any) -> bool:
    """Whether any such code runs within an epoch."""
    module = trainer.lightning_module
    return (
        trainer.enable_validation
        or any(overrides(module, hook) for hook in ("on_train_batch_end", *TRANSFER_HOOKS))
        or _callbacks_use(trainer, _AROUND_STEP + _WITHIN_STEP)
    )


def run_within_step(trainer: Any, twin: Twin) -> bool:
    """Whether the model's step calls a callback, or a hook that this twin was not copied with."""
    module = trainer.lightning_module
    return (
        _callbacks_use(trainer, _WITHIN_STEP)
        or any(p._backward_hooks or p._post_accumulate_grad_hooks for p in module.parameters())
        or _hook_count(module, trainer.optimizers) != _hook_count(twin.module, twin.optimizers)
    )


def _callbacks_use(trainer: Any, hooks: tuple[str, ...]) -> bool:
    return any(
        getattr(getattr(callback, hook), "__qualname__", "") != f"Callback.{hook}"
        for callback in trainer.callbacks
        if not type(callback).__module__.startswith("torchsure.")
        and type(callback).__name__ not in _HARMLESS_CALLBACKS
        for hook in hooks
    )


def _hook_count(module: Any, optimizers: list[Any]) -> int:
    owners = [(part, _MODULE_HOOKS) for part in module.modules()] + [
        (o, _OPTIMIZER_HOOKS) for o in optimizers
    ]
    return sum(len(getattr(owner, kind)) for owner, kinds in owners for kind in kinds)
