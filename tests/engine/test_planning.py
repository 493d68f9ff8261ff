"""The default twins weigh their cost, and large ones take faster forms only where those give the same numbers."""

import pytest
import torch
from torch import nn

from tests.cases import Regressor, fit, loader, mlp, table, with_step
from tests.oracles import assert_df_matches_refit, refused
from torchsure import SUREMonitor


def wide(frozen=False):
    return nn.Sequential(
        mlp(nn.Linear(1500, 1500), width=1500, outputs=8).requires_grad_(not frozen), nn.Linear(8, 1)
    )


@pytest.mark.parametrize(
    ("network", "rows", "arguments", "twins"),
    [
        (mlp, 48, {}, (4, 5)),
        (mlp, 48, {"folds": 0}, (8, 0)),
        (mlp, 48, {"noise_std": 0.5}, (8, 0)),
        (mlp, 20_000, {}, (1, 0)),
        (wide, 48, {}, (2, 0)),
        (lambda: wide(frozen=True), 48, {}, (4, 5)),
    ],
    ids=["small", "SURE alone", "noise given", "many rows", "costly", "frozen backbone"],
)
def test_default_twins(network, rows, arguments, twins):
    monitor = SUREMonitor(**arguments)
    fit(Regressor(network), loader(*table(rows=rows), batch_size=rows // 2), monitor, epochs=1)
    identity = monitor.state_dict()["run"]["identity"]
    assert (identity["num_probes"], identity["folds"]) == twins


def test_costly_twins_with_a_fused_optimiser_match_refitting(monkeypatch):
    monkeypatch.setattr("torchsure._engine.planning._COSTLY_MICROSECONDS", 0)
    assert_df_matches_refit(Regressor, vectorize=False, epochs=6)


class Viewing(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1).view(x.shape)


@pytest.mark.parametrize("middle", [nn.Identity, Viewing])
def test_convolutions_are_read_in_another_layout_only_where_that_works(middle):
    def network():
        layers = nn.Conv2d(1, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, 2, 3, padding=1), middle()
        return nn.Sequential(nn.Unflatten(1, (1, 2, 3)), *layers, nn.Flatten(), nn.Linear(12, 1))

    assert_df_matches_refit(lambda: Regressor(network), vectorize=False)


def test_batches_that_all_differ_in_size_stay_stacked():
    sizes = [*range(1, 9), 12]

    def batches(x, y):
        order = [rows.tolist() for rows in torch.arange(48).split(sizes)]
        return loader(x, y, batch_size=1, shuffle=False, batch_sampler=order)

    assert_df_matches_refit(Regressor, True, batches=batches, stacks=True)


def test_no_folds_where_a_held_out_rows_other_targets_would_train_its_twin():
    def step(self, x, first, second):
        return (self(x)[:, 0] - first).square().mean() + (self(x)[:, 1] - second).square().mean()

    def make():
        return with_step(step)(lambda: mlp(outputs=2))

    batches = loader(*table(), table(seed=1)[1])
    one, both = SUREMonitor(target=1), SUREMonitor(target=[1, 2], folds=3)
    refused("also trains on 2", make(), batches, target=1, folds=3)
    for monitor in (one, both):
        fit(make(), batches, monitor)
    assert one.held_out is None
    assert both.held_out.predictions.shape == (48, 2)
