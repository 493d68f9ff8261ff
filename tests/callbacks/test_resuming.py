import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn, optim

from tests.cases import (
    ACCELERATOR,
    Hook,
    Regressor,
    assert_within_error,
    fit,
    loader,
    mlp,
    same_weights,
    table,
    trainer,
    with_step,
)
from tests.oracles import assert_df_matches_refit, sgd_smoother
from torchsure import SUREEarlyStopping, SUREMonitor, UnsupportedSetupError

X, Y = table(noise=1.0)


def by_step():
    """Lightning does not save random streams, so a resumed run repeats only if each step seeds its own."""
    return Hook(on_train_batch_start=lambda trainer, module: torch.manual_seed(trainer.global_step))


def batches():
    return loader(X, Y, shuffle=False)


def one_cycle(parameters):
    optimizer = optim.AdamW(parameters)
    return [optimizer], [{"scheduler": optim.lr_scheduler.OneCycleLR(optimizer, 0.2, 90), "interval": "step"}]


def every_epoch():
    return ModelCheckpoint(".", "{epoch}", save_top_k=-1)


def clamp(self):
    self.network[0].weight.data.clamp_(-0.6, 0.6)


def branches(self, x, y):
    loss = nn.functional.mse_loss(self(x), y)
    return loss if loss > 0.1 else 2 * loss


MODULES = {
    "constraint": lambda: with_step(None, on_train_epoch_end=clamp)(lambda: mlp(nn.ReLU(), width=64)),
    "left the stack": lambda: with_step(branches)(lambda: mlp(nn.ReLU(), width=64)),
    "adam": lambda: Regressor(lambda: mlp(nn.BatchNorm1d(64), nn.Dropout(0.1), width=64), one_cycle),
    "l-bfgs": lambda: Regressor(optimizer=lambda parameters: optim.LBFGS(parameters, lr=0.2, max_iter=2)),
    "lazy": lambda: Regressor(lambda: nn.Sequential(nn.LazyLinear(32), nn.ReLU(), nn.Linear(32, 1))),
}


@pytest.mark.parametrize("name", MODULES)
def test_a_resumed_run_equals_a_straight_one(name, vectorize):
    straight, resumed = (SUREEarlyStopping(patience=5, num_probes=3, vectorize=vectorize) for _ in range(2))
    first, second = MODULES[name](), MODULES[name]()
    options = {"epochs": 30, "enable_checkpointing": True}
    fit(first, batches(), straight, by_step(), every_epoch(), **options)
    # After the best epoch, so that the best weights and the patience used must come from the file.
    path = f"epoch={straight.best_epoch + 2}.ckpt"
    assert "SUREEarlyStopping" in torch.load(path, weights_only=True)["callbacks"]
    fit(second, batches(), resumed, by_step(), ckpt_path=path, **options)
    assert resumed.history == straight.history
    assert resumed.stopped_epoch == straight.stopped_epoch is not None
    assert np.array_equal(resumed.leverages.values, straight.leverages.values)
    assert same_weights(first, second)


def test_a_checkpoint_saved_after_the_fit(vectorize):
    straight, resumed = SUREMonitor(vectorize=vectorize), SUREMonitor(vectorize=vectorize)
    fit(Regressor(), batches(), straight, epochs=10)
    fit(Regressor(), batches(), SUREMonitor(vectorize=vectorize), epochs=5).save_checkpoint("half.ckpt")
    fit(Regressor(), batches(), resumed, epochs=10, ckpt_path="half.ckpt")
    assert resumed.history == straight.history


@pytest.mark.parametrize("step", [4, 6])
def test_a_checkpoint_in_the_middle_of_an_epoch(step, vectorize):
    def interrupted(module, data, *callbacks, **options):
        """Two fits joined by a checkpoint, however Lightning then replays the epoch."""
        saver = ModelCheckpoint(
            ".", "{step}", every_n_train_steps=2, save_top_k=-1, enable_version_counter=False
        )
        fit(module, data, *callbacks, saver, enable_checkpointing=True, **options)
        fit(module, data, *callbacks, ckpt_path=f"step={step}.ckpt", **options)

    assert_df_matches_refit(Regressor, vectorize, train=interrupted, epochs=4)


def test_a_checkpoint_names_no_torchsure_class():
    fit(Regressor(), batches(), SUREEarlyStopping(noise_std=np.float32(0.5))).save_checkpoint("run.ckpt")
    with zipfile.ZipFile("run.ckpt") as archive:
        pickled = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    assert b"torchsure" not in pickled
    assert b"numpy" not in pickled


def test_checkpoints_that_cannot_be_continued():
    fit(Regressor(), batches()).save_checkpoint("plain.ckpt")
    fit(Regressor(), batches(), SUREMonitor()).save_checkpoint("twins.ckpt")
    future = torch.load("twins.ckpt")
    future["callbacks"]["SUREMonitor"]["version"] = 3
    torch.save(future, "future.ckpt")
    for match, path, monitor, data in [
        ("twins were not saved", "plain.ckpt", SUREMonitor(), batches()),
        ("another num_probes and seed", "twins.ckpt", SUREMonitor(None, 2, 1), batches()),
        ("another training set", "twins.ckpt", SUREMonitor(), loader(X, Y + 1)),
        ("has version 3", "future.ckpt", SUREMonitor(), batches()),
    ]:
        with pytest.raises(UnsupportedSetupError, match=match):
            fit(Regressor(), data, monitor, epochs=4, ckpt_path=path)


