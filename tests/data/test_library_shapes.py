"""The shapes of six public libraries in miniature give the exact df and training error, with no arguments.

Each keeps what is unusual in its library's batch, loader, step and loss. `make libraries` runs the real ones.
"""

import copy
from collections import namedtuple
from dataclasses import InitVar, dataclass, field

import lightning as L
import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
from torch import nn
from torch.func import functional_call
from torch.nn import functional as F
from torch.utils.data import DataLoader, default_collate

from tests.cases import assert_within_error, fit, table
from torchsure import SUREMonitor

X, Y = table(rows=100, columns=60)
Y = Y[:, None]
LR = 0.15
PROBES = 24


def linear(inputs=60, outputs=1):
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.zeros_(layer.weight)
    return layer


class Miniature:
    """However it is dressed, a miniature trains ``net`` on rows of X, and notes which rows it meets."""

    lr = LR

    def __init__(self, net=None):
        super().__init__()
        self.net, self.met = net or linear(), []

    def features(self, batch):
        """The batch's rows of X."""
        raise NotImplementedError

    def on_train_batch_end(self, outputs, batch, batch_idx):
        features = self.features(batch).as_subclass(torch.Tensor).cpu()
        self.met.append(torch.cdist(features, X).argmin(dim=1))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr)


def squared(output, y, step):
    return (output - y).square().mean(dim=0).sum()


def replay(net, batches, lr, y, loss):
    """Predictions after SGD on these batches of rows, as a differentiable function of the targets."""
    weights = {name: weight for name, weight in net.named_parameters() if weight.requires_grad}
    for step, rows in enumerate(batches):
        value = loss(functional_call(net, weights, X[rows]), y[rows], step)
        slopes = torch.autograd.grad(value, list(weights.values()), create_graph=True)
        weights = {name: weights[name] - lr * slope for name, slope in zip(weights, slopes, strict=True)}
    return functional_call(net, weights, X)[:, : y.shape[1]]


def check(module, batches, vectorize, y=Y, loss=squared, **options):
    """Hold the monitor to the trace of the replay's Jacobian, which for a linear model is tr(S)."""
    untrained = copy.deepcopy(module.net)
    monitor = SUREMonitor(num_probes=PROBES, vectorize=vectorize)
    fit(module, batches, monitor, **options)

    def predictions(targets):
        return replay(untrained, module.met, module.lr, targets, loss)

    fitted = predictions(y).detach()
    torch.testing.assert_close(module.net.cpu()(X)[:, : y.shape[1]], fitted, atol=1e-4, rtol=1e-4)
    jacobian = torch.autograd.functional.jacobian(predictions, y, vectorize=True)
    assert_within_error(monitor.history, float(jacobian.reshape(y.numel(), -1).trace()))
    assert monitor.history["train_mse"][-1] == pytest.approx(float((fitted - y).square().mean()), rel=1e-3)


def shuffled(rows, collate=None):
    return DataLoader(rows, 25, shuffle=True, collate_fn=collate)


def graphs():
    """Two to four nodes for each row of X, whose features average to that row."""
    generator = torch.Generator().manual_seed(1)
    spreads = [torch.randn(2 + index % 3, 60, generator=generator) for index in range(len(X))]
    return [row + spread - spread.mean(dim=0) for row, spread in zip(X, spreads, strict=True)]


def owners(parts):
    return torch.cat([torch.full((len(part),), index) for index, part in enumerate(parts)])


def mean_pool(nodes, owner):
    pooled = torch.zeros(owner.max().int() + 1, nodes.shape[1], device=nodes.device)
    return pooled.scatter_reduce_(0, owner[:, None].expand_as(nodes), nodes, "mean", include_self=False)


# chemprop: a graph with slots in a named tuple, a Metric for the loss, and other units in eval mode.


@dataclass(slots=True, eq=False)
class Molecules:
    parts: InitVar[list]
    atoms: torch.Tensor = field(init=False)
    owner: torch.Tensor = field(init=False)
    __count: int = field(init=False)

    def __post_init__(self, parts):
        self.atoms, self.owner, self.__count = torch.cat(parts), owners(parts), len(parts)

    def __len__(self):
        return self.__count

    def to(self, device):
        """Moves in place, and returns nothing."""
        self.atoms, self.owner = self.atoms.to(device), self.owner.to(device)


Assays = namedtuple("Assays", "molecules descriptors Y w bounds")


def collate_assays(rows):
    parts, measured = zip(*rows, strict=True)
    return Assays(Molecules(parts), None, torch.stack(measured), torch.ones(len(rows), 1), None)


