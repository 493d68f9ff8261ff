"""Whatever the user's code changes in the middle of a run reaches the twins, and nothing of theirs comes back."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

from tests.cases import Hook, Regressor, fit, loader, momentum, same_weights, table, with_step
from tests.oracles import assert_df_matches_refit
from torchsure import SUREMonitor

X, Y = table()
LATE = 4  # an epoch well past the early audits
steps_taken, losses, generator = 0, [], None


class Changing(Regressor):
    def __init__(self):
        super().__init__(optimizer=momentum)
        np.random.seed(0)  # noqa: NPY002
        self.weights, self.criterion, self.rng = [1.0, 0.0], nn.MSELoss(), np.random.default_rng(0)
        self.pull = torch.zeros(16)

    def training_step(self, batch, batch_idx):
        first = self.network[0]
        penalty = (
            self.weights[1] * first.weight.square().sum() + (self.pull.to(first.bias) * first.bias).sum()
        )
        return self.weights[0] * self.criterion(self(batch[0]), batch[1]) + penalty


CHANGES = {
    "an item of a list": lambda self: self.weights.__setitem__(1, 0.3),
    "another criterion": lambda self: setattr(self, "criterion", nn.HuberLoss(delta=0.3)),
    "a tensor made from the weights": lambda self: setattr(self, "pull", 3 * self.network[0].bias.detach()),
    "a copy of the network": lambda self: setattr(self, "best", copy.deepcopy(self.network)),
    "a frozen layer": lambda self: self.network[0].requires_grad_(False),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_in_the_modules_own_hook(name, vectorize):
    def change(self):
        if self.current_epoch == LATE:
            CHANGES[name](self)

    assert_df_matches_refit(
        with_step(None, Changing, on_train_epoch_start=change), vectorize, epochs=LATE + 2
    )


def numpy_jitter(self, x, y):
    if self.current_epoch >= LATE:
        x = x + 0.5 * torch.from_numpy(np.random.randn(*x.shape)).to(x)  # noqa: NPY002
    return F.mse_loss(self(x), y)


def mixup(self, x, y):
    if self.current_epoch >= LATE:
        share, other = np.random.beta(2, 2), np.random.permutation(len(y))  # noqa: NPY002
        x, y = share * x + (1 - share) * x[other], share * y + (1 - share) * y[other]
    return F.mse_loss(self(x), y)


STEPS = {
    "late jitter from numpy": numpy_jitter,
    "late mixup": mixup,
    "strong jitter": lambda self, x, y: F.mse_loss(self(x + 0.5 * torch.randn_like(x)), y),
    "dropout on the inputs": lambda self, x, y: F.mse_loss(self(F.dropout(x, 0.3)), y),
    "jitter from its own generator": lambda self, x, y: F.mse_loss(
        self(x + 0.2 * torch.from_numpy(self.rng.normal(size=x.shape)).to(x)), y
    ),
    "one late step without a loss": lambda self, x, y: (
        None if self.global_step == 3 * LATE else F.mse_loss(self(x), y)
    ),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_step_that_is_random_or_changes_late(name, vectorize):
    assert_df_matches_refit(with_step(STEPS[name], Changing), vectorize, epochs=LATE + 2)


def hook_parameter(trainer, module):
    module.network[0].weight.register_hook(lambda gradient: gradient / 4 + 0.1)


def hook_layer(trainer, module):
    module.network[0].register_forward_hook(lambda layer, inputs, output: output / 2)


def hook_optimizer(trainer, module):
    trainer.optimizers[0].register_step_post_hook(lambda *_: module.network[0].weight.data.mul_(0.9))


@pytest.mark.parametrize("register", [hook_parameter, hook_layer, hook_optimizer])
def test_a_hook_that_a_callback_registers_late(register, vectorize):
    late = Hook(
        on_train_epoch_start=lambda trainer, module: trainer.current_epoch == 2 and register(trainer, module)
    )
    assert_df_matches_refit(Regressor, vectorize, extra=lambda: [late], epochs=4)


def test_a_tensor_that_a_callback_sets_for_predictions_only():
    def forward(self, x):
        return self.network(x)[:, 0] + (0 if self.training else self.offset.sum())

    def calibrate(trainer, module):
        module.offset = torch.full((2,), float(trainer.current_epoch), device=module.device)

    def predictions_of(module, batch):
        return module(batch[0])

    make = with_step(None, forward=forward, offset=torch.zeros(2))
    extra = [Hook(on_train_epoch_start=calibrate)]
    assert_df_matches_refit(make, None, extra=extra.copy, monitor={"predict_fn": predictions_of})


def test_a_callback_that_only_watches_the_step(vectorize):
    norms = []
    watcher = Hook(on_after_backward=lambda _, module: norms.append(module.network[0].weight.grad.norm()))
    assert_df_matches_refit(Regressor, vectorize, extra=lambda: [watcher], stacks=True, epochs=4)
    assert len(norms) == 3 * 12


def test_a_step_that_reaches_the_module_from_outside(vectorize):
    def make():
        module = with_step(lambda self, x, y: F.mse_loss(outside["module"](x), y))()
        outside["module"] = module
        return module

    outside = {}
    assert_df_matches_refit(make, vectorize)


def test_a_global_step_counter(vectorize):
    def step(self, x, y):
        global steps_taken
        steps_taken += 1
        return F.mse_loss(self(x), y) * min(1, steps_taken / 6)

    def make():
        global steps_taken
        steps_taken = 0
        return with_step(step)(optimizer=momentum)

    assert_df_matches_refit(make, vectorize)


def test_a_global_list_holds_only_the_models_losses(vectorize):
    def step(self, x, y):
        loss = F.mse_loss(self(x), y)
        losses.append(loss.item())
        return loss

    runs = []
    for callbacks in ([], [SUREMonitor(vectorize=vectorize)]):
        losses.clear()
        fit(with_step(step)(), loader(batch_size=12), *callbacks, epochs=5)
        runs.append(list(losses))
    assert len(runs[0]) == 20
    assert runs[1] == runs[0]


class Jittered(Dataset):
    def __len__(self):
        return len(Y)

    def __getitem__(self, row):
        return X[row] + 0.1 * torch.from_numpy(generator.normal(size=6)).float(), Y[row]


def test_a_global_generator_in_the_data_set_is_left_as_it_was():
    global generator
    runs = []
    for callbacks in ([], [SUREMonitor()]):
        generator, module = np.random.default_rng(0), Regressor()
        fit(module, DataLoader(Jittered(), 16, shuffle=True), *callbacks)
        runs.append((module, generator.random()))
    assert same_weights(runs[0][0], runs[1][0])
    assert runs[0][1] == runs[1][1]
