"""Efron's covariance formula by simulation, for any procedure and any noise.

With the true mean μ known, targets can be drawn again and again. The optimism of the training error is then
(2/n) Σ cov(yᵢ, ŷᵢ) (Efron 2004), whether or not the fit is smooth in y.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import stdtrit

from torchsure._arrays import MAX_ENTRIES, Array, as_array, as_count, as_noise_std, as_shape, check_fits
from torchsure._labels import align, column_labels
from torchsure._refits import Refit, as_refit, run_all, single_precision_error
from torchsure._signs import mean_and_stderr

__all__ = ["Estimate", "Simulation", "simulate", "simulate_labels"]


class Estimate(NamedTuple):
    """A simulated quantity and its standard error."""

    value: float
    stderr: float

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec or '.4g'}} ± {self.stderr:{spec or '.2g'}}"

    def __str__(self) -> str:
        return format(self)


@dataclass(frozen=True)
class Simulation:
    """Expectations over the noise. Errors are per target value, or per label.

    in_sample_error = noise + bias_squared + variance exactly, and train_error + optimism within simulation
    error. It is the error on fresh targets at the same inputs.
    """

    df: Estimate
    optimism: Estimate
    train_error: Estimate
    in_sample_error: Estimate
    noise: Estimate
    bias_squared: Estimate
    variance: Estimate


def simulate(
    fit: Any,
    mean: Any,
    noise_std: Any = None,
    num_draws: int = 200,
    *,
    sample: Callable[[np.random.Generator], Any] | None = None,
    X: Any = None,
    seed: int = 0,
    n_jobs: int | None = None,
    progress: bool = True,
) -> Simulation:
    """Refit to many draws of the targets around ``mean``, under squared error. df is Σ cov(yᵢ, ŷᵢ)/σᵢ².

    Args:
        fit: A function from targets to fitted values, or a scikit-learn regressor together with ``X``.
        mean: The true μ. ``fit`` receives targets of the same shape and kind.
        noise_std: σ for Gaussian noise: one number, one per output or one per value.
        num_draws: The number of refits.
        sample: In place of ``noise_std``, a function that draws whole targets y with mean μ from a NumPy
            generator, such as ``lambda rng: rng.poisson(mean)``. df is NaN if some target never varies.
        X: The estimator's inputs. Pandas rows are paired with those of ``mean`` by label.
        seed: The same seed gives the same draws, so two procedures can be compared on them.
        n_jobs: The number of joblib processes. The result does not depend on it.
        progress: Show a progress bar once the work has taken two seconds.
    """
    truth, refit = as_array(mean, "mean"), as_refit(fit, X, mean)
    num_draws, rng = _start(num_draws, truth.size, seed)
    if (noise_std is None) == (sample is None):
        raise ValueError("Give either noise_std, for Gaussian noise, or sample, for any other law.")
    if sample is None:
        std = as_noise_std(noise_std, truth.shape, mean)
        draws, variances = truth + std * rng.standard_normal((num_draws, *truth.shape)), std.ravel() ** 2
    else:
        drawn = (align(sample(rng), mean, "sample's output", "mean", derived=True) for _ in range(num_draws))
        draws = np.stack([as_shape(targets, "sample's output", truth.shape) for targets in drawn])
        variances = None
        _check_centred((draws - truth).reshape(num_draws, -1))
    fits = _refit_all(refit, draws, n_jobs, progress)
    _check_resolved(draws, fits)
    noise, errors = ((values - truth).reshape(num_draws, -1) for values in (draws, fits))
    return _summarise(noise, errors, variances, scale=1 / truth.size)


def simulate_labels(
    fit: Any,
    probabilities: Any,
    num_draws: int = 200,
    *,
    X: Any = None,
    seed: int = 0,
    n_jobs: int | None = None,
    progress: bool = True,
) -> Simulation:
    """Refit a classifier to many draws of the labels 0, 1, …, under 0–1 loss.

    ``probabilities`` has shape (n,) for the chance of label 1, or (n, classes). ``fit`` maps labels to
    predicted labels, or is a classifier together with ``X``. The other arguments are those of `simulate`.

    0–1 loss is half the squared distance between one-hot vectors, so the same formula and split hold. df is
    Σ cov(yᵢ, ŷᵢ) over the labels' mean variance.
    """
    chances = as_array(probabilities, "probabilities")
    if (columns := column_labels(probabilities)) is not None and set(columns) == set(range(len(columns))):
        chances = chances[:, np.argsort(list(columns))]
    if chances.ndim == 1 or chances.shape[1:] == (1,):
        chances = np.column_stack([1 - chances, chances])
    if chances.ndim != 2 or chances.min() < 0 or np.abs(chances.sum(axis=1) - 1).max() > 1e-5:
        raise ValueError("probabilities must lie in [0, 1], with shape (n,) or in rows that sum to 1.")
    (n, classes), variance = chances.shape, float((chances * (1 - chances)).mean())
    if variance == 0:
        raise ValueError("probabilities are all 0 or 1, so the labels never vary. Pass their true chances.")
    num_draws, rng = _start(num_draws, chances.size, seed)
    draws = (rng.random((num_draws, n, 1)) >= chances.cumsum(axis=1)[:, :-1]).sum(axis=2)
    template = probabilities if isinstance(probabilities, torch.Tensor) else None
    fits = _refit_all(as_refit(fit, X, template, labelled=probabilities), draws, n_jobs, progress)
    if not np.isin(fits, range(classes)).all():
        raise ValueError(f"The fit must return labels from 0 to {classes - 1}, not scores or probabilities.")
    noise, errors = (
        ((labels[..., None] == np.arange(classes)) - chances).reshape(num_draws, -1)
        for labels in (draws, fits)
    )
    # K one-hot columns vary in only K − 1 directions.
    pooled = np.full(chances.size, variance * classes / (classes - 1))
    return _summarise(noise, errors, pooled, scale=1 / (2 * n), noise_total=variance * chances.size)


def _start(num_draws: int, size: int, seed: int) -> tuple[int, np.random.Generator]:
    num_draws = as_count(num_draws, "num_draws", 10)
    check_fits(num_draws, size, "The table of draws", "Use fewer draws.", MAX_ENTRIES // 2)
    return num_draws, np.random.default_rng(as_count(seed, "seed", 0))


def _refit_all(refit: Refit, draws: Any, n_jobs: int | None, progress: bool) -> Array:
    return np.stack(list(run_all(refit, draws, len(draws), n_jobs, progress)))


def _check_resolved(draws: Array, fits: Array) -> None:
    """Refuse a fit whose rounding is not small beside the noise, which would be reported as variance."""
    spread = math.sqrt(draws.var(axis=0).mean())
    # Counts are round at any precision, and so is a fit that copies them.
    if not single_precision_error(draws, 1.0) and single_precision_error(fits, spread or math.inf) > 0.05:
        raise ValueError(
            f"The fit computes in float32, and noise of {spread:.3g} is lost in the rounding of values as large "
            f"as {np.abs(fits).max():.3g}. Centre mean, or fit in float64."
        )


def _check_centred(noise: Array) -> None:
    """Refuse a sampler whose mean is not the stated one, which would be reported as bias."""
    if not np.ptp(noise, axis=0).any():
        raise ValueError("sample returned the same targets every time. Draw from the generator it is given.")
    # Each half of the draws is tested along the direction in which the other half is off centre.
    first, second = np.array_split(noise, 2)
    offset, stderr = mean_and_stderr(second @ first.mean(axis=0))
    share = float((first.mean(axis=0) * second.mean(axis=0)).mean() / noise.var(axis=0).mean())
    if share > 0.01 and offset > stdtrit(len(second) - 1, 1 - 1e-6) * stderr:
        raise ValueError(
            "sample's draws do not average to mean. It must return whole targets, not noise alone."
        )


def _summarise(
    noise: Array, errors: Array, variances: Array | None, scale: float, noise_total: float | None = None
) -> Simulation:
    """Estimate everything from y − μ and ŷ − μ, a row a draw.

    Each quantity is written as a mean of one term a draw, and the terms' spread gives its standard error.
    """
    draws = len(noise)
    bias = errors.mean(axis=0)
    spread = errors - bias
    # The fits are centred on their own mean, which costs one draw.
    unbias = draws / (draws - 1)
    covariances = unbias * spread * noise
    if variances is None:
        noise_terms, df_terms = (noise**2).sum(axis=1), _slope_terms(noise, spread)
    else:
        noise_terms = np.full(draws, variances.sum() if noise_total is None else noise_total)
        df_terms = covariances @ (1 / variances)
    error_terms, variance_terms = (errors**2).sum(axis=1), unbias * (spread**2).sum(axis=1)
    # Products of different draws estimate the squared bias with no share of the variance in it.
    products = (draws * (errors @ bias) - error_terms) / (draws - 1)
    bias_terms = products.mean() + 2 * (draws - 1) / (draws - 2) * (products - products.mean())
    terms = {
        "optimism": 2 * covariances.sum(axis=1),
        "train_error": ((noise - errors) ** 2).sum(axis=1),
        "in_sample_error": noise_terms + error_terms,
        "noise": noise_terms,
        "bias_squared": bias_terms,
        "variance": variance_terms,
    }
    scaled = {name: Estimate(*mean_and_stderr(scale * values)) for name, values in terms.items()}
    return Simulation(df=Estimate(*mean_and_stderr(df_terms)), **scaled)


def _slope_terms(noise: Array, spread: Array) -> Array:
    """With σᵢ unknown, cov(yᵢ, ŷᵢ)/σᵢ² is the slope of ŷᵢ on yᵢ. A draw's term is its influence."""
    if not np.ptp(noise, axis=0).all():
        return np.full(len(noise), math.nan)
    centred = noise - noise.mean(axis=0)
    weights = centred / centred.var(axis=0)
    slopes = (weights * spread).mean(axis=0)
    return slopes.sum() + (weights * (spread - slopes * centred)).sum(axis=1)
