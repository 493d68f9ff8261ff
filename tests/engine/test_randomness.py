import numpy as np
import pytest
import torch

from torchsure._isolation.randomness import RandomState, streams_kept

# ruff: noqa: NPY002


@pytest.mark.parametrize("earlier_normals", [0, 1, 2])
@pytest.mark.parametrize("draw", [np.random.rand, np.random.randn])
def test_numpys_stream_is_put_back_with_its_spare_normal(earlier_normals, draw):
    np.random.seed(0)
    expected = np.random.randn(earlier_normals + 3)
    np.random.seed(0)
    RandomState(torch.device("cpu"))
    np.random.randn(earlier_normals)
    with streams_kept(torch.device("cpu")):
        state = RandomState(torch.device("cpu"))
        assert not state.others_have_moved()
        draw()
        assert state.others_have_moved()
    assert np.random.randn(3).tolist() == expected[earlier_normals:].tolist()


def test_a_spare_normal_draw_that_was_put_back_is_not_lost_later():
    cpu = torch.device("cpu")
    np.random.seed(0)
    np.random.randn()
    with streams_kept(cpu):
        spare = np.random.randn()
    with streams_kept(cpu):
        np.random.rand()
    assert np.random.randn() == spare
