"""Lightning's training loop as a learner: what it does with one batch, repeated for a twin."""

import inspect
import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchsure._data.loading import TrainingSet
from torchsure._engine.learner import Average, Clipping, Moment
from torchsure._engine.weights import optimized
from torchsure._isolation.code import mentions
from torchsure._lightning import earlier, outsiders
from torchsure._lightning.averaging import Averager
from torchsure._lightning.packages import is_lightning, overrides, package_of
from torchsure._lightning.view import TrainerView, ignore
from torchsure._ranks import Ranks

_STEP_HOOKS = (
    "on_train_batch_start",
    "on_before_zero_grad",
    "optimizer_zero_grad",
    "on_before_backward",
    "backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "configure_gradient_clipping",
    "optimizer_step",
)


class LightningLearner:
    private_names = frozenset(
        {"_trainer", "_current_fx_name", "_metric_attributes", "log", "log_dict", "print"}
    )

    def __init__(self, trainer: Any) -> None:
        self._trainer, self.module = trainer, trainer.lightning_module
        self.ranks = Ranks(trainer.global_rank, trainer.world_size, trainer.strategy.root_device)
        self.rounds_coarsely = trainer.precision not in ("32-true", "64-true")
        self._strategy = package_of(trainer).strategies.SingleDeviceStrategy(
            self.ranks.device, precision_plugin=trainer.precision_plugin
        )
        self._strategy.connect(self.module)
        self._strategy.optimizers = trainer.optimizers
        self._view = TrainerView(trainer, self._strategy)
        self._parts = [part for part in self.module.modules() if is_lightning(part, "LightningModule")]
        self._takes_batch_idx = len(inspect.signature(type(self.module).training_step).parameters) > 2
        self._averager = Averager.of(trainer)
        _ = self.module.hparams  # made on first use

    @property
    def optimizers(self) -> list[Optimizer]:
        return self._trainer.optimizers

    @property
    def clipping(self) -> Clipping | None:
        limit = self._trainer.gradient_clip_val
        return Clipping(limit, self._trainer.gradient_clip_algorithm != "value") if limit else None

    def moment(self, batch_idx: int = 0) -> Moment:
        trainer = self._trainer
        return Moment(trainer.current_epoch, trainer.global_step, batch_idx, trainer.accumulate_grad_batches)

    def roots(self) -> dict[str, Any]:
        # Lightning steps the schedulers itself, unless the module does.
        schedulers = [] if self.module.automatic_optimization else self._trainer.lr_scheduler_configs
        others = [*self.optimizers, getattr(self._trainer.precision_plugin, "scaler", None)]
        roots = {"": self.module, "trainer": (*others, *(config.scheduler for config in schedulers))}
        # A data module may hold much, and watching it takes time at every step.
        if self._trainer.datamodule is not None and mentions(type(self.module), "datamodule"):
            roots["datamodule"] = vars(self._trainer.datamodule)
        return roots

    def training_set(self) -> TrainingSet:
        trainer, loader = self._trainer, self._trainer.train_dataloader
        plain = not any(
            overrides(owner, hook)
            for owner in (self.module, trainer.datamodule)
            for hook in outsiders.TRANSFER_HOOKS
        )
        # To Lightning, any list is several loaders.
        loaders = dict(enumerate(loader)) if isinstance(loader, list | tuple) else loader
        return TrainingSet(loaders, trainer.num_training_batches, self._transfer, plain)

    def planned_steps(self, batches: float) -> tuple[float, float]:
        trainer = self._trainer
        batches = batches if math.isinf(trainer.num_training_batches) else trainer.num_training_batches
        per_epoch = batches / trainer.accumulate_grad_batches
        per_epoch *= 1 if self.module.automatic_optimization else len(self.optimizers)
        epochs = math.inf if trainer.max_epochs in (None, -1) else trainer.max_epochs
        total = min(per_epoch * epochs, math.inf if trainer.max_steps == -1 else trainer.max_steps)
        return min(per_epoch, total), total

    def disguise(self, moment: Moment) -> None:
        vars(self._view).update(current_epoch=moment.epoch, global_step=moment.global_step)
        for part in self._parts:
            vars(part).update(_trainer=self._view, log=ignore, log_dict=ignore, print=ignore)

    def forward_context(self) -> AbstractContextManager[Any]:
        return self._trainer.precision_plugin.forward_context()

    def loss(self, batch: Any, moment: Moment) -> Tensor | None:
        if overrides(self.module, "on_train_batch_start"):
            # The hook may prepare the batch. A constraint in it, though, is not yet on the weights being read.
            weights = [(p, p.data) for p in self.module.parameters() if p.requires_grad]
            for parameter, data in weights:
                parameter.data = data.clone()
            self.module.on_train_batch_start(batch, moment.batch_idx)
            for parameter, data in weights:
                parameter.data = data
        return _loss_in(self._training_step(batch, moment))

    def step(
        self, batch: Any, moment: Moment, optimizes: bool, around_loss: AbstractContextManager[Any]
    ) -> Any:
        module, optimizer = self.module, self.optimizers[0]
        module.on_train_batch_start(batch, moment.batch_idx)
        averages = self.ranks.size > 1 and (optimizes or not module.automatic_optimization)
        self._strategy.post_backward = self._average_gradients if averages else ignore
        if not module.automatic_optimization:
            with around_loss:
                return self._training_step(batch, moment)
        output: dict[str, Any] = {}

        @torch.enable_grad()
        def closure() -> Tensor | None:
            with around_loss:
                returned = self._training_step(batch, moment)
            if moment.starts_accumulation:
                module.on_before_zero_grad(optimizer)
                module.optimizer_zero_grad(moment.epoch, moment.batch_idx, optimizer)
            if (loss := _loss_in(returned)) is None:
                return None
            loss = loss / moment.accumulate
            self._strategy.backward(loss, optimizer)
            output.update(returned if isinstance(returned, Mapping) else {}, loss=loss.detach())
            return loss

        if optimizes:
            module.optimizer_step(moment.epoch, moment.batch_idx, module.optimizers(), closure)
        else:
            closure()
        return output

    def obstacle(self) -> str | None:
        trainer = self._trainer
        if not self.module.automatic_optimization:
            return "the module optimises manually"
        if self.rounds_coarsely:
            return f"{trainer.precision} precision rounds differently when stacked"
        if trainer.world_size > 1 and trainer.accumulate_grad_batches > 1:
            return "gradients are accumulated on several processes"
        hook = next((hook for hook in _STEP_HOOKS if overrides(self.module, hook)), None)
        return hook and f"the module overrides {hook}"

    def is_disturbed_between_steps(self) -> bool:
        return outsiders.run_between_steps(self._trainer)

    def is_disturbed_within_steps(self) -> bool:
        return outsiders.run_within_steps(self._trainer)

    def average(self) -> Average | None:
        return None if self._averager is None else self._averager.average()

    def earlier_state(self, is_wanted: Callable[[dict[str, Any]], bool]) -> dict[str, Any] | None:
        return next(filter(is_wanted, earlier.states_on_disk(self._trainer)), None)

    def _training_step(self, batch: Any, moment: Moment) -> Any:
        return self._strategy.training_step(
            *((batch, moment.batch_idx) if self._takes_batch_idx else (batch,))
        )

    def _transfer(self, batch: Any) -> Any:
        trainer, hook = self._trainer, "on_before_batch_transfer"
        owner = trainer.datamodule if overrides(trainer.datamodule, hook) else self.module
        batch = owner.on_before_batch_transfer(trainer.precision_plugin.convert_input(batch), 0)
        return trainer.strategy.batch_to_device(batch, dataloader_idx=0)

    def _average_gradients(self, _loss: Tensor) -> None:
        trained = [parameter for parameter in optimized(self) if parameter.requires_grad]
        sparse = [p.grad is not None and p.grad.is_sparse for p in trained]
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in trained]
        # A parameter that no rank used keeps no gradient, so that the optimiser skips it.
        used = torch.tensor([float(p.grad is not None) for p in trained], device=self.ranks.device)
        self.ranks.average_([*gradients, used])
        for parameter, gradient, share, was_sparse in zip(
            trained, gradients, used.tolist(), sparse, strict=True
        ):
            gradient = gradient.to_sparse(1) if was_sparse else gradient
            parameter.grad = gradient if share else None


def _loss_in(output: Any) -> Tensor | None:
    return output.get("loss") if isinstance(output, Mapping) else output