@pytest.mark.parametrize("new_trainer", [True, False])
def test_a_second_fit_goes_on_counting(new_trainer, vectorize):
    def twice(module, data, *callbacks, **options):
        fitter = fit(module, data, *callbacks, **options)
        fitter.fit_loop.max_epochs += 2
        (trainer(*callbacks, **options) if new_trainer else fitter).fit(module, data)

    monitor = assert_df_matches_refit(Regressor, vectorize, train=twice)
    assert monitor.history["epoch"].tolist() == list(range(3 if new_trainer else 5))


def test_a_new_callback_on_a_trained_module_goes_on_counting():
    kept, new = SUREMonitor(), SUREMonitor()
    for first, second in ((kept, kept), (SUREMonitor(), new)):
        module = Regressor()
        fit(module, batches(), first)
        fit(module, batches(), second)
    assert new.history == kept.history
    with pytest.raises(UnsupportedSetupError, match="another num_probes"):
        fit(module, batches(), SUREMonitor(num_probes=2))


def test_a_second_fit_goes_on_from_the_restored_epoch(vectorize):
    x, y = table(rows=100, columns=60, noise=3.0)
    module = Regressor(lambda: nn.Linear(60, 1, bias=False), lambda parameters: optim.SGD(parameters, lr=0.1))
    stop = SUREEarlyStopping(patience=15, num_probes=32, noise_std=3.0, vectorize=vectorize)
    fit(module, loader(x, y, batch_size=100), stop, epochs=100)
    steps = stop.best_epoch + 1
    fit(module, loader(x, y, batch_size=100), stop, epochs=1)
    assert_within_error(stop.history, np.trace(sgd_smoother(x, [np.arange(100)] * (steps + 1), 0.1)))


def test_a_callback_can_be_used_again_for_another_model_or_other_rows():
    stop, module = SUREEarlyStopping(), Regressor()
    fit(module, batches(), stop)
    first = stop.history
    stop, module = pickle.loads(pickle.dumps(stop)), Regressor()
    fit(module, batches(), stop)
    assert stop.history == first
    fresh, twin = SUREEarlyStopping(), Regressor()
    twin.load_state_dict(module.state_dict())
    fit(module, loader(*table(seed=1), shuffle=False), stop)
    fit(twin, loader(*table(seed=1), shuffle=False), fresh)
    assert stop.history == fresh.history


def test_weights_changed_between_fits():
    monitor, module = SUREMonitor(), Regressor()
    fit(module, batches(), monitor)
    module.network[0].bias.data += 1
    with pytest.raises(UnsupportedSetupError, match="weights have changed since"):
        fit(module, batches(), monitor)


@pytest.mark.skipif(ACCELERATOR != "cpu", reason="the stored run is a CPU run")
def test_a_stored_version_1_checkpoint_resumes():
    straight, resumed = SUREEarlyStopping(num_probes=2), SUREEarlyStopping(num_probes=2)
    stored = Path(__file__).with_name("version_1.ckpt")
    rows = torch.load(stored, weights_only=True)["rows"]
    fit(Regressor(), loader(*rows, shuffle=False), straight, epochs=6)
    fit(Regressor(), loader(*rows, shuffle=False), resumed, epochs=6, ckpt_path=stored)
    assert resumed.history["df"] == pytest.approx(straight.history["df"], rel=1e-3)


def test_a_checkpoint_written_after_an_error_resumes(vectorize):
    def step(self, x, y):
        assert self.global_step < 6 or not self.trainer.is_global_zero
        return nn.functional.mse_loss(self(x), y)

    straight, resumed = SUREMonitor(vectorize=vectorize), SUREMonitor(vectorize=vectorize)
    fitter = trainer(SUREMonitor(vectorize=vectorize), epochs=4)
    with pytest.raises(AssertionError):
        fitter.fit(with_step(step)(), batches())
    fitter.save_checkpoint("rescued.ckpt")
    fit(Regressor(), batches(), resumed, epochs=4, ckpt_path="rescued.ckpt")
    fit(Regressor(), batches(), straight, epochs=4)
    assert resumed.history["df"][:2].tolist() == straight.history["df"][:2].tolist()
    assert straight.history["df"][1] < resumed.history["df"][2]


def test_going_back_past_a_change_of_the_perturbation(vectorize):
    x, y = table(rows=100, columns=60, noise=3.0)
    module = Regressor(lambda: nn.Linear(60, 1, bias=False), lambda parameters: optim.SGD(parameters, lr=0.1))
    stop = SUREEarlyStopping(patience=100, min_delta=1e9, num_probes=32, noise_std=3.0, vectorize=vectorize)
    lower = Hook(
        on_train_epoch_end=lambda trainer, module: setattr(
            stop._fit.run.experiment.probes.risk, "step_scale", 0.1
        )
    )
    fit(module, loader(x, y, batch_size=100), stop, lower, epochs=4)
    fit(module, loader(x, y, batch_size=100), stop, epochs=1)
    assert_within_error(stop.history, np.trace(sgd_smoother(x, [np.arange(100)] * 2, 0.1)))
