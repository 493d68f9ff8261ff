"""With no arguments, target and prediction are those that the user's own step compares."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from tests import linear
from tests.cases import Regressor, collated, edited, fit, loader, table, with_step
from tests.linear import assert_reads_the_line, line, whole
from tests.oracles import assert_df_matches_refit
from torchsure import SUREMonitor, UnsupportedSetupError

X, Y = table()

# The step's loss, and the prediction in the batch's units.
RESCALED = {
    "scaled": (lambda self, x, y: F.mse_loss(self(x), y / 4), lambda module, x: 4 * module(x)),
    "slightly scaled": (lambda self, x, y: F.mse_loss(self(x), 1.1 * y), lambda module, x: module(x) / 1.1),
    "shifted": (lambda self, x, y: F.mse_loss(self(x), y - 0.1), lambda module, x: module(x) + 0.1),
    "standardised": (
        lambda self, x, y: F.mse_loss(self(x), (y - 0.3) / 1.5),
        lambda module, x: 1.5 * module(x) + 0.3,
    ),
    "output scaled": (lambda self, x, y: F.mse_loss(3 * self(x), y), lambda module, x: 3 * module(x)),
    "output squashed": (
        lambda self, x, y: F.mse_loss(3 * self(x).tanh(), y),
        lambda module, x: 3 * module(x).tanh(),
    ),
    "rows reordered": (
        lambda self, x, y: F.mse_loss(self(2 * x.flip(0)), y.flip(0)),
        lambda module, x: module(2 * x),
    ),
    "scaled, with jitter": (
        lambda self, x, y: F.mse_loss(self(x + 0.1 * torch.randn_like(x)), y / 2 + 0.2),
        lambda module, x: 2 * (module(x) - 0.2),
    ),
}


@pytest.mark.parametrize("name", RESCALED)
def test_rescaling_in_the_step_is_read_in_the_batchs_units(name, vectorize):
    step, predict = RESCALED[name]
    assert_df_matches_refit(with_step(step), vectorize, predict=predict, stacks=True)


def test_rescaling_by_255_behind_a_zero_start():
    module = line(lambda self, x, y: F.mse_loss(self(x), y / 255))
    assert_reads_the_line(module, whole(linear.X, 255 * linear.Y), y=255 * linear.Y)


def test_a_logarithm_in_the_step_is_read_in_the_losss_units():
    module = line(lambda self, x, y: F.mse_loss(self(x), y.log()))
    assert_reads_the_line(module, whole(linear.X, (linear.Y / 2).exp()), y=linear.Y / 2)


def test_a_denoiser_that_rescales():
    def make():
        return with_step(lambda self, y: F.mse_loss(self(y / 2), y / 2))(lambda: nn.Linear(6, 6))

    options = {"denoises": True, "predict": lambda module, y: 2 * module(y / 2)}
    assert_df_matches_refit(make, None, lambda: (X, X), lambda _, y: loader(y), **options)


def test_a_module_that_changes_units_in_eval_mode():
    def forward(self, x):
        scaled = self.network(x)[:, 0]
        return scaled if self.training else 50 * scaled + 300

    assert_reads_the_line(line(forward=forward), whole())


@pytest.mark.parametrize("source", [random, random.SystemRandom()], ids=["seeded", "as on a GPU"])
def test_a_forward_pass_that_sums_in_a_new_order_each_call(source):
    def forward(self, x):
        order = source.sample(range(60), 60)
        return x[:, order] @ self.network.weight[0, order]

    module = line(lambda self, x, y: F.mse_loss(self(x / 3), y), forward=forward)
    assert_reads_the_line(module, whole(3 * linear.X, linear.Y), num_probes=24)


class Stored:
    """Fields in a private store, as graph libraries keep them."""

    def __init__(self, **fields):
        self.__dict__["_store"] = fields

    def __getattr__(self, name):
        try:
            return self.__dict__["_store"][name]
        except KeyError:
            raise AttributeError(name) from None

    def to(self, device, **options):
        return Stored(**{name: value.to(device) for name, value in self._store.items()})


# How the batch is made, and how the step finds its inputs and targets in it.
FORMS = {
    "three fields": (lambda x, y: (x, y, x[:, 0] + 1), lambda b: b[:2]),
    "target first": (lambda x, y: (y, x), lambda b: b[::-1]),
    "a target with no scale": (lambda x, y: (x, (y, None)), lambda b: (b[0], b[1][0])),
    "named conditions": (
        lambda x, y: [("data", {"input": x, "target": y})],
        lambda b: (b[0][1]["input"], b[0][1]["target"]),
    ),
    "a misleading name": (
        lambda x, y: {"target": x, "y": x[:, 3] + 1, "future": y},
        lambda b: (b["target"], b["future"]),
    ),
    "gaps in a tuple": (lambda x, y: (x, None, None, y[:, None, None]), lambda b: (b[0], b[-1][:, 0, 0])),
    "a private store": (lambda x, y: Stored(x=x, y=y), lambda b: (b.x, b.y)),
    "rows along the second axis": (lambda x, y: (x.T, y[None]), lambda b: (b[0].T, b[1][0])),
}


def unpacking(unpack):
    def training_step(self, batch):
        x, y = unpack(batch)
        return F.mse_loss(self(x), y)

    return training_step


@pytest.mark.parametrize("name", FORMS)
def test_form_of_batch(name):
    form, unpack = FORMS[name]
    module = line(training_step=unpacking(unpack))
    monitor = assert_reads_the_line(module, collated(form, linear.X, linear.Y, batch_size=100))
    assert monitor.path == "vectorized", monitor.path_reason


def test_one_line_says_what_was_read():
    module = with_step(None, training_step=unpacking(lambda batch: (batch["features"], batch["mass"])))()
    monitor = SUREMonitor(0.5)
    fit(module, collated(lambda x, y: {"features": x, "mass": y}), monitor)
    assert "mass" in monitor.reads
    assert "\n" not in monitor.reads
    assert monitor.reads in monitor.summary


def test_sample_weights(vectorize):
    weights = torch.linspace(0.2, 2, 48)
    make = with_step(lambda self, x, y, weight: (weight * (self(x) - y).square()).mean())
    assert_df_matches_refit(make, vectorize, batches=lambda x, y: loader(x, y, weights), stacks=True)


def test_a_metric_and_a_residual_connection_are_not_the_loss():
    def step(self, x, y):
        self.log("baseline", (self(x).detach() - x[:, 0]).abs().mean())
        return F.mse_loss(self(x), y)

    def forward(self, x):
        return self.network(x - self.network(x).tanh())[:, 0]

    assert_df_matches_refit(with_step(step, forward=forward), None)


KEEP = torch.arange(48) % 4 > 0
# The step, and what stands in the batch where a target is missing.
MASKED = {
    "by indexing": (lambda self, x, y, keep: F.mse_loss(self(x)[keep], y[keep]), 7.0),
    "by a product": (lambda self, x, y, keep: ((self(x) - y).square() * keep).sum() / keep.sum(), 7.0),
    "by a marker": (lambda self, x, y, _: F.mse_loss(self(x)[y != -999], y[y != -999]), -999),
    "by NaN": (lambda self, x, y, _: F.mse_loss(self(x)[~y.isnan()], y[~y.isnan()]), float("nan")),
    "by zero, on random rows": (
        lambda self, x, y, _: ((self(x) - y).square() * (torch.rand_like(y) < 0.5) * (y != 0)).mean(),
        0.0,
    ),
}


@pytest.mark.parametrize("name", MASKED)
def test_values_that_the_loss_ignores_are_not_data(name, vectorize):
    step, marker = MASKED[name]
    data = X, edited(Y, ~KEEP, marker)
    assert_df_matches_refit(
        with_step(step), vectorize, lambda: data, lambda x, y: loader(x, y, KEEP), observed=KEEP
    )


def test_rescaling_when_the_first_batch_is_all_masked():
    keep = torch.arange(48) >= 16
    make = with_step(lambda self, x, y, keep: ((self(x) - y / 4).square() * keep).mean())
    assert_df_matches_refit(
        make,
        None,
        batches=lambda x, y: collated(lambda *fields: fields, x, y, keep, shuffle=False),
        predict=lambda module, x: 4 * module(x),
        observed=keep,
    )


@pytest.mark.parametrize("share", [0.1, 0.5])
def test_a_loss_on_random_rows_with_tied_targets(share):
    make = with_step(lambda self, x, y: ((self(x) - y).square() * (torch.rand_like(y) < share)).mean())
    assert_df_matches_refit(make, None, lambda: (X, Y.round()), epochs=8)


def test_a_graph_with_a_mask_of_training_nodes():
    train = torch.arange(100) % 4 > 0
    mixing = (torch.eye(100) + torch.eye(100).roll(1, 0)) / 2**0.5

    def training_step(self, graph):
        return F.mse_loss(self(graph.mixing @ graph.x)[graph.train_mask], graph.y[graph.train_mask])

    graphs = [Stored(x=linear.X, y=linear.Y, mixing=mixing, train_mask=train)]
    batches = DataLoader(graphs, collate_fn=lambda graphs: graphs[0])
    assert_reads_the_line(
        line(training_step=training_step), batches, (mixing @ linear.X)[train], linear.Y[train]
    )


def test_integer_targets_that_the_step_casts(vectorize):
    def batches(x, y):
        return loader(x, y.long() if y.equal(y.round()) else y)  # a refit's targets are no longer whole

    make = with_step(lambda self, x, y: F.mse_loss(self(x), y.float()))
    assert_df_matches_refit(
        make, vectorize, lambda: (X, (3 * Y).round()), batches, monitor={"noise_std": 1.5}
    )


def test_zeros_and_ones_under_a_squared_error():
    assert_df_matches_refit(Regressor, None, lambda: (X, (Y > 0).float()), monitor={"noise_std": 0.3})


def test_targets_held_on_the_module():
    module = line(lambda self, x: F.mse_loss(self(x), self.held))
    module.register_buffer("held", linear.Y.clone())
    assert_reads_the_line(module, whole(linear.X))
    assert torch.equal(module.held, linear.Y)


def test_augmented_inputs_need_no_id_where_the_targets_tell_rows_apart():
    batches = collated(lambda x, y: (x + 0.003 * torch.randn_like(x), y), linear.X, linear.Y, batch_size=100)
    assert_reads_the_line(line(), batches, rel=0.02)


class Normalising(DataLoader):
    def __iter__(self):
        for x, y, row in super().__iter__():
            yield (x - 5) / 3, (y - 2) / 4, row


@pytest.mark.parametrize("sample_id", [None, 2])
def test_a_loader_with_its_own_iter(sample_id):
    rows = TensorDataset(3 * linear.X + 5, 4 * linear.Y + 2, torch.arange(100))
    assert_reads_the_line(line(), Normalising(rows, 100, shuffle=True), sample_id=sample_id)


def test_a_constant_column():
    y = torch.stack([linear.Y, torch.full((100,), 0.1)], dim=1)
    assert_reads_the_line(line(outputs=2), whole(linear.X, y), y=y)


def test_float32_targets_far_from_zero_are_right_or_refused():
    def read(y):
        module = line(lambda self, x, y: F.mse_loss(self(x), (y - 1e6).float()))
        assert_reads_the_line(module, whole(linear.X, y), y=y - 1e6, noise_std=0.5)

    try:
        read(linear.Y + 1e6)
    except UnsupportedSetupError:
        read(linear.Y.double() + 1e6)
