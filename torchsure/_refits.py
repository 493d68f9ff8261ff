"""Running a user's fitting procedure on many sets of targets."""

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from joblib import Parallel, delayed
from tqdm.auto import tqdm

from torchsure._arrays import Array, as_shape, like

Refit = Callable[[Array], Array]

PROGRESS_DELAY_SECONDS = 2.0


def as_refit(fit: Any, X: Any, template: Any) -> Refit:
    """Wrap a function of the targets, or an estimator with its inputs, as a checked map between arrays.

    The procedure gets its own copy of the targets, as the same kind of object as ``template``.
    """
    if X is None and not callable(fit):
        raise TypeError(
            "fit must be a function from targets to fitted values, or an estimator together with its "
            f"inputs as X=. Got {type(fit).__name__} and no X."
        )
    if X is not None and not (hasattr(fit, "fit") and hasattr(fit, "predict")):
        raise TypeError("X= is for an estimator with fit and predict. A function takes the targets alone.")

    def refit(y: Array) -> Array:
        targets = like(y.copy(), template)
        fitted = fit(targets) if X is None else fitted_copy(fit, X, targets).predict(X)
        return as_shape(fitted, "The fit's output", y.shape)

    return refit


def fitted_copy(estimator: Any, X: Any, y: Any, **options: Any) -> Any:
    """Fit a copy, so that the user's estimator is untouched and no fit starts from an earlier one."""
    fresh = getattr(estimator, "__sklearn_clone__", lambda: copy.deepcopy(estimator))()
    fresh.fit(X, y, **options)
    return fresh


def run_all(
    work: Callable[[Any], Any], items: Iterable[Any], total: int, n_jobs: int | None, progress: bool
) -> Iterator[Any]:
    """Yield ``work(item)`` in order. A progress bar appears once the work has proved long."""
    results = Parallel(n_jobs=n_jobs, return_as="generator")(delayed(work)(item) for item in items)
    yield from tqdm(
        results,
        total=total,
        desc="Refitting",
        delay=PROGRESS_DELAY_SECONDS,
        disable=not progress,
        leave=False,
    )
