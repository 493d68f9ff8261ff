"""Running the user's step only as far as its loss, to read a twin's predictions from it."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchsure._step import calls
from torchsure._step.calls import Site, Sites
from torchsure._step.locating import as_real
from torchsure._step.objective import Objective


class StepChanged(Exception):
    """The step no longer makes the calls that its loss was found in, and must be traced again."""


class Capture(TorchFunctionMode):
    def __init__(self, objective: Objective, replacements: dict[Site, Tensor]) -> None:
        """``replacements`` stand in for the results of some calls."""
        super().__init__()
        self._comparisons = {comparison.site: comparison for comparison in objective.comparisons}
        self._outputs: dict[Site, Tensor] = {}
        self._terms: dict[Site, Tensor] = {}
        self._term_sites, self._replacements = [term.site for term in objective.terms], replacements
        self._names = {site[0] for site in (*self._comparisons, *self._term_sites, *replacements)}
        self._sites = Sites()
        self.targets: list[Tensor] = []
        """The targets as the loss got them."""

    def run(self, step: Callable[[Any], Any], batch: Any) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs of every comparison, and the summands of every term."""
        with suppress(calls.Interrupted), self:
            calls.call_step(step, batch)
        if not self._is_complete():
            raise StepChanged
        return [self._outputs[site] for site in self._comparisons], [
            self._terms[site] for site in self._term_sites
        ]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = calls.name_of(func), kwargs or {}
        if name == "backward":
            return None
        if name in self._names:
            site = self._sites.next(name)
            if site in self._replacements:
                return self._replacements[site].reshape(func(*args, **kwargs).shape)
            if comparison := self._comparisons.get(site):
                operands = calls.tensors_in(args, kwargs)
                prediction, target = operands[comparison.prediction], operands[comparison.target]
                self.targets.append(target.as_subclass(Tensor) if type(target) is not Tensor else target)
                self._outputs[site] = target - prediction if comparison.is_residual else prediction.clone()
            if site in self._term_sites:
                self._terms[site] = (
                    args[0] if name in calls.SUMS else func(*args, **kwargs | {"reduction": "none"})
                )
            if self._is_complete():
                raise calls.Interrupted
        return func(*args, **kwargs)

    def _is_complete(self) -> bool:
        return len(self._outputs) == len(self._comparisons) and len(self._terms) == len(self._term_sites)


def flat(tensors: list[Tensor]) -> Tensor:
    parts = [as_real(t if type(t) is Tensor else t.as_subclass(Tensor)).reshape(-1) for t in tensors]
    return parts[0] if len(parts) == 1 else torch.cat(parts)