class MaskedError(torchmetrics.Metric):
    full_state_update = False

    def __init__(self):
        super().__init__()
        self.register_buffer("task_weights", torch.ones(1, 1))
        self.add_state("total", torch.tensor(0.0), "sum")
        self.add_state("count", torch.tensor(0), "sum")

    def update(self, predictions, targets, known, weights):
        errors = F.mse_loss(predictions, targets, reduction="none")
        self.total += (errors * weights * self.task_weights * known).sum()
        self.count += known.sum()

    def compute(self):
        return self.total / self.count


class Unscale(nn.Module):
    def forward(self, scaled):
        return scaled if self.training else 50 + 10 * scaled


class MoleculeModel(Miniature, L.LightningModule):
    def __init__(self):
        super().__init__()
        self.unscale, self.criterion = Unscale(), MaskedError()

    def features(self, batch):
        return mean_pool(batch.molecules.atoms, batch.molecules.owner)

    def forward(self, molecules, descriptors=None):
        return self.unscale(self.net(mean_pool(molecules.atoms, molecules.owner)))

    def training_step(self, batch, batch_idx):
        molecules, _, targets, weights, _ = batch
        # The step goes round ``forward``.
        predictions = self.unscale(self.net(self.features(batch)))
        loss = self.criterion(predictions, targets.nan_to_num(nan=0.0), targets.isfinite(), weights)
        self.log("train_loss", self.criterion, batch_size=len(molecules), on_epoch=True)
        return loss


def test_molecules_with_scaled_targets(vectorize):
    check(MoleculeModel(), shuffled(list(zip(graphs(), Y, strict=True)), collate_assays), vectorize)


# PINA: a loader that is no DataLoader, a batch remade on transfer, a Tensor subclass, and a loss against zeros.


class Labelled(torch.Tensor):
    """Its labels are lost by any operation that does not pass them on."""

    def clone(self):
        return label(super().clone(), self.labels)

    def to(self, *arguments, **options):
        return label(super().to(*arguments, **options), self.labels)

    def __getitem__(self, rows):
        picked = super().__getitem__(rows)
        return label(picked, self.labels) if hasattr(self, "labels") else picked

    def extract(self, names):
        return self.as_subclass(torch.Tensor)[:, [self.labels.index(name) for name in names]]


def label(tensor, labels):
    labelled = tensor.as_subclass(Labelled)
    labelled.labels = labels
    return labelled


NAMES = [f"x{column}" for column in range(60)]


class Points(dict):
    def to(self, device):
        self.update({name: value.to(device) for name, value in self.items()})
        return self


class Condition:
    def __new__(cls, input, target):
        """Needs its arguments, so ``copy`` and ``pickle`` fail on whatever holds one."""
        return super().__new__(cls)

    def __init__(self, input, target):
        self.input, self.target = input, target

    def points(self, rows):
        return Points(input=self.input[rows], target=self.target[rows])


class OneBatch:
    """Is its own iterator, and gives the very same batch in every epoch."""

    def __init__(self, batch):
        self.batch, self.spent = batch, False

    def __len__(self):
        return 1

    def __iter__(self):
        self.spent = False
        return self

    def __next__(self):
        if self.spent:
            raise StopIteration
        self.spent = True
        return self.batch


class ByCondition:
    def __init__(self, **loaders):
        self.loaders = loaders

    def __len__(self):
        return max(map(len, self.loaders.values()))

    def __iter__(self):
        for batches in zip(*self.loaders.values(), strict=True):
            yield dict(zip(self.loaders, batches, strict=True))


class Conditions(L.LightningDataModule):
    def __init__(self, condition, whole):
        super().__init__()
        self.condition, self.whole = condition, whole

    def train_dataloader(self):
        # The data set holds only indices: the values come from the collate function.
        rows, points = list(range(len(X))), self.condition.points
        return ByCondition(data=OneBatch(points(rows)) if self.whole else shuffled(rows, points))

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return [(name, points.to(device)) for name, points in batch.items()]


class Solver(Miniature, L.LightningModule):
    def __init__(self, condition, labelled):
        super().__init__()
        self.conditions, self.criterion = {"data": condition}, nn.MSELoss(reduction="none")
        if labelled:
            plain = self.forward
            self.forward = lambda x: label(plain(x.extract(NAMES)), ["u"])

    def features(self, batch):
        return batch[0][1]["input"]

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        losses = []
        for name, points in batch:
            self.residual = self.forward(points["input"].clone()) - points["target"]
            losses.append(self.criterion(self.residual, torch.zeros_like(self.residual)).mean())
            self.log(f"{name}_loss", losses[-1].item(), batch_size=len(points["input"]))
        return torch.stack([loss.reshape(-1) for loss in losses]).sum().as_subclass(torch.Tensor)


