"""Watching a module's plain attributes: train flags, dropout rates, loss weights and the like."""

from collections import deque
from logging import Logger
from numbers import Number
from operator import is_
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torchsure.packages import overrides
from torchsure.twins.cloning import is_shared

Namespaces = dict[str, dict[Any, Any]]
"""The attributes of each submodule, and of the small dicts and objects that they keep settings in."""

Changes = dict[tuple[str, Any], Any]
"""New values, by their namespace and their name."""

_LIGHTNING_OWNS = frozenset(
    {"_current_fx_name", "_trainer", "_metric_attributes", "log", "log_dict", "print"}
)
_MAX_SETTINGS = 256


def namespaces(module: Any) -> Namespaces:
    spaces: Namespaces = {}

    def add(name: str, space: dict[Any, Any], depth: int) -> None:
        spaces[name] = space
        for key, value in space.items() if depth else ():
            if key == "_hparams" or not str(key).startswith("_"):
                inner = value if isinstance(value, dict) else _settings_object(value)
                if inner is not None and len(inner) <= _MAX_SETTINGS:
                    add(f"{name}/{key}", inner, depth - 1)

    _ = module.hparams  # made on first use
    for name, part in module.named_modules():
        if not is_metric(part):
            add(name, vars(part), depth=3)
    return spaces


def _settings_object(value: Any) -> dict[str, Any] | None:
    """The attributes of a configuration object: one that holds plain values and no library's state."""
    if isinstance(value, nn.Module | Tensor | Optimizer | LRScheduler | Logger) or is_shared(value):
        return None
    attributes = getattr(value, "__dict__", None)
    plain = type(attributes) is dict and not isinstance(value, FunctionType | ModuleType)
    return attributes if attributes and plain and any(map(is_setting, attributes.values())) else None


def is_metric(part: nn.Module) -> bool:
    return any(cls.__module__ == "torchmetrics.metric" for cls in type(part).__mro__)


class AttributeWatch:
    def __init__(self, module: nn.Module) -> None:
        self._spaces = namespaces(module)
        self._seen = {name: dict(space) for name, space in self._spaces.items()}
        self._versions = {
            (name, key): value._version
            for name, space in self._spaces.items()
            for key, value in space.items()
            if isinstance(value, Tensor) and not value.is_inference()
        }

    def changes(self) -> Changes:
        """What was assigned, or for a tensor changed in place, since the last call."""
        found: Changes = {}
        for name, space in self._spaces.items():
            if len(space) > _MAX_SETTINGS and "/" in name:
                continue  # it has grown into a log, and copying it at each step would be slow
            seen = self._seen[name]
            if len(space) != len(seen) or not all(map(is_, space.values(), seen.values())):
                for key, value in space.items():
                    if value is not seen.get(key, seen) and key not in _LIGHTNING_OWNS:
                        found[name, key] = value
                self._seen[name] = dict(space)
        for name, key in {*self._versions, *found}:
            value = self._spaces[name].get(key)
            if isinstance(value, Tensor) and not value.is_inference():
                if value._version != self._versions.get((name, key)):
                    found[name, key] = value
                self._versions[name, key] = value._version
        return found


def is_setting(value: Any) -> bool:
    """Whether a value is a mere number, flag or name, which twins follow as they do the learning rate."""
    return (
        value is None or isinstance(value, Number | str) or (isinstance(value, Tensor) and value.numel() == 1)
    )


def assign(spaces: Namespaces, changes: Changes) -> None:
    for (name, key), value in changes.items():
        if name in spaces:
            spaces[name][key] = value.detach().clone() if isinstance(value, Tensor) else value


def may_gather(module: nn.Module) -> bool:
    """Whether the module has somewhere to pile up an epoch's outputs."""
    values = [value for space in namespaces(module).values() for value in space.values()]
    hooked = overrides(module, "on_train_epoch_start") or overrides(module, "on_train_epoch_end")
    return hooked or any(map(is_metric, module.modules())) or any(type(v) in (list, deque) for v in values)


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
