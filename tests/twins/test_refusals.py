"""Setups that would give a wrong number are refused, with the cause and the remedy."""

import itertools
import threading

import lightning as L
import pytest
import torch
from lightning.pytorch import callbacks as stock
from lightning.pytorch import strategies
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune
from torch.optim.swa_utils import AveragedModel
from torch.utils import data

from tests.cases import Hook, Regressor, fit, loader, mlp, table, trainer, with_step
from tests.oracles import assert_df_matches_refit
from torchsure import SUREEarlyStopping, SUREMonitor, UnsupportedSetupError

X, Y = table()


def refused(match, module=None, batches=None, callbacks=(), steps=0, options=None, **arguments):
    """Check the refusal, and that it came within ``steps`` optimiser steps."""
    fitter = trainer(*callbacks, SUREMonitor(num_probes=2, **arguments), **{"epochs": 4} | (options or {}))
    with pytest.raises(UnsupportedSetupError, match=match):
        fitter.fit(module or Regressor(), loader() if batches is None else batches)
    assert fitter.global_step <= steps


def edited(tensor, index, value):
    tensor = tensor.clone()
    tensor[index] = value
    return tensor


BAD_DATA = {
    "three fields": ("No target tensor.*target=", (X, Y, Y + 1), {}),
    "wrong key": ("target='mass' is not in the batch", (X, Y), {"target": "mass"}),
    "integer labels": ("like class labels", (X, (Y > 0).long()), {}),
    "float labels": ("Every target is 0 or 1", (X, (Y > 0).float()), {}),
    "nan": ("NaN or infinite.*missing_value", (X, edited(Y, 40, float("nan"))), {}),
    "other size": ("differ in size", (X, X[:, :2] + 1), {}),
    "constant": ("constant.*noise_std", (X, torch.full_like(Y, 2.0)), {}),
    "noise of wrong length": ("noise_std has 3 values", (X, Y), {"noise_std": [1, 2, 3]}),
    "zero error bar": ("error_bars must be positive", (X, Y, edited(Y.abs(), 3, 0)), {"error_bars": 2}),
    "mask of wrong shape": ("mask=2 must be a tensor with the target's shape", (X, Y, X), {"mask": 2}),
    "all masked": ("0 observed target values", (X, Y, torch.zeros(48)), {"mask": 2}),
    "noise below rounding": ("too small to register", (X, Y + 1e4), {"noise_std": 1e-4}),
    "target among the inputs": ("holds much of the noisy target", (edited(X, (slice(None), 2), Y), Y), {}),
    "input of wrong size": ("Predicting with module.*failed.*predict_fn", (X[:, :3], Y), {}),
}


@pytest.mark.parametrize("name", BAD_DATA)
def test_bad_data(name):
    match, tensors, arguments = BAD_DATA[name]
    refused(match, batches=loader(*tensors), **arguments)


def test_one_measurement_in_several_rows():
    refused("windows that overlap", Regressor(lambda: mlp(outputs=4)), loader(X[:45], Y.unfold(0, 4, 1)))
    refused("same noisy targets", Regressor(lambda: mlp(outputs=48)), loader(X[:4], Y.expand(4, 48)))


def collated(form):
    return loader(collate_fn=lambda rows: form(*data.default_collate(rows)))


def test_targets_with_different_row_counts():
    refused("different numbers of rows", batches=collated(lambda x, y: (x, y, y[:3])), target=[1, 2])


def test_sample_id_that_is_not_per_row():
    refused("one number or name for each row", batches=collated(lambda x, y: (x, y, 7)), sample_id=2)


def test_error_in_predict_fn_is_the_users_own():
    with pytest.raises(ZeroDivisionError):
        fit(Regressor(), loader(), SUREMonitor(predict_fn=lambda module, batch: 1 / 0))


def test_augmentation_without_an_id():
    refused("change between epochs.*sample_id", batches=collated(lambda x, y: (x + torch.randn_like(x), y)))


def test_augmented_targets():
    batches = collated(lambda x, y: (x, y + torch.rand(1), x[:, 0]))
    refused("augment only the inputs", batches=batches, sample_id=2)


def test_inputs_changed_in_a_later_epoch():
    x = X.clone()
    change = Hook(on_train_epoch_end=lambda trainer, module: x.add_(trainer.current_epoch))
    refused("change between epochs", batches=loader(x, Y), callbacks=[change], steps=6)


def test_padding_without_a_mask():
    def pad(rows):
        width = 1 + rows[0] % 3
        return X[rows][:, None].expand(-1, width, -1), Y[rows][:, None].expand(-1, width), torch.tensor(rows)

    refused("as with padding", batches=data.DataLoader(range(48), 16, collate_fn=pad), sample_id=2)


