"""What differs away from a plain CPU, as far as a machine with no GPU can show it."""

import importlib
import sys

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

from tests.cases import Hook, Regressor, fit, loader, mlp, momentum, table, with_step
from tests.oracles import assert_path, assert_same_curves, own_warnings
from tests.stand_in_device import DEVICE, stand_in_device, trainer_options
from tests.test_tracker import squared_error
from torchsure import SUREEarlyStopping, SUREMonitor, SURETracker
from torchsure._engine import memory

X, Y = table(rows=32)


def batches():
    return loader(X, Y, shuffle=False)


def test_the_stand_in_is_as_strict_as_it_says():
    with stand_in_device() as device:
        x = X.to(DEVICE)
        assert (x + 1).device == DEVICE
        for fault in (x.double, x.numpy, lambda: x + X):
            with pytest.raises((TypeError, RuntimeError), match="stand-in"):
                fault()
        assert not torch.equal(x @ x.T, x @ x.T)
        assert device.waits == 1


def test_a_fit_its_checkpoint_and_its_resumption_give_the_cpus_figures(vectorize):
    def train(*callbacks, **options):
        stop = SUREEarlyStopping(num_probes=2, folds=2, vectorize=vectorize)
        module = Regressor(lambda: mlp(nn.BatchNorm1d(16)), momentum)
        fit(module, batches(), stop, *callbacks, epochs=3, **options)
        return stop

    expected, saver = train(accelerator="cpu"), ModelCheckpoint(".", "{epoch}", save_top_k=-1)
    with stand_in_device(), own_warnings() as warned:
        straight = train(saver, enable_checkpointing=True, **trainer_options())
        resumed = train(ckpt_path="epoch=1.ckpt", **trainer_options())
    assert not warned
    for stop in (straight, resumed):
        assert_same_curves(stop.history, expected.history, rel=1e-3)
        assert stop.held_out.predictions == pytest.approx(expected.held_out.predictions, abs=1e-4)
        assert_path(stop, vectorize)
    for path in ("epoch=1.ckpt", straight.best_model_path):
        stored = tree_leaves(torch.load(path, weights_only=True))
        assert torch.float64 not in {leaf.dtype for leaf in stored if torch.is_tensor(leaf)}


def test_a_picture_in_a_plain_loop(vectorize):
    def train(device):
        torch.manual_seed(0)
        model, data = (
            nn.Conv2d(2, 1, 3, padding=1).to(device),
            [(torch.randn(1, 2, 16, 16), torch.rand(1, 1, 16, 16))],
        )

        def loss_fn(model, batch):
            return F.mse_loss(model(batch[0]), batch[1])

        sure = SURETracker(
            model, momentum(model.parameters()), data, loss_fn, num_probes=2, vectorize=vectorize
        )
        for _ in range(2):
            sure.step([tensor.to(device) for tensor in data[0]])
            sure.end_epoch()
        sure.restore_best()
        return sure.history

    expected = train("cpu")
    with stand_in_device():
        assert_same_curves(train(DEVICE), expected, rel=1e-3)


def test_a_tensor_changed_through_data_is_put_back():
    def step(self, x, y):
        self.count.data.add_(1)
        return F.mse_loss(self(x), y)

    def make_count(self):
        self.count = torch.zeros(2, device=self.device)

    module = with_step(step, on_fit_start=make_count)()
    with stand_in_device():
        fit(module, loader(X, Y, batch_size=8), SUREMonitor(0.5, 1), epochs=1, **trainer_options())
    assert module.count.tolist() == [4, 4]


def test_a_small_edit_of_the_gradient_is_noticed():
    def edit(trainer, module):
        for weight in module.parameters() if trainer.current_epoch else ():
            weight.grad.mul_(1.05)

    with stand_in_device(), own_warnings() as warned:
        monitor = SUREMonitor(0.5, 1)
        fit(Regressor(), batches(), monitor, Hook(on_after_backward=edit), **trainer_options())
    assert len(warned) == 1
    assert np.isnan(monitor.history["df"][-1])


def test_the_host_waits_for_the_device_at_most_twice_a_step(vectorize):
    def waits_in(steps):
        monitor, rows = SUREMonitor(0.5, 1, vectorize=vectorize), loader(X, Y, batch_size=2)
        with stand_in_device() as device:
            fit(Regressor(optimizer=momentum), rows, monitor, max_steps=steps, **trainer_options())
        return device.waits

    # No audit falls between these two steps.
    assert waits_in(14) - waits_in(6) <= 2 * 8


def test_a_plain_loop_waits_once_more_to_compare_the_weights(vectorize):
    with stand_in_device() as device:
        model, rows = mlp().to(DEVICE), [[tensor.to(DEVICE) for tensor in batch] for batch in batches()]
        sure = SURETracker(
            model,
            momentum(model.parameters()),
            rows,
            squared_error,
            noise_std=0.5,
            num_probes=1,
            vectorize=vectorize,
        )
        waits = []
        for batch in rows * 7:
            sure.step(batch)
            waits.append(device.waits)
    assert waits[13] - waits[5] <= 3 * 8


@pytest.mark.parametrize(
    ("files", "free"),
    [
        ({"memory.max": "1000", "memory.stat": "anon 300\nfile 500"}, [700]),
        ({"memory/memory.limit_in_bytes": "1000", "memory/memory.stat": "total_rss 100"}, [900]),
        ({"memory.max": "max", "memory.stat": "anon 300"}, []),
    ],
)
def test_a_containers_memory_limit(files, free, tmp_path, monkeypatch):
    (tmp_path / "memory").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    assert [size for size in [memory._free_bytes(torch.device("cpu"))] if size <= 1000] == free


@pytest.mark.parametrize("name", ["torch._foreach_copy_", "torch._C._functorch.is_batchedtensor"])
def test_a_missing_private_name_costs_only_the_fast_path(name, monkeypatch):
    def train():
        monitor = SUREMonitor(0.5, 1, vectorize=True)
        fit(Regressor(lambda: mlp(nn.BatchNorm1d(16)), momentum), batches(), monitor, accelerator="cpu")
        return monitor

    expected = train()
    monkeypatch.delattr(name)
    assert_path(monitor := train(), stacked=False)
    assert_same_curves(monitor.history, expected.history, rel=1e-3)


def test_a_missing_dispatch_mode_costs_only_the_fast_path(monkeypatch):
    """The package is imported afresh, as it would be under such a torch."""
    monkeypatch.delattr("torch.utils._python_dispatch.TorchDispatchMode")
    ours = [name for name in sys.modules if name.partition(".")[0] == "torchsure"]
    for name in ours:
        monkeypatch.setitem(sys.modules, name, sys.modules[name])
        del sys.modules[name]
    monitor = importlib.import_module("torchsure").SUREMonitor(0.5, 1, vectorize=True)
    fit(Regressor(), batches(), monitor, accelerator="cpu")
    assert_path(monitor, stacked=False)
    assert np.isfinite(monitor.history["df"]).all()
