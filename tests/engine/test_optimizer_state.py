"""Optimisers that keep state elsewhere than torch's own do leave the user's run alone, and give the refit's df."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.cases import ACCELERATOR, Regressor, mlp, with_step
from tests.oracles import assert_df_matches_refit


def test_a_loss_scale_of_the_modules_own():
    class Scaled(Regressor):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.scaler = torch.amp.GradScaler(ACCELERATOR, growth_interval=2)

        def training_step(self, batch, batch_idx):
            optimizer = self.optimizers().optimizer
            optimizer.zero_grad()
            self.manual_backward(self.scaler.scale(F.mse_loss(self(batch[0]), batch[1])))
            self.scaler.step(optimizer)
            self.scaler.update()

    assert_df_matches_refit(Scaled, vectorize=None, epochs=2)


class Sharpness(torch.optim.Optimizer):
    """Steps an inner optimiser, which keeps its own state, with the gradient from a little way uphill."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.002})
        self.inner = torch.optim.Adam(self.param_groups)

    @torch.no_grad()
    def step(self, closure):
        loss, weights = closure(), self.param_groups[0]["params"]
        before = [weight.clone() for weight in weights]
        torch._foreach_add_(weights, [weight.grad for weight in weights], alpha=0.01)
        closure()
        torch._foreach_copy_(weights, before)
        self.inner.step()
        return loss


class Lookahead(torch.optim.Optimizer):
    def __init__(self, parameters):
        self.inner, self.count = torch.optim.Adam(parameters, 0.02), 0
        super().__init__(self.inner.param_groups, {})
        self.slow = {p: p.detach().clone() for p in self.param_groups[0]["params"]}

    def step(self, closure):
        loss, self.count = self.inner.step(closure), self.count + 1
        for fast, slow in self.slow.items() if self.count % 2 == 0 else ():
            fast.data.copy_(slow.data.lerp_(fast.data, 0.5))
        return loss


class SelfTuning(torch.optim.Optimizer):
    """Like Prodigy, it keeps an estimate that depends on the gradients in its group."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.3, "total": 0.0})

    @torch.no_grad()
    def step(self, closure):
        loss, group = closure(), self.param_groups[0]
        group["total"] += sum(p.grad.square().sum().item() for p in group["params"])
        for p in group["params"]:
            p.data.sub_(p.grad, alpha=group["lr"] / group["total"] ** 0.5)
        return loss


def wide():
    return mlp(nn.Linear(16, 300), nn.Linear(300, 300), nn.Linear(300, 16))


@pytest.mark.parametrize(("optimizer", "network"), [(Sharpness, wide), (Lookahead, mlp), (SelfTuning, mlp)])
def test_optimizers_with_state_outside_their_state(optimizer, network):
    assert_df_matches_refit(lambda: Regressor(network, optimizer), vectorize=None, epochs=2)


def test_an_optimizer_that_moves_the_weights_for_evaluation():
    """As schedule-free ones do, when the module's hooks call their ``train`` and ``eval``."""

    def move(self, share):
        for weight, state in self.trainer.optimizers[0].state.items():
            weight.data.add_(state["exp_avg"], alpha=share)

    hooks = {
        "on_train_epoch_start": lambda self: move(self, 0.3),
        "on_train_epoch_end": lambda self: move(self, -0.3),
    }
    assert_df_matches_refit(with_step(None, **hooks), vectorize=None, epochs=2)
