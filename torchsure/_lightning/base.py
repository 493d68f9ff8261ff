"""Base classes for callbacks that either of Lightning's packages accepts."""

from typing import Any

from lightning_utilities.core import rank_zero

# Importing either package takes over the logger of both. Leave it with the one that the user imported.
_users_logger = rank_zero.log

import pytorch_lightning  # noqa: E402, I001
import lightning.pytorch  # noqa: E402

if _users_logger.name != rank_zero.__name__:
    rank_zero.log = _users_logger


# The two packages' hooks differ only in their annotations, which mypy would hold against every subclass.
_OtherCallback: Any = pytorch_lightning.Callback
_EarlyStopping: Any = lightning.pytorch.callbacks.EarlyStopping
_OtherEarlyStopping: Any = pytorch_lightning.callbacks.EarlyStopping


class Callback(lightning.pytorch.Callback, _OtherCallback):
    pass


class SilentCallback(Callback):
    """Has only the hooks that a subclass gives it. Lightning skips one that is None, which saves 3% of a small step."""

    @property
    def state_key(self) -> str:
        return f"torchsure {type(self).__name__}"

    def state_dict(self) -> dict[str, object]:
        return {}


for _name in vars(lightning.pytorch.Callback):
    if _name.startswith("on_") and not _name.endswith("_checkpoint"):
        setattr(SilentCallback, _name, None)


class LateCallback(SilentCallback, _EarlyStopping, _OtherEarlyStopping):
    """Lightning ends an epoch for an ``EarlyStopping`` only after the module and all ordinary callbacks."""

    def __init__(self) -> None:
        pass
