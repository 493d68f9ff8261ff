import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torchsure._data.hashing import RowHasher
from torchsure._signs import position_keys, probe_signs

quick = settings(max_examples=25, derandomize=True, database=None, deadline=None)


def test_signs_are_balanced_and_uncorrelated():
    count = 20_000
    signs = np.vstack([probe_signs(position_keys((count,), 0), 70, seed) for seed in (0, 1)]).astype(float)
    between_probes = (signs @ signs.T)[np.triu_indices(140, 1)]
    between_neighbours = (signs[:, 1:] * signs[:, :-1]).sum(axis=1)
    for totals in (signs.sum(axis=1), between_probes, between_neighbours):
        scores = totals / np.sqrt(count)
        assert np.abs(scores).max() < 5
        assert abs(np.mean(scores**2) - 1) < 4 * np.sqrt(2 / len(scores))


@quick
@given(st.lists(st.integers(0, 2**64 - 1), min_size=1), st.integers(1, 130), st.integers(0, 2**63 - 1))
def test_a_sign_depends_only_on_its_key_probe_and_seed(keys, num_probes, seed):
    keys = np.array(keys, dtype=np.uint64)
    assert np.array_equal(
        probe_signs(keys[::-1], num_probes, seed), probe_signs(keys, 130, seed)[:num_probes, ::-1]
    )


@quick
@given(
    st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int64]),
    st.integers(0, 99),
)
def test_row_keys_follow_content_and_ignore_order_and_padding(dtype, seed):
    generator = torch.Generator().manual_seed(seed)
    rows = torch.randint(-2, 3, (200, 2, 2), generator=generator).to(dtype)
    order = torch.randperm(200, generator=generator)
    keys = RowHasher()([rows], 200)
    assert len(np.unique(keys)) == len(rows.float().unique(dim=0))
    assert np.array_equal(RowHasher()([torch.nn.functional.pad(rows[order], (0, 1, 0, 3))], 200), keys[order])
