"""Two CPU processes on loopback give one process's figures."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.callbacks import ddp_script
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
    assert result["path"] == case
    assert np.array(result["history"]) == pytest.approx(np.array(single["history"]), rel=1e-3, abs=1e-4)
    assert result["leverages"] == pytest.approx(single["leverages"], abs=1e-3)
    assert result["train_mse"] == pytest.approx(single["train_mse"], rel=1e-4)


def test_launched():
    first, second = launch("ddp", *ddp_script.CASES, "shuffled")
    assert first["shuffled"]["same"]
    assert first["shuffled"]["rows"] == 101
    assert_within_error(first["shuffled"]["history"], 21)
    for case in ("vectorized", "general"):
        assert first[case] == second[case]
        assert_as_on_one_process(first[case], case)
    # Batch norm sees other batches than on one process, but the reading is of the first rank's model.
    result = first["batch norm"]
    assert result["history"] == second["batch norm"]["history"]
    column = ["epoch", *METRICS].index("train_mse")
    assert result["train_mse"] == pytest.approx(result["history"][result["epochs"][0]][column], rel=1e-4)


def test_spawned():
    (parent,) = launch("ddp_spawn", "vectorized")
    assert_as_on_one_process(parent["vectorized"], "vectorized")
