"""Steps that cannot be read are refused by their cause, and the remedy works."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from tests.cases import collated, fit, loader, mlp, table, with_step
from tests.linear import X, Y, assert_reads_the_line, line, whole
from tests.oracles import own_warnings, refused
from torchsure import SUREMonitor

LABELS = (Y > 0).float()
NUMPY = np.random.default_rng(0)


def scripted(prediction: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return (prediction - target).square().mean()


def in_script(self, x, y):
    return torch.jit.script(scripted)(self(x), y)


# Each remedy is the plain step of ``line``.
UNREADABLE = {
    "a loss with no gradient": (
        "no loss",
        lambda self, x, y: y.square().mean().requires_grad_(),
    ),
    "targets through numpy": ("leaves torch", lambda self, x, y: F.mse_loss(self(x), y.new(y.tolist()))),
    "a scripted loss": ("TorchScript", in_script),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("name", UNREADABLE)
def test_a_step_with_no_comparison(name):
    match, step = UNREADABLE[name]
    refused(match, line(step), whole(), steps=1)
    assert_reads_the_line(line(), whole())


def test_inputs_that_the_loss_contradicts():
    def make():
        return with_step(lambda self, x, y: F.mse_loss(self(x / 3), y))()

    refused("Leave inputs= out", make(), inputs=0, steps=1)
    assert_shows_loss(make(), loader(), lambda module: F.mse_loss(module(table()[0] / 3), table()[1]))


def test_a_predict_fn_of_the_wrong_size():
    refused("differ in size", line(), whole(), steps=1, predict_fn=lambda module, batch: module(batch[0])[:5])
    assert_reads_the_line(line(), whole(), predict_fn=lambda module, batch: module(batch[0]))


def jittered(x):
    return x + x.new_tensor(NUMPY.normal(0, 0.001, x.shape))


def test_numpy_jitter_where_the_module_is_not_the_prediction():
    def make():
        return with_step(lambda self, x, y: F.mse_loss(self(jittered(x)) + 2, y))()

    refused("random numbers.*predict_fn", make(), steps=1)
    assert_shows_loss(
        make(),
        loader(),
        lambda module: F.mse_loss(module(table()[0]) + 2, table()[1]),
        predict_fn=lambda module, batch: module(batch[0]) + 2,
    )


def classifier(inputs=lambda self, x: x, loss=F.binary_cross_entropy_with_logits):
    return with_step(lambda self, x, y: loss(self(inputs(self, x)), y))(lambda: mlp(inputs=60))


def cross_entropy(module):
    return F.binary_cross_entropy_with_logits(module(X), LABELS)


def assert_shows_loss(module, batches, loss, **arguments):
    monitor = SUREMonitor(num_probes=1, **arguments)
    fit(module, batches, monitor)
    assert monitor.history["train_loss"][-1] == pytest.approx(loss(module).item(), rel=1e-3)


def test_numpy_jitter_with_classes():
    refused("only if the module is training", classifier(lambda _, x: jittered(x)), whole(X, LABELS), steps=1)
    mended = classifier(lambda self, x: jittered(x) if self.training else x)
    assert_shows_loss(mended, whole(X, LABELS), cross_entropy)


def test_numpy_jitter_that_starts_late_withdraws_the_readings():
    module = classifier(lambda self, x: jittered(x) if self.current_epoch > 2 else x)
    monitor = SUREMonitor()
    with own_warnings() as warned:
        fit(module, whole(X, LABELS), monitor, epochs=6)
    assert len(warned) == 1
    assert "only if the module is training" in warned[0]


def ranking(scores, y):
    return F.softplus(-(scores[:, None] - scores) * (y[:, None] - y)).mean()


def cox(scores, y):
    return -(y * (scores - scores.logcumsumexp(dim=0))).mean()


def correlation(scores, y):
    return -((scores - scores.mean()) * (y - y.mean())).mean() / scores.std()


@pytest.mark.parametrize("loss", [ranking, cox, correlation])
def test_a_loss_that_ties_rows_together(loss):
    refused("each row's (own )?loss", classifier(loss=loss), whole(X, LABELS), steps=1)
    assert_shows_loss(classifier(), whole(X, LABELS), cross_entropy)


def test_groups_that_are_not_one_for_each_row():
    refused("groups=", line(), collated(lambda x, y: (x, y, 7), X, Y), steps=1, groups=2)
    assert_reads_the_line(line(), whole(X, Y, torch.arange(100) // 4), groups=2)


def test_a_mask_that_changes_with_the_epoch():
    def make(weigh):
        def step(self, x, y):
            is_hard = (y.abs() > 1) & (self.current_epoch < 1)
            return (weigh(is_hard) * (self(x) - y).square()).mean()

        return with_step(step)()

    with own_warnings() as warned:
        fit(make(lambda is_hard: ~is_hard), loader(), SUREMonitor(num_probes=1), epochs=12)
    assert "other target values" in warned[0]
    mended = make(lambda is_hard: 1 - 0.9 * is_hard)
    assert_shows_loss(mended, loader(), lambda module: F.mse_loss(module(table()[0]), table()[1]))


def test_a_transform_in_the_step_of_a_large_set(monkeypatch):
    monkeypatch.setattr("torchsure._data.census._MAX_TABLE_VALUES", 10)
    refused(
        "in the data set", line(lambda self, x, y: F.mse_loss(self(x), y.log())), whole(X, Y.exp()), steps=1
    )
    assert_reads_the_line(line(), whole())


def test_targets_listed_twice_in_a_large_set(monkeypatch):
    monkeypatch.setattr("torchsure._data.census._MAX_TABLE_VALUES", 10)
    y = X[:, :16] + Y[:, None]
    refused("each measurement once", line(outputs=16), whole(X, y[torch.arange(100) // 2]), steps=1)
    assert_reads_the_line(line(outputs=16), whole(X, y), y=y)
