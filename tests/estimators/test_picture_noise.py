import functools
import math

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter
from scipy.signal import correlate2d

from benchmarks import noise_kinds
from benchmarks.pictures import load_picture
from torchsure._estimators.picture_noise import contradicts, estimate_noise

SIDE = 128
# About a sixth of the pixels' frequencies are used, and σ has half the relative error of σ².
TOLERANCE = 4 * math.sqrt(6 / (2 * SIDE**2))


def rng(seed=0):
    return np.random.default_rng(seed)


def draw(seed):
    return rng(seed).standard_normal((1, SIDE, SIDE))


@functools.cache
def picture(name, size=64, colour=False):
    return load_picture(name, size, colour).double().numpy().reshape(-1, size, size)


def white_std(planes, observed=None):
    found = estimate_noise(planes, observed)
    assert found.kind == "white"
    return math.sqrt(found.variance.mean())


def probes(found):
    return np.sqrt(found.variance) * found.colour(rng(9).choice([-1.0, 1.0], (16, *found.variance.shape)))


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
@pytest.mark.parametrize(
    "clean",
    [0, np.indices((SIDE, SIDE)).sum(axis=0) // 40 % 2, 2 * gaussian_filter(draw(1), 1.5)],
    ids=["flat", "edges", "texture"],
)
def test_white_noise_is_found_in_any_units(clean, scale):
    assert white_std(scale * (100 + clean + 0.1 * draw(0))) / scale == pytest.approx(0.1, rel=TOLERANCE)


def test_the_white_level_is_the_number_that_stored_runs_hold():
    assert white_std(draw(0) + gaussian_filter(draw(1), 1)) ** 2 == pytest.approx(
        1.0025425183565688, rel=1e-12
    )


@pytest.mark.parametrize("std", [0.01, 0.05, 0.2])
@pytest.mark.parametrize("name", ["camera", "coins", "text", "grass", "gravel", "brick", "phantom"])
def test_white_noise_is_found_white_on_photographs_and_textures(name, std):
    found = estimate_noise(noise_kinds.white(picture(name), std, rng()))
    assert found.kind == "white"
    assert found.colour(white := draw(0)) is white
    assert "white" in found.describe()


@pytest.mark.parametrize(("name", "shrink"), [("gravel", 4), ("brick", 4), ("brick", 8)])
def test_a_shrunken_texture_with_the_spectrum_of_correlated_noise_is_not_taken_for_it(name, shrink):
    clean = picture(name, 512)[:, : 64 * shrink, : 64 * shrink].reshape(1, 64, shrink, 64, shrink)
    assert estimate_noise(noise_kinds.white(clean.mean(axis=(2, 4)), 0.02, rng())).kind == "white"


@pytest.mark.parametrize("name", ["astronaut", "chelsea", "coffee"])
def test_white_noise_is_found_white_in_colour_and_when_clipped(name):
    noisy = noise_kinds.white(picture(name, colour=True), 0.05, rng())
    assert estimate_noise(noisy).kind == estimate_noise(np.round(255 * noisy.clip(0, 1))).kind == "white"


def test_noise_that_varies_across_a_flat_picture_gives_its_mean_variance():
    assert white_std(draw(0) * np.sqrt(np.linspace(0.2, 1.8, SIDE))) == pytest.approx(1, rel=TOLERANCE)


def test_a_saturated_region_and_a_constant_channel_are_left_out():
    planes = np.concatenate([5 + draw(0), np.ones((1, SIDE, SIDE))])
    planes[0, :, :40] = 0
    found = estimate_noise(planes)
    assert found.kind == "white"
    assert np.sqrt(found.variance[0]) == pytest.approx(1, rel=2 * TOLERANCE)
    assert 0 < found.variance[1].max() < 1e-5


def test_nothing_is_said_of_a_picture_that_is_constant_small_or_nearly_all_gaps():
    assert estimate_noise(np.ones((1, SIDE, SIDE))) is None
    assert estimate_noise(draw(0)[:, :16]) is None
    assert estimate_noise(draw(0), draw(1) > 2) is None
    assert estimate_noise(draw(0), draw(1) > 9) is None


@pytest.mark.parametrize(
    "observed",
    [draw(1) > 0, gaussian_filter(draw(1), 4) > 0, np.broadcast_to(draw(1)[:, :, :1] > 0, (1, SIDE, SIDE))],
    ids=["pixels", "holes", "lines"],
)
def test_gaps_are_not_data_whatever_fills_them(observed):
    noisy = noise_kinds.white(picture("moon", SIDE), 0.1, rng())
    found = white_std(noisy * observed, observed)
    assert found == pytest.approx(0.1, rel=TOLERANCE / math.sqrt(observed.mean()))
    assert white_std(np.where(observed, noisy, np.nan), observed) == found


@pytest.mark.parametrize("name", ["camera", "phantom"])
def test_undersampled_k_space_is_white_and_its_level_errs_high(name):
    k_space = noise_kinds.white(np.fft.fftshift(np.fft.fft2(picture(name), norm="ortho")), 0.1, rng())
    lines = np.broadcast_to(
        (rng(1).random((64, 1)) < 0.4) | (abs(np.arange(-32, 32)) < 4)[:, None], (2, 64, 64)
    )
    assert 0.09 < white_std(np.concatenate([k_space.real, k_space.imag]), lines) < 0.2


@pytest.mark.parametrize("name", ["phantom", "camera", "astronaut"])
def test_whole_photon_counts_give_their_gain_exactly(name):
    clean = picture(name)
    found = estimate_noise(noise_kinds.photons(clean, 20, rng()).astype(np.float32).astype(float))
    assert (found.kind, found.gain) == ("signal-dependent", pytest.approx(1 / 20))
    assert found.variance.min() > 0
    for part in (clean > 0.5, (clean > 0.1) & (clean < 0.3)):
        # Smoothing the intensity moves up to a third of a thin edge's variance to its neighbours.
        assert found.variance[part].mean() == pytest.approx(clean[part].mean() / 20, rel=0.35)
    assert "growing in variance by 0.05" in found.describe()


@pytest.mark.parametrize("gain", [None, 0.02])
@pytest.mark.parametrize("observed", [None, draw(1) > -0.5], ids=["whole", "gaps"])
def test_counts_with_read_noise_are_a_line_in_the_intensity(gain, observed):
    clean = np.linspace(0, 1, SIDE) * np.ones((1, SIDE, 1))
    found = estimate_noise(noise_kinds.photons(clean, 50, rng()) + 0.07 * draw(2), observed, gain=gain)
    assert found.kind == "signal-dependent"
    for half in (clean < 0.5, clean > 0.5):
        expected = math.sqrt(clean[half].mean() / 50 + 0.07**2)
        assert math.sqrt(found.variance[half].mean()) == pytest.approx(expected, rel=1.7 * TOLERANCE)


@pytest.mark.parametrize(
    ("kind", "std", "name", "colour"),
    [
        (noise_kinds.correlated, 0.1, "camera", False),
        (noise_kinds.correlated, 0.1, "moon", False),
        (noise_kinds.demosaiced, 0.15, "chelsea", True),
        (noise_kinds.jpeg, 0.05, "moon", False),
        (noise_kinds.jpeg, 0.15, "chelsea", True),
    ],
)
def test_probes_take_on_correlated_noise_as_a_smoother_sees_it(kind, std, name, colour):
    clean = picture(name, SIDE, colour)
    noisy = kind(clean, std, rng())
    found = estimate_noise(noisy)
    assert found.kind == "correlated"
    assert "correlated, by 0." in found.describe()

    def optimism(noise):
        """What a blur of the channels' mean fits of this noise."""
        grey = noise.mean(axis=-3)
        return (grey * gaussian_filter(grey, 1, axes=(-2, -1))).mean()

    # The flattest blocks leave some picture in and some noise out, so this is a bound, not a standard error.
    assert optimism(probes(found)) == pytest.approx(optimism(noisy - clean), rel=0.4)
    assert optimism(probes(estimate_noise(noisy, correlation=0))) < 0.5 * optimism(noisy - clean)


@pytest.mark.parametrize(
    ("correlation", "expected"),
    [
        (noise_kinds.BOX_CORRELATION, {(0, 1): 2 / 3, (1, 1): 4 / 9, (2, 0): 1 / 3, (0, 3): 0}),
        ([[1, 2, 1]], {(0, 1): 0.5, (1, 0): 0}),
        (0.5, {(0, 1): 0.5, (1, 0): 0.5}),
        (-0.3, {(0, 1): -0.3}),
    ],
)
def test_a_given_correlation_is_that_of_the_probes(correlation, expected):
    found = estimate_noise(draw(0)[:, :, :99], noise_std=2.0, correlation=correlation)
    unit = probes(found) / 2
    for lag, value in {(0, 0): 1, **expected}.items():
        products = (unit * np.roll(unit, lag, axis=(-2, -1))).mean(axis=(1, 2, 3))
        assert abs(products.mean() - value) < 4 * products.std(ddof=1) / math.sqrt(len(products))
    assert "estimated" not in found.describe()


def test_the_level_is_estimated_under_a_given_correlation():
    noisy = noise_kinds.correlated(picture("moon", SIDE), 0.1, rng())
    found = estimate_noise(noisy, correlation=noise_kinds.BOX_CORRELATION)
    assert math.sqrt(found.variance.mean()) == pytest.approx(0.1, rel=2 * TOLERANCE)


def test_given_values_override_the_picture():
    counts = noise_kinds.photons(picture("camera"), 20, rng())
    assert estimate_noise(counts, gain=0).kind == "white"
    assert estimate_noise(counts, noise_std=0.3).variance == pytest.approx(0.09)
    assert estimate_noise(np.full((1, 8, 8), 2.0), noise_std=0.5, gain=3).variance == pytest.approx(6.25)
    assert estimate_noise(np.zeros((2, 8, 8)), noise_std=[1, 2]).variance[:, 0, 0].tolist() == [1, 4]
    smooth = noise_kinds.correlated(picture("moon"), 0.1, rng())
    assert [estimate_noise(smooth, noise_std=std).kind for std in (0.1, 0.01)] == ["correlated", "white"]


@pytest.mark.parametrize("kernel", [np.ones((3, 3)), np.ones((2, 2)), np.array([[0, 1, 2]])])
def test_a_filter_in_place_of_its_autocorrelation_is_refused_with_a_remedy(kernel):
    with pytest.raises(ValueError, match="correlate2d"):
        estimate_noise(draw(0), correlation=kernel)
    assert estimate_noise(draw(0), correlation=correlate2d(kernel, kernel)).kind == "correlated"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (dict(correlation=1), "between -1 and 1"),
        (dict(correlation=np.zeros((3, 3))), "No noise has"),
        (dict(gain=-1), "from 0 up"),
        (dict(noise_std=[1, 2]), "each channel or pixel"),
        (dict(noise_std=0), "positive"),
    ],
)
def test_impossible_values_are_refused(given, message):
    with pytest.raises(ValueError, match=message):
        estimate_noise(draw(0), **given)


@pytest.mark.parametrize("kind", [noise_kinds.white, noise_kinds.correlated, noise_kinds.jpeg])
@pytest.mark.parametrize("name", ["camera", "moon", "grass"])
def test_a_level_in_the_wrong_units_is_contradicted_either_way(name, kind):
    noisy = kind(picture(name), 0.1, rng())
    assert "own units" in contradicts(0.1, 255 * noisy)
    assert "own units" in contradicts(25.5, noisy)
    assert contradicts(0.1, noisy) is contradicts(25.5, 255 * noisy) is None


@pytest.mark.parametrize("name", ["grass", "gravel", "brick", "phantom"])
def test_a_clean_texture_does_not_contradict_a_small_level(name):
    assert contradicts(1e-4, picture(name)) is contradicts(0.5, 255 * picture(name)) is None
