"""Predicting by the first part of ``training_step``, for steps that cast or reshape before they call the network."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from torchsure.data import trees
from torchsure.data.layout import Rows
from torchsure.twins.twin import Twin, step_arguments


class _Predicted(BaseException):
    """Leaves the step before it computes a loss or updates a metric."""


@dataclass(frozen=True)
class StepPrediction:
    """A ``predict_fn`` that returns the output of the step's ``call``-th call of the module or a child."""

    call: int

    @classmethod
    def find(cls, scratch: Twin, rows: Rows) -> "StepPrediction":
        """The last call whose output has the targets' size. The loss check must still confirm it."""
        sizes: list[int] = []
        with torch.no_grad(), scratch.precision.forward_context():
            _run_step(scratch.module, trees.cloned(rows.batch), lambda output: sizes.append(_size(output)))
        return cls(max(number for number, size in enumerate(sizes) if size == rows.targets.numel()))

    def __call__(self, module: Any, batch: Any) -> Any:
        outputs = []

        def stop_at_prediction(output: Any) -> None:
            outputs.append(output)
            if len(outputs) > self.call:
                raise _Predicted

        with suppress(_Predicted):
            _run_step(module, batch, stop_at_prediction)
        return outputs[self.call]


def _run_step(module: Any, batch: Any, report: Callable[[Any], None]) -> None:
    def reported(_part: nn.Module, output: Any) -> Any:
        report(output)
        return output

    with forwards_wrapped(module, reported):
        module.training_step(*step_arguments(module, batch, 0))


@contextmanager
def forwards_wrapped(module: nn.Module, change: Callable[[nn.Module, Any], Any]) -> Iterator[None]:
    """Pass the outputs of the module, and of its children that have weights, through ``change``.

    A forward hook would miss a step that calls ``self.forward`` directly.
    """
    parts = [part for part in (module, *module.children()) if next(part.parameters(), None) is not None]
    own = [vars(part).get("forward") for part in parts]
    for part in parts:
        vars(part)["forward"] = lambda *args, _part=part, _forward=part.forward, **kwargs: change(
            _part, _forward(*args, **kwargs)
        )
    try:
        yield
    finally:
        for part, forward in zip(parts, own, strict=True):
            del vars(part)["forward"]
            if forward is not None:
                vars(part)["forward"] = forward


def _size(output: Any) -> int:
    return next((leaf.numel() for leaf in trees.flatten(output).values() if torch.is_tensor(leaf)), 0)
