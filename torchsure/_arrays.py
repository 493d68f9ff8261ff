"""Users' arrays, tensors and pandas objects in as checked float64 arrays, and results back out."""

import math
import numbers
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from torchsure._labels import align, align_rows, column_labels

Array = NDArray[np.float64]

EPS = float(np.finfo(np.float64).eps)
EPS32 = float(np.finfo(np.float32).eps)
MAX_ENTRIES = 2**29
"""The most float64 values in one dense array: 4 GiB, or a square of 23,170 rows."""


def as_array(values: Any, name: str) -> Array:
    """Copy ``values`` to a float64 array that is not empty and holds only finite numbers."""
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu().to(torch.promote_types(values.dtype, torch.float64)).numpy()
    try:
        if np.iscomplexobj(values):
            raise TypeError("it is complex")
        # NumPy would count them in whatever unit they are stored in.
        names = [*_dtype_names(values), np.asarray(values).dtype.name]
        if any(name.startswith(("datetime", "timedelta")) for name in names):
            raise TypeError("it holds dates or durations, which need a unit")
        # A plain conversion would uncover the entries that a masked array hides.
        array = np.ma.asarray(values, dtype=np.float64).filled(np.nan).copy()
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} must be a dense array of real numbers with no gaps ({error}). Encode categories first, "
            "and divide durations by a unit."
        ) from error
    if array.size == 0:
        raise ValueError(f"{name} is empty: its shape is {array.shape}.")
    if not np.isfinite(array).all():
        bad = np.argwhere(~np.isfinite(np.atleast_1d(array)))
        raise ValueError(
            f"{name} holds {len(bad)} NaN or infinite value(s), the first at index {bad[0].tolist()}. "
            "Drop or fill them."
        )
    return np.asarray(array)


def as_matrix(values: Any, name: str, rows: int | None = None) -> Array:
    """Convert to shape (rows, columns). A vector becomes one column."""
    array = as_array(values, name)
    if array.ndim not in (1, 2):
        raise ValueError(f"{name} must have shape (rows,) or (rows, columns), not {array.shape}.")
    if rows is not None and len(array) != rows:
        raise ValueError(f"{name} has {len(array)} rows but the inputs have {rows}. They must match.")
    return array.reshape(len(array), -1)


def as_vector(values: Any, name: str, rows: int | None = None) -> Array:
    """Convert shape (rows,) or (rows, 1) to (rows,)."""
    matrix = as_matrix(values, name, rows)
    if matrix.shape[1] != 1:
        raise ValueError(f"{name} must be one column, not {matrix.shape[1]}. Pass one column at a time.")
    return matrix[:, 0]


def as_shape(values: Any, name: str, shape: tuple[int, ...]) -> Array:
    """Convert to the targets' ``shape``. Axes of length one may differ, and nothing broadcasts."""
    array = as_array(values, name)
    if array.squeeze().shape != tuple(length for length in shape if length != 1):
        raise ValueError(f"{name} has shape {array.shape} but the targets have {shape}. They must match.")
    return array.reshape(shape)


def as_noise_std(noise_std: Any, shape: tuple[int, ...], targets: Any = None) -> Array:
    """One σ per target value, from a number, one per output (the last axis) or one per value.

    Labelled values are put in the order of ``targets``.
    """
    if len(shape) > 1 and getattr(noise_std, "shape", None) == shape[-1:]:
        noise_std = align_rows(noise_std, column_labels(targets), "noise_std", "the targets' columns")
    else:
        noise_std = align(noise_std, targets, "noise_std", "the targets")
    std = as_array(noise_std, "noise_std")
    if (std <= 0).any():
        raise ValueError(f"noise_std must be positive, not {std.min()}.")
    if std.size == 1 or std.shape == shape[-1:]:
        return np.broadcast_to(std.ravel(), shape)
    return as_shape(std, "noise_std", shape)


def as_count(value: Any, name: str, low: int, high: float = math.inf) -> int:
    """Check a whole number in [low, high]."""
    if not (isinstance(value, numbers.Real) and low <= float(value) <= high and float(value).is_integer()):
        bounds = f"from {low} to {high}" if high < math.inf else f"of at least {low}"
        raise ValueError(f"{name} must be a whole number {bounds}, not {value!r}.")
    return int(float(value))


def as_positive(value: Any, name: str) -> float:
    """Check one finite number above zero."""
    if np.ndim(value) != 0 or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be one positive, finite number, not {value!r}.")
    return float(value)


def precision(values: Any) -> float:
    """The relative rounding error that ``values`` came with. Smaller differences are not information."""
    single = any(name.endswith(("float32", "float16")) for name in _dtype_names(values))
    return EPS32 if single else EPS


def _dtype_names(values: Any) -> list[str]:
    dtypes = values.dtypes if hasattr(values, "columns") else [getattr(values, "dtype", "")]
    return [str(dtype).lower() for dtype in dtypes]


def like(array: Array, template: Any) -> Any:
    """Return a tensor for a tensor, and a pandas object for one of the same shape; otherwise the array."""
    if isinstance(template, torch.Tensor):
        dtype = template.dtype if template.is_floating_point() else torch.get_default_dtype()
        # Class labels stay whole numbers.
        return torch.tensor(array, dtype=dtype if array.dtype.kind == "f" else None, device=template.device)
    if hasattr(template, "iloc") and template.shape == array.shape:
        return template.astype(float) * 0 + array
    return array


def check_fits(rows: int, columns: int, what: str, remedy: str, limit: int = MAX_ENTRIES) -> None:
    """Refuse a dense array that is too large before any of it is allocated."""
    if rows * columns > limit:
        raise MemoryError(
            f"{what} would be {rows:,} × {columns:,}, or {rows * columns / 2**27:,.1f} GiB, and the limit is "
            f"{limit / 2**27:g} GiB. {remedy}"
        )


def pool_rows(inputs: Array) -> tuple[Array, NDArray[np.intp], Array]:
    """Return the distinct rows in order, each row's index among them, and how often each occurs."""
    order = np.lexsort(inputs.T[::-1])
    ordered = inputs[order]
    starts = np.concatenate([[True], (ordered[1:] != ordered[:-1]).any(axis=1)])
    group = np.empty(len(inputs), dtype=np.intp)
    group[order] = np.cumsum(starts) - 1
    return ordered[starts], group, np.bincount(group).astype(np.float64)


def group_means(y: Array, group: NDArray[np.intp], counts: Array) -> Array:
    """Average the rows of the matrix ``y`` within each group."""
    return np.column_stack([np.bincount(group, column) / counts for column in y.T])
