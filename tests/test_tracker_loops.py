"""What else users do in a plain loop, and around it."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.cases import loader, momentum, same_weights
from tests.oracles import assert_same_curves, own_warnings, probe_offsets, refitted_df
from tests.test_tracker import X, Y, squared_error, start, train
from torchsure import SURETracker, UnsupportedSetupError

BATCHES = list(loader(X, Y, shuffle=False))


def tracked(batches=BATCHES, loss_fn=squared_error, **arguments):
    model, optimizer = start(optimizer=momentum)
    arguments = {"noise_std": 1.0, "num_probes": 1} | arguments
    return model, optimizer, SURETracker(model, optimizer, batches, loss_fn, **arguments)


def clamp(model):
    model[0].weight.data.clamp_(-0.2, 0.2)


def test_clamping_between_steps_is_refused_and_the_remedy_gives_the_refits_df():
    model, _, sure = tracked()
    with pytest.raises(UnsupportedSetupError, match="register_step_post_hook"):
        train(sure, BATCHES, 1, after_step=lambda: clamp(model))

    def clamped(targets):
        batches = loader(X, targets, shuffle=False)
        model, optimizer, sure = tracked(batches)
        optimizer.register_step_post_hook(lambda *_: clamp(model))
        train(sure, batches, 2)
        return sure, model(X).detach().double()[:, 0]

    sure, fitted = clamped(Y)
    offsets = probe_offsets(sure)[:, 0].float()
    assert sure.history["df"][-1] == pytest.approx(
        refitted_df(offsets, fitted, clamped(Y + offsets)[1]), rel=2e-3
    )


@pytest.mark.parametrize("around", ["the step", "the loss"])
def test_autocast(around):
    def loss_fn(model, batch):
        with torch.autocast("cpu"):
            return squared_error(model, batch)

    exact, (plain, optimizer) = tracked()[2], start(optimizer=momentum)
    train(exact, BATCHES, 3)
    model, _, sure = tracked(loss_fn=loss_fn if around == "the loss" else squared_error)
    with own_warnings() as warned:
        for batch in BATCHES * 3:
            with torch.autocast("cpu", enabled=around == "the step"):
                sure.step(batch)
            if batch is BATCHES[-1]:
                sure.end_epoch()
            optimizer.zero_grad()
            loss_fn(plain, batch).backward()
            optimizer.step()
    assert not warned
    assert same_weights(model, plain)
    assert sure.history["df"] == pytest.approx(exact.history["df"], rel=0.05)


@pytest.mark.parametrize(
    "transform", [lambda x, y: (2 * x, y), lambda x, y: (x, 2 * y)], ids=["inputs", "targets"]
)
def test_a_batch_that_is_transformed_in_the_loop_belongs_in_loss_fn(transform):
    transformed = [transform(*batch) for batch in BATCHES]
    with pytest.raises(UnsupportedSetupError, match="loss_fn"):
        train(tracked()[2], transformed, 1)
    model, _, sure = tracked(loss_fn=lambda model, batch: squared_error(model, transform(*batch)))
    train(sure, BATCHES, 2)
    expected, _, other = tracked(transformed)
    train(other, transformed, 2)
    assert same_weights(model, expected)
    gain = transform(1, 1)[1]  # errors are reported in the batch's units
    assert gain**2 * sure.history["train_mse"] == pytest.approx(other.history["train_mse"], rel=1e-4)


def test_a_loader_of_numpy_arrays_that_the_loop_converts():
    plain, converted = (
        tracked()[2],
        tracked([[part.double().numpy() for part in batch] for batch in BATCHES])[2],
    )
    for sure in (plain, converted):
        train(sure, BATCHES, 2)
    assert_same_curves(converted.history, plain.history)


def resumed_from(parts, **arguments):
    torch.save([part.state_dict() for part in parts], "run.pt")
    resumed = tracked(**arguments)
    for part, state in zip(resumed, torch.load("run.pt", weights_only=True), strict=True):
        part.load_state_dict(state)
    return resumed


@pytest.mark.parametrize("steps", [2, 3])
def test_resuming_within_an_epoch(steps, vectorize):
    straight, first = tracked(vectorize=vectorize), tracked(vectorize=vectorize)
    train(straight[2], BATCHES, 3)
    train(first[2], BATCHES, 1)
    for batch in BATCHES[:steps]:
        first[2].step(batch)
    sure = resumed_from(first, vectorize=vectorize)[2]
    train(sure, BATCHES[steps:], 1)
    train(sure, BATCHES, 1)
    assert_same_curves(sure.history, straight[2].history)


@pytest.mark.parametrize("epochs", [0, 2])
def test_a_withdrawn_run_resumes_as_a_plain_one(epochs):
    first = model, _, sure = tracked()
    with own_warnings() as warned:
        train(sure, BATCHES, 1)
        clamp(model)
        train(sure, BATCHES, 1)
        resumed = resumed_from(first)
        for _, _, sure in (first, resumed):
            train(sure, BATCHES, epochs)
            sure.restore_best()
    assert len(warned) == 1
    assert same_weights(resumed[0], model)
    assert resumed[2].history == first[2].history
    assert "withdrawn" in resumed[2].summary


def test_a_new_tracker_on_a_trained_model_never_starts_from_zero():
    model, optimizer, sure = tracked()
    train(sure, BATCHES, 3)
    with pytest.raises(UnsupportedSetupError, match="load_state_dict"):
        SURETracker(model, optimizer, BATCHES, squared_error, noise_std=1.0).step(BATCHES[0])
    sure.restore_best()
    later = SURETracker(
        model, torch.optim.SGD(model.parameters(), 0.0), BATCHES, squared_error, noise_std=1.0
    )
    train(later, BATCHES, 1)
    assert later.history["df"][0] == pytest.approx(sure.history.at(sure.best_epoch)["df"], rel=1e-4)


def test_the_summary_of_a_run_that_is_read_by_step():
    sure = tracked(every_n_steps=2, patience=2, min_delta=1e9)[2]
    train(sure, BATCHES, 9)
    sure.restore_best()
    assert sure.summary.startswith(
        "Stopped after step 6 because the estimated risk has not improved for 2 readings."
    )
    assert "Kept the weights of the best step, 2." in sure.summary
    assert f"spent {sure.history.at(step=2)['df']:.1f} " in sure.summary


def test_a_step_that_changes_to_another_kind_of_loss():
    def loss_fn(model, batch):
        if sure.history.num_readings:
            return nn.functional.poisson_nll_loss(model(batch[0])[:, 0], batch[1])
        return squared_error(model, batch)

    sure = tracked(loss_fn=loss_fn)[2]
    with own_warnings() as warned:
        train(sure, BATCHES, 3)
    assert len(warned) == 1
    assert "a fit of its own" in warned[0]
    assert np.isnan(sure.history["df"][-1])


def test_wrong_arguments_and_calls_are_named():
    model, optimizer, sure = tracked()
    with pytest.raises(ValueError, match="loader and loss_fn"):
        SURETracker(model, optimizer, squared_error, BATCHES)
    with pytest.raises(ValueError, match="Lightning"):
        SURETracker(nn.Module.__new__(nn.parallel.DistributedDataParallel), optimizer, BATCHES, squared_error)
    with pytest.raises(ValueError, match=r"step\(batch\)"):
        sure.restore_best()
    with pytest.raises(ValueError, match="state_dict"):
        sure.load_state_dict(model.state_dict())


def test_a_loss_that_is_computed_in_two_places():
    batches = list(loader(X, Y, batch_size=20, shuffle=False))

    def loss_fn(model, batch):
        if len(batch[1]) < 20 and sure.history.num_readings:
            return (model(batch[0])[:, 0] - batch[1]).square().mean()
        return squared_error(model, batch)

    sure = tracked(batches, loss_fn, vectorize=False)[2]
    with own_warnings() as warned:
        train(sure, batches, 2)
    assert len(warned) == 1
    assert "in one place" in warned[0]
