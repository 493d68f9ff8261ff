"""The toolkit on dates and durations, in every unit and container."""

import datetime

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.interpolate import make_smoothing_spline

from tests.tables import DATES, HOURS, SECONDS, X, Y, every_smoother
from torchsure import noise, smoothers

ZONED = DATES.dt.tz_localize("UTC").dt.tz_convert("Europe/Paris")
TIMES = {
    **{unit: DATES.dt.as_unit(unit) for unit in ("s", "ms", "us", "ns")},
    "zoned": ZONED,
    "index": pd.DatetimeIndex(ZONED),
    "categorical": ZONED.astype("category"),
    "timestamps": list(ZONED),
    "datetimes": [moment.to_pydatetime() for moment in ZONED],
    "days": [datetime.date(2020, 1, 1) + datetime.timedelta(int(day)) for day in HOURS],
    "numpy days": np.datetime64("1500-01-01") + HOURS,
    "numpy scalars": list(np.datetime64("2020-01-01") + HOURS),
    "nanoseconds apart": np.datetime64("2024-01-01", "ns") + HOURS,
    "integer nanoseconds": 1_700_000_000 * 10**9 + HOURS,
    "periods": DATES.dt.to_period("h"),
    "durations": DATES - DATES[0],
    "timedeltas": [datetime.timedelta(milliseconds=int(count)) for count in HOURS],
}


@pytest.mark.parametrize("name", TIMES)
def test_times_give_the_fit_to_the_same_instants_as_numbers(name):
    times, y = TIMES[name], Y.to_numpy()
    expected = make_smoothing_spline(HOURS, y, lam=1e-3 * np.ptp(HOURS) ** 3)(HOURS)
    spline = smoothers.SmoothingSpline(times, 1e-3)
    assert_allclose(spline(y), expected, atol=1e-7)
    assert_allclose(spline.predict(times[5:9], y), expected[5:9], atol=1e-7)
    for build in (smoothers.LeastSquares, smoothers.KNeighbors, smoothers.KernelRidge):
        assert_allclose(build(times)(y), build(HOURS)(y), atol=1e-8)
    assert noise.from_differences(times, y) == pytest.approx(noise.from_differences(HOURS, y))


@every_smoother
def test_a_column_of_dates_counts_as_unix_seconds(build):
    dated, numeric = X.assign(t=ZONED.array), X.assign(t=SECONDS)
    elsewhere = dated.assign(t=dated["t"].dt.tz_convert("Asia/Tokyo").dt.as_unit("ns"))[3:]
    assert_allclose(build(dated).predict(elsewhere, Y), build(numeric)(Y)[3:], atol=1e-8)
    if hasattr(build(dated), "coefficients"):
        assert_allclose(np.append(*build(dated).coefficients(Y)), np.append(*build(numeric).coefficients(Y)))


@pytest.mark.parametrize(
    ("new", "message"),
    [
        (SECONDS, "holds numbers, but"),
        (ZONED, "with a time zone, but"),
        (DATES.shift(), "NaT"),
        ([DATES[0], None], "None among its dates"),
        ([DATES[0], ZONED[0]], "Use one kind"),
        (np.array([1], "timedelta64[M]"), "lengths vary"),
    ],
)
def test_times_that_cannot_be_compared_are_refused(new, message):
    with pytest.raises(ValueError, match=message):
        smoothers.SmoothingSpline(DATES, df=5).predict(new, Y.to_numpy())


@pytest.mark.parametrize("y", [TIMES["numpy scalars"], TIMES["durations"], DATES.astype("category")])
def test_times_as_targets_need_a_unit(y):
    with pytest.raises(ValueError, match="need a unit"):
        smoothers.Ridge(X)(y)
