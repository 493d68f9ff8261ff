import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchsure import criteria
from torchsure._estimators.risk import RiskEstimator, Sums, Targets, default_num_probes, df_interval
from torchsure._signs import STEP_PER_NOISE_STD


def estimator(n=400, std=1.0, noise_std=None, **more):
    variance = None if noise_std is None else noise_std**2
    return RiskEstimator(Targets(np.atleast_1d(n).astype(float), np.atleast_1d(std), variance, **more))


def sums(rss, df, noise_std=0.0, probes=4):
    """A reading on which all probes agree."""
    per_probe = np.tile(np.atleast_1d(df).astype(float), (probes, 1))
    total = per_probe.sum(axis=1)
    return Sums(np.atleast_1d(rss).astype(float), per_probe, abs(total), noise_std**2 * total)


class Descent:
    """Kernel gradient descent in its eigenbasis, where the exact df is the sum of the shrinkage factors."""

    def __init__(self, noise_std, n=600, seed=0):
        self.rng, self.noise_std = np.random.default_rng(seed), noise_std
        self.rates = 4 / np.arange(1, n + 1) ** 1.5
        signal = np.zeros(n)
        signal[:10] = math.sqrt(n / 10)
        self.signal, self.y = signal, signal + noise_std * self.rng.standard_normal(n)

    def run(self, risk, epochs=300, given=0.0):
        factors = [1 - np.exp(-self.rates * (epoch + 1)) for epoch in range(epochs)]
        readings = [sums((((1 - f) * self.y) ** 2).sum(), f.sum(), given) for f in factors]
        return [risk.update(epoch, reading) for epoch, reading in enumerate(readings)]


@pytest.mark.parametrize("noise_std", [None, 0.5])
def test_risk_and_gcv_follow_the_formulas_on_the_logged_values(noise_std):
    for metrics in Descent(0.5).run(estimator(600, noise_std=noise_std), 40, noise_std or 0):
        mse, df, std = metrics["train_mse"], metrics["df"], metrics["noise_std"]
        assert metrics["risk"] == pytest.approx(criteria.sure(mse, df, 600, std), rel=1e-12)
        assert metrics["gcv"] == pytest.approx(criteria.gcv(mse, df, 600), rel=1e-12)
        assert metrics["signal_mse"] == pytest.approx(metrics["risk"] - std**2)


def test_error_bars_weigh_the_penalty():
    reading = Sums(np.array([50.0]), np.array([[20.0]]), np.array([15.0]), np.array([3.0]))
    metrics = estimator(100, noise_std=1.0).update(0, reading)
    assert metrics["risk"] == metrics["smoothed_risk"] == pytest.approx(0.5 + 2 * 3 / 100)


@pytest.mark.parametrize("noise_std", [0.05, 0.5, 2.0])
def test_the_noise_level_is_recovered_and_the_step_follows_it_down(noise_std):
    descent = Descent(noise_std)
    spread = math.sqrt((descent.y**2).mean())
    risk = estimator(600, spread)
    assert risk.step_scale == STEP_PER_NOISE_STD
    found = descent.run(risk)[-1]["noise_std"]
    assert found == pytest.approx(noise_std, rel=3 / math.sqrt(2 * 600))
    assert 1 <= risk.step_scale * spread / (STEP_PER_NOISE_STD * found) * 1.01 <= 1.27


def test_the_step_changes_seldom_never_rises_and_has_a_floor():
    risk, scales = estimator(), []
    for epoch, rss in enumerate([*np.geomspace(400, 1e-20, 2000), 400, 4000]):
        risk.update(epoch, sums(rss, 10))
        scales.append(risk.step_scale)
    assert scales == sorted(scales, reverse=True)
    assert len(set(scales)) < 25
    assert 0.001 < scales[-1] < 0.01


def test_a_given_noise_level_keeps_the_step():
    risk = estimator(noise_std=2.0, pilot_variance=[1e-4])
    risk.update(0, sums(1, 10, 2.0))
    assert risk.step_scale == STEP_PER_NOISE_STD


def test_each_group_has_its_own_noise_level():
    metrics = estimator([100, 300], [1.0, 50.0]).update(0, sums([80 * 0.1**2, 290 * 10.0**2], [20, 10]))
    assert metrics["noise_std"] ** 2 == pytest.approx((100 * 0.1**2 + 300 * 10.0**2) / 400)
    assert metrics["risk"] - metrics["train_mse"] == pytest.approx(2 * (20 * 0.1**2 + 10 * 10.0**2) / 400)


def test_a_pilot_caps_the_noise_level_and_sets_the_first_step():
    risk = estimator(pilot_variance=[0.2**2])
    assert risk.step_scale == pytest.approx(STEP_PER_NOISE_STD * 0.2)
    metrics = risk.update(0, sums(100, 40))
    assert metrics["noise_std"] == pytest.approx(0.2)
    assert metrics["smoothed_risk"] == pytest.approx(criteria.sure(0.25, 40, 400, 0.2))


def test_a_pilot_that_is_far_too_high_changes_nothing():
    with_pilot, without = (Descent(0.1).run(estimator(600, pilot_variance=p), 50) for p in ([9.0], None))
    assert with_pilot == without


