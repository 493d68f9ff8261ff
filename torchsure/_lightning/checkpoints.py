"""Leaving the chosen weights on disk, where ``trainer.test()`` and ``best_model_path`` look for them.

A ``ModelCheckpoint`` with no ``monitor`` calls its latest file the best. So one more file is written beside
its own, and it is pointed at that. One that follows a metric is the user's own choice, and is left alone.
"""

import os
import re
from itertools import count
from typing import Any
from weakref import proxy

from torchsure._lightning.packages import is_lightning, package_of

_CHOSEN_NAME = re.compile(r"best-epoch=\d+(-v\d+)?\.")


def let_savers_finish(trainer: Any) -> None:
    """Call before the best weights are restored, so that ``last.ckpt`` gets the last ones."""
    # Lightning's own hook saves only once. A subclass's might not bear being called twice.
    finish = package_of(trainer).callbacks.ModelCheckpoint.on_train_end
    for saver in _savers(trainer):
        finish(saver, trainer, trainer.lightning_module)


def path_for(trainer: Any, epoch: int) -> str | None:
    """A name that no file has yet, or None if no file is to be written. Every rank must call this."""
    savers = _unmonitored(trainer)
    if not savers or trainer.fast_dev_run:
        return None
    saver = savers[0]
    names = (f"best-epoch={epoch}{f'-v{n}' if n else ''}{saver.FILE_EXTENSION}" for n in count())
    paths = (os.path.join(saver.dirpath, name) for name in names)
    return next(path for path in paths if not saver.file_exists(path, trainer))


def save(trainer: Any, path: str) -> None:
    """Write a whole checkpoint of the model as it is now. Every rank must call this."""
    savers = _unmonitored(trainer)
    # First, because loading a checkpoint also restores the best_model_path that is stored in it.
    for saver in savers:
        saver.best_model_path = path
    trainer.save_checkpoint(path, weights_only=False)
    for logger in trainer.loggers if trainer.is_global_zero else ():
        logger.after_save_checkpoint(proxy(savers[0]))  # some upload the best model


def release(trainer: Any) -> None:
    """Call when training goes on: a ``ModelCheckpoint`` deletes its best file once it has saved a newer one."""
    for saver in _unmonitored(trainer):
        if _CHOSEN_NAME.match(os.path.basename(saver.best_model_path or "")):
            saver.best_model_path = ""


def pointing_at(trainer: Any, path: str | None) -> list[Any]:
    return [saver for saver in _unmonitored(trainer) if saver.best_model_path == path]


def is_in_place(trainer: Any, path: str | None) -> bool:
    """Whether ``save`` has nothing left to do. Every rank must call this."""
    savers = _unmonitored(trainer)
    return all(saver.best_model_path == path and saver.file_exists(path, trainer) for saver in savers)


def monitors(trainer: Any) -> list[str | None]:
    """The metric that each ``ModelCheckpoint`` follows. ``trainer.test()`` loads the first one's best."""
    return [] if trainer.fast_dev_run else [saver.monitor for saver in _savers(trainer)]


def _savers(trainer: Any) -> list[Any]:
    return [callback for callback in trainer.callbacks if is_lightning(callback, "ModelCheckpoint")]


def _unmonitored(trainer: Any) -> list[Any]:
    return [saver for saver in _savers(trainer) if saver.monitor is None]
