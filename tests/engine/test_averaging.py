"""With Lightning's weight averaging, the readings describe the average that the user gets."""

import pytest
from lightning.pytorch import callbacks as stock
from torch import nn
from torch.nn import functional as F

from tests.cases import Regressor, fit, loader, mlp, same_weights, table
from tests.oracles import assert_df_matches_refit, assert_same_curves, refused
from torchsure import SUREEarlyStopping, SUREMonitor

X, Y = table()
AVERAGES = {
    "WeightAveraging": {},
    "EMAWeightAveraging": {"decay": 0.7},
    "StochasticWeightAveraging": {"swa_lrs": 0.02, "swa_epoch_start": 2, "annealing_epochs": 1},
}


@pytest.fixture(params=AVERAGES)
def average(request):
    if not hasattr(stock, request.param):
        pytest.skip(f"this Lightning has no {request.param}")
    return lambda: getattr(stock, request.param)(**AVERAGES[request.param])


def test_df_is_that_of_the_refitted_average(average, vectorize):
    assert_df_matches_refit(Regressor, vectorize, extra=lambda: [average()], stacks=True, epochs=4)


@pytest.mark.parametrize("order", [1, -1])
def test_the_user_gets_the_average_of_the_chosen_epoch(average, order):
    stop, module = SUREEarlyStopping(noise_std=0.5, min_delta=1e9), Regressor()
    fit(module, loader(), *[average(), stop][::order], epochs=4)
    assert stop.best_epoch == 0
    assert F.mse_loss(module(X), Y).item() == pytest.approx(stop.history["train_mse"][0], rel=1e-4)


needs_averaging = pytest.mark.skipif(not hasattr(stock, "WeightAveraging"), reason="added in Lightning 2.5.3")


@needs_averaging
def test_every_reading_is_of_the_average_so_far():
    monitor = SUREMonitor(0.5, 2)
    fit(Regressor(), loader(), monitor, stock.WeightAveraging(), epochs=3)
    for epoch in (0, 1):
        plain = Regressor()
        fit(plain, loader(), stock.WeightAveraging(), epochs=epoch + 1)
        assert monitor.history["train_mse"][epoch] == pytest.approx(F.mse_loss(plain(X), Y).item(), rel=1e-4)


@needs_averaging
def test_the_twins_averages_resume():
    straight, resumed = SUREMonitor(), SUREMonitor()
    saver = stock.ModelCheckpoint(".", "{epoch}", save_top_k=-1)
    options = {"epochs": 4, "enable_checkpointing": True}
    fit(Regressor(), loader(shuffle=False), straight, stock.WeightAveraging(), saver, **options)
    fit(
        Regressor(),
        loader(shuffle=False),
        resumed,
        stock.WeightAveraging(),
        ckpt_path="epoch=1.ckpt",
        **options,
    )
    assert_same_curves(resumed.history, straight.history)


def test_swa_that_would_refit_batch_norm_is_refused():
    module = Regressor(lambda: mlp(nn.BatchNorm1d(16)))
    refused("(?i)batch.?norm", module, callbacks=[stock.StochasticWeightAveraging(0.02)])


def test_the_chosen_file_holds_the_chosen_average(average):
    stop, module = SUREEarlyStopping(noise_std=0.5, num_probes=1, min_delta=1e9), Regressor()
    fit(module, loader(), average(), stop, epochs=4, enable_checkpointing=True)
    assert same_weights(Regressor.load_from_checkpoint(stop.best_model_path), module)


def test_a_resumed_run_ends_with_the_same_average(average):
    def train(*callbacks, **options):
        stop, module = SUREEarlyStopping(noise_std=0.5, num_probes=1), Regressor()
        fit(
            module,
            loader(shuffle=False),
            average(),
            stop,
            *callbacks,
            epochs=4,
            enable_checkpointing=True,
            **options,
        )
        return stop.history, module

    straight, expected = train(stock.ModelCheckpoint(".", "{epoch}", save_top_k=-1))
    resumed, module = train(ckpt_path="epoch=2.ckpt")
    assert_same_curves(resumed, straight)
    assert same_weights(module, expected)


@needs_averaging
def test_an_average_with_a_rule_of_its_own_belongs_in_avg_fn():
    class Halving(stock.WeightAveraging):
        def on_train_batch_end(self, *arguments):
            super().on_train_batch_end(*arguments)
            for weight in self._average_model.parameters():
                weight.data.mul_(0.5)

    refused("avg_fn", callbacks=[Halving()], steps=3)
    halving = {"avg_fn": lambda average, present, count: (average + present) / 4}
    assert_df_matches_refit(Regressor, None, extra=lambda: [stock.WeightAveraging(**halving)])


def test_two_averages_are_refused():
    refused("Keep one", callbacks=[type(name, (stock.StochasticWeightAveraging,), {})(0.02) for name in "AB"])