@pytest.mark.parametrize("probes", [1, 2, 4, 8])
@pytest.mark.parametrize("jitter", [0.0, 1.0])
def test_the_interval_covers_the_trace(probes, jitter):
    rng, n, runs = np.random.default_rng(probes), 200, 1500
    basis = np.linalg.qr(rng.standard_normal((n, n)))[0]
    smoother = basis / (1 + (np.arange(n) / 40) ** 6) @ basis.T
    signs = rng.choice([-1.0, 1.0], (runs, probes, n))
    samples = signs * (signs @ smoother + jitter * rng.standard_normal(signs.shape))
    df, stderr, margin = np.array([df_interval(h.sum(axis=1), (h**2).sum() / probes, n) for h in samples]).T
    covered = (abs(df - np.trace(smoother)) <= margin).mean()
    assert covered == pytest.approx(0.95, abs=4 * math.sqrt(0.95 * 0.05 / runs))
    assert math.sqrt((stderr**2).mean()) == pytest.approx(df.std(), rel=4 / math.sqrt(2 * runs))


@pytest.mark.parametrize("df", [0.0, 400.0])
def test_one_probe_never_claims_to_be_exact(df):
    metrics = estimator().update(0, sums(1, df, probes=1))
    assert all(math.isnan(metrics[name]) for name in ("df_stderr", "df_lower", "df_upper"))


@pytest.mark.parametrize("gap", [1, 7])
def test_smoothing_follows_a_steady_rise_and_passes_the_training_errors_jumps(gap):
    risk = estimator(noise_std=1.0)
    for epoch in range(0, 200, gap):
        metrics = risk.update(epoch, sums(300 + 50 * (epoch % 3), 5 + epoch, 1.0))
        assert metrics["smoothed_risk"] == pytest.approx(metrics["risk"])


def test_smoothing_damps_a_lucky_dip():
    risk = estimator(noise_std=1.0)
    for epoch in range(500):
        risk.update(epoch, sums(300, 100, 1.0, probes=1))
    metrics = risk.update(500, sums(300, 20, 1.0, probes=1))
    assert metrics["risk"] == pytest.approx(0.85)
    assert metrics["smoothed_risk"] == pytest.approx(1.25, abs=0.05 * (1.25 - 0.85))


@pytest.mark.parametrize("df", [380, 400, 450])
def test_nothing_is_made_up_when_the_first_reading_interpolates(df):
    metrics = estimator().update(0, sums(1e-3, df))
    assert all(math.isnan(metrics[name]) for name in ("noise_std", "risk", "smoothed_risk", "signal_mse"))
    assert math.isnan(metrics["gcv"]) == (df >= 400)


def test_interpolating_later_keeps_the_earlier_noise_level():
    risk = estimator()
    before = risk.update(0, sums(90, 40))
    after = risk.update(1, sums(0, 399))
    assert after["noise_std"] == before["noise_std"] == pytest.approx(0.5)
    assert math.isnan(after["smoothed_risk"])


def test_an_exact_fit_with_few_degrees_of_freedom_has_no_noise():
    metrics = estimator().update(0, sums(0, 5))
    assert metrics["noise_std"] == metrics["risk"] == metrics["smoothed_risk"] == 0


@pytest.mark.parametrize("noise_std", [None, 1.0])
def test_a_negative_df_is_logged_but_earns_no_credit(noise_std):
    metrics = estimator(noise_std=noise_std).update(0, sums(200, -80, noise_std or 0))
    assert metrics["df"] == -80
    assert metrics["smoothed_risk"] == pytest.approx(0.5)


@pytest.mark.parametrize(("factor", "words"), [(2, "Lower noise_std"), (3, "negative"), (1 / 3, "too small")])
def test_a_wrong_noise_level_is_contradicted(factor, words):
    risk = estimator(600, noise_std=0.5 * factor)
    Descent(0.5).run(risk, given=0.5 * factor)
    assert words in risk.contradiction()


@pytest.mark.parametrize("n", [30, 600])
def test_the_true_noise_level_is_not_contradicted(n):
    for seed in range(20):
        risk = estimator(n, noise_std=0.5)
        Descent(0.5, n, seed).run(risk, 100, 0.5)
        assert risk.contradiction() is None


def test_a_fit_that_is_still_improving_contradicts_no_small_noise_level():
    risk = estimator(600, noise_std=0.01)
    assert risk.contradiction() is None
    Descent(0.01).run(risk, 20, 0.01)
    assert risk.contradiction() is None


def test_small_residuals_can_be_luck_when_a_few_error_bars_dominate():
    even, uneven = (estimator(noise_std=1.0, noise_evenness=evenness) for evenness in (1.0, 0.01))
    for risk in (even, uneven):
        risk.update(0, sums(120, 10, 1.0))
    assert even.contradiction() is not None
    assert uneven.contradiction() is None


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(st.floats(0, 1e12), st.floats(-1e4, 1e4), st.integers(0, 50)), min_size=1, max_size=12
    ),
    st.sampled_from([None, 0.5]),
    st.sampled_from([None, [0.0], [0.1], [math.inf]]),
    st.sampled_from([1, 4]),
)
def test_any_readings_resume_exactly_from_plain_numbers(readings, noise_std, pilot, probes):
    straight, state = estimator(noise_std=noise_std, pilot_variance=pilot), None
    for rss, df, epoch in readings:
        resumed = estimator(noise_std=noise_std, pilot_variance=pilot)
        if state:
            resumed.load_state_dict(json.loads(state))
        reading = sums(rss, df, noise_std or 0, probes)
        metrics = straight.update(epoch, reading)
        np.testing.assert_equal(resumed.update(epoch, reading), metrics)
        assert not any(map(math.isinf, metrics.values()))
        assert resumed.step_scale == straight.step_scale > 0
        assert resumed.contradiction() == straight.contradiction()
        state = json.dumps(resumed.state_dict(), allow_nan=False)
        assert "np." not in repr(resumed.state_dict())


def test_probes_fall_from_eight_on_small_tables_to_one_on_pictures():
    assert [default_num_probes(n) for n in (1, 400, 64 * 64, 128 * 128, 10**9)] == [8, 8, 4, 1, 1]
