import numpy as np
import pytest
import skimage.data
import torch

from torchsure import noise, smoothers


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
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
