"""Other callbacks that follow a ``sure/…`` metric."""

import lightning as L
import numpy as np
import pytest
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from tests.callbacks.chosen_script import Overfitter, batches, file_error
from tests.cases import fit, with_step
from torchsure import SUREMonitor, UnsupportedSetupError


@pytest.mark.parametrize("patience", [0, 3])
def test_early_stopping_counts_readings(patience):
    monitor = SUREMonitor(every_n_epochs=5)
    fit(Overfitter(), batches(), monitor, EarlyStopping("sure/risk", patience=patience), epochs=200)
    risk = monitor.history["risk"]
    assert len(risk) - 1 - np.argmin(risk) == max(patience, 1)
    assert (monitor.history["epoch"][1:] % 5 == 4).all()


def test_early_stopping_resumes_between_readings():
    def train(**options):
        monitor, saver = SUREMonitor(every_n_epochs=5), ModelCheckpoint(".", "{epoch}", save_top_k=-1)
        callbacks = monitor, EarlyStopping("sure/risk"), saver
        fit(Overfitter(), batches(), *callbacks, epochs=200, enable_checkpointing=True, **options)
        return monitor.history

    assert train() == train(ckpt_path="epoch=6.ckpt")


@pytest.mark.parametrize("arguments", [{"save_top_k": 2}, {"every_n_epochs": 3}], ids=str)
def test_checkpoints_are_ranked_by_their_own_readings(arguments):
    def train(**arguments):
        monitor, saver = SUREMonitor(every_n_epochs=5), ModelCheckpoint(monitor="sure/train_mse", **arguments)
        fit(Overfitter(), batches(), monitor, saver, epochs=17, enable_checkpointing=True)
        assert len(saver.best_k_models) == saver.save_top_k
        for path, score in saver.best_k_models.items():
            assert file_error(path) == pytest.approx(score.item(), rel=1e-4)

    with pytest.raises(UnsupportedSetupError, match="Pass it every_n_epochs=5"):
        train(**arguments)
    train(**arguments | {"every_n_epochs": 5})
    train()


class Pruned(Exception):
    pass


class Pruner(L.Callback):
    """Acts when and as Optuna's pruning callback does."""

    def __init__(self):
        self.monitor, self.reports = "sure/risk", []

    def on_validation_end(self, trainer, pl_module):
        if not trainer.sanity_checking:
            self.reports.append((pl_module.current_epoch, trainer.callback_metrics[self.monitor].item()))
        if len(self.reports) == 3:
            raise Pruned


@pytest.mark.parametrize("validates", [False, True])
def test_a_pruner_sees_each_reading_once(validates):
    monitor, pruner = SUREMonitor(every_n_epochs=2), Pruner()
    module = with_step(None, Overfitter, validation_step=lambda self, batch, batch_idx: None)()
    with pytest.raises(Pruned):
        fit(module, batches(), pruner, monitor, epochs=10, validation=batches() if validates else None)
    assert pruner.reports == list(zip([0, 1, 3], monitor.history["risk"], strict=True))
    assert pruner.on_validation_end.__func__ is Pruner.on_validation_end
