"""A base class for callbacks that either of Lightning's packages accepts."""

from lightning_utilities.core import rank_zero

# Importing either package takes over the logger of both. Leave it with the one that the user imported.
_users_logger = rank_zero.log

import pytorch_lightning  # noqa: E402, I001
import lightning.pytorch  # noqa: E402

if _users_logger.name != rank_zero.__name__:
    rank_zero.log = _users_logger


class LightCallback(lightning.pytorch.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    """Lightning skips a hook that is None. Calling empty ones would cost 3% of a small network's step."""

    on_before_zero_grad = on_before_backward = None  # type: ignore[assignment]
    on_after_backward = on_before_optimizer_step = None  # type: ignore[assignment]
