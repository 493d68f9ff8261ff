"""darts: forecasts from windows of many short series, and from overlapping windows of one long series."""

from functools import partial

import numpy as np
from darts import TimeSeries
from darts.models import NBEATSModel, NLinearModel
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.libraries.case import EPOCHS, QUIET, Case, noisy

PAST, HORIZON = 12, 3
PHASES = np.random.default_rng(0).uniform(0, 2 * np.pi, (96, 1))
SHORT = noisy(np.sin(PHASES + np.arange(PAST + HORIZON) / 2))
LONG = noisy(np.sin(np.arange(110) / 2))
WINDOWS = sliding_window_view(LONG, PAST + HORIZON)
NBEATS = partial(NBEATSModel, num_stacks=2, num_layers=2, layer_widths=16)


def trained(kind, series, callbacks):
    model = kind(
        input_chunk_length=PAST,
        output_chunk_length=HORIZON,
        n_epochs=EPOCHS,
        optimizer_kwargs={"lr": 0.005},
        random_state=0,
        pl_trainer_kwargs=QUIET | {"callbacks": callbacks},
    )
    return model.fit(series)


def forecasts(model, windows):
    pasts = [TimeSeries.from_values(window[:PAST]) for window in windows]
    return np.stack([forecast.values() for forecast in model.predict(HORIZON, pasts)])


def fit_short(targets, callbacks, kind):
    """Each series is one window long, so no target is also an input."""
    series = [TimeSeries.from_values(values) for values in np.hstack([SHORT[:, :PAST], targets])]
    return forecasts(trained(kind, series, callbacks), SHORT)


def fit_long(targets, callbacks):
    values = np.concatenate([LONG[:PAST], targets[:, 0], targets[-1, 1:]])
    return forecasts(trained(NBEATS, TimeSeries.from_values(values), callbacks), WINDOWS)


CASES = [
    Case("N-BEATS, many series", SHORT[:, PAST:], partial(fit_short, kind=NBEATS)),
    Case(
        "NLinear, many series",
        SHORT[:, PAST:],
        partial(fit_short, kind=partial(NLinearModel, normalize=True)),
    ),
    Case("N-BEATS, one series", WINDOWS[:, PAST:], fit_long, has_df=False),
]
