"""Frozen weights and held data are shared between the twins and stored once."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from tests.cases import Regressor, fit, loader, mlp, momentum, same_weights, with_step
from tests.oracles import assert_df_matches_refit, assert_same_curves
from torchsure import SUREEarlyStopping, SUREMonitor

LARGE = 4_000_000  # bytes


def with_backbone():
    backbone = nn.Sequential(nn.Linear(6, 1000), nn.Tanh(), nn.Linear(1000, 1000), nn.Linear(1000, 6))
    return Regressor(lambda: nn.Sequential(backbone.requires_grad_(False), mlp()))


def with_buffer():
    module = Regressor()
    module.register_buffer("lookup", torch.rand(LARGE // 4))
    return module


@pytest.mark.parametrize("make", [with_backbone, with_buffer])
def test_a_checkpoint_holds_what_never_changes_once(make, vectorize):
    fit(make(), loader(batch_size=48), SUREEarlyStopping(vectorize=vectorize)).save_checkpoint("run.ckpt")
    assert LARGE < Path("run.ckpt").stat().st_size < 1.25 * LARGE


def test_an_array_held_on_the_module_is_not_copied(vectorize):
    module = Regressor()
    module.frame = np.zeros(10 * LARGE // 8)
    fit(Regressor(), loader(batch_size=48), SUREMonitor(vectorize=vectorize), epochs=1)  # for lazy imports
    tracemalloc.start()
    try:
        fit(module, loader(batch_size=48), SUREMonitor(num_probes=2, vectorize=vectorize), epochs=1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < module.frame.nbytes / 2


def thawing():
    def thaw(self):
        self.network[0].requires_grad_(self.current_epoch >= 2)

    module = with_step(None, on_train_epoch_start=thaw)(optimizer=momentum)
    module.network[0].requires_grad_(False)
    return module


def test_a_layer_that_is_unfrozen_later(vectorize):
    assert_df_matches_refit(thawing, vectorize, stacks=True, epochs=4)


def test_a_best_epoch_from_before_the_unfreezing_is_restored_whole(vectorize):
    stop, watched = SUREEarlyStopping(min_delta=1e9, vectorize=vectorize), thawing()
    fit(watched, loader(), stop, epochs=4)
    plain = thawing()
    fit(plain, loader(), epochs=1)
    assert stop.best_epoch == 0
    assert same_weights(watched, plain)


@pytest.mark.parametrize("saved_after", [1, 3])
def test_resuming_on_either_side_of_the_unfreezing(saved_after, vectorize):
    straight, first, resumed = (SUREMonitor(0.5, 2, vectorize=vectorize) for _ in range(3))
    fit(thawing(), loader(shuffle=False), straight, epochs=4)
    fit(thawing(), loader(shuffle=False), first, epochs=saved_after).save_checkpoint("part.ckpt")
    fit(thawing(), loader(shuffle=False), resumed, epochs=4, ckpt_path="part.ckpt")
    assert_same_curves(resumed.history, straight.history)
