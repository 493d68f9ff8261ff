import math

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from torchsure.pilot import picture_variance

SIDE = 128
# About a sixth of the pixels' frequencies are used, and σ has half the relative error of σ².
TOLERANCE = 4 * math.sqrt(6 / (2 * SIDE**2))


def draw(seed):
    return np.random.default_rng(seed).standard_normal((SIDE, SIDE))


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
@pytest.mark.parametrize(
    "clean",
    [
        np.zeros((SIDE, SIDE)),
        np.indices((SIDE, SIDE)).sum(axis=0) // 40 % 2,
        2 * gaussian_filter(draw(1), 1.5),
    ],
    ids=["flat", "edges", "texture"],
)
def test_it_finds_known_noise_in_any_units(clean, scale):
    found = math.sqrt(picture_variance(scale * (100 + clean + 0.1 * draw(0))))
    assert found / scale == pytest.approx(0.1, rel=TOLERANCE)


def test_noise_that_varies_across_the_picture_gives_its_mean_variance():
    noise = draw(0) * np.sqrt(np.linspace(0.2, 1.8, SIDE))
    assert math.sqrt(picture_variance(noise)) == pytest.approx(1, rel=TOLERANCE)


def test_a_saturated_region_is_left_out():
    picture = draw(0)
    picture[:, :40] = 0
    assert math.sqrt(picture_variance(picture)) == pytest.approx(1, rel=2 * TOLERANCE)


def test_a_constant_picture_says_nothing():
    assert picture_variance(np.ones((SIDE, SIDE))) == math.inf
