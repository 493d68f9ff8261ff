"""How a twin's predictions are taken: from the step itself wherever that is what the user will predict with."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchsure._data import trees
from torchsure._data.layout import Rows, is_held
from torchsure._data.trees import Leaves, Path
from torchsure._step.calls import Site
from torchsure._step.calming import Calm
from torchsure._step.capturing import Capture, flat
from torchsure._step.objective import Objective
from torchsure.errors import UnsupportedSetupError


@dataclass(frozen=True)
class Mode:
    """The state in which a module predicts."""

    evaluates: bool = True
    left_training: frozenset[type] = frozenset()
    """Classes that would change the predictions' units in eval mode, so that the loss no longer applied."""
    calm: bool = False
    """Whether the step's own noise is turned off."""
    uses_frozen: bool = False
    """Whether the predictions come from frozen weights alone, as from an average that the module keeps."""

    def set(self, module: nn.Module) -> None:
        if self.uses_frozen:
            module.requires_grad_(True)  # so that a trace can follow them
        if self.evaluates:
            kept = [part for part in module.modules() if part.training and type(part) in self.left_training]
            module.eval()
            for part in kept:
                part.training = True

    def context(self) -> Any:
        return (
            Calm(within_forward=bool(self.left_training))
            if self.calm or self.left_training
            else nullcontext()
        )


@dataclass(frozen=True)
class NetworkCall:
    """A ``predict_fn`` that calls the module, or its only network if it has no ``forward``, on some fields."""

    inputs: tuple[Path, ...]
    held: Leaves = field(default_factory=dict, compare=False)

    @classmethod
    def on(cls, inputs: tuple[Path, ...], batch: Any, module: nn.Module, held: Leaves) -> "NetworkCall":
        """Of the fields that the step's prediction depends on, those that ``forward`` takes."""
        fields = list(dict.fromkeys(path[:1] for path in inputs if not is_held(path)))
        if not fields:
            # An image prior's code is the largest tensor that reaches the network, bar its frozen weights.
            fields = sorted(filter(is_held, inputs), key=lambda path: -held[path].numel())[:1]
        parameters = inspect.signature(_network(module).forward).parameters.values()
        names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        if isinstance(batch, Mapping) and (by_name := [(name,) for name in names if (name,) in fields]):
            return cls(tuple(by_name))
        takes_any = any(p.kind is p.VAR_POSITIONAL for p in parameters)
        return cls(tuple(fields if takes_any else fields[: len(names)]), held)

    def __call__(self, module: nn.Module, batch: Any) -> Any:
        inputs = [self.held[path] if is_held(path) else trees.fetch(batch, path) for path in self.inputs]
        return _network(module)(*inputs)

    def __str__(self) -> str:
        return f"module({', '.join(map(trees.name, self.inputs))})"


@dataclass(frozen=True)
class Predictor:
    objective: Objective
    mode: Mode
    call: Callable[[Any, Any], Any] | None = None
    """Stands in for the step, if the user gave it or the step's noise cannot be turned off."""
    draws: bool = False
    """Whether predicting draws random numbers, which must then be the same for every twin."""
    averaged: tuple[Site, str] | None = None
    """The call whose result the step keeps a running average of, and the name of that average."""

    def outputs(
        self, step: Callable[..., Any], module: nn.Module, batch: Any, rows: Rows, average: Tensor | None
    ) -> tuple[Tensor, list[Tensor]]:
        """The flat outputs that an ``Alignment`` interprets, and the targets as the loss got them."""
        replacements = {} if self.averaged is None or average is None else {self.averaged[0]: average}
        capture = Capture(rows.objective or self.objective, replacements)
        with torch.set_grad_enabled(self.objective.differentiates):
            if self.call is not None and not self.objective.terms:
                return self.called(module, batch, rows).reshape(-1), []
            called = None if self.call is None else self.called(module, trees.cloned(batch), rows)
            with self.mode.context():
                outputs, terms = capture.run(partial(step, batch_idx=rows.batch_idx), batch)
        return flat([*(outputs if called is None else [called]), *terms]).detach(), capture.targets

    def called(self, module: nn.Module, batch: Any, rows: Rows) -> Tensor:
        """What ``call`` predicts, laid out as the targets are."""
        assert self.call is not None
        output, targets = self.call(module, batch), rows.layout.targets
        parts = [leaf for leaf in trees.flatten(output).values() if isinstance(leaf, Tensor)][: len(targets)]
        sizes = [rows.leaves[path].numel() for path in targets]
        if [part.numel() for part in parts] == sizes:
            return rows.layout.flat_like_targets(rows, parts)
        if parts and parts[0].numel() == rows.targets.numel():
            return parts[0].reshape(rows.targets.shape)
        raise UnsupportedSetupError(
            f"The predictions ({trees.describe(output)}) and the targets ({len(rows)} rows of "
            f"{rows.targets.shape[1]}) differ in size. Let predict_fn return one prediction for each target value."
        )


def _network(module: nn.Module) -> nn.Module:
    networks = [child for child in module.children() if next(child.parameters(), None) is not None]
    inherited = type(module).forward.__module__.startswith(
        ("torch.nn.modules.module", "lightning.", "pytorch_lightning.")
    )
    return networks[0] if inherited and len(networks) == 1 and "forward" not in vars(module) else module
