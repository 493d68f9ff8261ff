"""Two CPU processes on loopback give one process's figures."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.callbacks import ddp_script
from tests.callbacks.chosen_script import file_error
from tests.cases import assert_within_error
from torchsure.history import METRICS


def launch(strategy, *cases):
    root = str(Path(__file__).parents[2])
    environment = os.environ | {"PYTHONPATH": root, "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    subprocess.run(
        [sys.executable, ddp_script.__file__, strategy, *cases], env=environment, check=True, timeout=240
    )
    return [json.loads(path.read_text()) for path in sorted(Path().glob("rank*.json"))]


def assert_as_on_one_process(result, case):
    single = ddp_script.run(case, "auto")
    assert result["epochs"] == single["epochs"]
    assert result["epochs"][1] is not None
    assert result["path"] == case.removeprefix("groups, ")
    assert result["held_out"] == pytest.approx(single["held_out"], abs=1e-3)
    expected = np.array(single["history"])
    assert np.array(result["history"]) == pytest.approx(expected, rel=1e-3, abs=1e-4, nan_ok=True)
    assert result["leverages"] == pytest.approx(single["leverages"], abs=1e-3)
    assert result["train_mse"] == pytest.approx(single["train_mse"], rel=1e-4)


def assert_withdrawn_on_both(first, second):
    assert first == second
    assert len(first["warned"]) == 1
    assert first["known"][0]
    assert first["known"][2:] == [False, False]
    assert first["best"] is None
    assert first["plain"]


def assert_chosen_file_is_everywhere(reports):
    assert all(report == reports[0] for report in reports)
    straight, resumed = reports[0]
    assert straight["path"] != resumed["path"]
    for run in (straight, resumed):
        assert run["path"] == run["savers_path"]
        assert run["logged"] == pytest.approx(straight["logged"]) != run["last"]
        for error in (run["in_memory"], file_error(run["path"])):
            assert error == pytest.approx(run["logged"], rel=1e-4)
    assert straight["tested"] == pytest.approx(straight["logged"], rel=1e-4)


def test_launched():
    first, second = launch("ddp", *ddp_script.CASES, *ddp_script.TROUBLES, "shuffled", "chosen file")
    assert_chosen_file_is_everywhere([first["chosen file"], second["chosen file"]])
    for case in ddp_script.TROUBLES:
        assert_withdrawn_on_both(first[case], second[case])
    assert first["shuffled"]["same"]
    assert first["shuffled"]["rows"] == 101
    assert_within_error(first["shuffled"]["history"], 21)
    for case in ("vectorized", "general", "groups, vectorized", "groups, general"):
        np.testing.assert_equal(first[case], second[case])
        assert_as_on_one_process(first[case], case)
    # Batch norm sees other batches than on one process, but the reading is of the first rank's model.
    result = first["batch norm"]
    assert result["history"] == second["batch norm"]["history"]
    column = ["epoch", *METRICS].index("train_mse")
    assert result["train_mse"] == pytest.approx(result["history"][result["epochs"][0]][column], rel=1e-4)


def test_spawned():
    (parent,) = launch("ddp_spawn", "vectorized")
    assert_as_on_one_process(parent["vectorized"], "vectorized")
