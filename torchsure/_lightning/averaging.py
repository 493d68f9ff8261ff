"""Lightning's callbacks that hand the user an average of the weights. They offer no public way to that average."""

from typing import Any

from torch import Tensor
from torch.optim.swa_utils import get_swa_avg_fn

from torchsure._engine.learner import Average
from torchsure._lightning.packages import is_lightning


class Averager:
    def __init__(self, callback: Any, trainer: Any) -> None:
        self._callback, self._trainer = callback, trainer

    @classmethod
    def of(cls, trainer: Any) -> "Averager | None":
        return next((cls(callback, trainer) for callback in averaging_callbacks(trainer)), None)

    def average(self) -> Average:
        callback = self._callback
        if is_lightning(callback, "StochasticWeightAveraging"):
            count = callback._init_n_averaged if callback.n_averaged is None else int(callback.n_averaged)
            # It hands its average over only if training runs to the last epoch.
            is_delivered = callback._max_epochs == -1 or self._trainer.current_epoch - 1 == callback.swa_end
            return Average(
                dict(callback._average_model.named_parameters()), count, callback._avg_fn, is_delivered
            )
        model = callback._average_model
        buffers = dict(model.module.named_buffers())
        tensors = dict(model.module.named_parameters()) | buffers
        copied = frozenset() if model.use_buffers else frozenset(buffers)
        return Average(tensors, int(model.n_averaged), self._update, True, copied)

    def _update(self, average: Tensor, present: Tensor, count: Tensor) -> Tensor:
        model = self._callback._average_model
        if model.multi_avg_fn is None:
            return (model.avg_fn or get_swa_avg_fn())(average, present, count)
        model.multi_avg_fn([average], [present], count)
        return average


def averaging_callbacks(trainer: Any) -> list[Any]:
    return [c for c in trainer.callbacks if is_lightning(c, "WeightAveraging", "StochasticWeightAveraging")]
