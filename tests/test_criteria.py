import math

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

from torchsure import criteria

rng = np.random.default_rng(0)
X = sm.add_constant(rng.normal(size=(80, 7)))
y = X[:, :4].sum(axis=1) + 1.5 * rng.normal(size=80)
NESTED = [sm.OLS(y, X[:, :df]).fit() for df in range(1, 9)]
MSE, DF = np.array([fit.ssr / 80 for fit in NESTED]), np.arange(1, 9)


def test_worked_values_are_plain_floats():
    values = criteria.optimism(10, 100, 2.0), criteria.sure(3.0, 10, 100, 2.0), criteria.gcv(1.0, 50, 100)
    assert values == pytest.approx((0.8, 3.8, 4.0))
    assert {type(value) for value in values} == {float}


def test_gcv_is_infinite_from_interpolation_on():
    assert criteria.gcv([0.0, 0.0, 1.0], [5, 10, 20], 10).tolist() == [0, math.inf, math.inf]


def test_gaussian_criteria_match_statsmodels():
    assert_allclose(criteria.gaussian_log_likelihood(MSE, 80), [fit.llf for fit in NESTED])
    assert_allclose(80 * criteria.gaussian_aic(MSE, DF, 80), [fit.aic for fit in NESTED])
    assert_allclose(80 * criteria.gaussian_bic(MSE, DF, 80), [fit.bic for fit in NESTED])
    known = [fit.model.loglike(fit.params, scale=1.5**2) for fit in NESTED]
    assert_allclose(criteria.gaussian_log_likelihood(MSE, 80, 1.5), known)


def test_criteria_from_a_log_likelihood_match_statsmodels():
    fit = sm.Logit(y > 1, X).fit(disp=False)
    assert_allclose(
        [criteria.aic(fit.llf, 8, 80), criteria.bic(fit.llf, 8, 80)], [fit.aic / 80, fit.bic / 80]
    )


def test_cp_and_aic_agree_for_the_gaussian_model():
    cp, aic = criteria.mallows_cp(MSE, DF, 80, 1.5), criteria.gaussian_aic(MSE, DF, 80, 1.5)
    assert_allclose(aic, cp / 1.5**2 + math.log(2 * math.pi * 1.5**2))
    assert cp.argmin() == aic.argmin()


def test_standardized_cp_of_the_model_that_gave_sigma_is_its_size():
    std = math.sqrt(NESTED[-1].scale)
    assert criteria.mallows_cp(MSE[-1], 8, 80, std, standardized=True) == pytest.approx(8)


def test_sure_is_unbiased_for_the_error_on_fresh_targets():
    rng = np.random.default_rng(1)
    targets, fresh = 2 * rng.normal(size=(2, 2000, 40)) + np.linspace(0, 3, 40)
    fitted = targets / 2
    gaps = criteria.sure(((targets - fitted) ** 2).mean(1), 20, 40, 2.0) - ((fresh - fitted) ** 2).mean(1)
    assert abs(gaps.mean()) < 4 * gaps.std() / math.sqrt(2000) < criteria.optimism(5, 40, 2.0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: criteria.sure(-1, 1, 10, 1), "train_mse must be at least 0"),
        (lambda: criteria.sure(1, 1, 10, -1), "noise_std must be at least 0"),
        (lambda: criteria.gcv(1, 1, 0), "n must be at least 1"),
        (lambda: criteria.aic(math.nan, 1, 10), "NaN"),
        (lambda: criteria.gcv(np.ones((3, 1)), np.ones(3), 10), "one shape"),
        (lambda: criteria.gaussian_aic(0, 1, 10), "no maximum"),
        (lambda: criteria.gaussian_aic(1, 1, 10, 0), "must be positive"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
