"""However a run ends, its last weights are read, the best are restored, and the summary is true."""

from datetime import timedelta

import lightning as L
import pytest
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from tests.callbacks.chosen_script import Overfitter, batches, error_of, file_error
from tests.cases import Hook, Regressor, fit, loader, same_weights
from torchsure import SUREEarlyStopping, SUREMonitor


class Counting(Overfitter):
    def on_train_epoch_end(self):
        self.log("epochs", float(self.current_epoch))


def stop_at_step(step):
    def hook(trainer, module):
        trainer.should_stop = trainer.global_step >= step

    return Hook(on_train_batch_end=hook)


ENDINGS = {
    "after the epoch": (lambda: EarlyStopping("epochs", mode="max", stopping_threshold=3.5), 15),
    "on its last batch": (lambda: stop_at_step(15), 15),
    "within it": (lambda: stop_at_step(14), 14),
}


@pytest.mark.parametrize("kind", [SUREMonitor, SUREEarlyStopping])
@pytest.mark.parametrize("name", ENDINGS)
def test_another_callback_ends_the_run_between_readings(name, kind):
    other, steps = ENDINGS[name]
    ended, planned, modules = kind(every_n_epochs=20), kind(every_n_epochs=20), (Counting(), Counting())
    fit(modules[0], batches(), ended, other(), epochs=100)
    fit(modules[1], batches(), planned, epochs=100, max_steps=steps)
    assert ended.history["epoch"].tolist() == [0, 4]
    assert ended.history == planned.history
    assert same_weights(*modules)
    assert "Training ended after epoch 4." in ended.summary


def test_max_time():
    def shorten(trainer, module):
        (timer,) = (callback for callback in trainer.callbacks if hasattr(callback, "time_remaining"))
        if trainer.current_epoch == 4:
            timer.time_elapsed = lambda *_: 7200

    stop, module, hook = (
        SUREEarlyStopping(every_n_epochs=20),
        Overfitter(),
        Hook(on_train_epoch_start=shorten),
    )
    fit(module, batches(), stop, hook, epochs=100, max_time=timedelta(hours=1))
    assert stop.history["epoch"].tolist() == [0, 4]
    assert error_of(module) == pytest.approx(stop.history.at(stop.best_epoch)["train_mse"], rel=1e-5)


@pytest.mark.parametrize(
    ("saving", "step", "limit"),
    [
        ({}, 60, {}),
        ({}, 60, {"max_steps": 60}),
        ({"every_n_train_steps": 30}, 30, {}),
        ({"every_n_train_steps": 30}, 60, {}),
        ({"every_n_train_steps": 59}, 59, {"max_steps": 59}),
    ],
    ids=["at max_epochs", "at max_steps", "an epoch's last batch", "the run's last batch", "the last step"],
)
def test_a_resumed_run_ends_as_an_unbroken_one(saving, step, limit, vectorize):
    if saving and not limit and L.__version__.startswith("2.4."):
        pytest.skip("Lightning 2.4 takes an extra step when it resumes from an epoch's last batch")

    def train(folder, **options):
        stop, module = SUREEarlyStopping(100, vectorize=vectorize), Overfitter()
        saver = ModelCheckpoint(folder, "{step}", save_top_k=-1, **saving)
        fitter = fit(module, batches(), stop, saver, epochs=20, enable_checkpointing=True, **limit, **options)
        assert fitter.callback_metrics["sure/smoothed_risk"] == stop.best_score
        assert file_error(saver.best_model_path) == error_of(module)
        return stop, module

    (straight, first), (resumed, second) = train("a"), train("b", ckpt_path=f"a/step={step}.ckpt")
    assert straight.best_epoch < 19
    assert resumed.history == straight.history
    assert same_weights(first, second)
    assert resumed.summary.partition("saved in")[0] == straight.summary.partition("saved in")[0]


def summary_of(module, data, epochs, **arguments):
    stop = SUREEarlyStopping(**arguments)
    fit(module, data, stop, epochs=epochs)
    return stop


def test_the_summary_says_when_to_train_longer():
    best = summary_of(Overfitter(), batches(), 100).best_epoch
    assert "still falling: train longer" in summary_of(Overfitter(), batches(), best + 1).summary
    assert "may fall further: train longer" in summary_of(Overfitter(), batches(), best + 2).summary
    assert "longer" not in summary_of(Overfitter(), batches(), 3 * best).summary


def test_a_best_epoch_many_readings_from_the_end_of_a_long_run():
    def rate(trainer, module):
        trainer.optimizers[0].param_groups[0]["lr"] = 1e-4 * (trainer.current_epoch < 90)

    for patience, advice in ((50, "train longer"), (6, "a larger patience")):
        stop = SUREEarlyStopping(patience, noise_std=0.5, min_delta=1e-3)
        fit(Regressor(), loader(), stop, Hook(on_train_epoch_start=rate), epochs=96)
        assert 87 <= stop.best_epoch < 90
        assert advice in stop.summary


def test_one_reading_chooses_nothing():
    summary = summary_of(Overfitter(), batches(), 1).summary
    assert "nothing was chosen" in summary
    assert "Train longer" in summary
    assert "falling" not in summary


def test_without_a_restore_the_summary_describes_the_last_weights():
    module = Overfitter()
    summary = summary_of(module, batches(), 100, restore_best=False).summary
    assert "the last weights are kept" in summary
    assert f"mean squared error is {error_of(module):.4g}" in summary
