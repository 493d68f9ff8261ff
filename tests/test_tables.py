"""The toolkit on pandas tables: mixed types, labels in another order, and float32."""

import doctest
import importlib

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tests.tables import DATES, HOURS, ORDER, SECONDS, N, X, Y, every_smoother
from torchsure import covariance, criteria, divergence, noise, smoothers


def projection(columns, y):
    columns = np.asarray(columns, dtype=float)
    design = np.column_stack([np.ones(N), (columns - columns.mean(axis=0)) / columns.std(axis=0)])
    return design @ np.linalg.lstsq(design, y, rcond=None)[0]


def nearest_mean(columns, y, k):
    columns = np.asarray(columns, dtype=float)
    return y[((columns[:, None] - columns) ** 2).sum(axis=2).argsort(axis=1)[:, :k]].mean(axis=1)


@pytest.mark.parametrize("single", ["float32", "Float32", "float16"])
@pytest.mark.parametrize("stamps", ["int64", "Int64", "float64", "category"])
@pytest.mark.parametrize("gap", [1, 86_400])
def test_a_float32_column_does_not_blur_unix_seconds(single, stamps, gap):
    seconds = pd.Series(1_700_000_000 + gap * np.arange(N), X.index).astype(stamps)
    frame, y = pd.DataFrame({"a": X["a"].astype(single), "t": seconds}), Y.to_numpy()
    assert smoothers.LeastSquares(frame).df == 3
    assert_allclose(smoothers.LeastSquares(frame)(y), projection(frame, y), atol=1e-9)
    assert smoothers.KNeighbors(frame, 5).df == pytest.approx(12)
    assert_allclose(smoothers.KNeighbors(frame, 4)(y), nearest_mean(frame, y, 4))


@pytest.mark.parametrize("offset", [1e3, 1e5, 1e6, 1e7])
def test_float32_with_a_large_offset_is_taken_as_given(offset):
    single, y = (X + offset).astype("float32"), Y.to_numpy()
    assert smoothers.LeastSquares(single).df == 5
    assert_allclose(smoothers.LeastSquares(single)(y), projection(single, y), atol=1e-7)
    for columns in (single, single["a"]):
        assert_allclose(smoothers.KNeighbors(columns)(y), smoothers.KNeighbors(columns.astype(float))(y))


def test_a_float32_copy_of_a_column_or_of_the_constant_adds_nothing():
    shares = np.abs(X.to_numpy(np.float32))
    total = (shares / shares.sum(axis=1, keepdims=True)).sum(axis=1)
    frame = X.assign(kelvin=(X["a"] + 273.15).astype("float32"), t=SECONDS, total=total)
    assert np.ptp(total) > 0
    assert smoothers.LeastSquares(frame).df == 6


@every_smoother
def test_nullable_and_categorical_columns_are_their_values(build):
    plain = X.assign(flag=X["a"] > 0, count=HOURS % 7, size=10 * (HOURS % 3))
    typed = plain.astype({"a": "Float64", "flag": "boolean", "count": "UInt8", "size": "category"})
    expected = build(plain.to_numpy(float))(Y.to_numpy())
    assert_allclose(build(typed)(Y.astype("Float64")), expected)
    assert_allclose(build(typed).predict(plain, Y), expected)
    with pytest.raises(ValueError, match=r"NaN|gaps"):
        build(typed.assign(count=typed["count"].shift()))
    with pytest.raises(ValueError, match="Encode categories"):
        build(X.assign(colour=pd.Categorical(["red", "blue"] * 30)))


@every_smoother
def test_rows_and_columns_are_paired_by_label(build):
    smoother, shuffled = build(X), Y.iloc[ORDER]
    expected = build(X.to_numpy())(Y.to_numpy())
    pd.testing.assert_series_equal(smoother(shuffled), pd.Series(expected, Y.index).iloc[ORDER])
    assert_allclose(smoother.predict(X[list("cadb")], shuffled), expected)
    assert_allclose(smoother.predict(X[list("cadb")].assign(name="other"), Y), expected)
    assert smoother.criteria(shuffled) == smoother.criteria(Y)
    assert_allclose(smoother(Y.reset_index(drop=True)), expected)
    with pytest.raises(ValueError, match="missing, such as 'a'"):
        smoother.predict(X.rename(columns={"a": "z"}), Y)


