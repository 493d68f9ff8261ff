"""The truth in each case is the index from which the rows were built."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.datasets import load_breast_cancer, load_diabetes, load_digits, load_iris
from sklearn.metrics import adjusted_rand_score

from torchsure._data.repeats import find_repeats


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def same_partition(found, truth):
    found, truth = np.ravel(found), np.ravel(truth)
    return len(set(zip(found, truth, strict=True))) == len(set(found)) == len(set(truth))


def subjects(rng, count=120, features=10):
    inputs = rng.normal(size=(count, features))
    return inputs, (inputs[:, 0] + rng.normal(size=count)) / 2**0.5


def scans(rng, jitter, times=3, features=10):
    inputs, targets = subjects(rng, features=features)
    subject = rng.permutation(np.repeat(np.arange(len(inputs)), times))
    inputs = inputs[subject] + jitter * rng.normal(size=(len(subject), features))
    return targets[subject], inputs * np.logspace(-3, 5, features), subject


def windows(series, horizon=4, stride=1, lags=12):
    """Targets, flat inputs, and the time of each target."""
    times = sliding_window_view(np.arange(len(series)), lags + horizon)[::stride]
    return series[times[:, lags:]], series[times[:, :lags]].reshape(len(times), -1), times[:, lags:]


RECORDED = {
    "exact": lambda y: y,
    "two decimals": lambda y: y.round(2),
    "one decimal": lambda y: y.round(1),
    "whole": np.round,
    "classes": lambda y: (y > 0) * 1.0,
}


@pytest.mark.parametrize("record", RECORDED.values(), ids=RECORDED)
@pytest.mark.parametrize("extra", [np.tile(np.arange(120), 3), np.arange(200) % 17, np.array([5])], ids=len)
def test_copies_are_one_measurement(rng, record, extra):
    inputs, targets = subjects(rng)
    row = rng.permutation(np.r_[np.arange(120), extra])
    found = find_repeats(record(targets)[row], inputs[row])
    assert same_partition(found.measurement, row)
    assert same_partition(found.cluster, row)
    assert (found.time, found.kind) == (None, "copies of a row")


@pytest.mark.parametrize("features", [0, 2])
def test_copies_are_found_without_telling_inputs(rng, features):
    inputs, targets = rng.integers(2, size=(100, features)), rng.normal(size=100)
    row = np.r_[np.arange(100), np.arange(30 if features else 100)]
    assert same_partition(find_repeats(targets[row], inputs[row]).measurement, row)


def test_one_picture_listed_many_times_is_measured_once(rng):
    found = find_repeats(np.tile(rng.integers(256, size=(8, 8)), (40, 1, 1)), rng.normal(size=(40, 5)))
    assert same_partition(found.measurement, np.tile(np.arange(64), 40))


@pytest.mark.parametrize("record", RECORDED.values(), ids=RECORDED)
@pytest.mark.parametrize("features", [10, 200])
def test_close_scans_share_their_value_however_it_is_rounded(rng, record, features):
    targets, inputs, subject = scans(rng, 0.05, features=features)
    found = find_repeats(record(targets), inputs)
    assert same_partition(found.measurement, subject)
    assert found.kind == "rows that share a measured target"


@pytest.mark.parametrize("jitter", [0.5, 1, 30])
def test_distant_scans_share_an_unrounded_value(rng, jitter):
    targets, inputs, subject = scans(rng, jitter)
    assert same_partition(find_repeats(targets, inputs).measurement, subject)


@pytest.mark.parametrize("times", [3, 2 + np.arange(120) % 3], ids=["three each", "two to four"])
@pytest.mark.parametrize(("jitter", "decimals"), [(0.4, 1), (0.7, 2), (30, 3)])
def test_distant_scans_with_a_rounded_value_are_mostly_right(rng, jitter, decimals, times):
    targets, inputs, subject = scans(rng, jitter, times)
    assert adjusted_rand_score(subject, find_repeats(targets.round(decimals), inputs).cluster) > 0.8


def test_a_detection_limit_is_not_one_subject(rng):
    targets, inputs, subject = scans(rng, 0.6, times=rng.integers(1, 6, size=120))
    found, above = find_repeats(targets.clip(-1), inputs), targets > -1
    assert same_partition(found.cluster[above], subject[above])
    assert len(set(found.cluster[~above])) >= len(set(subject[~above]))


CHANCE = RECORDED | {
    "logarithm of whole": lambda y: np.log(np.round(60 + 10 * y)),
    "heaped": lambda y: np.where(np.arange(len(y)) % 3, (4 * y).round() / 4, y),
    "censored": lambda y: y.clip(0),
    "counts": lambda y: np.random.default_rng(1).poisson(np.exp(1 + y)) * 1.0,
    "rare class": lambda y: (y > 1.8) * 1.0,
    "one-hot": lambda y: np.eye(4)[np.digitize(y, [-1, 0, 1])],
    "several rounded": lambda y: (y[:, None] + np.random.default_rng(1).normal(size=(len(y), 4))).round(),
}


@pytest.mark.parametrize("record", CHANCE.values(), ids=CHANCE)
@pytest.mark.parametrize(("features", "levels"), [(0, 0), (1, 0), (2, 0), (10, 0), (1, 30), (3, 3), (8, 2)])
@pytest.mark.parametrize("noise", [0.2, 1])
def test_values_equal_by_chance_are_not_tied(rng, record, features, levels, noise):
    inputs = rng.integers(levels, size=(400, features)) if levels else rng.normal(size=(400, features))
    signal = inputs @ rng.normal(size=features)
    targets = (signal - signal.mean()) / (signal.std() or 1) + noise * rng.normal(size=400)
    assert find_repeats(record(targets), inputs) is None


@pytest.mark.parametrize("features", [1, 2, 5])
@pytest.mark.parametrize("decimals", [0, 1, 2])
def test_a_rounded_function_without_noise_has_no_replicates(rng, features, decimals):
    inputs = rng.normal(size=(400, features))
    assert find_repeats(inputs.sum(axis=1).round(decimals), inputs) is None


def test_discrete_inputs_that_fix_the_class_are_not_copies(rng):
    inputs = rng.integers(2, size=(400, 8))
    assert find_repeats(inputs.sum(axis=1) > 4, inputs) is None


def test_many_small_classes_are_not_replicates(rng):
    labels = np.repeat(np.arange(80), 5)
    assert find_repeats(labels, rng.normal(size=(80, 10))[labels] + rng.normal(size=(400, 10))) is None


@pytest.mark.parametrize("load", [load_diabetes, load_breast_cancer, load_digits, load_iris])
def test_real_tables_have_no_repeats_but_their_equal_rows(load):
    inputs, targets = load(return_X_y=True)
    found = find_repeats(targets, inputs)
    rows = np.unique(np.column_stack([inputs, targets]), axis=0, return_inverse=True)[1]
    assert found is None or same_partition(found.cluster, rows)


@pytest.mark.parametrize(("horizon", "stride"), [(2, 1), (4, 1), (4, 3), (24, 5)])
@pytest.mark.parametrize("direction", [1, -1])
def test_shuffled_windows_are_put_back_in_order(rng, horizon, stride, direction):
    targets, inputs, times = windows(rng.normal(size=400).cumsum(), horizon, stride)
    order = rng.permutation(len(times))
    found = find_repeats(targets[order, ::direction], inputs[order] @ rng.normal(size=(12, 5)))
    assert same_partition(found.measurement, times[order, ::direction])
    assert np.array_equal(found.time, order if direction == 1 else len(order) - 1 - order)
    assert same_partition(found.cluster, order)
    assert found.kind == "overlapping windows"


@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.parametrize("flattened", [False, True])
def test_windows_with_channels(rng, channels_first, flattened):
    targets, inputs, times = windows(rng.normal(size=(200, 3)), 6, 2)
    truth = 3 * times[..., None] + np.arange(3)
    if channels_first:
        targets, truth = targets.swapaxes(1, 2), truth.swapaxes(1, 2)
    found = find_repeats(targets.reshape(len(times), -1) if flattened else targets, inputs)
    assert same_partition(found.measurement, truth)
    assert np.array_equal(found.time, np.arange(len(times)))


@pytest.mark.parametrize("offset", [0, 1000])
def test_windows_relative_to_the_last_input(rng, offset):
    targets, inputs, times = windows((offset + rng.normal(size=300).cumsum()).astype(np.float32))
    found = find_repeats((targets - inputs[:, -1:]) / np.float32(3), inputs - inputs[:, -1:])
    assert same_partition(found.measurement, times)


def test_windows_of_small_counts_are_ordered_by_their_inputs(rng):
    targets, inputs, times = windows(rng.poisson(2, size=400) * 1.0)
    assert same_partition(find_repeats(targets, inputs).measurement, times)


def test_a_random_subset_of_windows_with_gaps_and_copies(rng):
    series = rng.normal(size=400)
    series[::37] = np.nan
    rows = rng.integers(370, size=300)
    targets, inputs, times = (part[rows] for part in windows(series, 12))
    found, seen = find_repeats(targets, inputs), ~np.isnan(targets)
    assert same_partition(found.measurement[seen], times[seen])
    assert np.all(np.bincount(found.measurement.ravel())[found.measurement[~seen]] == 1)
    assert same_partition(found.cluster, rows)


def test_several_series_are_laid_end_to_end(rng):
    parts = [windows(rng.normal(size=65).round(2)) for _ in range(4)]
    found = find_repeats(*(np.concatenate([part[field] for part in parts]) for field in (0, 1)))
    assert same_partition(found.measurement, [part[2] + 100 * n for n, part in enumerate(parts)])
    assert np.all(np.diff(found.time.reshape(4, 50)) == 1)


def test_a_series_that_wraps_around(rng):
    times = (np.arange(50)[:, None] + np.arange(4)) % 50
    found = find_repeats(rng.normal(size=50)[times], np.empty((50, 0)))
    assert same_partition(found.measurement, times)
    assert np.all(np.diff(found.time) % 50 == 1)


@pytest.mark.parametrize(("horizon", "stride"), [(1, 1), (4, 4)])
@pytest.mark.parametrize("decimals", [0, 1, 9])
def test_windows_that_do_not_overlap_are_not_tied(rng, horizon, stride, decimals):
    targets, inputs, _ = windows((3 * rng.normal(size=800)).round(decimals), horizon, stride)
    assert find_repeats(targets, inputs) is None


@pytest.mark.parametrize("eight_bit", [False, True])
@pytest.mark.parametrize("shape", [(12, 12), (1, 12, 12), (144,)])
def test_patches_of_two_pictures(rng, eight_bit, shape):
    pixels = np.linspace(60, 180, 2 * 36 * 36) + 3 * rng.normal(size=2 * 36 * 36)
    places = sliding_window_view(np.arange(pixels.size).reshape(2, 36, 36), (12, 12), (1, 2))[:, ::3, ::3]
    places = rng.permutation(places.reshape(-1, *shape))
    found = find_repeats((pixels.round() if eight_bit else pixels)[places], rng.normal(size=(len(places), 4)))
    assert same_partition(found.measurement, places)
    assert same_partition(found.cluster, places.reshape(len(places), -1)[:, 0] // 36**2)
    assert (found.time, found.kind) == (None, "overlapping patches")


def test_separate_pictures_with_blank_margins_are_not_tied():
    assert find_repeats(load_digits().images, np.empty((1797, 0))) is None


def test_the_order_of_the_rows_does_not_matter(rng):
    targets, inputs, _ = scans(rng, 0.8)
    order = rng.permutation(len(targets))
    found, again = (find_repeats(targets[rows].round(2), inputs[rows]) for rows in (slice(None), order))
    assert same_partition(found.measurement[order], again.measurement)


@pytest.mark.parametrize("targets", [np.empty(0), np.ones(1), np.ones((50, 3)), np.full((50, 2), np.nan)])
def test_degenerate_targets_have_no_repeats(rng, targets):
    assert find_repeats(targets, rng.normal(size=(len(targets), 3))) is None


def test_rows_must_pair_up():
    with pytest.raises(ValueError, match="3 rows of targets but 2 of inputs"):
        find_repeats(np.arange(3.0), np.zeros((2, 1)))
    assert find_repeats(np.arange(3.0), np.zeros((3, 1))) is None