@pytest.mark.parametrize("labelled", [False, True], ids=["plain", "labelled"])
@pytest.mark.parametrize("whole", [True, False], ids=["one batch", "batches"])
def test_named_conditions(whole, labelled, vectorize):
    x, y = (label(X.clone(), NAMES), label(Y.clone(), ["u"])) if labelled else (X.clone(), Y.clone())
    condition = Condition(x, y)
    check(Solver(condition, labelled), Conditions(condition, whole), vectorize, epochs=6 if whole else 2)
    assert torch.equal(y, Y)


# PyTorch Geometric: fields in a private store, nodes and graphs in one batch, and a mask applied in the step.


class Store:
    def __init__(self, fields):
        self._mapping = fields


class Graph:
    def __init__(self, **fields):
        self.__dict__["_store"] = Store(fields)

    def __getattr__(self, name):
        if "_store" not in self.__dict__:
            raise RuntimeError("A graph needs its store.")
        if name not in self._store._mapping:
            raise AttributeError(name)
        return self._store._mapping[name]

    def __setattr__(self, name, value):
        self._store._mapping[name] = value

    def __len__(self):
        """Counts fields, not rows."""
        return len(self._store._mapping)

    def __iter__(self):
        yield from self._store._mapping.items()

    def __copy__(self):
        return Graph(**dict(self))

    def __deepcopy__(self, memo):
        return Graph(**copy.deepcopy(dict(self), memo))

    def to(self, device, non_blocking=False):
        for name, value in list(self):
            setattr(self, name, value.to(device))
        return self


def join(parts):
    nodes = [part.x for part in parts]
    starts = torch.tensor([0, *map(len, nodes)]).cumsum(0)
    return Graph(x=torch.cat(nodes), y=torch.cat([part.y for part in parts]), batch=owners(nodes), ptr=starts)


class GraphLoader(DataLoader):
    def __init__(self, dataset, batch_size=1, shuffle=False, **options):
        options.pop("collate_fn", None)
        super().__init__(dataset, batch_size, shuffle, collate_fn=join, **options)


class GraphModel(Miniature, L.LightningModule):
    def features(self, graph):
        return mean_pool(graph.x, graph.batch)

    def forward(self, x, owner):
        return mean_pool(self.net(x), owner).squeeze(-1)

    def training_step(self, graph, batch_idx):
        return F.mse_loss(self(graph.x, graph.batch), graph.y)


def test_a_target_for_each_graph(vectorize):
    parts = [Graph(x=nodes, y=y) for nodes, y in zip(graphs(), Y, strict=True)]
    check(GraphModel(), GraphLoader(parts, 25, shuffle=True), vectorize)


def with_neighbours(values, edges):
    return values.index_add(0, edges[1], values[edges[0]])


class NodeModel(Miniature, L.LightningModule):
    def features(self, graph):
        return with_neighbours(graph.x, graph.edge_index)[graph.train_mask]

    def forward(self, x, edges):
        return with_neighbours(self.net(x), edges).squeeze(-1)

    def training_step(self, graph, batch_idx):
        return F.mse_loss(self(graph.x, graph.edge_index)[graph.train_mask], graph.y[graph.train_mask])


def test_nodes_outside_the_training_mask_are_not_data(vectorize):
    trains = torch.arange(150) % 3 > 0
    # Each training node hears from one outside the mask, and the two sum to its row of X.
    receivers = trains.nonzero().squeeze(1)
    senders = receivers // 3 * 3
    x, y = table(rows=150, columns=60, seed=1)
    y += 10
    x[trains], y[trains] = X - x[senders], Y[:, 0]
    graph = Graph(x=x, y=y, edge_index=torch.stack([senders, receivers]), train_mask=trains)
    check(NodeModel(), DataLoader([graph], collate_fn=lambda one: one[0]), vectorize, epochs=6)


# pytorch-tabular: the network is given the target too, and each column meets it twice, in a loss and a metric.


class TabularModel(Miniature, pl.LightningModule):
    def features(self, batch):
        return batch["continuous"]

    def forward(self, batch):
        return {"logits": self.net(batch["continuous"]), "backbone_features": batch["continuous"]}

    def training_step(self, batch, batch_idx):
        logits, y = self(batch)["logits"], batch["target"]
        columns = [(logits[:, column], y[:, column]) for column in range(y.shape[1])]
        loss = 0
        for prediction, target in columns:
            loss += F.mse_loss(prediction, target)
        metrics = [torchmetrics.functional.mean_squared_error(*column) for column in columns]
        self.log("train_mean_squared_error", torch.stack(metrics).sum(), on_epoch=True, batch_size=25)
        return loss


