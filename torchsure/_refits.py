"""Running a user's fitting procedure on many sets of targets."""

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from joblib import Parallel, delayed
from tqdm.auto import tqdm

from torchsure._arrays import EPS32, Array, as_shape, like
from torchsure._labels import align, align_rows, row_labels

Refit = Callable[[Array], Array]

PROGRESS_DELAY_SECONDS = 2.0


def as_refit(fit: Any, X: Any, template: Any, labelled: Any = None) -> Refit:
    """Wrap a function of the targets, or an estimator with its inputs, as a checked map between arrays.

    The procedure gets its own copy of the targets, as the same kind of object as ``template``. Labelled
    inputs and outputs are put in its order, or in that of ``labelled`` if the template has no labels.
    """
    if X is None and not callable(fit):
        raise TypeError(
            "fit must be a function from targets to fitted values, or an estimator together with its "
            f"inputs as X=. Got {type(fit).__name__} and no X."
        )
    if X is not None and not (hasattr(fit, "fit") and hasattr(fit, "predict")):
        raise TypeError("X= is for an estimator with fit and predict. A function takes the targets alone.")
    index = row_labels(template if labelled is None else labelled)
    X = align_rows(X, index, "X", "the targets")
    # scikit-learn rounds the targets to the type of X. Other libraries may need the type they were given.
    if X is not None and _is_scikit_learn(fit):
        X = _in_float64(X)

    def refit(y: Array) -> Array:
        targets = like(y.copy(), template)
        fitted = fit(targets) if X is None else fitted_copy(fit, X, targets).predict(X)
        if labelled is None:
            fitted = align(fitted, template, "the fit's output", "the targets", derived=True)
        else:
            fitted = align_rows(fitted, index, "the fit's output", "the targets")
        return as_shape(fitted, "The fit's output", y.shape)

    return refit


def _is_scikit_learn(estimator: Any) -> bool:
    parameters = estimator.get_params().values() if hasattr(estimator, "get_params") else []
    parts = [estimator, *(part for part in parameters if hasattr(part, "fit"))]
    return all(type(part).__module__.startswith("sklearn.") for part in parts)


def _in_float64(X: Any) -> Any:
    """X with its narrow floats widened, and everything else as it was."""

    def is_narrow(dtype: Any) -> bool:
        return str(dtype).lower().endswith(("float32", "float16"))

    if hasattr(X, "iloc") and X.ndim == 2:
        return X.astype({label: np.float64 for label, dtype in X.dtypes.items() if is_narrow(dtype)})
    if not is_narrow(getattr(X, "dtype", "")):
        return X
    return X.double() if hasattr(X, "double") else X.astype(np.float64)


def single_precision_error(fitted: Array, steps: Any) -> float:
    """The typical error of (a change in ``fitted``)/``steps``, or 0 unless the values are all float32."""
    with np.errstate(over="ignore"):
        if (fitted.astype(np.float32) != fitted).any():
            return 0.0
    return EPS32 / 4 * float(np.sqrt(np.mean((fitted / steps) ** 2)))


def check_resolves(fitted: Array, steps: Array, limit: float) -> None:
    if single_precision_error(fitted, steps) > limit:
        raise ValueError(
            f"The fit computes in float32, and a step of {steps.min():.3g} is lost in the rounding of values "
            f"as large as {np.abs(fitted).max():.3g}. Centre y, fit in float64, or pass a larger step."
        )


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
