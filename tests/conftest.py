import logging
import os

import pytest
import torch

pytest.register_assert_rewrite("tests.cases", "tests.data.cases", "tests.linear", "tests.oracles")
torch.set_num_threads(1)
os.environ.setdefault("MPLBACKEND", "Agg")


@pytest.fixture(autouse=True)
def _own_folder_and_quiet_lightning(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("lightning.pytorch", "pytorch_lightning", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)


@pytest.fixture(params=[True, False], ids=["vectorized", "general"])
def vectorize(request):
    return request.param