@pytest.mark.parametrize("outputs", [1, 2])
def test_a_loss_summed_over_target_columns(outputs, vectorize):
    y = torch.cat([Y, Y.flip(0) / 2 + X[:, 2:3]], dim=1)[:, :outputs]
    rows = [
        {"target": target.numpy(), "continuous": x.numpy(), "categorical": torch.Tensor()}
        for x, target in zip(X, y, strict=True)
    ]
    check(TabularModel(linear(outputs=outputs)), shuffled(rows), vectorize, y, package=pl)


# darts: dataclasses with slots and empty fields, and networks in which the batch meets the weights early.


@dataclass(slots=True)
class Windows:
    past_target: torch.Tensor
    past_covariates: torch.Tensor | None = None
    sample_weight: torch.Tensor | None = None
    future_target: torch.Tensor | None = None


@dataclass(slots=True)
class Forecast:
    prediction: torch.Tensor


class Backcasting(nn.Module):
    """As in N-BEATS, the second block is given the past less the first block's account of it."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.backcast, self.first, self.second = nn.Linear(60, 60), linear(outputs=2), linear(outputs=2)
        self.last_backcast = nn.Linear(60, 60).requires_grad_(False)

    def forward(self, past):
        left = past - self.backcast(past)
        forecast = self.first(past) + self.second(left)
        left = left - self.last_backcast(left)
        return forecast


class FromLastValue(nn.Module):
    """As in NLinear, the last value is taken from the past in place, and added to the forecast."""

    def __init__(self):
        super().__init__()
        self.layer = linear(outputs=2)

    def forward(self, past):
        past, last = past.clone(), past[:, -1:].detach().clone()
        past[:, :30] -= last
        return self.layer(past) + last


class Forecaster(Miniature, pl.LightningModule):
    lr = 0.04

    def features(self, windows):
        return windows.past_target.squeeze(-1)

    def forward(self, windows):
        return Forecast(self.net(self.features(windows))[:, :, None, None])

    def training_step(self, windows, batch_idx):
        output = self(Windows(windows.past_target, future_target=windows.future_target))
        return F.mse_loss(output.prediction.squeeze(dim=-1), windows.future_target)


def collate_windows(rows):
    past, future = default_collate(rows)
    return Windows(past[:, :, None], future_target=future[:, :, None])


@pytest.mark.parametrize("net", [Backcasting, FromLastValue])
def test_forecasts_from_windows(net, vectorize):
    y = torch.cat([Y, Y.flip(0) / 2 + X[:, 2:3]], dim=1)
    batches = shuffled(list(zip(X, y, strict=True)), collate_windows)
    check(Forecaster(net()), batches, vectorize, y, lambda *step: squared(*step) / 2, package=pl, epochs=3)


# lightning-uq-box: metrics that hold state, and a loss that becomes a Gaussian likelihood after a burn-in.


class MeanAndVariance(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean, self.log_variance = linear(), nn.Linear(1, 1)
        nn.init.zeros_(self.log_variance.weight)
        nn.init.zeros_(self.log_variance.bias)

    def forward(self, x):
        return torch.cat([self.mean(x), self.log_variance(x[:, :1])], dim=1)


def likelihood(output, y):
    mean, log_variance = output[:, 0:1], output[:, 1:2]
    return (0.5 * log_variance + 0.5 * torch.exp(-log_variance) * torch.pow(y - mean, 2)).mean()


class UncertainModel(Miniature, L.LightningModule):
    def __init__(self, net, burn_in):
        super().__init__(net)
        self.burn_in = burn_in
        self.metrics = torchmetrics.MetricCollection(
            [torchmetrics.MeanAbsoluteError(), torchmetrics.R2Score()]
        )

    def features(self, batch):
        return batch["input"]

    def forward(self, x):
        return self.net(x)

    def loss(self, output, y, epoch):
        return F.mse_loss(output[:, 0:1], y) if epoch < self.burn_in else likelihood(output, y)

    def training_step(self, batch, batch_idx):
        output = self.forward(batch["input"])
        loss = self.loss(output, batch["target"], self.current_epoch)
        self.metrics(output[:, 0:1], batch["target"])
        return loss

    def on_train_epoch_end(self):
        self.log_dict(self.metrics.compute())
        self.metrics.reset()


@pytest.mark.parametrize(
    ("net", "burn_in"),
    [(linear, 2), (MeanAndVariance, 0), (MeanAndVariance, 1)],
    ids=["deterministic", "likelihood", "likelihood after a burn-in"],
)
def test_mean_and_variance(net, burn_in, vectorize):
    module = UncertainModel(net(), burn_in)
    batches = shuffled([{"input": x, "target": y} for x, y in zip(X, Y, strict=True)])
    check(
        module, batches, vectorize, loss=lambda output, y, step: module.loss(output, y, step // len(batches))
    )
