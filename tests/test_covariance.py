import math
from dataclasses import fields

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeRegressor

from torchsure import covariance, smoothers

x = np.linspace(0, 1, 40)
MEAN = 3 + 2 * np.sin(9 * x)
S = smoothers.KNeighbors(x, k=7).matrix()


def assert_near(estimate, expected):
    """Within four standard errors, which are too small to hide an error of a quarter."""
    assert abs(estimate.value - expected) <= 4 * estimate.stderr + 1e-12 < abs(expected) / 4


def linear_theory(variances):
    bias_squared, variance = np.mean((S @ MEAN - MEAN) ** 2), np.mean(S**2 @ variances)
    optimism, error = 2 * np.mean(S.diagonal() * variances), variances.mean() + bias_squared + variance
    return {
        "df": np.trace(S),
        "optimism": optimism,
        "train_error": error - optimism,
        "in_sample_error": error,
        "noise": variances.mean(),
        "bias_squared": bias_squared,
        "variance": variance,
    }


LAWS = {
    "gaussian": ({"noise_std": 0.5}, np.full(40, 0.25)),
    "uneven": ({"noise_std": 0.1 + x}, (0.1 + x) ** 2),
    "laplace": ({"sample": lambda rng: rng.laplace(MEAN, 0.3)}, np.full(40, 0.18)),
    "poisson": ({"sample": lambda rng: rng.poisson(9 * MEAN) / 9}, MEAN / 9),
}


@pytest.mark.parametrize("law", LAWS)
def test_a_linear_smoother_matches_its_closed_forms(law):
    arguments, variances = LAWS[law]
    result = covariance.simulate(S.dot, MEAN, num_draws=1500, **arguments)
    for name, expected in linear_theory(variances).items():
        assert_near(getattr(result, name), expected)
    parts = result.noise.value + result.bias_squared.value + result.variance.value
    assert result.in_sample_error.value == pytest.approx(parts)


@pytest.mark.parametrize("law", ["gaussian", "laplace"])
def test_estimates_are_unbiased_and_standard_errors_match_their_spread(law):
    arguments, variances = LAWS[law]
    runs = [covariance.simulate(S.dot, MEAN, num_draws=30, seed=seed, **arguments) for seed in range(100)]
    for name, expected in linear_theory(variances).items():
        values, stderrs = np.array([getattr(run, name) for run in runs]).T
        assert abs(values.mean() - expected) <= 4 * values.std() / 10 + 1e-12
        # The spread of 100 runs is itself uncertain by 7%.
        assert np.sqrt(np.mean(stderrs**2)) == pytest.approx(values.std(), rel=0.28, abs=1e-12)


def test_the_best_d_of_p_inputs_spend_more_than_d():
    # With orthonormal inputs and no signal, df is the expected sum of the d largest of p values of χ²₁.
    def best_two(y):
        return np.where(np.abs(y) >= np.sort(np.abs(y))[-2], y, 0)

    levels = np.linspace(0, 40, 40_001)
    above = stats.chi2(1).sf(levels)
    expected = (stats.binom.sf(0, 10, above) + stats.binom.sf(1, 10, above)).sum() * 0.001
    assert expected > 5
    assert_near(covariance.simulate(best_two, np.zeros(10), 1.0, 500).df, expected)


def test_a_tree_spends_more_than_its_leaves_and_optimism_closes_the_gap():
    tree = DecisionTreeRegressor(max_leaf_nodes=4, random_state=0)
    result = covariance.simulate(tree, np.zeros(40), 1.0, X=x[:, None])
    assert result.df.value > 2 * 4
    assert_near(result.in_sample_error, result.train_error.value + result.optimism.value)


def test_a_margin_classifier_has_the_optimism_that_fresh_labels_show():
    X = np.random.default_rng(0).normal(size=(40, 4))
    chances, gaps = 1 / (1 + np.exp(-X[:, 0])), []

    def fit(labels):
        predicted = SVC(kernel="linear").fit(X, labels).predict(X)
        gaps.append(np.where(predicted, 1 - chances, chances).mean() - (predicted != labels).mean())
        return predicted

    result = covariance.simulate_labels(fit, chances, 300)
    tolerance = 4 * math.hypot(result.optimism.stderr, np.std(gaps) / math.sqrt(300))
    assert abs(result.optimism.value - np.mean(gaps)) < tolerance < np.mean(gaps) / 4
    assert result.in_sample_error.value - result.train_error.value == pytest.approx(np.mean(gaps))
    assert covariance.simulate_labels(SVC(kernel="linear"), chances, 10, X=X).df.value > 0


def test_a_classifier_that_repeats_its_labels_spends_every_degree_of_freedom():
    chances = torch.tensor([[0.2, 0.3, 0.5]] * 20)
    result = covariance.simulate_labels(lambda labels: torch.arange(3)[labels], chances)
    assert_near(result.df, 20 * 2)
    assert_near(result.in_sample_error, 1 - (0.2**2 + 0.3**2 + 0.5**2))
    assert result.train_error.value == 0


def test_a_target_that_never_varies_leaves_only_df_unknown():
    mean = np.array([0.0, 4.0])
    result = covariance.simulate(lambda y: y, mean, sample=lambda rng: rng.poisson(mean))
    assert [field.name for field in fields(result) if math.isnan(getattr(result, field.name).value)] == ["df"]


def test_an_estimate_prints_with_its_error():
    estimate = covariance.Estimate(3.14159, 0.0123)
    assert (str(estimate), f"{estimate:.1f}") == ("3.142 ± 0.012", "3.1 ± 0.0")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({}, ValueError, "either noise_std"),
        ({"noise_std": 1, "sample": np.ones}, ValueError, "either noise_std"),
        ({"noise_std": 1, "num_draws": 2}, ValueError, "at least 10"),
        ({"noise_std": 1, "num_draws": 10**9}, MemoryError, "fewer draws"),
        ({"sample": lambda rng: rng.normal(size=40)}, ValueError, "not noise alone"),
        ({"sample": lambda rng: rng.normal(size=39)}, ValueError, "must match"),
        ({"sample": lambda rng: MEAN + 0.1}, ValueError, "same targets every time"),
    ],
)
def test_bad_simulations_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        covariance.simulate(S.dot, MEAN, **arguments)


@pytest.mark.parametrize(
    ("fit", "probabilities", "message"),
    [
        (np.copy, [0.5, 1.5], r"lie in \[0, 1\]"),
        (np.copy, [[0.5, 0.4]], "sum to 1"),
        (np.copy, [0, 1, 1], "never vary"),
        (lambda labels: labels / 2, [0.5, 0.5], "not scores"),
    ],
)
def test_bad_label_simulations_are_refused(fit, probabilities, message):
    with pytest.raises(ValueError, match=message):
        covariance.simulate_labels(fit, probabilities)
