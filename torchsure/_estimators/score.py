"""The one curve that the stop follows, from the estimators that a run has."""

import math
from collections.abc import Mapping


def stopping_score(metrics: Mapping[str, float], sure_applies: bool) -> float:
    """``sure_applies`` is false with groups, windows or a loss other than squared error."""
    sure, folds = metrics.get("smoothed_risk", math.nan), metrics.get("new_risk", math.nan)
    if math.isnan(folds):
        return sure
    if not sure_applies or math.isnan(sure):
        return folds
    return (sure + folds) / 2
