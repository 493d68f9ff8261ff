"""A run that is cut off at any moment goes on counting, and df never restarts on trained weights."""

import signal
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.nn import functional as F

from tests.cases import (
    Hook,
    Regressor,
    are_perturbed,
    fit,
    loader,
    mlp,
    same_weights,
    table,
    trainer,
    with_step,
)
from tests.linear import X, Y, line, smoother, whole, zero_layer
from tests.oracles import own_warnings, probe_offsets
from torchsure import SUREEarlyStopping, SUREMonitor, UnsupportedSetupError
from torchsure._engine.provenance import LEDGER

LR = 0.02  # slow enough for every step to add visibly to df
needs_timers = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs POSIX signals")


def watcher(vectorize=None):
    return SUREMonitor(0.5, 1, vectorize=vectorize, verbose=False)


@pytest.fixture(scope="module")
def offsets():
    monitor, noted = watcher(), []
    fit(line(), whole(), monitor, Hook(on_train_epoch_end=lambda *_: noted.append(probe_offsets(monitor))))
    return noted[-1].double().numpy()[:, 0]


def assert_counts_every_step(monitor, module, offsets, at_least):
    """Lightning may repeat or skip the step that was cut, so the weights must say how many they took."""
    fitted, y = module(X).detach().double().numpy(), Y.double().numpy()
    exact = [smoother(steps=steps, lr=LR) for steps in range(at_least, at_least + 4)]
    (taken,) = [matrix for matrix in exact if np.allclose(matrix @ y, fitted, atol=1e-4)]
    assert monitor.history["df"][-1] == pytest.approx(
        offsets @ taken @ offsets / np.mean(offsets**2), rel=2e-3
    )


def assert_resumes(path, epochs, offsets, vectorize):
    monitor, module = watcher(vectorize), line(lr=LR)
    with own_warnings() as warned:
        fit(module, whole(), monitor, ckpt_path=path, epochs=epochs)
    assert not warned
    assert_counts_every_step(monitor, module, offsets, epochs - 2)


@contextmanager
def on_alarm(handler):
    previous = signal.signal(signal.SIGALRM, lambda *_: handler())
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


@needs_timers
def test_checkpoints_saved_from_a_signal_at_any_moment(offsets, vectorize):
    """As under SLURM, the handler runs between any two bytecodes, and training goes on after it."""
    delays, saved = iter(np.random.default_rng(0).uniform(2e-4, 4e-3, 8)), []

    def arm(*_):
        signal.setitimer(signal.ITIMER_REAL, next(delays, 0))

    def save():
        path = f"{len(saved)}.ckpt"
        fitter.save_checkpoint(path)
        saved.append((path, fitter.current_epoch))
        arm()

    monitor, module = watcher(vectorize), line(lr=LR)
    start = Hook(
        on_train_epoch_start=lambda trainer, _: trainer.current_epoch == 2 and arm(),
        on_train_end=lambda *_: signal.setitimer(signal.ITIMER_REAL, 0),
    )
    fitter = trainer(start, monitor, epochs=20)
    with on_alarm(save):
        fitter.fit(module, whole())
    assert_counts_every_step(monitor, module, offsets, 20)
    assert len(saved) >= 2
    for path, epoch in saved:
        assert_resumes(path, epoch + 3, offsets, vectorize)


@needs_timers
@pytest.mark.parametrize("moment", ["the model's step", "a twin's step", "a reading"])
def test_a_checkpoint_saved_from_a_signal_within(moment, offsets):
    def step(self, x, y):
        if self.current_epoch == 3 and moment == (
            "a twin's step" if are_perturbed(y, Y) else "the model's step"
        ):
            signal.raise_signal(signal.SIGALRM)
        return F.mse_loss(self(x), y)

    def forward(self, x):
        if self.current_epoch == 3 and moment == "a reading" and not self.training:
            signal.raise_signal(signal.SIGALRM)
        return self.network(x)[:, 0]

    fitter = trainer(watcher(False), epochs=5)
    with on_alarm(lambda: fitter.save_checkpoint("signal.ckpt")):
        fitter.fit(line(step, lr=LR, forward=forward), whole())
    assert_resumes("signal.ckpt", 6, offsets, False)


def test_a_logger_that_is_closed_in_the_middle_of_the_run():
    monitor, logger = SUREMonitor(0.5, 2), TensorBoardLogger(".")
    close = Hook(
        on_train_batch_end=lambda trainer, _: trainer.global_step == 5 and logger.finalize("finished")
    )
    fit(Regressor(), loader(), monitor, close, logger=logger, epochs=4)
    scalars = EventAccumulator(logger.log_dir).Reload().Scalars("sure/df")
    assert [scalar.value for scalar in scalars] == pytest.approx(monitor.history["df"], rel=1e-6)


