"""Estimates of a fit's error on fresh targets, from its training error and degrees of freedom.

Every criterion is per target value: ``n`` counts rows × outputs, ``train_mse`` is RSS/n, and lower is
better. Arguments are numbers, or arrays of one shape for a whole curve; numbers give a Python float.
Pandas arguments are paired by label, and the result is in the order of the first.
"""

from typing import Any

import numpy as np

from torchsure._arrays import Array, as_array
from torchsure._labels import align, row_labels

__all__ = [
    "aic",
    "bic",
    "gaussian_aic",
    "gaussian_bic",
    "gaussian_log_likelihood",
    "gcv",
    "mallows_cp",
    "optimism",
    "sure",
]


def optimism(df: Any, n: Any, noise_std: Any) -> Any:
    """2σ²·df/n: how far the training error is expected to fall below the error on fresh targets."""
    df, n, noise_std = _checked(df=df, n=n, noise_std=noise_std)
    return _plain(2 * noise_std**2 * df / n)


def sure(train_mse: Any, df: Any, n: Any, noise_std: Any) -> Any:
    """train_mse + 2σ²·df/n, Stein's unbiased estimate of the error on fresh targets at the same inputs.

    Subtract σ² for the error against the clean signal.

    >>> sure(train_mse=0.75, df=25, n=100, noise_std=1.0)
    1.25
    """
    train_mse, df, n, noise_std = _checked(train_mse=train_mse, df=df, n=n, noise_std=noise_std)
    return _plain(train_mse + optimism(df, n, noise_std))


def mallows_cp(train_mse: Any, df: Any, n: Any, noise_std: Any, *, standardized: bool = False) -> Any:
    """SURE with ``df`` the number of coefficients, the intercept included.

    ``standardized=True`` gives Mallows' own scale, RSS/σ² − n + 2·df, which is near df for an unbiased fit.
    """
    train_mse, df, n, noise_std = _checked(train_mse=train_mse, df=df, n=n, noise_std=noise_std)
    risk = sure(train_mse, df, n, noise_std)
    if not standardized:
        return risk
    return _plain(n * (risk / _variance(noise_std) - 1))


def gcv(train_mse: Any, df: Any, n: Any) -> Any:
    """train_mse / (1 − df/n)², generalised cross-validation. It needs no σ, and is infinite for df ≥ n."""
    train_mse, df, n = _checked(train_mse=train_mse, df=df, n=n)
    with np.errstate(divide="ignore", invalid="ignore"):
        return _plain(np.where(df < n, train_mse / (1 - df / n) ** 2, np.inf))


def aic(log_likelihood: Any, df: Any, n: Any) -> Any:
    """(2/n)(−log-likelihood + df), from the log-likelihood summed over all n. statsmodels' is n times it."""
    log_likelihood, df, n = _checked(log_likelihood=log_likelihood, df=df, n=n)
    return _plain(2 * (df - log_likelihood) / n)


def bic(log_likelihood: Any, df: Any, n: Any) -> Any:
    """(−2·log-likelihood + df·log n)/n. statsmodels' is n times it."""
    log_likelihood, df, n = _checked(log_likelihood=log_likelihood, df=df, n=n)
    return _plain((df * np.log(n) - 2 * log_likelihood) / n)


def gaussian_log_likelihood(train_mse: Any, n: Any, noise_std: Any = None) -> Any:
    """The log-likelihood of n independent Gaussian errors, constants included.

    Without ``noise_std``, σ² takes its maximum-likelihood value, train_mse.
    """
    if noise_std is None:
        train_mse, n = _checked(train_mse=train_mse, n=n)
        if (train_mse == 0).any():
            raise ValueError("train_mse is 0, so the likelihood has no maximum over σ. Pass noise_std.")
        variance = train_mse
    else:
        train_mse, n, noise_std = _checked(train_mse=train_mse, n=n, noise_std=noise_std)
        variance = _variance(noise_std)
    return _plain(-n / 2 * (np.log(2 * np.pi * variance) + train_mse / variance))


def gaussian_aic(train_mse: Any, df: Any, n: Any, noise_std: Any = None) -> Any:
    """AIC for Gaussian errors. With σ given it is Cp/σ² + log(2πσ²), so the two choose the same fit.

    An estimated σ is not counted in df, as in statsmodels. R counts it, which adds 2/n.
    """
    train_mse, df, n, noise_std = _aligned(train_mse=train_mse, df=df, n=n, noise_std=noise_std)
    return aic(gaussian_log_likelihood(train_mse, n, noise_std), df, n)


def gaussian_bic(train_mse: Any, df: Any, n: Any, noise_std: Any = None) -> Any:
    """BIC for Gaussian errors, with the conventions of `gaussian_aic`."""
    train_mse, df, n, noise_std = _aligned(train_mse=train_mse, df=df, n=n, noise_std=noise_std)
    return bic(gaussian_log_likelihood(train_mse, n, noise_std), df, n)


# df has no bound here: a Monte Carlo estimate can be negative, and a nonlinear fit's df can exceed n.
_LOWEST = {"train_mse": 0, "noise_std": 0, "n": 1}


def _aligned(**arguments: Any) -> list[Any]:
    """The arguments, with each pandas object as an array in the order of the first."""
    labelled = {name: value for name, value in arguments.items() if row_labels(value) is not None}
    for name, value in labelled.items():
        first = next(iter(labelled))
        arguments[name] = as_array(align(value, labelled[first], name, first), name)
    return list(arguments.values())


def _checked(**arguments: Any) -> list[Array]:
    values = zip(arguments, _aligned(**arguments), strict=True)
    arrays = {name: as_array(value, name) for name, value in values}
    for name, array in arrays.items():
        if name in _LOWEST and array.min() < _LOWEST[name]:
            raise ValueError(f"{name} must be at least {_LOWEST[name]}, not {array.min()}.")
    shapes = {name: array.shape for name, array in arrays.items() if array.ndim}
    if len(set(shapes.values())) > 1:
        raise ValueError(f"Arguments must be numbers or arrays of one shape, not {shapes}.")
    return list(arrays.values())


def _variance(noise_std: Any) -> Array:
    variance = as_array(noise_std, "noise_std") ** 2
    if (variance == 0).any():
        raise ValueError("noise_std must be positive, because this criterion divides by it.")
    return variance


def _plain(result: Any) -> Any:
    return float(result) if np.ndim(result) == 0 else result
