import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.smoothers.cases import BUILDERS, TUNABLE, problem
from torchsure import smoothers

PENALISED = ["ridge", "kernel ridge", "spline"]


@pytest.mark.parametrize("name", TUNABLE)
@pytest.mark.parametrize("criterion", ["gcv", "sure", "loo"])
def test_tuning_is_as_good_as_a_fine_search(name, criterion):
    X, y = problem(name, n=60)
    smoother, noise_std = BUILDERS[name](X), 0.5 if criterion == "sure" else None
    df_before = smoother.df
    tuning = smoother.tune(y, criterion, noise_std=noise_std)
    values = np.geomspace(1e-6, 1e3, 60) if name in PENALISED else range(1, 61)
    lowest = min(getattr(smoother.at(value).criteria(y, noise_std), criterion) for value in values)
    assert tuning.score <= lowest * (1 + 1e-9)
    assert tuning.score == pytest.approx(getattr(tuning.smoother.criteria(y, noise_std), criterion))
    assert (np.diff(tuning.values) > 0).all()
    assert tuning.dfs[tuning.values == tuning.value] == pytest.approx(tuning.smoother.df)
    assert smoother.df == df_before


def test_a_given_grid_is_the_whole_curve():
    X, y = problem("ridge")
    tuning = smoothers.Ridge(X).tune(y, grid=[10, 0.1, 1])
    assert tuning.values.tolist() == [0.1, 1, 10]
    assert_allclose(tuning.scores, [smoothers.Ridge(X, alpha).criteria(y).gcv for alpha in (0.1, 1, 10)])
    assert tuning.smoother.alpha == tuning.value == tuning.values[tuning.scores.argmin()]


@pytest.mark.parametrize("name", TUNABLE)
def test_the_units_of_the_targets_do_not_change_the_choice(name):
    X, y = problem(name)
    smoother = BUILDERS[name](X)
    assert smoother.tune(1e-9 * y).value == pytest.approx(smoother.tune(y).value, rel=1e-3)


@pytest.mark.parametrize("name", PENALISED)
@pytest.mark.parametrize("seed", range(3))
def test_df_falls_as_the_penalty_grows(name, seed):
    smoother = BUILDERS[name](problem(name, seed=seed, ties=seed == 0)[0])
    assert (np.diff([smoother.at(value).df for value in np.geomspace(1e-7, 1e5, 25)]) < 0).all()


@pytest.mark.parametrize("name", PENALISED)
@pytest.mark.parametrize("df", [2, 2.000001, 3.3, 3.99999, 4])
def test_a_target_df_is_met(name, df):
    smoother = BUILDERS[name](problem(name)[0]).at(df=df)
    assert np.trace(smoother.matrix()) == pytest.approx(df, abs=1e-8)


def test_the_lowest_df_is_an_infinite_penalty():
    X, y = problem("ridge")
    assert_allclose(smoothers.Ridge(X, df=1)(y), y.mean())


@pytest.mark.parametrize("name", TUNABLE)
@pytest.mark.parametrize("df", [-1, 41, np.nan])
def test_an_impossible_df_is_refused(name, df):
    with pytest.raises(ValueError, match="impossible: on these inputs it runs from"):
        BUILDERS[name](problem(name)[0]).at(df=df)


def test_a_lucky_dip_of_gcv_at_interpolation_is_passed_over():
    # Near interpolation GCV sees only the closest pair of points, and their noise happens to be equal.
    rng = np.random.default_rng(0)
    x = np.append(np.linspace(0, 1, 60), 1 + 1e-6)
    y = np.sin(6 * x) + 0.3 * rng.normal(size=61)
    y[-1] = y[-2]
    spline = smoothers.SmoothingSpline(x)
    tuning = spline.tune(y)
    assert spline.at(df=60).criteria(y).gcv < tuning.score
    assert tuning.smoother.df < 12


def test_noiseless_targets_are_still_followed_to_interpolation():
    x = np.linspace(0, 1, 40)
    assert_allclose(
        smoothers.SmoothingSpline(x).tune(np.sin(20 * x)).smoother(np.sin(20 * x)), np.sin(20 * x), atol=1e-3
    )


def test_bad_arguments_are_refused():
    X, y = problem("ridge")
    ridge = smoothers.Ridge(X)
    with pytest.raises(ValueError, match="criterion must be"):
        ridge.tune(y, "aic")
    for arguments in ({"criterion": "sure"}, {"noise_std": 1.0}):
        with pytest.raises(ValueError, match="together"):
            ridge.tune(y, **arguments)
    with pytest.raises(ValueError, match="not both"):
        smoothers.Ridge(X, alpha=1, df=2)
    for alpha in (-1, np.nan):
        with pytest.raises(ValueError, match="zero or positive"):
            smoothers.Ridge(X, alpha)
    with pytest.raises(ValueError, match="lam= or df="):
        smoothers.SmoothingSpline(X[:, 0])(y)
    with pytest.raises(ValueError, match="undefined at every k"):
        smoothers.KNeighbors(X).tune(y, grid=[1])
