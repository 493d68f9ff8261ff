"""The chosen weights are what the user finds, in memory and on disk."""

import shutil
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from tests.callbacks.chosen_script import Overfitter, Y, batches, error_of, file_error
from tests.callbacks.test_ddp import assert_chosen_file_is_everywhere, launch
from tests.cases import fit, trainer
from torchsure import SUREEarlyStopping


def train(*callbacks, module=None, patience=5, epochs=100, **options):
    stop, module = SUREEarlyStopping(patience), module or Overfitter()
    fitter = fit(module, batches(), stop, *callbacks, epochs=epochs, enable_checkpointing=True, **options)
    return stop, module, fitter


def logged(stop, epoch):
    return pytest.approx(stop.history.at(epoch)["train_mse"], rel=1e-4)


def test_default_checkpointing_gives_the_chosen_weights_everywhere():
    stop, module, fitter = train()
    best, summary, history = stop.best_epoch, stop.summary, stop.history
    assert error_of(module) == logged(stop, best) != history["train_mse"][-1]
    assert stop.best_score == history["smoothed_risk"].min()
    assert stop.best_model_path == fitter.checkpoint_callback.best_model_path
    assert Path(stop.best_model_path).name == f"best-epoch={best}.ckpt"
    assert stop.best_model_path in summary
    for name, value in history.at(best).items():
        assert fitter.callback_metrics[f"sure/{name}"] == value
    assert fitter.callback_metrics["own_error"].item() == logged(stop, best)
    for ckpt_path in (None, "best"):
        (scores,) = fitter.test(dataloaders=batches(), ckpt_path=ckpt_path, verbose=False)
        assert scores["error"] == logged(stop, best)
    assert (torch.cat(fitter.predict(dataloaders=batches())) - Y).square().mean().item() == logged(stop, best)
    assert (stop.summary, stop.history) == (summary, history)


def test_the_other_package():
    names = ("forward", "training_step", "configure_optimizers")
    module = type("Other", (pl.LightningModule,), {name: getattr(Overfitter, name) for name in names})()
    vars(module).update(loss=torch.nn.functional.mse_loss, make_optimizer=Overfitter().make_optimizer)
    module.network = Overfitter().network
    stop, _, fitter = train(module=module, package=pl)
    assert file_error(fitter.checkpoint_callback.best_model_path) == logged(stop, stop.best_epoch)


@pytest.mark.parametrize(
    "arguments",
    [
        {"save_last": True},
        {"save_last": "link"},
        {"save_last": True, "save_top_k": 0},
        {"save_last": True, "every_n_epochs": 1000},  # last.ckpt is written only when training ends
        {"save_top_k": -1},
        {"every_n_train_steps": 2, "save_weights_only": True},
        {"filename": "best-{epoch}", "save_top_k": -1},
    ],
    ids=str,
)
def test_the_users_files_are_as_without_the_restore(arguments):
    unrestored = SUREEarlyStopping(5, restore_best=False)
    options = {"epochs": 100, "enable_checkpointing": True}
    fit(Overfitter(), batches(), unrestored, ModelCheckpoint("plain", **arguments), **options)
    stop, _, fitter = train(ModelCheckpoint("ours", **arguments))
    plain, ours = ({p.name: file_error(p) for p in Path(folder).glob("*")} for folder in ("plain", "ours"))
    chosen = Path(fitter.checkpoint_callback.best_model_path)
    assert ours.pop(chosen.name) == logged(stop, stop.best_epoch)
    assert ours == plain
    assert "optimizer_states" in torch.load(chosen, weights_only=True)
    assert unrestored.best_model_path is None


def test_testing_the_last_epoch_does_not_change_what_is_best():
    stop, _, fitter = train(ModelCheckpoint(save_last=True))
    summary = stop.summary
    for ckpt_path, epoch in (("last", stop.stopped_epoch), ("best", stop.best_epoch)):
        (scores,) = fitter.test(dataloaders=batches(), ckpt_path=ckpt_path, verbose=False)
        assert scores["error"] == logged(stop, epoch)
        assert stop.summary == summary