@pytest.fixture
def interrupted():
    """Runs a fit that Ctrl-C ends. Lightning then ignores Ctrl-C, so the handler is put back."""

    def run(fitter, module, batches):
        with pytest.raises((SystemExit, KeyboardInterrupt)):
            fitter.fit(module, batches)

    previous = signal.getsignal(signal.SIGINT)
    yield run
    signal.signal(signal.SIGINT, previous)


def ctrl_c(hook):
    def press(trainer, module):
        if trainer.current_epoch == 5:
            raise KeyboardInterrupt

    return Hook(**{hook: press})


@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_after_backward", "on_train_batch_end"])
def test_a_checkpoint_saved_after_ctrl_c(hook, interrupted, offsets, vectorize):
    fitter = trainer(ctrl_c(hook), watcher(vectorize), epochs=8)
    interrupted(fitter, line(lr=LR), whole())
    fitter.save_checkpoint("rescued.ckpt")
    assert_resumes("rescued.ckpt", 8, offsets, vectorize)


@pytest.mark.parametrize("same_callback", [True, False])
def test_fitting_again_after_ctrl_c(same_callback, interrupted, offsets, vectorize):
    monitor, module = watcher(vectorize), line(lr=LR)
    interrupted(trainer(ctrl_c("on_train_batch_end"), monitor, epochs=8), module, whole())
    monitor = monitor if same_callback else watcher(vectorize)
    fit(module, whole(), monitor, epochs=2)
    assert_counts_every_step(monitor, module, offsets, 8)


@pytest.mark.parametrize("moment", ["a twin's step", "a reading"])
def test_ctrl_c_never_leaves_a_twins_weights_in_the_model(moment, interrupted):
    x, y = table()

    def step(self, inputs, targets):
        if moment == "a twin's step" and self.current_epoch == 1 and are_perturbed(targets, y):
            raise KeyboardInterrupt
        return F.mse_loss(self(inputs), targets)

    def forward(self, inputs):
        if moment == "a reading" and self.current_epoch == 1 and not self.training:
            raise KeyboardInterrupt
        return self.network(inputs)[:, 0]

    def network():
        return mlp(nn.Dropout(0.3))

    module = with_step(step, forward=forward)(network)
    parameters, fitter = list(module.parameters()), trainer(SUREEarlyStopping(vectorize=False), epochs=3)
    interrupted(fitter, module, loader(x, y))
    plain = Regressor(network)
    fit(plain, loader(x, y), epochs=3, max_steps=fitter.global_step)
    assert same_weights(module, plain)
    assert all(now is before for now, before in zip(module.parameters(), parameters, strict=True))
    assert all(part.training for part in module.modules())


@pytest.mark.parametrize("in_a_new_process", [False, True])
def test_load_from_checkpoint_and_fit_goes_on_counting(in_a_new_process, offsets):
    fit(line(lr=LR), whole(), watcher(), epochs=5).save_checkpoint("trained.ckpt")
    if in_a_new_process:
        LEDGER.trails.clear()  # all that a process remembers of other modules' runs
    module, monitor = loaded_line("trained.ckpt"), watcher()
    fit(module, whole(), monitor, epochs=2)
    assert_counts_every_step(monitor, module, offsets, 7)


def test_trained_weights_whose_checkpoint_cannot_be_found_are_refused(offsets):
    fit(line(lr=LR), whole(), watcher(), epochs=5).save_checkpoint("far/away/trained.ckpt")
    with pytest.raises(UnsupportedSetupError, match="ckpt_path"):
        fit(loaded_line("far/away/trained.ckpt"), whole(), watcher())
    assert_resumes("far/away/trained.ckpt", 7, offsets, None)


def loaded_line(path):
    return Regressor.load_from_checkpoint(
        path, "cpu", network=zero_layer, optimizer=lambda parameters: torch.optim.SGD(parameters, LR)
    )


def test_weights_with_their_signs_changed_are_other_weights():
    module = Regressor(lambda: nn.Linear(2, 1, bias=False), lambda parameters: torch.optim.SGD(parameters, 0))
    module.network.weight.data = torch.tensor([[1.0, -2.0]])
    monitor = SUREMonitor(0.5, 2)
    fit(module, loader(*table(columns=2)), monitor)
    module.network.weight.data.neg_()
    with pytest.raises(UnsupportedSetupError, match="weights have changed"):
        fit(module, loader(*table(columns=2)), monitor)
