"""A plain PyTorch loop gets what the callback gets."""

from functools import partial

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn, optim
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torch.utils.tensorboard import SummaryWriter

from tests.cases import Regressor, adam, fit, loader, mlp, momentum, same_weights, table
from tests.oracles import assert_path, assert_same_curves, own_warnings, probe_offsets, refitted_df
from torchsure import SUREEarlyStopping, SURETracker, UnsupportedSetupError

X, Y = table(noise=1.0)


def squared_error(model, batch):
    return F.mse_loss(model(batch[0])[:, 0], batch[1])


def start(network=mlp, optimizer=adam):
    torch.manual_seed(0)
    model = network()
    return model, optimizer(model.parameters())


def train(sure, batches, epochs, after_step=lambda: None, after_epoch=lambda: None):
    losses = []
    for _ in range(epochs):
        for batch in batches:
            losses.append(sure.step(batch).item())
            after_step()
        stop = sure.end_epoch()
        after_epoch()
        if stop:
            break
    return losses


@pytest.mark.parametrize("noise_std", [1.0, None])
def test_the_callbacks_curves_and_choice(noise_std, vectorize):
    def network():
        return mlp(nn.ReLU(), width=64)

    arguments = {"noise_std": noise_std, "num_probes": 3, "patience": 2, "vectorize": vectorize}
    batches, stop, module = loader(X, Y, shuffle=False), SUREEarlyStopping(**arguments), Regressor(network)
    fit(module, batches, stop, epochs=60, accelerator="cpu")
    model, optimizer = start(network)
    sure = SURETracker(model, optimizer, batches, squared_error, **arguments)
    train(sure, batches, 60)
    sure.restore_best()
    assert_same_curves(sure.history, stop.history)
    assert sure.best_epoch == stop.best_epoch < sure.stopped_epoch == stop.stopped_epoch
    assert (sure.best_step, sure.best_score) == pytest.approx((stop.best_step, stop.best_score), rel=1e-4)
    assert sure.leverages.values == pytest.approx(stop.leverages.values, abs=1e-4)
    assert (sure.held_out is None) == (noise_std is not None)
    assert same_weights(model, module.network)
    assert sure.reads in sure.summary
    assert_path(sure, vectorize)


def test_a_small_network_is_stacked_by_default():
    sure = SURETracker(*start(), loader(), squared_error)
    train(sure, loader(), 2)
    assert_path(sure, stacked=True)


CLIPS = {"norm": nn.utils.clip_grad_norm_, "value": nn.utils.clip_grad_value_}
LOOPS = {
    "plain": {},
    "dropout and batch norm": {"network": lambda: mlp(nn.BatchNorm1d(16), nn.Dropout(0.2)), "stacks": None},
    "scheduler by step": {"by_step": partial(optim.lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=12)},
    "scheduler by epoch": {"by_epoch": partial(optim.lr_scheduler.StepLR, step_size=1, gamma=0.3)},
    "clipping by norm": {"clip": (0.3, "norm")},
    "clipping by value": {"clip": (0.05, "value")},
}


@pytest.mark.parametrize("name", LOOPS)
def test_df_is_that_of_refitting_in_a_loop_without_the_tracker(name, vectorize):
    loop = LOOPS[name]
    limit, algorithm = loop.get("clip", (None, "norm"))

    def parts():
        model, optimizer = start(loop.get("network", mlp), momentum)
        return (
            model,
            optimizer,
            *(loop[k](optimizer).step if k in loop else int for k in ("by_step", "by_epoch")),
        )

    def alone(targets):
        model, optimizer, after_step, after_epoch = parts()
        losses = []
        for _ in range(3):
            for batch in loader(X, targets):
                optimizer.zero_grad()
                loss = squared_error(model, batch)
                loss.backward()
                if limit:
                    CLIPS[algorithm](model.parameters(), limit)
                optimizer.step()
                after_step()
                losses.append(loss.item())
            after_epoch()
        return model, losses, model.eval()(X).detach().double()[:, 0]

    plain, plain_losses, fitted = alone(Y)
    model, optimizer, *schedulers = parts()
    batches, clipping = loader(X, Y), {"gradient_clip_val": limit, "gradient_clip_algorithm": algorithm}
    sure = SURETracker(
        model, optimizer, batches, squared_error, noise_std=1.0, num_probes=1, vectorize=vectorize, **clipping
    )
    assert train(sure, batches, 3, *schedulers) == plain_losses
    assert same_weights(model, plain)
    offsets = probe_offsets(sure)[:, 0].float()
    assert sure.history["df"][-1] == pytest.approx(
        refitted_df(offsets, fitted, alone(Y + offsets)[2]), rel=2e-3
    )
    assert sure.history["train_mse"][-1] == pytest.approx(float((fitted - Y).square().mean()), rel=1e-4)
    if loop.get("stacks", True):
        assert_path(sure, vectorize)