def test_rows_told_apart_outside_the_batch():
    module = with_step(
        lambda self, y: F.mse_loss(self(), y), forward=lambda self: self.network(X.to(self.device))[:, 0]
    )()
    refused("look equal.*sample_id", module, loader((3 * Y).round(), batch_size=48, shuffle=False))


class Endless(data.IterableDataset):
    def __iter__(self):
        return itertools.cycle([(X[0], Y[0]), (X[1], Y[1])])


class Empty(data.IterableDataset):
    def __iter__(self):
        return iter(())


class OneShot(data.IterableDataset):
    def __init__(self):
        self.rows = (pair for pair in zip(X, Y, strict=True))

    def __iter__(self):
        return self.rows


class Cycle(data.Sampler):
    def __iter__(self):
        return itertools.cycle(range(48))


def test_streams_and_samplers():
    refused("went on past 200,000 samples", batches=data.DataLoader(Endless(), 4096))
    refused("cannot be copied for a second reading", batches=data.DataLoader(OneShot(), 16))
    refused("sampler has no length", batches=data.DataLoader(data.TensorDataset(X, Y), 16, sampler=Cycle()))
    refused("not integers", batches=data.DataLoader({"a": (X[0], Y[0])}, sampler=["a"]))
    refused("yields no batch", batches=data.DataLoader(Empty()))
    refused("collection of loaders", batches={"a": loader(), "b": loader()})


def holding(targets, **methods):
    module = with_step(**methods)()
    module.register_buffer("held", targets)
    return module


WRONG_LOSSES = {
    "rescaled": lambda self, x, y: F.mse_loss(self(x), y / 255),
    "slightly rescaled": lambda self, x, y: F.mse_loss(self(x), 1.1 * y),
    "shifted": lambda self, x, y: F.mse_loss(self(x), y - 0.1),
    "standardised by batch": lambda self, x, y: F.mse_loss(self(x), (y - y.mean()) / y.std()),
    "logarithm": lambda self, x, y: F.mse_loss(self(x), (y + 10).log()),
    "prediction rescaled": lambda self, x, y: F.mse_loss(3 * self(x), y),
    "rows reordered": lambda self, x, y: F.mse_loss(self(2 * x.flip(0)), y.flip(0)),
    "slightly rescaled with jitter": lambda self, x, y: F.mse_loss(
        self(x + 0.001 * torch.randn_like(x)), 1.2 * y
    ),
    "broadcast": lambda self, x, y: (self(x)[:, None] - y).square().mean(),
    "not regression": lambda self, x, y: F.binary_cross_entropy_with_logits(self(x), y),
    "rescaled with jitter": lambda self, x, y: F.mse_loss(self(x + 0.1 * torch.randn_like(x)), y / 10 + 2),
}


@pytest.mark.parametrize("name", WRONG_LOSSES)
def test_loss_compares_something_else(name):
    refused("not smallest where the predictions equal the targets", with_step(WRONG_LOSSES[name])())


def test_rescaling_hidden_by_a_zero_start_is_caught_before_the_first_reading():
    module = with_step(WRONG_LOSSES["rescaled"])()
    for parameter in module.network[-1].parameters():
        nn.init.zeros_(parameter)
    refused("not smallest", module, steps=3)


def test_rescaling_is_caught_when_the_first_batch_is_all_masked():
    module = with_step(lambda self, x, y, keep: ((self(x) - y / 255).square() * keep).mean())()
    # A collate function of its own keeps the batches from being merged.
    batches = loader(X, Y, torch.arange(48) >= 16, collate_fn=lambda rows: data.default_collate(rows))
    refused("not smallest", module, batches, mask=2)


def test_denoiser_that_rescales():
    module = with_step(lambda self, y: F.mse_loss(self(y / 2), y / 2))(lambda: mlp(outputs=6))
    refused("not smallest", module, loader(X))


def test_targets_from_outside_the_batch():
    module = holding(Y, step=lambda self, x, y: F.mse_loss(self(x), self.held))
    refused("does not depend on the batch's target", module, loader(batch_size=48, shuffle=False))


def test_targets_held_as_an_input():
    module = holding(Y.clone(), step=None, forward=lambda self, x: self.network(x)[:, 0] + self.held / 2)
    refused("its own copy of the noisy targets", module, loader(batch_size=48, shuffle=False))


def test_undeclared_missing_value():
    module = with_step(lambda self, x, y: F.mse_loss(self(x)[y != -999], y[y != -999]))()
    refused("ignores 1 of.*missing_value", module, loader(X, edited(Y, 47, -999)))


def on_random_rows(share, missing):
    def step(self, x, y):
        return ((self(x) - y).square() * (torch.rand_like(y) < share) * (y != missing)).mean()

    return with_step(step)()


