"""Other callbacks that follow a ``sure/…`` metric. Each must see every reading fresh, and count it once."""

from typing import Any

from torchsure._lightning.packages import is_lightning, overrides

_VALIDATION_HOOKS = ("on_validation_epoch_end", "on_validation_end")
_TRAINING_HOOKS = ("on_train_batch_end", "on_train_epoch_end")


def problems(trainer: Any, every_n_epochs: int) -> list[str]:
    """A message for each stock callback that cannot be served."""
    return [
        f"{type(callback).__name__} would look at {callback.monitor} between readings and get a stale "
        f"value, or never look. {remedy}."
        for callback in followers(trainer)
        if (remedy := _off_epoch(callback, trainer) or _off_reading(callback, every_n_epochs))
    ]


def may_stop(trainer: Any) -> bool:
    """Whether Lightning would grant a request to stop at the end of this epoch."""
    enough_epochs = trainer.current_epoch + 1 >= (trainer.min_epochs or 0)
    return enough_epochs and trainer.global_step >= (trainer.min_steps or 0)


def excuse_epoch(trainer: Any) -> None:
    """Call after an epoch with no reading, which ``EarlyStopping`` is about to count against its patience."""
    for callback in followers(trainer):
        if is_lightning(callback, "EarlyStopping"):
            callback.wait_count -= 1
            callback.patience = max(callback.patience, 1)  # the same rule, but 0 would stop here


class ValidationHooks:
    """Moves the hooks of callbacks that act only after validation, as Optuna's pruner does, to the readings.

    Left alone they never run without a validation loop, and with one they see the epoch before's reading.
    """

    def __init__(self, trainer: Any) -> None:
        self._moved = [
            (callback, name, getattr(callback, name), name in vars(callback))
            for callback in followers(trainer)
            if not any(overrides(callback, hook) for hook in _TRAINING_HOOKS)
            for name in _VALIDATION_HOOKS
            if overrides(callback, name)
        ]
        for callback, name, _, _ in self._moved:
            setattr(callback, name, None)  # Lightning skips a hook that is None

    def call(self, trainer: Any) -> None:
        for _, _, hook, _ in self._moved:
            hook(trainer, trainer.lightning_module)

    def give_back(self) -> None:
        for callback, name, hook, on_instance in self._moved:
            if on_instance:
                setattr(callback, name, hook)
            else:
                delattr(callback, name)


def followers(trainer: Any) -> list[Any]:
    return [c for c in trainer.callbacks if str(getattr(c, "monitor", "")).startswith("sure/")]


def _off_epoch(callback: Any, trainer: Any) -> str | None:
    """The remedy, if a stock callback acts at another time than the end of each training epoch."""
    by_default = trainer.check_val_every_n_epoch == 1 and trainer.val_check_interval == 1.0
    # Lightning offers no public way to read these arguments back.
    if is_lightning(callback, "EarlyStopping"):
        argument, chosen = "check_on_train_epoch_end", callback._check_on_train_epoch_end
    elif is_lightning(callback, "ModelCheckpoint"):
        if callback._every_n_train_steps or callback._train_time_interval:
            return "Use every_n_epochs instead of steps or time"
        argument, chosen = "save_on_train_epoch_end", callback._save_on_train_epoch_end
    else:
        return None
    return None if (by_default if chosen is None else chosen) else f"Pass {argument}=True"


def _off_reading(callback: Any, every_n_epochs: int) -> str | None:
    """The remedy, if a ``ModelCheckpoint`` would rank weights by an earlier epoch's reading."""
    if not is_lightning(callback, "ModelCheckpoint") or callback.every_n_epochs % every_n_epochs == 0:
        return None
    # One that sees every reading and keeps one file is safe, since a repeated value never beats itself.
    if callback.save_top_k == 0 or (callback.every_n_epochs == 1 and callback.save_top_k == 1):
        return None
    return f"Pass it every_n_epochs={every_n_epochs}, or a multiple of that"
