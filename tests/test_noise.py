import numpy as np
import pytest
import skimage.data
import torch

from torchsure import noise, smoothers
from torchsure._data.planes import as_planes


def assert_recovers(estimate, signal, noise_std, draws=100):
    """The mean of σ̂² is σ² within four standard errors, and those are under a tenth of it."""
    rng = np.random.default_rng(0)
    ratios = [estimate(signal + noise_std * rng.normal(size=signal.shape)) / noise_std for _ in range(draws)]
    squares = np.square(ratios)
    assert abs(squares.mean() - 1) < 4 * squares.std() / np.sqrt(draws) < 0.1


def test_residuals_of_least_squares():
    X = np.random.default_rng(1).normal(size=(120, 59))
    fit = smoothers.LeastSquares(X)
    assert_recovers(lambda y: noise.from_residuals(y, fit(y)[:, None], fit.df), X.sum(axis=1), 0.3)


@pytest.mark.parametrize("decimals", [15, 2])
def test_differences_along_an_unsorted_uneven_input(decimals):
    x = np.random.default_rng(1).random(200).round(decimals)
    assert_recovers(lambda y: noise.from_differences(x, y), np.sin(6 * x) + 500 * x, 0.1)


def test_differences_ignore_the_order_of_tied_rows():
    rng = np.random.default_rng(0)
    x, y = rng.integers(9, size=80), rng.normal(size=80)
    order = np.argsort(y)
    assert noise.from_differences(x[order], y[order]) == pytest.approx(noise.from_differences(x, y))


def test_replicates_need_no_smooth_signal():
    X = np.random.default_rng(1).integers(8, size=(150, 2))
    assert_recovers(lambda y: noise.from_replicates(X, y), 100.0 * (X.sum(axis=1) % 2), 2.0)


def test_wavelet_detail_of_a_smooth_picture():
    rows, columns = np.mgrid[:48, :40]
    assert_recovers(noise.from_wavelet, np.sin(rows / 9) * np.cos(columns / 7) + (rows > 20), 0.05)


@pytest.mark.parametrize("layout", [lambda p: p, lambda p: torch.tensor(p).permute(2, 0, 1)[None]])
def test_wavelet_detail_of_a_photograph_with_channels_first_or_last(layout):
    picture = skimage.data.astronaut()[:200, 100:300] / 255
    noisy = picture + 0.1 * np.random.default_rng(0).normal(size=picture.shape)
    assert noise.from_wavelet(layout(noisy)) == pytest.approx(0.1, rel=0.03)


def test_wavelet_detail_ignores_a_saturated_region():
    picture = 0.5 + 0.1 * np.random.default_rng(0).normal(size=(200, 200))
    picture[:120] = 1
    assert noise.from_wavelet(picture) == pytest.approx(0.1, rel=0.05)
    assert noise.from_wavelet(np.ones((8, 8))) == 0


def cube(stds):
    """Bands last, each with its own brightness and its own noise."""
    rng = np.random.default_rng(0)
    scene = skimage.data.moon()[:96, :80, None] / 255 + rng.random(len(stds))
    return scene + stds * rng.normal(size=scene.shape)


@pytest.mark.parametrize("estimate", [noise.from_wavelet, noise.from_picture])
def test_a_cube_gives_the_same_with_its_bands_first_or_last(estimate):
    last = cube(np.linspace(0.05, 0.2, 30))
    assert estimate(last) == estimate(np.moveaxis(last, -1, 0)) == estimate(torch.tensor(last)[None])


def test_a_picture_gives_its_noise_by_channel_and_by_pixel():
    stds = np.array([0.05, 0.1, 0.2])
    picture = cube(stds)
    # A sixth of the frequencies are used, and σ has half the relative error of σ².
    tolerance = 4 * np.sqrt(6 / (2 * 96 * 80))
    by_channel = noise.from_picture(picture, per="channel")
    assert by_channel == pytest.approx(stds, rel=tolerance)
    assert noise.from_picture(picture) == pytest.approx(np.sqrt(np.mean(by_channel**2)))
    np.testing.assert_allclose(
        noise.from_picture(picture, per="pixel"), np.broadcast_to(by_channel, picture.shape)
    )


def test_a_picture_of_counts_has_the_root_of_its_intensity_for_noise():
    rate = np.linspace(5, 100, 64) * np.ones((48, 1))
    std = noise.from_picture(np.random.default_rng(0).poisson(rate), per="pixel")
    # The mean of a column's 48 counts has a variance of rate / 48.
    assert (np.abs((std**2 - rate).mean(axis=0)) < 4 * np.sqrt(rate[0] / 48)).all()


def test_gaps_in_a_picture_are_left_out_by_a_mask_that_broadcasts():
    mask = np.random.default_rng(1).random((96, 80)) < 0.5
    picture = cube(np.full(3, 0.1)) * mask[..., None]
    with pytest.raises(ValueError, match="axis of length one"):
        noise.from_picture(picture, observed=mask)
    found = noise.from_picture(picture, observed=mask[..., None])
    assert found == pytest.approx(0.1, rel=4 * np.sqrt(6 / (2 * 3 * mask.sum())))


def test_a_picture_too_small_for_blocks_is_sent_to_the_wavelet():
    small = np.random.default_rng(0).normal(size=(20, 20))
    with pytest.raises(ValueError, match="from_wavelet"):
        noise.from_picture(small)
    assert noise.from_wavelet(small) == pytest.approx(1, abs=4 * 1.17 / np.sqrt(17**2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: noise.from_residuals([1, 2, 3], [1, 2, 3], df=3), "interpolates"),
        (lambda: noise.from_residuals([1, 2, 3], [1, 2], df=1), "must match"),
        (lambda: noise.from_residuals(np.ones((3, 2)), np.ones((3, 2)), df=1), "one column at a time"),
        (lambda: noise.from_differences([1, 2], [1, 2]), "at least 3 rows"),
        (lambda: noise.from_differences([1, 2, 3], [1, 2, np.nan]), "NaN"),
        (lambda: noise.from_replicates([1, 2, 3], [1, 2, 3]), "No two rows"),
        (lambda: noise.from_wavelet(np.ones(100)), "4 × 4"),
        (lambda: noise.from_wavelet(np.ones((100, 1))), "4 × 4"),
        (lambda: noise.from_picture(np.ones(100)), "a height and a width"),
        (lambda: noise.from_picture(np.ones((32, 32))), "not constant"),
        (lambda: noise.from_picture(np.ones((32, 32)), per="band"), '"channel"'),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("shape", "planes", "axis"),
    [
        ((40, 50), (1, 40, 50), None),
        ((1, 40, 50, 1), (1, 40, 50), None),
        ((1, 3, 40, 50), (3, 40, 50), 1),
        ((40, 50, 3), (3, 40, 50), 2),
        ((40, 50, 30), (30, 40, 50), 2),
        ((40, 40, 100), (100, 40, 40), 2),
        ((100, 40, 40), (100, 40, 40), 0),
        ((2, 40, 50, 3), (6, 40, 50), 3),
    ],
)
def test_the_channel_axis_is_found_first_or_last(shape, planes, axis):
    array = np.arange(np.prod(shape)).reshape(shape)
    found, found_axis = as_planes(array)
    assert (found.shape, found_axis) == (planes, axis)
    assert np.array_equal(found.ravel(), np.moveaxis(array, axis or 0, 0).ravel())
