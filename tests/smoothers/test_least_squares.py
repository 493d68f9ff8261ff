import math

import numpy as np
import pytest
import statsmodels.api as sm
import torch
from numpy.testing import assert_allclose

from torchsure import noise
from torchsure.smoothers import LeastSquares


def test_longley_matches_nist():
    data = sm.datasets.longley.load_pandas()
    smoother = LeastSquares(data.exog)
    slopes, intercept = smoother.coefficients(data.endog)
    assert smoother.df == 7
    assert 16 * smoother.criteria(data.endog).train_mse == pytest.approx(836424.055505915, rel=1e-11)
    std = noise.from_residuals(data.endog, smoother(data.endog), smoother.df)
    assert std**2 == pytest.approx(92936.0061673238, rel=1e-11)
    assert_allclose([intercept, *slopes], sm.OLS(data.endog, sm.add_constant(data.exog)).fit().params, 1e-7)


@pytest.mark.parametrize("intercept", [True, False])
def test_fit_leverages_and_criteria_match_statsmodels(intercept):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(50, 4)) + 3, rng.normal(size=50)
    reference = sm.OLS(y, sm.add_constant(X) if intercept else X).fit()
    smoother = LeastSquares(X, intercept=intercept)
    assert_allclose(smoother(y), reference.fittedvalues)
    assert_allclose(smoother.leverages, reference.get_influence().hat_matrix_diag)
    assert_allclose(
        [smoother.criteria(y).aic, smoother.criteria(y).bic], [reference.aic / 50, reference.bic / 50]
    )


@pytest.mark.parametrize(("distinct", "df"), [(8, 9), (19, 20), (40, 20)])
def test_df_is_the_rank_with_more_columns_than_rows(distinct, df):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(20, distinct))[:, np.arange(50) % distinct], rng.normal(size=20)
    assert LeastSquares(X).df == df
    shortest = np.linalg.pinv(X - X.mean(axis=0), rcond=1e-10) @ y
    assert_allclose(LeastSquares(X).coefficients(y)[0], shortest, atol=1e-10)


@pytest.mark.parametrize("seed", range(5))
def test_each_column_may_have_its_own_units(seed):
    rng = np.random.default_rng(seed)
    X, y, new = rng.normal(size=(60, 30)), rng.normal(size=60), rng.normal(size=(5, 30))
    units = 10.0 ** rng.integers(-12, 13, size=30)
    assert LeastSquares(X * units).df == 31
    assert_allclose(LeastSquares(X * units).predict(new * units, y), LeastSquares(X).predict(new, y), 1e-8)


def test_constant_and_redundant_columns_add_nothing():
    rng = np.random.default_rng(0)
    one_hot = np.eye(4)[np.arange(41) % 4]
    standardised = (one_hot - one_hot.mean(axis=0)) / one_hot.std(axis=0)
    nearly_constant = np.where(rng.random(41) < 0.5, 0.3, 0.1 + 0.2)
    assert LeastSquares(np.column_stack([standardised, np.full(41, 0.1), np.zeros(41)])).df == 4
    assert LeastSquares(torch.tensor(standardised, dtype=torch.float32)).df == 4
    assert LeastSquares(nearly_constant).df == 1
    assert LeastSquares([[1.0, 2.0]]).predict([[0, 0]], [3.0]) == 3


def test_timestamps_are_not_mistaken_for_a_constant():
    seconds = np.arange(100.0)
    assert_allclose(LeastSquares(1.7e9 + seconds)(2 * seconds), 2 * seconds, atol=1e-9)


def test_criteria_that_interpolation_leaves_undefined_are_infinite():
    rng = np.random.default_rng(0)
    found = LeastSquares(rng.normal(size=(10, 30))).criteria(rng.normal(size=10))
    assert (found.train_mse, found.gcv, found.loo, found.aic) == (0, math.inf, math.inf, math.inf)
    lone_category = np.column_stack([rng.normal(size=10), np.arange(10) == 3])
    assert LeastSquares(lone_category).criteria(rng.normal(size=10)).loo == math.inf


@pytest.mark.parametrize("size", [1e200, 1e-200])
def test_columns_that_cannot_be_squared_are_refused(size):
    with pytest.raises(ValueError, match="Rescale"):
        LeastSquares(size * np.arange(5.0))
