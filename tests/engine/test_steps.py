"""Every kind of step gives the df that refitting gives."""

import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F

from tests.cases import Hook, Regressor, fit, loader, mlp, momentum, table, with_step
from tests.oracles import assert_df_matches_refit
from torchsure import SUREMonitor


def penalised(loss):
    return lambda self, x, y: loss(self(x), y) + 0.01 * sum(p.abs().sum() for p in self.parameters())


def keeps_loss(self, x, y):
    self.last_loss = F.mse_loss(self(x), y)
    self.total = getattr(self, "total", 0.0) + self.last_loss.item()
    self.log_dict({"total": self.total})
    return {"loss": self.last_loss, "extra": y}


def branches(self, x, y):
    loss = F.mse_loss(self(x), y)
    return loss if loss > 0.6 else 0.3 * loss


def branches_on_item(self, x, y):
    loss = F.mse_loss(self(x), y)
    return loss if 2 * loss.item() > 1.2 else 0.3 * loss


def normalised_by_running_loss(self, x, y):
    loss = F.mse_loss(self(x), y)
    scale, self.running = getattr(self, "running", 1.0), 0.5 * getattr(self, "running", 1.0) + loss.detach()
    return loss / scale


def logs_with_numpy(self, x, y):
    self.log("mean", float(y.cpu().numpy().mean()))
    return F.mse_loss(self(x), y)


def changes_batch_in_place(self, x, y):
    loss = F.mse_loss(self(x.clone()), y.clone())
    x.zero_()
    y.zero_()
    return loss


STEPS = {
    "huber with a penalty": (penalised(F.huber_loss), True),
    "l1 with a penalty": (penalised(F.l1_loss), True),
    "item and a kept loss": (keeps_loss, True),
    "weight that depends on the epoch": (
        lambda self, x, y: F.mse_loss(self(x), y) / (1 + self.current_epoch),
        True,
    ),
    "jittered inputs": (lambda self, x, y: F.mse_loss(self(x + 0.05 * torch.randn_like(x)), y), True),
    "skips some batches": (
        lambda self, x, y: None if self.global_step == 4 else F.mse_loss(self(x), y),
        None,
    ),
    "changes its batch": (changes_batch_in_place, True),
    "branches": (branches, False),
    "branches on item": (branches_on_item, False),
    "state in an attribute": (normalised_by_running_loss, False),
    "numpy": (logs_with_numpy, False),
}


@pytest.mark.parametrize("name", STEPS)
def test_step(name, vectorize):
    step, stacks = STEPS[name]
    assert_df_matches_refit(lambda: with_step(step)(optimizer=momentum), vectorize, stacks=stacks)


def test_a_step_that_changes_every_time():
    module = with_step(lambda self, x, y: F.mse_loss(self(x), y) * (1 + self.global_step % 2))
    assert_df_matches_refit(module, True, epochs=10)


class WithMetrics(Regressor):
    def __init__(self):
        super().__init__()
        self.r2, self.rank = torchmetrics.R2Score(), torchmetrics.SpearmanCorrCoef()
        self.outputs = []

    def training_step(self, batch, batch_idx):
        prediction = self(batch[0])
        self.r2(prediction, batch[1])
        self.rank.update(prediction, batch[1])
        self.log("r2", self.r2, on_epoch=True)
        self.log("rank", self.rank, on_step=False, on_epoch=True)
        self.outputs.append(prediction.detach())
        print("step")
        return F.mse_loss(prediction, batch[1])

    def on_train_epoch_end(self):
        with open("epochs.txt", "a") as file:
            file.write(f"{len(torch.cat(self.outputs))}\n")
        self.outputs.clear()


def test_metrics_and_gathered_outputs(vectorize):
    monitor = assert_df_matches_refit(WithMetrics, vectorize)
    assert monitor.path == ("vectorized" if vectorize else "general"), monitor.path_reason


def test_twins_neither_print_nor_repeat_hooks_nor_leave_outputs(vectorize, capsys, tmp_path):
    fit(WithMetrics(), loader(), SUREMonitor(num_probes=2, vectorize=vectorize, verbose=False), epochs=4)
    assert capsys.readouterr().out == "step\n" * 12
    assert (tmp_path / "epochs.txt").read_text() == "48\n" * 4


class WithClosure(Regressor):
    def __init__(self):
        super().__init__()
        self.error = lambda x, y: F.mse_loss(self(x), y)

    def training_step(self, batch):
        return self.error(*batch)


def test_lambda_over_self(vectorize):
    assert_df_matches_refit(WithClosure, vectorize, stacks=True)


def compiled_whole():
    # torch.compile cannot trace self.log, with or without torchsure.
    return torch.compile(with_step(lambda self, x, y: F.mse_loss(self(x), y))(), backend="aot_eager")


def compiled_inside():
    module = Regressor(lambda: mlp(nn.Dropout(0.2)))
    module.network = torch.compile(module.network, backend="aot_eager")
    return module


def compiled_in_place():
    module = Regressor()
    module.network.compile(backend="aot_eager")
    return module


@pytest.mark.parametrize("make", [compiled_whole, compiled_inside, compiled_in_place])
def test_compiled(make, vectorize):
    torch.compiler.reset()
    assert_df_matches_refit(make, vectorize)


def test_module_without_forward_uses_its_only_network():
    class NoForward(Regressor.__base__):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.model = mlp()

        def training_step(self, batch):
            return F.mse_loss(self.model(batch[0]), batch[1][:, None])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.02)

    with_forward, without = SUREMonitor(), SUREMonitor()
    fit(Regressor(), loader(), with_forward)
    fit(NoForward(), loader(), without)
    assert without.history["df"] == pytest.approx(with_forward.history["df"], rel=1e-3)


@pytest.mark.parametrize("counter", ["current_epoch", "global_step"])
def test_forward_that_depends_on_the_trainers_progress(counter, vectorize):
    def forward(self, x):
        return self.network(x)[:, 0] * (1 + min(getattr(self, counter), 12) / 12)

    monitor, errors, (x, y) = SUREMonitor(0.5, vectorize=vectorize), [], table()
    measure = Hook(
        on_train_epoch_end=lambda _, module: errors.append(
            F.mse_loss(module(x.to(module.device)).cpu(), y).item()
        )
    )
    fit(with_step(None, forward=forward)(), loader(), monitor, measure, epochs=5)
    assert monitor.history["train_mse"] == pytest.approx(errors, rel=1e-3)