@pytest.mark.parametrize(("share", "missing", "rows"), [(0.5, -999, [47]), (0.1, 0, range(0, 48, 4))])
def test_undeclared_missing_value_in_a_loss_on_random_rows(share, missing, rows):
    batches = loader(X, edited(Y, list(rows), missing))
    refused(f"ignores {len(rows)} of.*missing_value", on_random_rows(share, missing), batches)


@pytest.mark.parametrize("share", [0.1, 0.5])
def test_a_loss_on_random_rows_with_tied_targets_is_not_refused(share):
    assert_df_matches_refit(lambda: on_random_rows(share, -999), None, lambda: (X, Y.round()), epochs=8)


def test_step_that_rejects_perturbed_targets():
    def step(self, x, y):
        assert y.requires_grad or (y >= 0).all()
        return F.mse_loss(self(x), y)

    refused("failed on a twin's perturbed targets", with_step(step)(), loader(X, Y.clamp(min=0)), steps=1)


def test_step_through_a_global_never_touches_the_model(vectorize):
    outside = {}
    module = with_step(lambda self, x, y: F.mse_loss(outside["module"](x), y))()
    outside["module"] = module
    refused("reached the real model", module, steps=1, vectorize=vectorize)


def scale_weights(trainer, module):
    module.network[0].weight.data.mul_(0.99)


def once(step, action):
    return lambda trainer, module: action(trainer, module) if trainer.global_step == step else None


def prune_first_layer(trainer, module):
    prune.l1_unstructured(module.network[0], "weight", 0.5)


OUTSIDERS = {
    "clamp after each step": ({"on_train_batch_end": scale_weights}, 1),
    "one edit, late": ({"on_train_batch_end": once(7, scale_weights)}, 7),
    "edit before a step": ({"on_train_batch_start": once(7, scale_weights)}, 7),
    "edit between epochs": ({"on_train_epoch_end": once(6, scale_weights)}, 6),
    "pruning": ({"on_train_batch_end": once(4, prune_first_layer)}, 4),
    "new layer": ({"on_train_epoch_end": lambda trainer, module: module.network.append(nn.PReLU())}, 3),
    "optimiser reset": (
        {"on_train_epoch_start": lambda trainer, module: trainer.optimizers[0].state.clear()},
        3,
    ),
    "other weights at the end": ({"on_train_end": scale_weights}, 12),
}


@pytest.mark.parametrize("name", OUTSIDERS)
def test_outsider_changes_the_model(name, vectorize):
    hooks, steps = OUTSIDERS[name]
    refused("Something other than the optimiser", callbacks=[Hook(**hooks)], steps=steps, vectorize=vectorize)


def test_loading_an_earlier_epoch_at_the_end_is_fine():
    kept, monitor = {}, SUREMonitor()
    keep = once(
        3, lambda trainer, module: kept.update({k: v.clone() for k, v in module.state_dict().items()})
    )
    hook = Hook(on_train_epoch_end=keep, on_train_end=lambda trainer, module: module.load_state_dict(kept))
    fit(Regressor(), loader(), hook, monitor)
    assert len(monitor.history["df"]) == 2


@pytest.mark.parametrize(
    "edit",
    [lambda trainer, module: module.network[0].weight.grad.add_(0.1), scale_weights],
    ids=["gradient", "weight"],
)
def test_outsider_changes_the_step(edit, vectorize):
    refused(
        "did not take the model's own step",
        callbacks=[Hook(on_before_optimizer_step=edit)],
        steps=1,
        vectorize=vectorize,
    )


def late(trainer):
    return trainer.global_step >= 7


def shift_gradient(trainer, module):
    module.network[0].weight.grad.data.add_(0.1 * late(trainer))


def hook_parameter(trainer, module):
    module.network[0].weight.register_hook(lambda gradient: gradient + 0.1 * late(trainer))


def hook_layer(trainer, module):
    module.network[0].register_forward_hook(lambda layer, inputs, output: output / (1 + late(trainer)))


def hook_optimizer(trainer, module):
    trainer.optimizers[0].register_step_post_hook(lambda *_: late(trainer) and scale_weights(trainer, module))


LATE_EDITS = {
    "gradient": {"on_after_backward": shift_gradient},
    "weights": {"on_before_optimizer_step": once(7, scale_weights)},
    "parameter hook": {"on_train_start": hook_parameter},
    "layer hook": {"on_train_epoch_start": once(6, hook_layer)},
    "optimiser hook": {"on_train_epoch_start": once(6, hook_optimizer)},
}


@pytest.mark.parametrize("name", LATE_EDITS)
def test_outsider_that_starts_to_edit_between_the_usual_audits(name, vectorize):
    callbacks = [Hook(**LATE_EDITS[name])]
    refused("did not take the model's own step", callbacks=callbacks, steps=8, vectorize=vectorize)