def test_a_checkpoint_on_another_metric_is_left_alone_and_named():
    theirs = ModelCheckpoint("theirs", monitor="own_error")
    stop, _, fitter = train(theirs)
    assert stop.best_model_path is None
    assert [str(path.resolve()) for path in Path("theirs").iterdir()] == [theirs.best_model_path]
    (scores,) = fitter.test(dataloaders=batches(), verbose=False)
    assert scores["error"] == pytest.approx(stop.history["train_mse"].min(), rel=1e-4)
    assert "follows own_error, so that metric chooses the file that trainer.test()" in stop.summary


def test_several_checkpoints():
    savers = ModelCheckpoint("a"), ModelCheckpoint("b", every_n_epochs=2), ModelCheckpoint(monitor="loss")
    stop, _, _ = train(*savers)
    assert savers[0].best_model_path == savers[1].best_model_path == stop.best_model_path
    assert "follows loss, so that metric chooses its own file" in stop.summary


def test_a_logger_that_uploads_checkpoints_hears_of_it():
    logger, heard = CSVLogger("."), []
    logger.after_save_checkpoint = lambda saver: heard.append(saver.best_model_path)
    assert train(logger=logger)[0].best_model_path == heard[-1]


def test_no_file_where_none_is_wanted():
    stop = SUREEarlyStopping()
    fit(Overfitter(), batches(), stop)
    assert stop.best_model_path is train(fast_dev_run=True)[0].best_model_path is None
    assert not list(Path().rglob("*.ckpt"))


def test_another_runs_file_is_not_overwritten():
    first, second = (train(ModelCheckpoint("shared"))[0] for _ in range(2))
    assert second.best_model_path == first.best_model_path.replace(".ckpt", "-v1.ckpt")
    assert Path(first.best_model_path).exists()


@pytest.mark.parametrize("patience", [5, None])
@pytest.mark.parametrize("how", ["resumed", "resumed from a copy", "same trainer", "new trainer"])
def test_going_on_keeps_the_file_and_has_its_patience_back(how, patience):
    saver = ModelCheckpoint("run")
    stop, module, fitter = train(saver, patience=patience, epochs=200)
    path, best, last = stop.best_model_path, stop.best_epoch, stop.stopped_epoch
    content = Path(path).read_bytes()
    if how.startswith("resumed"):
        start = path if how == "resumed" else shutil.copy(path, "copy.ckpt")
        stop, module, fitter = train(ModelCheckpoint("run"), patience=patience, epochs=200, ckpt_path=start)
    else:
        if how == "new trainer":
            fitter, last = trainer(stop, saver, epochs=200, enable_checkpointing=True), -1
        fitter.fit(module, batches())
    assert stop.stopped_epoch - last >= (patience or 20)
    assert Path(path).read_bytes() == content
    assert fitter.checkpoint_callback.best_model_path == stop.best_model_path != path
    assert file_error(stop.best_model_path) == logged(stop, stop.best_epoch)
    assert how == "new trainer" or stop.history["smoothed_risk"][best] >= stop.best_score


def test_a_finished_run_started_again_writes_nothing():
    first, _, _ = train(ModelCheckpoint("run"), patience=100, epochs=20)
    files = sorted(Path("run").iterdir())
    again, module, fitter = train(ModelCheckpoint("run"), epochs=20, ckpt_path=first.best_model_path)
    assert sorted(Path("run").iterdir()) == files
    assert fitter.checkpoint_callback.best_model_path == again.best_model_path == first.best_model_path
    assert error_of(module) == logged(first, first.best_epoch)
    assert fitter.callback_metrics["sure/smoothed_risk"] == first.best_score


def test_two_forked_processes():
    """Forking hands results back as spawning does, without importing torch again for each call."""
    (parent,) = launch("ddp_fork", "chosen file")
    assert_chosen_file_is_everywhere([parent["chosen file"]])
