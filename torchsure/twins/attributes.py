"""Watching a module's plain attributes: train flags, dropout rates, loss weights and the like."""

from collections import deque
from numbers import Number
from operator import is_
from typing import Any

from torch import Tensor, nn

Changes = dict[tuple[int, str], Any]
"""New values, by the number of their namespace and their name."""

_LIGHTNING_OWNS = frozenset(
    {"_current_fx_name", "_trainer", "_metric_attributes", "log", "log_dict", "print"}
)


def namespaces(module: Any) -> list[dict[str, Any]]:
    own = [vars(part) for part in module.modules() if not is_metric(part)]
    return [*own, module.hparams if isinstance(module.hparams, dict) else {}]


def is_metric(part: nn.Module) -> bool:
    return any(cls.__module__ == "torchmetrics.metric" for cls in type(part).__mro__)


class AttributeWatch:
    def __init__(self, module: nn.Module) -> None:
        self._spaces = namespaces(module)
        self._seen = [dict(space) for space in self._spaces]

    def changes(self) -> Changes:
        """What was assigned since the last call."""
        found: Changes = {}
        for number, (space, seen) in enumerate(zip(self._spaces, self._seen, strict=True)):
            if len(space) != len(seen) or not all(map(is_, space.values(), seen.values())):
                for name, value in space.items():
                    if value is not seen.get(name, seen) and name not in _LIGHTNING_OWNS:
                        found[number, name] = value
                self._seen[number] = dict(space)
        return found


def is_setting(value: Any) -> bool:
    """Whether a value is a mere number, flag or name, which twins take from the model as they do its learning rate."""
    return (
        value is None or isinstance(value, Number | str) or (isinstance(value, Tensor) and value.numel() == 1)
    )


def assign(spaces: list[dict[str, Any]], changes: Changes) -> None:
    for (number, name), value in changes.items():
        spaces[number][name] = value.detach().clone() if isinstance(value, Tensor) else value


def forget_epoch(twin: Any, model: Any) -> None:
    """Empty the lists and metrics in which a twin gathered an epoch's outputs, where the model has."""
    for own, original in zip(twin.modules(), model.modules(), strict=False):
        if is_metric(own):
            if not original.update_called:
                own.reset()
        else:
            _trim(vars(own), vars(original))


def _trim(own: dict[Any, Any], original: dict[Any, Any]) -> None:
    for name, value in own.items():
        if type(value) in (list, deque) or (
            isinstance(value, dict) and value and not str(name).startswith("_")
        ):
            counterpart = original.get(name, ())
            if hasattr(counterpart, "__len__") and len(counterpart) < len(value):
                value.clear()
            elif isinstance(value, dict) and isinstance(counterpart, dict):
                _trim(value, counterpart)
