import math
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose

from tests.smoothers.cases import BUILDERS, problem
from torchsure import smoothers

every_smoother = pytest.mark.parametrize("name", BUILDERS)
with_and_without_ties = pytest.mark.parametrize("ties", [False, True])


@every_smoother
@with_and_without_ties
def test_fit_leverages_df_and_predictions_agree_with_the_matrix(name, ties):
    X, y = problem(name, ties=ties)
    smoother = BUILDERS[name](X)
    S = smoother.matrix()
    assert_allclose(smoother(y), S @ y, atol=1e-11)
    assert_allclose(smoother.predict(X, y), S @ y, atol=1e-11)
    assert_allclose(smoother.leverages, S.diagonal(), atol=1e-12)
    assert smoother.df == pytest.approx(np.trace(S))
    assert type(smoother.df) is float


@every_smoother
def test_criteria_follow_their_definitions(name):
    X, y = problem(name)
    smoother = BUILDERS[name](X)
    S, n = smoother.matrix(), len(y)
    mse, df = np.mean((y - S @ y) ** 2), np.trace(S)
    found = smoother.criteria(y, noise_std=0.5)
    assert found.train_mse == pytest.approx(mse)
    assert found.gcv == pytest.approx(mse / (1 - df / n) ** 2)
    assert found.optimism == pytest.approx(0.5 * df / n)
    assert found.sure == pytest.approx(mse + 0.5 * df / n)
    assert found.bic - found.aic == pytest.approx((math.log(n) - 2) * df / n)
    assert smoother.criteria(y).sure is None


@pytest.mark.parametrize("name", ["least squares", "ridge", "kernel ridge", "neighbours", "spline"])
@with_and_without_ties
def test_leave_one_out_equals_refitting_without_each_row(name, ties):
    X, y = problem(name, n=25, ties=ties)
    # Hold fixed what the defaults would take from the rows that remain.
    build = {
        "kernel ridge": lambda X: smoothers.KernelRidge(X, alpha=0.3, gamma=0.2),
        "spline": lambda X: smoothers.SmoothingSpline(X, lam=0.1 / np.ptp(X) ** 3),
    }.get(name, BUILDERS[name])
    held_out = [build(np.delete(X, i, 0)).predict(X[[i]], np.delete(y, i))[0] for i in range(len(y))]
    assert build(X).criteria(y).loo == pytest.approx(np.mean((y - held_out) ** 2))


@every_smoother
@with_and_without_ties
@pytest.mark.parametrize("seed", range(3))
def test_the_order_of_rows_does_not_matter(name, ties, seed):
    X, y = problem(name, seed=seed, ties=ties)
    order = np.random.default_rng(seed).permutation(len(y))
    smoother, shuffled = BUILDERS[name](X), BUILDERS[name](X[order])
    assert shuffled.df == pytest.approx(smoother.df)
    assert_allclose(shuffled(y[order]), smoother(y)[order], atol=1e-11)


@pytest.mark.parametrize("name", ["least squares", "kernel ridge", "neighbours", "spline"])
@with_and_without_ties
@pytest.mark.parametrize(("scale", "shift"), [(1e6, 0), (1e-6, 0), (-0.1, 273.15)])
def test_the_units_of_the_inputs_do_not_matter(name, ties, scale, shift):
    X, y = problem(name, ties=ties)
    smoother, converted = BUILDERS[name](X), BUILDERS[name](scale * X + shift)
    assert converted.df == pytest.approx(smoother.df)
    assert_allclose(converted(y), smoother(y), atol=1e-9)


@every_smoother
def test_tensors_and_pandas_come_back_as_they_went_in(name):
    X, y = problem(name)
    expected = BUILDERS[name](X)(y)
    smoother = BUILDERS[name](torch.tensor(X, requires_grad=True))
    fitted = smoother(torch.tensor(y, dtype=torch.float32)[:, None])
    assert (fitted.dtype, fitted.shape) == (torch.float32, (40, 1))
    assert_allclose(fitted[:, 0], expected, atol=1e-5)
    assert isinstance(smoother.predict(X[:3], torch.tensor(y)), torch.Tensor)

    column = pd.Series(y, index=np.arange(40)[::-1], name="price")
    smoother = BUILDERS[name](pd.DataFrame(X, column.index))
    pd.testing.assert_series_equal(smoother(column), pd.Series(expected, column.index, name="price"))
    assert isinstance(smoother.predict(X, column), np.ndarray)


@every_smoother
def test_several_outputs_are_smoothed_alike(name):
    X, y = problem(name)
    smoother, both = BUILDERS[name](X), np.column_stack([y, y[::-1]])
    assert_allclose(smoother(both)[:, 1], smoother(y[::-1]), atol=1e-12)
    assert_allclose(smoother.predict(X[:5] + 0.1, both)[:, 0], smoother.predict(X[:5] + 0.1, y), atol=1e-12)
    singly = [smoother.criteria(column, 0.5).sure for column in both.T]
    assert smoother.criteria(both, 0.5).sure == pytest.approx(np.mean(singly))


@every_smoother
def test_a_smoother_keeps_its_own_inputs_and_pickles(name):
    X, y = problem(name)
    smoother, new = BUILDERS[name](X), X[:5] + 0.1
    before = smoother.predict(new, y)
    X[:] = 0
    assert_allclose(pickle.loads(pickle.dumps(smoother)).predict(new, y), before)


@pytest.mark.parametrize("name", [name for name in BUILDERS if name != "kernel ridge"])
def test_only_the_matrix_needs_n_squared_memory(name):
    X, y = problem(name, n=30_000)
    tracemalloc.start()
    smoother = BUILDERS[name](X)
    assert 0 < smoother.criteria(y).gcv < y.var()
    with pytest.raises(MemoryError, match=r"30,000 × 30,000, or 6.7 GiB"):
        smoother.matrix()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1000 * len(y)


def test_a_matrix_built_in_slices_is_whole():
    X, y = problem("spline", n=300)
    smoother = BUILDERS["spline"](X)
    assert_allclose(smoother.matrix() @ y, smoother(y), atol=1e-11)


@every_smoother
def test_bad_input_is_refused(name):
    X, y = problem(name)
    smoother = BUILDERS[name](X)
    with pytest.raises(ValueError, match="NaN"):
        BUILDERS[name](np.vstack([X, X[:1] * np.nan]))
    with pytest.raises(ValueError, match="y holds 1 NaN"):
        smoother(np.append(y[1:], np.nan))
    with pytest.raises(ValueError, match="39 rows but the inputs have 40"):
        smoother(y[1:])
    with pytest.raises(ValueError, match="X_new has 5 column"):
        smoother.predict(np.ones((2, 5)), y)
    with pytest.raises(ValueError, match="noise_std must be one positive"):
        smoother.criteria(y, noise_std=0)
