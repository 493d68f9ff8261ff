import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import linear_model

from tests.smoothers.cases import precise_ridge_matrix
from torchsure.smoothers import LeastSquares, Ridge


@pytest.mark.parametrize("shape", [(40, 6), (15, 40), (15, 14), (15, 15)])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("repeated", [True, False])
def test_predictions_and_leave_one_out_match_scikit_learn(shape, intercept, repeated):
    rng = np.random.default_rng(0)
    X, y, new = rng.normal(size=shape) + 2, rng.normal(size=shape[0]), rng.normal(size=(5, shape[1]))
    if repeated:
        X[0], X[:, 0] = X[1], X[:, 1]
    alphas = np.geomspace(0.01, 100, 9)
    reference = linear_model.RidgeCV(alphas, fit_intercept=intercept, store_cv_results=True).fit(X, y)
    tuning = Ridge(X, intercept=intercept).tune(y, "loo", grid=alphas)
    assert_allclose(tuning.scores, reference.cv_results_.mean(axis=0))
    assert tuning.value == reference.alpha_
    assert_allclose(tuning.smoother.predict(new, y), reference.predict(new))


def test_a_grid_scored_in_blocks_with_several_outputs(monkeypatch):
    monkeypatch.setattr(Ridge, "_values_at_once", 4 * 90)
    rng = np.random.default_rng(0)
    X, y, alphas = rng.normal(size=(30, 8)), rng.normal(size=(30, 3)), np.geomspace(0.01, 100, 9)
    reference = linear_model.RidgeCV(alphas, store_cv_results=True).fit(X, y)
    assert_allclose(Ridge(X).tune(y, "loo", grid=alphas).scores, reference.cv_results_.mean(axis=(0, 1)))


def test_a_tiny_penalty_on_noiseless_data_is_least_squares():
    rng = np.random.default_rng(0)
    X, slopes = rng.normal(size=(100, 50)), rng.normal(size=50)
    ridge = Ridge(X, alpha=1e-15)
    assert ridge.df == pytest.approx(51, abs=1e-12)
    assert_allclose(ridge(X @ slopes), LeastSquares(X)(X @ slopes), atol=1e-12)
    assert_allclose(ridge.coefficients(X @ slopes)[0], slopes, atol=1e-12)
    assert Ridge(np.hstack([X, X]), alpha=1e-300).df == 51


def test_criteria_keep_their_limit_as_a_wide_fit_nears_interpolation():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(20, 60)), rng.normal(size=20)
    small, tiny = Ridge(X, 1e-6).criteria(y), Ridge(X, 1e-18).criteria(y)
    assert_allclose([tiny.gcv, tiny.loo], [small.gcv, small.loo], rtol=1e-6)


@pytest.mark.parametrize("alpha", [1e-18, 1.0, 1e18])
@pytest.mark.parametrize("rows", [14, 7])
def test_columns_of_very_different_sizes_keep_their_digits(alpha, rows):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, 7)) * 10.0 ** rng.permutation([-10, -9, 0, 0, 3, 9, 10])
    assert_allclose(Ridge(X, alpha).matrix(), precise_ridge_matrix(X, alpha), atol=1e-12)


@pytest.mark.parametrize("shape", [(16, 8), (9, 14)])
@pytest.mark.parametrize("condition", [1e2, 1e4, 5e5, 1e7])
def test_nearly_dependent_columns_keep_their_digits(shape, condition):
    rng = np.random.default_rng(0)
    left, values, right = np.linalg.svd(rng.normal(size=shape), full_matrices=False)
    X, y = left * np.geomspace(1, 1 / condition, len(values)) @ right, rng.normal(size=shape[0])
    ridge, S = Ridge(X, condition**-2), precise_ridge_matrix(X, condition**-2)
    assert_allclose(ridge.matrix(), S, atol=1e-9)
    assert_allclose(ridge.predict(X, y), S @ y, atol=1e-8)


def test_the_chosen_penalty_follows_the_units():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(50, 10))
    y = X[:, 0] + rng.normal(size=50)
    assert Ridge(1e6 * X).tune(y).value == pytest.approx(1e12 * Ridge(X).tune(y).value, rel=1e-3)
