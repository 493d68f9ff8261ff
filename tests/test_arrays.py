import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch

from torchsure import _arrays


@pytest.mark.parametrize(
    "values",
    [
        [1, 0],
        np.array([True, False]),
        torch.tensor([1, 0], dtype=torch.bfloat16),
        torch.tensor([1.0, 0.0], requires_grad=True),
        pd.Series([1, 0], dtype="Int64"),
    ],
)
def test_every_kind_of_input_becomes_float64(values):
    array = _arrays.as_array(values, "y")
    assert (type(array), array.dtype, array.tolist()) == (np.ndarray, np.float64, [1, 0])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([], "empty"),
        ([1, np.inf, np.nan], r"2 NaN or infinite value\(s\), the first at index \[1\]"),
        (np.ma.array([1.0, 2.0], mask=[0, 1]), "NaN"),
        (pd.Series([1, None], dtype="Int64"), "NaN|gaps"),
        (pd.DataFrame({"size": [1, 2], "colour": ["red", "blue"]}), "Encode categories"),
        (pd.Series(pd.to_datetime(["2020-01-01", None])), "dates"),
        (np.array([1j]), "complex"),
        (torch.tensor([1j]), "complex"),
        ([[1, 2], [3]], "dense array"),
        (scipy.sparse.eye_array(3), "dense array"),
        (np.ones((2, 2, 2)), "rows, columns"),
    ],
)
def test_unusable_input_is_refused(values, message):
    with pytest.raises(ValueError, match=message):
        _arrays.as_matrix(values, "X")


def test_shapes_may_differ_only_in_axes_of_length_one():
    assert _arrays.as_shape(np.ones((4, 1)), "fit", (4,)).shape == (4,)
    for shape in [(3, 2), (6,), (1, 3), ()]:
        with pytest.raises(ValueError, match="must match"):
            _arrays.as_shape(np.ones(shape), "fit", (2, 3))


def test_noise_is_one_number_one_per_output_or_one_per_value():
    assert _arrays.as_noise_std([1, 2], (3, 2)).tolist() == [[1, 2]] * 3
    assert _arrays.as_noise_std([1, 2, 3], (3, 1)).tolist() == [[1], [2], [3]]
    with pytest.raises(ValueError, match="positive"):
        _arrays.as_noise_std(0, (3,))


def test_single_precision_is_recognised():
    frame = pd.DataFrame({"a": [1.0], "b": np.float32([1])})
    for single in (frame, frame["b"], torch.ones(1), np.ones(1, np.float32)):
        assert _arrays.precision(single) > 1e-7
    for double in (frame["a"], [1.0], torch.ones(1).double(), np.arange(3)):
        assert _arrays.precision(double) < 1e-15
