"""One copy of the model, with just enough of a Trainer around it to take the model's step."""

import copy
import inspect
import io
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from torchsure.packages import is_lightning, package_of
from torchsure.randomness import generators_within, isolated
from torchsure.ranks import Ranks
from torchsure.twins.attributes import namespaces
from torchsure.twins.cloning import clone
from torchsure.twins.steps import Moment, Step


class Weights:
    """Quick access to a module's parameters and buffers, which survives their being replaced."""

    def __init__(self, module: nn.Module) -> None:
        self.parameter_names = [name for name, _ in module.named_parameters()]
        self.names = self.parameter_names + [name for name, _ in module.named_buffers()]
        self._slots = []
        for number, name in enumerate(self.names):
            path, _, attribute = name.rpartition(".")
            store = "_parameters" if number < len(self.parameter_names) else "_buffers"
            self._slots.append((vars(module.get_submodule(path))[store], attribute))

    def all(self) -> list[Tensor]:
        return [store[name] for store, name in self._slots]

    def parameters(self) -> list[Tensor]:
        return [store[name] for store, name in self._slots[: len(self.parameter_names)]]

    def buffers(self) -> list[Tensor]:
        return [store[name] for store, name in self._slots[len(self.parameter_names) :]]

    @torch.no_grad()
    def load(self, values: list[Tensor]) -> None:
        for (store, name), value in zip(self._slots, values, strict=True):
            if store[name].shape == value.shape:
                store[name].copy_(value)
            else:
                store[name].data = value.to(store[name].device, copy=True)


class TrainerView:
    """What a twin sees as its trainer: its own module, optimisers and counters, and no way to write."""

    def __init__(self, trainer: Any, **own: Any) -> None:
        vars(self).update(own, _real=trainer)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._real, name)
        return dict(value) if name.endswith("_metrics") else value


class Twin:
    view: TrainerView

    def __init__(self, trainer: Any, ranks: Ranks, source: "Twin | None" = None) -> None:
        """Copy the trainer's model, or another twin."""
        origin = trainer if source is None else source.view
        extras = (origin.lr_scheduler_configs, origin.precision_plugin)
        self.module, self.optimizers, (schedulers, self.precision) = clone(
            origin.lightning_module, origin.optimizers, extras
        )
        self.weights = Weights(self.module)
        self.namespaces = namespaces(self.module)
        self.generators = [g for space in self.namespaces.values() for g in generators_within(space, depth=1)]
        self.ranks = ranks
        self.output: Any = None
        self.alive = True
        package = package_of(trainer)
        self.strategy = package.strategies.SingleDeviceStrategy(ranks.device, precision_plugin=self.precision)
        self.strategy.connect(self.module)
        self.strategy.optimizers = self.optimizers
        loggers = [package.loggers.logger.DummyLogger()] if trainer.loggers else []
        self.view = TrainerView(
            trainer,
            lightning_module=self.module,
            model=self.module,
            strategy=self.strategy,
            precision_plugin=self.precision,
            scaler=getattr(self.precision, "scaler", None),
            optimizers=self.optimizers,
            lr_scheduler_configs=schedulers,
            callbacks=[],
            loggers=loggers,
            logger=loggers[0] if loggers else None,
            profiler=package.profilers.PassThroughProfiler(),
            is_global_zero=False,
            save_checkpoint=_ignore,
        )
        self.module.trainer = self.view
        parts = list(self.module.modules())
        self.has_own_train = any(type(part).train is not nn.Module.train for part in parts)
        for part in parts:
            if is_lightning(part, "LightningModule"):
                vars(part).update(log=_ignore, log_dict=_ignore, print=_ignore)

    def __del__(self) -> None:
        # The module and its view refer to each other, so the weights would wait for the garbage collector.
        vars(getattr(self, "view", self)).clear()

    def go_to(self, moment: Moment) -> None:
        vars(self.view).update(current_epoch=moment.current_epoch, global_step=moment.global_step)
        moment.random.restore()

    def go_to_present(self) -> None:
        """See the real trainer's counters again."""
        for counter in ("current_epoch", "global_step"):
            vars(self.view).pop(counter, None)

    def loss(self, step: Step, batch: Any) -> Tensor | None:
        self.output = self.strategy.training_step(*step_arguments(self.module, batch, step.batch_idx))
        return self.output.get("loss") if isinstance(self.output, Mapping) else self.output

    def take(self, step: Step, batch: Any) -> None:
        """Do what Lightning's training loop does with one batch."""
        self.go_to(step.moment)
        module = self.module
        module.on_train_batch_start(batch, step.batch_idx)
        if self.ranks.size > 1:
            self.strategy.post_backward = self._average_gradients if step.optimizes else _ignore
        if not module.automatic_optimization:
            self.loss(step, batch)
            return

        @torch.enable_grad()
        def closure() -> Tensor | None:
            loss = self.loss(step, batch)
            if step.starts_accumulation:
                module.on_before_zero_grad(self.optimizers[0])
                module.optimizer_zero_grad(step.moment.current_epoch, step.batch_idx, self.optimizers[0])
            if loss is not None:
                loss = self.strategy.backward(loss / step.accumulate, self.optimizers[0])
            self.output = {} if loss is None else {"loss": loss}
            return loss

        if step.optimizes:
            module.optimizer_step(step.moment.current_epoch, step.batch_idx, module.optimizers(), closure)
        else:
            closure()

    def take_training_state(self, trainer: Any, weights: Weights) -> None:
        """Take the model's weights, gradients, optimiser state and loss scale."""
        self.weights.load(weights.all())
        own = dict(zip(weights.parameters(), self.weights.parameters(), strict=True))
        for original, parameter in own.items():
            parameter.grad = None if original.grad is None else original.grad.clone()
        for source, optimizer in zip(trainer.optimizers, self.optimizers, strict=True):
            optimizer.state.clear()
            optimizer.state.update(
                {own[p]: copy.deepcopy(state) for p, state in source.state.items() if p in own}
            )
            for original_group, group in zip(source.param_groups, optimizer.param_groups, strict=True):
                group.update(copy.deepcopy(settings_of(original_group)))
        self.precision.load_state_dict(trainer.precision_plugin.state_dict())

    def _average_gradients(self, _loss: Tensor) -> None:
        trained = [p for p in self.weights.parameters() if p.requires_grad]
        sparse = [p.grad is not None and p.grad.is_sparse for p in trained]
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in trained]
        # A parameter that no rank used keeps no gradient, so that the optimiser skips it.
        used = torch.tensor([float(p.grad is not None) for p in trained], device=self.ranks.device)
        self.ranks.average_([*gradients, used])
        for parameter, gradient, share, was_sparse in zip(
            trained, gradients, used.tolist(), sparse, strict=True
        ):
            parameter.grad = None if not share else gradient.to_sparse(1) if was_sparse else gradient


def step_arguments(module: Any, batch: Any, batch_idx: int) -> tuple[Any, ...]:
    return (batch, batch_idx) if _takes_batch_idx(type(module).training_step) else (batch,)


@lru_cache(maxsize=8)
def _takes_batch_idx(training_step: Callable[..., Any]) -> bool:
    return len(inspect.signature(training_step).parameters) > 2


def settings_of(group: dict[str, Any]) -> dict[str, Any]:
    """An optimiser group without its parameters."""
    return {key: value for key, value in group.items() if key != "params"}


@contextmanager
def backstage(device: torch.device) -> Iterator[None]:
    """Run the user's code on twins without moving the user's random streams or printing again."""
    with isolated(device), redirect_stdout(io.StringIO()):
        yield


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass
