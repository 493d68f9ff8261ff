"""Keeping for each twin the average of weights that the loop keeps for the model."""

import torch
from torch import Tensor

from torchsure._engine import audit
from torchsure._engine.twins import Twins, stacked
from torchsure.errors import UnsupportedSetupError


class Averages:
    def __init__(self, twins: Twins) -> None:
        self._twins = twins
        self.tensors: dict[str, Tensor] = {}
        self._count = 0 if (average := twins.learner.average()) is None else average.count
        self.is_kept = average is not None

    def updates_since_asked(self) -> list[int]:
        """The count before each update that the model's average has had."""
        if not self.is_kept or (average := self._twins.learner.average()) is None:
            return []
        counts, self._count = list(range(self._count, average.count)), average.count
        return counts

    @torch.no_grad()
    def update(self, counts: list[int]) -> None:
        if not counts or (average := self._twins.learner.average()) is None:
            return
        for count in counts:
            number = torch.tensor(count, device=self._twins.device)
            for name, present in self._twins.tensors.items():
                if name not in average.tensors:
                    continue
                if name not in self.tensors:  # until now it was the same in every lane
                    self.tensors[name] = stacked(
                        self._twins.origins.get(name, present[0]).to(present), len(present)
                    )
                own = self.tensors[name]
                is_copied = not count or name in average.copied or not present.is_floating_point()
                own.copy_(present if is_copied else average.update(own, present, number))

    def will_be_delivered(self) -> bool:
        return (
            bool(self.tensors)
            and (average := self._twins.learner.average()) is not None
            and average.is_delivered
        )

    def delivered(self) -> dict[str, Tensor]:
        """The lanes' tensors as the user would get the model now."""
        average = self._twins.learner.average() if self.tensors else None
        if average is not None:
            names = [name for name, tensor in self.tensors.items() if tensor.is_floating_point()]
            real = [average.tensors[name].to(self._twins.device) for name in names]
            if not audit.agree(
                [self.tensors[name][0] for name in names], real, 10 * audit.tolerance(self._twins.learner)
            ):
                raise UnsupportedSetupError(
                    "The twins' average of the weights is not the model's, as happens when an averaging callback "
                    "overrides how it updates. Pass that rule to WeightAveraging as avg_fn=."
                )
            for name, value in zip(names, real, strict=True):
                self.tensors[name][0].copy_(value)
        return self._twins.tensors | self.tensors
