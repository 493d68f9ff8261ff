"""A plain PyTorch loop as a learner."""

import math
from collections.abc import Callable, Sized
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchsure._data import trees
from torchsure._data.loading import TrainingSet
from torchsure._engine.learner import Average, Clipping, Moment
from torchsure._engine.weights import optimized
from torchsure._ranks import Ranks


class PlainLoop:
    private_names: frozenset[str] = frozenset()
    rounds_coarsely = False

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        loader: Any,
        loss_fn: Callable[[Any, Any], Any],
        clipping: Clipping | None,
    ) -> None:
        self.module, self.optimizers, self.clipping = model, [optimizer], clipping
        self._loader, self._loss_fn = loader, loss_fn
        self.ranks = Ranks(0, 1, optimizer.param_groups[0]["params"][0].device)
        self.prepare_batch: Callable[[Any], Any] = self._on_device
        """What the user's loop does to the loader's batch before the step, such as moving it to the device."""

    def roots(self) -> dict[str, Any]:
        return {"": self.module, "loop": (self._loss_fn, *self.optimizers)}

    def training_set(self) -> TrainingSet:
        return TrainingSet(self._loader, math.inf, self.prepare_batch, plain_transfer=True)

    def planned_steps(self, batches: float) -> tuple[float, float]:
        try:
            return (len(self._loader) if isinstance(self._loader, Sized) else batches), math.inf
        except TypeError:  # a DataLoader over a stream
            return batches, math.inf

    def disguise(self, moment: Moment) -> None:
        pass

    def forward_context(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def loss(self, batch: Any, moment: Moment) -> Tensor | None:
        return self._loss_fn(self.module, batch)

    def step(
        self, batch: Any, moment: Moment, optimizes: bool, around_loss: AbstractContextManager[Any]
    ) -> Any:
        """The model's own step is this one too."""
        losses = []

        @torch.enable_grad()
        def closure() -> Tensor | None:
            self.optimizers[0].zero_grad()
            with around_loss:
                loss = self.loss(batch, moment)
            if loss is not None:
                loss.backward()
                losses.append(loss.detach())
                if self.clipping is not None:
                    clip = nn.utils.clip_grad_norm_ if self.clipping.by_norm else nn.utils.clip_grad_value_
                    clip(optimized(self), self.clipping.limit)
            return loss

        self.optimizers[0].step(closure)  # type: ignore[arg-type]
        return losses[0] if losses else None

    def obstacle(self) -> str | None:
        return "autocast rounds differently when stacked" if self.rounds_coarsely else None

    def is_disturbed_between_steps(self) -> bool:
        return True

    def is_disturbed_within_steps(self) -> bool:
        return False

    def average(self) -> Average | None:
        return None

    def earlier_state(self, is_wanted: Callable[[dict[str, Any]], bool]) -> dict[str, Any] | None:
        return None

    def _on_device(self, batch: Any) -> Any:
        leaves = trees.flatten(batch)
        moved = {
            path: leaf.to(self.ranks.device) for path, leaf in leaves.items() if isinstance(leaf, Tensor)
        }
        return trees.rebuild(batch, leaves | moved)
