"""Files that torchsure 0.1.0 wrote still load, and resume to the curves that it gave."""

import json

import lightning as L
import pytest

from tests.released.runs import FOLDER, RUNS, train
from torchsure import History


def stored(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_resumes_to_the_same_curves(name):
    if name == "mid_epoch" and L.__version__.startswith("2.4."):
        pytest.skip("Lightning 2.4 replays a broken epoch with other batches than the stored run's")
    expected = stored(name)
    callback, error = train(name, ckpt_path=FOLDER / f"{name}.ckpt")
    for column, values in expected["columns"].items():
        assert callback.history[column] == pytest.approx(values, rel=1e-3, abs=1e-3, nan_ok=True), column
    assert callback.history.best_epoch == expected["best_epoch"]
    assert getattr(callback, "stopped_epoch", None) == expected["stopped_epoch"]
    assert callback.path == expected["path"]
    assert error == pytest.approx(expected["error"], rel=1e-4)


def test_a_saved_history_loads():
    history, expected = History.load(FOLDER / "history.json"), stored("general_unknown")
    for column, values in expected["columns"].items():
        assert history[column] == pytest.approx(values, rel=0, abs=0, nan_ok=True), column
    assert history.best_epoch == expected["best_epoch"]
