"""A base class for callbacks that either of Lightning's packages accepts."""

import lightning.pytorch
import pytorch_lightning


class LightCallback(lightning.pytorch.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    """Lightning skips a hook that is None. Calling empty ones would cost 3% of a small network's step."""

    on_before_zero_grad = on_before_backward = None  # type: ignore[assignment]
    on_after_backward = on_before_optimizer_step = None  # type: ignore[assignment]
