"""The same readings and choice as the callbacks give, in a plain PyTorch loop."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchsure._data import trees
from torchsure._engine.learner import Clipping, Moment
from torchsure._engine.results import Results
from torchsure._engine.run import Run
from torchsure._isolation.signals import signals_deferred
from torchsure._plain_loop import PlainLoop
from torchsure._reports import Choices
from torchsure._settings import Settings, StopSettings, flag, non_negative
from torchsure._tensorboard import Board


class SURETracker(Choices):
    """Takes the steps of a plain training loop, and says when to stop.

    Args:
        model: The network.
        optimizer: Its optimiser. Step any scheduler yourself, as usual.
        loader: The whole training set: a ``DataLoader``, or a list of batches.
        loss_fn: ``(model, batch) -> loss``. Do here whatever is done to a batch, but for moving it to the device.
        gradient_clip_val: Clip the gradients to this.
        gradient_clip_algorithm: By their ``"norm"``, or each by its ``"value"``.
        writer: A TensorBoard ``SummaryWriter`` for the readings.
        **arguments: Any of :class:`SUREEarlyStopping`'s.

    >>> _ = torch.manual_seed(0)
    >>> x = torch.randn(200, 3)
    >>> loader = [(x, x[:, :1] + torch.randn(200, 1))]
    >>> model = nn.Linear(3, 1)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    >>> def loss_fn(model, batch):
    ...     return nn.functional.mse_loss(model(batch[0]), batch[1])
    >>> sure = SURETracker(model, optimizer, loader, loss_fn, num_probes=256, verbose=False)
    >>> for epoch in range(10):
    ...     for batch in loader:
    ...         loss = sure.step(batch)
    ...     if sure.end_epoch():
    ...         break
    >>> sure.restore_best()
    >>> round(sure.history["df"][-1])  # three slopes and an intercept
    4
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        loader: Any,
        loss_fn: Callable[[Any, Any], Any],
        patience: int | None = None,
        restore_best: bool = True,
        *,
        min_delta: float = 0.0,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: Literal["norm", "value"] = "norm",
        writer: Any = None,
        verbose: bool = True,
        **arguments: Any,
    ) -> None:
        expected = {"model": isinstance(model, nn.Module), "optimizer": isinstance(optimizer, Optimizer)}
        expected |= {"loader": hasattr(loader, "__iter__"), "loss_fn": callable(loss_fn)}
        if wrong := [name for name, fits in expected.items() if not fits]:
            raise ValueError(
                f"SURETracker got the wrong kind of {' and '.join(wrong)}. Pass a module, its optimiser, a loader "
                "and a function, in that order."
            )
        if isinstance(model, nn.parallel.DistributedDataParallel):
            raise ValueError(
                "model is distributed, and SURETracker serves one process. Use SUREEarlyStopping under Lightning."
            )
        if gradient_clip_algorithm not in ("norm", "value"):
            raise ValueError(
                f"gradient_clip_algorithm must be 'norm' or 'value', not {gradient_clip_algorithm!r}."
            )
        limit = non_negative("gradient_clip_val", gradient_clip_val or 0)
        clipping = Clipping(limit, gradient_clip_algorithm == "norm") if limit else None
        self.settings = Settings.from_arguments(**arguments)
        self._stop = StopSettings(patience, restore_best, min_delta)
        self.verbose = flag("verbose", verbose)
        self._loop, self._writer = PlainLoop(model, optimizer, loader, loss_fn, clipping), writer
        self._board: Board | None = None
        self._results = Results()
        self._run: Run | None = None
        self._moment = Moment(0, 0)

    @property
    def should_stop(self) -> bool:
        """Whether the latest reading says to stop. Look after each step to stop within a long epoch."""
        return self._run is not None and self._run.stop_reason is not None

    def step(self, batch: Any) -> Tensor | None:
        """zero_grad, loss, backward and step, for the model and its twins. Returns the model's loss."""
        run, moment = self._started(batch), self._moment
        # Ctrl-C waits for the end of the step, so that the model and its twins always stand at the same one.
        with signals_deferred():
            run.begin_step(moment, batch)
            loss = self._loop.step(batch, moment, True, nullcontext())
            self._moment = Moment(moment.epoch, moment.global_step + 1, moment.batch_idx + 1)
            run.end_step(moment.epoch, loss, optimizes=True)
        if run.is_due_after_step(self._moment.global_step):
            self._read(run)
        return loss

    def end_epoch(self) -> bool:
        """Take the epoch's reading if one is due. Returns whether training should stop."""
        if self._run is None and self._results.unread_epoch is not None:  # saved after the epoch's last step
            self._started().prepare(self._moment)
        if self._run is not None and self._run.is_due_after_epoch(self._moment.epoch, is_last=False):
            self._read(self._run)
        self._moment = Moment(self._moment.epoch + 1, self._moment.global_step)
        return self.should_stop

    def restore_best(self) -> None:
        """End the run: put the best weights back, and write the summary. More steps would go on from there."""
        if not self._moment.global_step:
            raise ValueError(
                "There is nothing to restore before the first step. Call step(batch) in the loop."
            )
        run = self._started()
        run.prepare(self._moment)
        count = self.history.num_readings
        run.conclude(self._moment)
        if self._writer is not None:
            if self.history.num_readings > count:
                self._publish(run)
            board = self._board or Board(self._writer, run.schedule.unit)
            board.conclude(self.history, self.summary)
        self._results, self._run = run.set_aside(self._moment), None
        if self.verbose:
            self._print_summary()

    def state_dict(self) -> dict[str, Any]:
        """Save it beside the model's and the optimiser's. It holds only tensors and plain values."""
        results = self._results if self._run is None else self._run.saved(self._moment)
        moment = [self._moment.epoch, self._moment.global_step, self._moment.batch_idx]
        return copy.deepcopy(results.state_dict() | {"moment": moment})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the model's and the optimiser's too, before the next step."""
        if "moment" not in state_dict:
            raise ValueError("This is not a SURETracker's state. Pass what its state_dict() returned.")
        self._results = Results.from_state_dict(
            {key: value for key, value in state_dict.items() if key != "moment"}
        )
        self._moment, self._run = Moment(*state_dict["moment"]), None

    def _latest(self) -> Results:
        return self._results if self._run is None else self._run.results

    def _started(self, batch: Any = None) -> Run:
        if self._run is None:
            if batch is not None:
                self._loop.prepare_batch = _placing_like(batch)
            self._loop.rounds_coarsely = torch.is_autocast_enabled(self._loop.ranks.device.type)
            self._run = Run(self._loop, self.settings, self._stop, self._results, self._moment)
        return self._run

    def _read(self, run: Run) -> None:
        run.read(self._moment)
        self._publish(run)
        run.stop_reason = run.reason_to_stop()
        run.results.stopped_epoch = None if run.stop_reason is None else self._moment.epoch

    def _publish(self, run: Run) -> None:
        if self._writer is not None:
            self._board = self._board or Board(self._writer, run.schedule.unit)
            self._board.add(run.latest, int(self.history[run.schedule.unit][-1]))


def _placing_like(stepped: Any) -> Callable[[Any], Any]:
    """Gives a loader's batch the devices and types that the loop gave to this one."""
    like = {
        path: (leaf.device, leaf.dtype)
        for path, leaf in trees.flatten(stepped).items()
        if isinstance(leaf, Tensor)
    }

    def place(batch: Any) -> Any:
        leaves = trees.flatten(batch)
        placed = {path: torch.as_tensor(leaves[path]).to(*like[path]) for path in like.keys() & leaves.keys()}
        return trees.rebuild(batch, leaves | placed)

    return place
