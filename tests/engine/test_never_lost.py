"""After the first reading nothing of ours is raised: one warning, no number, and the plain run's weights."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune
from torch.optim.swa_utils import AveragedModel

from tests.cases import Hook, Regressor, are_perturbed, fit, loader, mlp, same_weights, table, with_step
from tests.oracles import assert_right_or_withdrawn, own_warnings
from torchsure import SUREEarlyStopping, SUREMonitor

X, Y = table()
EPOCHS = 4  # of three steps each


def assert_withdrawn(make, sound_until, vectorize, extra=list):
    """Readings after step ``sound_until`` show no number, and training ends as it would have alone."""
    plain, watched = make(), make()
    stop = SUREEarlyStopping(noise_std=0.5, num_probes=2, vectorize=vectorize)
    torch.manual_seed(0)
    fit(plain, loader(), *extra(), epochs=EPOCHS)
    torch.manual_seed(0)
    with own_warnings() as warned:
        fitter = fit(watched, loader(), *extra(), stop, epochs=EPOCHS)
    assert len(warned) == 1, warned
    assert fitter.global_step == 3 * EPOCHS
    assert same_weights(watched, plain)
    unsound = stop.history["step"] > sound_until
    assert unsound.any()
    assert np.isnan(stop.history["df"][unsound]).all()
    assert np.isnan(stop.history["risk"][unsound]).all()
    assert stop.best_epoch is None
    assert stop.best_step is None


def scale_weights(trainer, module):
    module.network[0].weight.data.mul_(0.99)


def shift_gradient(trainer, module):
    module.network[0].weight.grad.data.add_(0.1)


def prune_first_layer(trainer, module):
    prune.l1_unstructured(module.network[0], "weight", 0.5)


def shift_targets(trainer, module):
    trainer.train_dataloader.dataset.tensors[1].add_(1)


def at(steps, action):
    return lambda trainer, module: action(trainer, module) if trainer.global_step in steps else None


# The hook, and the last step whose reading is untouched.
LATE_EDITS = {
    "weights after a step": ({"on_train_batch_end": at([7], scale_weights)}, 6),
    "weights before a step": ({"on_train_batch_start": at([7], scale_weights)}, 6),
    "weights within a step": ({"on_before_optimizer_step": at([7], scale_weights)}, 6),
    "weights between epochs": ({"on_train_epoch_end": at([6], scale_weights)}, 6),
    "gradients from then on": ({"on_after_backward": at(range(7, 12), shift_gradient)}, 6),
    "gradients in the very last step": ({"on_after_backward": at([11], shift_gradient)}, 9),
    "pruning": ({"on_train_batch_end": at([4], prune_first_layer)}, 3),
    "other targets": ({"on_train_epoch_end": at([6], shift_targets)}, 6),
}


@pytest.mark.parametrize("name", LATE_EDITS)
def test_a_callback_that_starts_to_edit_late(name, vectorize):
    hooks, sound_until = LATE_EDITS[name]
    assert_withdrawn(Regressor, sound_until, vectorize, lambda: [Hook(**hooks)])


def test_a_step_that_starts_to_fail_on_the_twins():
    def step(self, x, y):
        assert self.current_epoch < 2 or not are_perturbed(y, Y)
        return F.mse_loss(self(x), y)

    assert_withdrawn(with_step(step), 6, vectorize=False)


def test_predictions_that_start_to_fail(vectorize):
    def forward(self, x):
        assert self.training or self.current_epoch < 2
        return self.network(x)[:, 0]

    assert_withdrawn(with_step(None, forward=forward), 6, vectorize)


def pull_on_the_bias(trainer, module):
    module.pull = 3 * module.network[0].bias.detach()


def reset_momentum(trainer, module):
    for state in trainer.optimizers[0].state.values():
        state["exp_avg"].zero_()


HARD_TO_FOLLOW = {
    "momentum reset in place": reset_momentum,
    "a new layer": lambda trainer, module: module.network.append(nn.PReLU().to(module.device)),
    "a reset optimiser": lambda trainer, module: trainer.optimizers[0].state.clear(),
    "a tensor made from the model's weights": pull_on_the_bias,
}


@pytest.mark.parametrize("name", HARD_TO_FOLLOW)
def test_a_callback_that_twins_follow_or_give_up_on(name, vectorize):
    def step(self, x, y):
        return F.mse_loss(self(x), y) + (self.pull * self.network[0].bias).sum()

    change = Hook(on_train_epoch_start=at([6], HARD_TO_FOLLOW[name]))
    assert_right_or_withdrawn(with_step(step, pull=0.0), vectorize, extra=lambda: [change], epochs=EPOCHS)


def test_a_hook_that_solves_the_last_layer_from_the_loaders_targets(vectorize):
    @torch.no_grad()
    def solve(self):
        if self.current_epoch == 2:
            x, y = (tensor.to(self.device) for tensor in self.trainer.train_dataloader.dataset.tensors)
            features, last = self.network[:-1](x), self.network[-1]
            gram = features.T @ features + 0.1 * torch.eye(16, device=self.device)
            last.weight.copy_(torch.linalg.solve(gram, features.T @ (y - last.bias)))

    assert_right_or_withdrawn(with_step(None, on_train_epoch_start=solve), vectorize, epochs=EPOCHS)


def normed():
    return nn.Sequential(nn.utils.weight_norm(nn.Linear(6, 16)), nn.Tanh(), nn.Linear(16, 1))


def keep_a_copy(self):
    if self.current_epoch == 0:
        self.kept = [copy.deepcopy(self.network.state_dict())]


ENDINGS = {
    "other weights": (mlp, lambda self: scale_weights(None, self)),
    "an earlier epoch": (mlp, lambda self: self.network.load_state_dict(self.kept[0])),
    "half precision": (mlp, lambda self: self.half()),
    "no weight norm": (normed, lambda self: nn.utils.remove_weight_norm(self.network[0])),
}


@pytest.mark.parametrize("kind", [SUREMonitor, SUREEarlyStopping])
@pytest.mark.parametrize("name", ENDINGS)
def test_a_module_that_changes_itself_when_training_ends(name, kind):
    network, ending = ENDINGS[name]
    make = with_step(None, on_train_end=ending, on_train_epoch_end=keep_a_copy)
    plain = make(network)
    fit(plain, loader())
    watched, callback = make(network), kind(noise_std=0.5)
    with own_warnings() as warned:
        fit(watched, loader(), callback)
    assert len(warned) <= 1, warned
    # The risk is still falling, so a stop has no earlier epoch to put back.
    assert same_weights(watched, plain)
    assert len(callback.history["df"]) == 2


def test_a_callback_that_copies_in_its_own_average_at_the_end():
    def averager():
        kept = []
        return Hook(
            on_train_start=lambda _, module: kept.append(AveragedModel(module.network)),
            on_train_batch_end=lambda _, module: kept[0].update_parameters(module.network),
            on_train_end=lambda _, module: module.network.load_state_dict(kept[0].module.state_dict()),
        )

    plain = Regressor()
    fit(plain, loader(), averager())
    watched, monitor = Regressor(), SUREMonitor()
    with own_warnings() as warned:
        fit(watched, loader(), averager(), monitor)
    assert same_weights(watched, plain)
    # The readings are not of the weights that the user now holds, and the user must be told.
    assert len(warned) == 1, warned


def test_a_withdrawn_run_resumes_and_finishes_as_a_plain_one():
    def train(*callbacks, **options):
        module, edit = Regressor(), Hook(on_train_batch_end=at([4], scale_weights))
        return module, fit(module, loader(shuffle=False), edit, *callbacks, **options)

    stop = SUREEarlyStopping(noise_std=0.5)
    with own_warnings() as warned:
        train(SUREEarlyStopping(noise_std=0.5), epochs=2)[1].save_checkpoint("withdrawn.ckpt")
        resumed, _ = train(stop, epochs=EPOCHS, ckpt_path="withdrawn.ckpt")
    assert len(warned) == 1, warned
    assert same_weights(resumed, train(epochs=EPOCHS)[0])
    assert np.isfinite(stop.history["df"]).tolist() == [True, False, False, False]
    assert stop.summary.startswith("Training ended after epoch 3. Something other than the optimiser")