@pytest.mark.parametrize(
    ("index", "message"),
    [(range(N), "labels or mere positions"), (np.arange(N) // 2 + 1, "they repeat")],
)
def test_an_order_that_labels_cannot_settle_is_refused(index, message):
    smoother, y = smoothers.Ridge(X.set_axis(index)), Y.set_axis(index)
    with pytest.raises(ValueError, match=message):
        smoother(y.iloc[ORDER])
    assert_allclose(smoother(y.to_numpy()), smoother(y))


def test_index_levels_and_time_zones_may_differ():
    index = pd.MultiIndex.from_product([range(6), range(10)], names=["person", "year"])
    smoother, y = smoothers.Ridge(X.set_axis(index)), Y.set_axis(index)
    assert smoother.criteria(y.swaplevel().sort_index()) == smoother.criteria(y)
    index = pd.DatetimeIndex(DATES, tz="UTC")
    y = Y.set_axis(index.tz_convert("Asia/Tokyo").as_unit("ms")).iloc[ORDER]
    assert smoothers.Ridge(X.set_axis(index)).criteria(y) == smoothers.Ridge(X).criteria(Y)


@pytest.mark.parametrize(
    "single",
    [X.astype("float32"), X.astype("Float32"), X.to_numpy("float32"), torch.tensor(X.to_numpy("float32"))],
)
def test_float32_inputs_do_not_round_an_estimators_targets(single):
    y = Y.to_numpy()[:20] + 1e5
    assert divergence(LinearRegression(), y, X=single[:20], exact=True).df == pytest.approx(5, abs=1e-5)


def test_a_fit_that_rounds_away_the_step_or_the_noise_is_refused():
    single = X.to_numpy("float32")

    def fit(y):
        return (
            make_pipeline(StandardScaler(), LinearRegression()).fit(single, y).predict(single).astype(float)
        )

    for offset in (1e3, 1e5):
        with pytest.raises(ValueError, match="computes in float32"):
            divergence(fit, Y + offset, exact=True)
    assert divergence(fit, Y + 1e5, exact=True, step=100).df == pytest.approx(5, abs=0.01)
    with pytest.raises(ValueError, match="computes in float32"):
        divergence(fit, Y + 1e7, 1.0)
    with pytest.raises(ValueError, match="computes in float32"):
        covariance.simulate(fit, Y + 1e8, 1.0, 10)
    assert divergence(fit, Y, exact=True).df == pytest.approx(5, abs=0.01)
    assert divergence(lambda y: y, 1e6 + np.arange(9), 1.0, exact=True).df == pytest.approx(9)


def test_divergence_pairs_by_label():
    leverages = pd.Series(smoothers.LeastSquares(X).leverages, X.index)
    found = divergence(LinearRegression(), Y.iloc[ORDER], X=X, exact=True, step=0.1)
    assert_allclose(found.leverages, leverages.iloc[ORDER])
    assert divergence(lambda y: y.sort_values() / 2, Y.reset_index(drop=True), 1.0).df == pytest.approx(N / 2)
    assert divergence(lambda y: y[list("dcba")] / 2, X, 1.0).df == pytest.approx(2 * N)
    labels = (Y > 0).map({True: "yes", False: "no"}).astype("category")
    fits = [divergence(LogisticRegression(), labels, num_probes=2, X=rows) for rows in (X, X.iloc[ORDER])]
    assert_allclose(fits[0].fitted, fits[1].fitted)
    with pytest.raises(ValueError, match="never NaN"):
        divergence(LogisticRegression(), (Y > 0).astype("boolean").shift(), X=X)


def test_simulations_pair_by_label():
    def simulate(*arguments, **options):
        return covariance.simulate(*arguments, num_draws=10, **options)

    std, per_output = Y.abs() + 1, pd.Series([1.0, 2, 3, 4], X.columns)
    expected = simulate(LinearRegression(), Y, std.to_numpy(), X=X.to_numpy())
    found = simulate(LinearRegression(), Y, std[::-1], X=X.iloc[ORDER])
    assert found.train_error == pytest.approx(expected.train_error)
    assert simulate(np.tanh, X, per_output[::-1]) == simulate(np.tanh, X, torch.arange(1, 5))
    backwards = simulate(np.tanh, Y, sample=lambda rng: (Y + rng.normal(size=N))[::-1])
    assert backwards == simulate(np.tanh, Y, sample=lambda rng: Y + rng.normal(size=N))
    chance = 1 / (1 + np.exp(-X["a"]))
    table = pd.DataFrame({1: chance, 0: 1 - chance})
    found = covariance.simulate_labels(LogisticRegression(), table, 10, X=X.iloc[ORDER])
    expected = covariance.simulate_labels(LogisticRegression(), chance.to_numpy(), 10, X=X)
    assert found.in_sample_error == pytest.approx(expected.in_sample_error)


@pytest.mark.parametrize(
    "criterion",
    [
        criteria.sure,
        criteria.gaussian_aic,
        criteria.gaussian_bic,
        lambda *arguments: criteria.mallows_cp(*arguments, standardized=True),
    ],
)
def test_criteria_pair_by_label(criterion):
    table = pd.DataFrame([[3.0, 2, 50, 1], [2, 5, 60, 2], [1, 9, 70, 3]], index=["line", "cubic", "spline"])
    found = criterion(table[0], table[1][::-1], table[2].iloc[[1, 0, 2]], table[3][::-1])
    assert_allclose(found, criterion(*table.to_numpy().T))


def test_noise_estimates_pair_by_label_and_take_any_group_labels():
    assert noise.from_residuals(Y, (Y + 2).iloc[ORDER], 0) == pytest.approx(2)
    assert noise.from_differences(X["a"], Y.iloc[ORDER]) == noise.from_differences(X["a"], Y.to_numpy())
    group = pd.Series(np.arange(N) % 6, Y.index)
    expected = np.sqrt(Y.groupby(group).var().mean())
    names, days = "site " + group.astype(str), pd.to_datetime(group, unit="D", utc=True)
    for labels in (names, names.astype("category"), days, group + 2**60, pd.concat([names, days], axis=1)):
        assert noise.from_replicates(labels, Y.iloc[ORDER]) == pytest.approx(expected)
        assert noise.from_replicates(labels.to_numpy(), Y) == pytest.approx(expected)
    with pytest.raises(ValueError, match="NaN"):
        noise.from_replicates(names.shift(), Y)


@pytest.mark.parametrize(
    "example",
    [
        divergence,
        criteria.sure,
        smoothers.GradientDescent,
        smoothers.KNeighbors,
        smoothers.LeastSquares,
        smoothers.Ridge,
        smoothers.SmoothingSpline,
    ],
)
def test_the_docstring_examples_run(example):
    result = doctest.testmod(importlib.import_module(example.__module__))
    assert result.attempted > result.failed == 0