def test_a_summary_writer_gets_the_curves():
    with SummaryWriter("events") as writer:
        sure = SURETracker(*start(), loader(), squared_error, writer=writer)
        train(sure, loader(), 4)
    events = EventAccumulator("events").Reload()
    for name in ("df", "train_mse", "risk", "new_risk"):
        scalars = events.Scalars(f"sure/{name}")
        assert [scalar.step for scalar in scalars] == [0, 1, 2, 3]
        assert [scalar.value for scalar in scalars] == pytest.approx(sure.history[name], rel=1e-6)


def test_saving_and_resuming(vectorize):
    batches = loader(X, Y, shuffle=False)

    def parts():
        model, optimizer = start()
        # No later epoch can be the best, so the best weights must come from the file.
        arguments = {"num_probes": 2, "min_delta": 1e9, "vectorize": vectorize}
        return model, optimizer, SURETracker(model, optimizer, batches, squared_error, **arguments)

    straight, first, resumed = parts(), parts(), parts()
    train(straight[2], batches, 5)
    train(first[2], batches, 2)
    torch.save([part.state_dict() for part in first], "run.pt")
    for part, state in zip(resumed, torch.load("run.pt", weights_only=True), strict=True):
        part.load_state_dict(state)
    train(resumed[2], batches, 3)
    assert_same_curves(resumed[2].history, straight[2].history)
    for _, _, sure in (straight, resumed):
        sure.restore_best()
    assert resumed[2].best_epoch == 0
    assert same_weights(resumed[0], straight[0])


class Prior(nn.Module):
    """Each pixel is a weight, so each step closes a fixed share of the gap to the picture."""

    def __init__(self, picture):
        super().__init__()
        self.pixels = nn.Parameter(torch.zeros_like(picture))
        self.register_buffer("picture", picture.clone())


PICTURE = 0.3 + 0.5 * torch.randn(1, 10, 10, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("held", ["on the model", "in a global"])
def test_a_held_picture_with_a_dummy_loader(held):
    def loss_fn(model, _):
        return F.mse_loss(model.pixels, model.picture if held == "on the model" else PICTURE, reduction="sum")

    model, batches = Prior(PICTURE if held == "on the model" else torch.zeros(1, 10, 10)), DataLoader([0])
    sure = SURETracker(
        model, optim.SGD(model.parameters(), 0.1), batches, loss_fn, noise_std=0.5, num_probes=1
    )
    train(sure, batches, 3)
    left = 0.8 ** np.arange(1, 4)
    assert sure.history["df"] == pytest.approx(100 * (1 - left), rel=1e-3)
    assert sure.history["train_mse"] == pytest.approx(left**2 * PICTURE.square().mean().item(), rel=1e-3)


def test_stopping_within_an_epoch():
    batches, (model, optimizer) = DataLoader([(X, Y)] * 300, batch_size=None), start()
    sure = SURETracker(model, optimizer, batches, squared_error, noise_std=1.0, every_n_steps=5, patience=2)
    for batch in batches:
        sure.step(batch)
        if sure.should_stop:
            break
    sure.restore_best()
    assert sure.history["step"][-1] == sure.best_step + 10 < 300
    chosen = sure.history.at(step=sure.best_step)
    assert squared_error(model, (X, Y)).item() == pytest.approx(chosen["train_mse"], rel=1e-4)


def test_weights_edited_late_in_the_loop_withdraw_the_readings():
    model, optimizer = start()
    sure = SURETracker(model, optimizer, loader(), squared_error, noise_std=0.5)
    with own_warnings() as warned:
        train(sure, loader(), 2)
        model[0].weight.data.mul_(0.9)
        assert len(train(sure, loader(), 2)) == 6
        last = model[0].weight.detach().clone()
        sure.restore_best()
    assert len(warned) == 1, warned
    assert np.isnan(sure.history["df"][[2, 3]]).all()
    assert sure.best_epoch is None
    assert torch.equal(model[0].weight, last)


@pytest.mark.filterwarnings("ignore:Using a target size")
def test_a_loss_that_broadcasts_is_refused():
    def loss_fn(model, batch):
        return F.mse_loss(model(batch[0]), batch[1])

    with pytest.raises(UnsupportedSetupError, match="broadcast"):
        train(SURETracker(*start(), loader(), loss_fn), loader(), 1)


def test_an_unknown_way_to_clip_is_named():
    with pytest.raises(ValueError, match="gradient_clip_algorithm"):
        SURETracker(*start(), loader(), squared_error, gradient_clip_val=1.0, gradient_clip_algorithm="max")
