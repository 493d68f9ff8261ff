import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from sklearn.neighbors import KNeighborsRegressor

from torchsure.smoothers import KNeighbors, _neighbors

rng = np.random.default_rng(0)
X, y, new = rng.normal(size=(60, 3)), rng.normal(size=60), rng.normal(size=(9, 3))


@pytest.mark.parametrize("k", [1, 2, 7, 59, 60])
def test_df_is_n_over_k_and_predictions_match_scikit_learn(k):
    smoother = KNeighbors(X, k=k)
    assert smoother.df == pytest.approx(60 / k)
    assert_allclose(smoother.predict(new, y), KNeighborsRegressor(k).fit(X, y).predict(new))


@pytest.mark.parametrize("k", [1, 2, 3, 6, 11, 50])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_tied_rows_share_the_last_places(k, dtype):
    grid = np.random.default_rng(k).integers(4, size=(50, 3))
    distances = cdist(grid, grid, "sqeuclidean")
    edge = np.sort(distances)[:, [k - 1]]
    inside, tied = distances < edge, distances == edge
    expected = (inside + tied * (k - inside.sum(1, keepdims=True)) / tied.sum(1, keepdims=True)) / k
    smoother = KNeighbors((0.1 * grid + 0.7).astype(dtype), k=k)
    assert_allclose(smoother.matrix(), expected, atol=1e-14)
    assert_allclose(smoother.leverages, expected.diagonal())


def test_many_equal_rows_cost_no_more_than_one():
    groups = np.arange(100_000) % 2
    smoother = KNeighbors(groups, k=5)
    assert smoother.df == pytest.approx(2)
    assert_allclose(smoother(groups), groups)


@pytest.mark.parametrize(("df", "k"), [(60, 1), (44, 2), (12, 5), (11.1, 5), (1, 60)])
def test_a_target_df_gives_the_nearest_k(df, k):
    assert KNeighbors(X, df=df).k == k


def test_a_large_search_stops_well_past_its_best(monkeypatch):
    rng = np.random.default_rng(1)
    x = rng.random(3000)
    y = np.sin(40 * x) + 0.2 * rng.normal(size=3000)
    tuning = KNeighbors(x).tune(y)
    assert 1 < 3 * tuning.value < tuning.values.max() < 500
    monkeypatch.setattr(_neighbors, "_MAX_NEIGHBOURS", 3000 * 2 * tuning.value)
    assert KNeighbors(x).tune(y).value == tuning.value


@pytest.mark.parametrize("k", [0, 61, 2.5, "3"])
def test_a_bad_k_is_refused(k):
    with pytest.raises(ValueError, match="k must be a whole number from 1 to 60"):
        KNeighbors(X, k=k)


def test_a_table_too_large_is_refused_but_df_is_known():
    smoother = KNeighbors(np.arange(20_000), k=10_000)
    assert smoother.df == pytest.approx(2)
    with pytest.raises(MemoryError, match="smaller k"):
        smoother(np.zeros(20_000))
