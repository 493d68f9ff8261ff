import math

import joblib
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import torch
from numpy.testing import assert_allclose
from sklearn.datasets import load_iris
from sklearn.linear_model import Lasso, LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeRegressor

from tests.smoothers.cases import BUILDERS, problem
from torchsure import _refits, covariance, criteria, divergence


@pytest.mark.parametrize("name", BUILDERS)
def test_it_matches_the_trace_of_every_smoother(name):
    X, y = problem(name)
    smoother = BUILDERS[name](X)
    estimate = divergence(smoother, y, num_probes=300)
    assert abs(estimate.df - smoother.df) < 4 * estimate.stderr < smoother.df / 4
    exact = divergence(smoother, y, exact=True)
    assert_allclose(exact.leverages, smoother.leverages, atol=1e-9)
    assert (exact.df, exact.stderr) == pytest.approx((smoother.df, 0))


def test_the_standard_error_is_the_one_theory_gives():
    X, y = problem("ridge")
    S = BUILDERS["ridge"](X).matrix()
    variance = 2 * ((S**2).sum() - (S.diagonal() ** 2).sum())
    assert divergence(S.dot, y, 1.0, 2000).stderr == pytest.approx(math.sqrt(variance / 2000), rel=0.12)
    assert math.isnan(divergence(S.dot, y, 1.0, 1).stderr)


def test_the_lasso_spends_its_nonzero_coefficients():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(50, 20))
    signal, lasso = X[:, :4].sum(axis=1), Lasso(alpha=0.12, tol=1e-8)
    gaps, counts = [], []
    for seed in range(25):
        y = signal + rng.normal(size=50)
        counts.append(1 + np.count_nonzero(lasso.fit(X, y).coef_))
        gaps.append(divergence(lasso, y, 1.0, 6, X=X, seed=seed).df - counts[-1])
    assert abs(np.mean(gaps)) < 4 * np.std(gaps) / 5 < np.mean(counts) / 4
    assert divergence(lasso, y, 1.0, X=X, exact=True).df == pytest.approx(counts[-1], abs=0.05)


def test_probes_see_a_trees_search_and_the_derivative_that_misses_it_is_refused():
    rng = np.random.default_rng(0)
    X, tree = rng.normal(size=(60, 3)), DecisionTreeRegressor(max_leaf_nodes=4, random_state=0)
    expected = covariance.simulate(tree, X[:, 0], 1.0, 300, X=X).df
    draws = X[:, 0] + rng.normal(size=(100, 60))
    estimates = [divergence(tree, y, 1.0, 4, X=X, seed=seed).df for seed, y in enumerate(draws)]
    tolerance = 4 * math.hypot(expected.stderr, np.std(estimates) / 10)
    assert abs(np.mean(estimates) - expected.value) < tolerance < expected.value / 4
    for y in draws[:5]:
        with pytest.raises(ValueError, match="jumps near y"):
            divergence(tree, y, X=X, exact=True)
    assert divergence(tree, draws[0], X=X, exact=True, step=1e-6).df == pytest.approx(4)


def test_the_default_step_follows_the_noise_and_not_the_signal():
    rng = np.random.default_rng(0)
    y = 1e6 + np.repeat([1000.0, 0], [200, 1800]) + rng.normal(size=2000)

    def soft_threshold(y):
        return y - np.clip(y - 1e6, -2.5, 2.5)

    survivors = (np.abs(y - 1e6) > 2.5).sum()
    assert divergence(soft_threshold, y).df == pytest.approx(survivors, rel=0.1)


@pytest.mark.parametrize("y", [np.arange(9.0), np.zeros(9), np.full(9, 1e9)])
def test_a_fit_without_residuals_needs_no_noise_level(y):
    assert divergence(lambda y: y, y).df == pytest.approx(9)


@pytest.mark.parametrize("classes", [2, 3])
def test_logistic_regression_has_its_parameter_count_and_gives_aic(classes):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(36, 2))
    labels = (0.5 * X @ rng.normal(size=(2, classes)) + rng.gumbel(size=(36, classes))).argmax(axis=1)
    model, names = LogisticRegression(C=1e12, solver="newton-cg", tol=1e-7), np.array(list("abc"))[labels]
    count = (classes - 1) * 3
    result = divergence(model, names, X=X, exact=True)
    assert result.df == pytest.approx(count, rel=2e-3)
    log_likelihood = np.log(result.fitted[range(36), labels]).sum()
    reference = sm.MNLogit(labels, sm.add_constant(X)).fit(disp=False)
    assert 36 * criteria.aic(log_likelihood, result.df, 36) == pytest.approx(reference.aic, abs=0.03)


