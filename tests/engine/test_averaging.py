"""With Lightning's weight averaging, the readings describe the average that the user gets."""

import pytest
from lightning.pytorch import callbacks as stock
from torch import nn
from torch.nn import functional as F

from tests.cases import Regressor, fit, loader, mlp, table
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