def test_outsider_that_only_watches_the_step(vectorize):
    norms = []
    watcher = Hook(on_after_backward=lambda _, module: norms.append(module.network[0].weight.grad.norm()))
    assert_df_matches_refit(Regressor, vectorize, extra=lambda: [watcher], epochs=10)
    assert len(norms) == 90


def test_plain_tensor_that_the_step_uses(vectorize):
    module = with_step(lambda self, x, y: F.mse_loss(self(x), y) + (self.pull * self.network[0].bias).sum())()

    def pull(trainer, module):
        module.pull = module.network[0].bias.detach() * trainer.current_epoch

    refused(
        "did not take the model's own step",
        module,
        callbacks=[Hook(on_train_epoch_start=pull)],
        steps=4,
        vectorize=vectorize,
    )


def test_plain_tensor_that_only_predictions_use():
    def forward(self, x):
        return self.network(x)[:, 0] + (0 if self.training else self.offset.sum())

    def calibrate(trainer, module):
        module.offset = torch.full((2,), float(trainer.current_epoch), device=module.device)

    module = with_step(None, forward=forward)()
    refused(
        "state that its copies do not share",
        module,
        callbacks=[Hook(on_train_epoch_start=calibrate)],
        steps=6,
    )


def test_constraint_hook_that_fails_on_a_twin():
    def hook(self, *_):
        scale_weights(None, self)
        self.logger.experiment.file_writer.name + 1 if not self.trainer.is_global_zero else None

    refused("on_train_batch_end failed on a twin", with_step(None, on_train_batch_end=hook)(), steps=1)


def test_module_that_cannot_be_copied():
    module = Regressor()
    module.lock = threading.Lock()
    refused("cannot be copied", module)


def test_lazy_layer_that_never_runs():
    module = Regressor(optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.1))
    module.spare = nn.LazyLinear(2)
    refused("lazy layer", module, steps=1)


def test_dataloader_iter():
    refused("dataloader_iter", with_step(None, training_step=lambda self, dataloader_iter: None)())


def test_stock_callbacks_that_deliver_other_weights_are_all_named():
    others = [stock.StochasticWeightAveraging(0.01), stock.ModelPruning("l1_unstructured")]
    refused("(?s)StochasticWeightAveraging.*ModelPruning", callbacks=others)


@pytest.mark.skipif(not hasattr(stock, "WeightAveraging"), reason="added in Lightning 2.5.3")
def test_ema():
    refused("WeightAveraging delivers an average", callbacks=[stock.WeightAveraging()])


@pytest.mark.parametrize("strategy", [strategies.FSDPStrategy, strategies.DeepSpeedStrategy])
def test_sharded_strategies(strategy):
    # Neither can be set up without a GPU, and only the class matters.
    fitter = L.Trainer(accelerator="cpu")
    fitter._accelerator_connector.strategy = object.__new__(strategy)
    fitter.strategy._lightning_module = Regressor()
    with pytest.raises(UnsupportedSetupError, match=f"{strategy.__name__} does not keep a whole"):
        SUREMonitor().setup(fitter, fitter.lightning_module, "fit")


@pytest.mark.parametrize(
    ("callback", "options", "match"),
    [
        (
            lambda: stock.EarlyStopping("sure/risk"),
            {"check_val_every_n_epoch": 2},
            "check_on_train_epoch_end=True",
        ),
        (
            lambda: stock.ModelCheckpoint(monitor="sure/risk"),
            {"val_check_interval": 2},
            "save_on_train_epoch_end=True",
        ),
        (lambda: stock.ModelCheckpoint(monitor="sure/risk", every_n_train_steps=2), {}, "every_n_epochs"),
    ],
)
def test_stock_callbacks_that_would_read_a_stale_risk(callback, options, match):
    refused(match, callbacks=[callback()], options=options | {"enable_checkpointing": True})


def test_a_callback_that_keeps_its_own_average():
    averager = Hook(
        on_train_epoch_start=lambda trainer, module: setattr(averager, "kept", AveragedModel(module.network))
    )
    refused("Hook delivers an average", callbacks=[averager], steps=3)


def test_callbacks_that_disagree():
    refused("different arguments", callbacks=[SUREEarlyStopping(seed=1)])


def test_twins_that_do_not_fit_in_memory(monkeypatch):
    monkeypatch.setattr("torchsure.twins.preflight._free_bytes", lambda device: 80_000_000)
    module = Regressor(lambda: mlp(nn.Linear(1100, 1100), width=1100))
    refused(r"2 twins need about 0\.1 GB .* num_probes=1 or fewer", module)