def test_logistic_regression_by_monte_carlo_with_its_default_solver():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 5))
    labels = (0.5 * X[:, :4] + rng.gumbel(size=(300, 4))).argmax(axis=1)
    result = divergence(LogisticRegression(C=1e12), labels, num_probes=64, X=X)
    assert abs(result.df - 18) < 4 * result.stderr < 18 / 4


def test_penalised_logistic_regression_on_nearly_separable_classes():
    X, labels = load_iris(return_X_y=True)
    model, design = LogisticRegression(C=100, solver="newton-cg", tol=1e-6), sm.add_constant(X)
    result = divergence(model, labels, num_probes=100, X=X)
    information = sum(
        np.kron(np.diag(p) - np.outer(p, p), np.outer(row, row))
        for p, row in zip(result.fitted, design, strict=True)
    )
    penalty = np.kron(np.eye(3), np.diag([0] + [1 / 100] * 4))
    expected = np.trace(np.linalg.pinv(information + penalty, 1e-13) @ information)
    assert abs(result.df - expected) < 4 * result.stderr < expected / 4


def test_an_estimator_is_left_unfitted():
    X, y = problem("ridge")
    pipeline = make_pipeline(StandardScaler(), LinearRegression())
    assert divergence(pipeline, pd.Series(y[:8]), 1.0, X=pd.DataFrame(X[:8]), exact=True).df == pytest.approx(
        4
    )
    assert not hasattr(pipeline[-1], "coef_")


def test_the_fit_gets_the_kind_of_object_it_was_given_and_may_overwrite_it():
    picture = torch.linspace(0, 1, 24).reshape(2, 3, 4)
    assert divergence(lambda y: y.mul_(0.5), picture, 0.1).df == pytest.approx(12, rel=1e-4)
    assert picture.max() == 1
    rolling = divergence(lambda y: y.rolling(2, min_periods=1).mean(), pd.Series(range(9)), exact=True)
    assert rolling.df == pytest.approx(5)


def test_outputs_in_different_units_get_their_own_steps():
    y = np.random.default_rng(0).normal(size=(30, 2)) * [1e-3, 1e3]
    limits = np.array([1e-2, 1e4])
    assert divergence(lambda y: y.clip(-limits, limits), y, noise_std=[1e-3, 1e3]).df == pytest.approx(60)


def test_the_seed_alone_decides_the_result():
    X, y = problem("ridge")
    fit = BUILDERS["ridge"](X).matrix().dot
    with joblib.parallel_config(backend="threading"):
        assert divergence(fit, y, n_jobs=2).df == divergence(fit, y).df != divergence(fit, y, seed=1).df


def test_only_long_work_shows_a_progress_bar(capsys, monkeypatch):
    divergence(np.sort, np.arange(5.0))
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(_refits, "PROGRESS_DELAY_SECONDS", 0)
    divergence(np.sort, np.arange(5.0), progress=False)
    assert capsys.readouterr().err == ""
    divergence(np.sort, np.arange(5.0))
    assert "Refitting" in capsys.readouterr().err


Y, INPUTS, LABELS = np.arange(6.0), np.arange(6.0)[:, None], [0, 1, 0, 1, 0, 1]


@pytest.mark.parametrize(
    ("fit", "y", "arguments", "error", "message"),
    [
        (np.sort, [1, np.nan], {}, ValueError, "y holds 1 NaN"),
        (np.sort, 1.0, {}, ValueError, "not one number"),
        (np.sort, Y, {"noise_std": 0}, ValueError, "positive"),
        (np.sort, Y, {"step": -1}, ValueError, "step must be"),
        (np.sort, Y, {"num_probes": 0}, ValueError, "num_probes must be"),
        (np.sort, Y, {"num_probes": 10**12}, MemoryError, "Use fewer"),
        (np.mean, Y, {}, ValueError, "fit's output has shape"),
        (lambda y: y * np.nan, Y, {}, ValueError, "fit's output holds 6 NaN"),
        (np.floor, Y, {"exact": True, "step": 0.01}, ValueError, "no derivative at value 0"),
        (torch.clone, torch.full((6,), 1e6), {"noise_std": 0.01}, ValueError, "lost in the rounding"),
        (Lasso(), Y, {}, TypeError, "inputs as X="),
        (np.sort, Y, {"X": INPUTS}, TypeError, "X= is for an estimator"),
        (make_pipeline(SVC()), LABELS, {"X": INPUTS}, TypeError, "simulate_labels"),
        (LogisticRegression(), LABELS[1:], {"X": INPUTS}, ValueError, "one class label"),
        (LogisticRegression(), Y / 7, {"X": INPUTS}, ValueError, "one class label"),
    ],
)
def test_bad_input_is_refused(fit, y, arguments, error, message):
    with pytest.raises(error, match=message):
        divergence(fit, y, **arguments)
