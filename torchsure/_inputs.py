"""A table of inputs as numbers. Each column keeps its own precision, and times become seconds."""

import datetime
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchsure._arrays import EPS, EPS32, Array, as_matrix, precision
from torchsure._labels import column_labels, row_labels, select_columns

_NUMBERS, _DURATIONS = "numbers", "durations"
_DATES, _ZONED_DATES = "dates without a time zone", "dates with a time zone"


@dataclass(frozen=True)
class Layout:
    """What the training inputs looked like, so that targets and new inputs can be read to match."""

    index: Any
    columns: Any
    kinds: list[str]
    origins: list[int]
    """What was subtracted from each column."""

    def read(self, X: Any, name: str) -> Array:
        """New inputs, with the training inputs' columns and origins."""
        X = select_columns(X, self.columns, name, "the training inputs")
        if _is_plain(X) and set(self.kinds) == {_NUMBERS} and not any(self.origins):
            values = as_matrix(X, name)
            if values.shape[1] == len(self.kinds):
                return values
        columns = _split(X, name)
        if len(columns) != len(self.kinds):
            raise ValueError(
                f"{name} has {len(columns)} column(s) but the training inputs have {len(self.kinds)}. "
                "One new row has shape (1, columns)."
            )
        for position, (column, kind) in enumerate(zip(columns, self.kinds, strict=True)):
            if column.kind != kind:
                raise ValueError(
                    f"Column {position} of {name} holds {column.kind}, but the training inputs held {kind}. "
                    f"Pass {kind} here too."
                )
        return _join(columns, self.origins, name)


@dataclass(frozen=True)
class Inputs:
    values: Array
    rounding: Array
    """The relative rounding error that each column came with. Smaller differences are not information."""
    layout: Layout


def read_inputs(X: Any, name: str, *, shift: bool) -> Inputs:
    """Read shape (rows,) or (rows, columns). Dates become seconds since 1970, and durations seconds.

    Float64 cannot hold today's nanoseconds. A method that a shift of its inputs does not affect passes
    ``shift``, and times and huge integers are then counted from their first row.
    """
    if _is_plain(X):
        values = as_matrix(X, name)
        width = values.shape[1]
        kinds, origins, rounding = [_NUMBERS] * width, [0] * width, np.full(width, precision(X))
    else:
        columns = _split(X, name)
        kinds, rounding = [column.kind for column in columns], np.array([c.rounding for c in columns])
        origins = [column.origin if shift else 0 for column in columns]
        values = _join(columns, origins, name)
    # Whole numbers that their type holds exactly were never rounded.
    single = np.flatnonzero((rounding > EPS) & (values[0] % 1 == 0))
    whole = (values[:, single] % 1 == 0) & (np.abs(values[:, single]) <= 2 / EPS32)
    rounding[single[whole.all(axis=0)]] = EPS
    return Inputs(values, rounding, Layout(row_labels(X), column_labels(X), kinds, origins))


def read_groups(X: Any, name: str) -> Array:
    """Read a table whose rows are only compared for equality, so that names and categories serve too."""
    codes = []
    for column in _raw_columns(X, name):
        array = np.asarray(column)
        if hasattr(column, "factorize"):
            found = column.factorize()[0]
            codes.append(np.where(found < 0, np.nan, found))
        elif array.dtype.kind in "iuSU" or all(isinstance(item, str) for item in array):
            codes.append(np.unique(array, return_inverse=True)[1])
        else:
            codes.append(read_inputs(column, name, shift=True).values[:, 0])
    return as_matrix(np.transpose(codes), name)


@dataclass(frozen=True)
class _Column:
    """Values as ``whole + rest``, where ``whole`` holds the integers that float64 might round."""

    rest: Any
    whole: NDArray[np.integer] | None = None
    kind: str = _NUMBERS
    rounding: float = EPS

    @property
    def origin(self) -> int:
        if self.whole is None or not self.whole.size:
            return 0
        return int(self.whole[0]) if self.kind != _NUMBERS or _is_huge(self.whole) else 0

    def since(self, origin: int) -> Any:
        if self.whole is None:
            return self.rest - float(origin) if origin else self.rest
        # Python's integers cannot overflow.
        whole = self.whole.astype(object) if _is_huge(self.whole) or abs(origin) > 2**53 else self.whole
        return (whole - origin).astype(np.float64) + self.rest


def _is_huge(integers: Any) -> bool:
    return max(int(integers.max(initial=0)), -int(integers.min(initial=0))) > 2**53


def _is_plain(X: Any) -> bool:
    """Whether X is all numbers of one type, and can be converted in one go."""
    if hasattr(X, "detach") and X.is_floating_point():
        return True
    if hasattr(X, "iloc") and X.ndim == 2 and len(dtypes := set(X.dtypes)) == 1:
        X = X.to_numpy() if isinstance(dtypes.pop(), np.dtype) else None
    if not isinstance(X, np.ndarray) or np.ma.isMaskedArray(X):
        return False
    return X.dtype.kind in "fb" or (X.dtype.kind in "iu" and not _is_huge(X))


def _raw_columns(X: Any, name: str) -> list[Any]:
    if (labels := column_labels(X)) is not None:
        return [column for _, column in X.items()] if hasattr(X, "iloc") else [X[label] for label in labels]
    if hasattr(X, "factorize") and not hasattr(X, "levels"):
        return [X]
    if hasattr(X, "detach"):
        X = as_matrix(X, name) if X.is_floating_point() else X.cpu().numpy()
    try:
        array = np.asanyarray(X.tolist() if hasattr(X, "levels") else X)
    except ValueError:
        array = np.empty(())
    if array.ndim not in (1, 2) or not array.size or np.ma.is_masked(array):
        array = as_matrix(X, name)  # which says what is wrong
    return list(array.reshape(len(array), -1).T)


def _split(X: Any, name: str) -> list[_Column]:
    return [_read_column(column, name) for column in _raw_columns(X, name)]


def _join(columns: list[_Column], origins: list[int], name: str) -> Array:
    numbers = [column.since(origin) for column, origin in zip(columns, origins, strict=True)]
    return as_matrix(np.array(numbers).T, name)


def _read_column(column: Any, name: str) -> _Column:
    zoned = getattr(getattr(column, "dtype", None), "tz", None) is not None
    array = column.to_numpy(dtype=f"datetime64[{column.dtype.unit}]") if zoned else np.asarray(column)
    if array.dtype == object and any(map(_is_time, array)):
        array, zoned = _from_time_objects(array, name)
    if array.dtype.kind in "mM":
        return _from_times(array, zoned, name)
    if array.dtype.kind in "iu":
        return _Column(0.0, array if array.dtype == np.uint64 and _is_huge(array) else array.astype(np.int64))
    if array.dtype.kind == "f":
        return _Column(array.astype(np.float64), rounding=precision(array))
    return _Column(as_matrix(array, name)[:, 0], rounding=precision(column))


def _is_time(item: Any) -> bool:
    times = (datetime.date, datetime.timedelta, np.datetime64, np.timedelta64)
    return isinstance(item, times) or hasattr(item, "to_timestamp")


def _from_time_objects(items: Any, name: str) -> tuple[Any, bool]:
    """Python's and pandas' scalars as one NumPy array in UTC, and whether they had a time zone."""
    times, kinds = [], set()
    for item in items:
        if not _is_time(item) or item != item:
            raise ValueError(f"{name} holds {item!r} among its dates or durations. Drop or fill it.")
        # A period stands for its start.
        item = item.to_timestamp() if hasattr(item, "to_timestamp") else item
        zoned = getattr(item, "tzinfo", None) is not None
        if hasattr(item, "to_numpy"):
            time = item.to_numpy()
        elif isinstance(item, datetime.date):
            time = np.datetime64(_in_utc(item) if zoned else item)
        else:
            time = np.timedelta64(item) if isinstance(item, datetime.timedelta) else item
        times.append(time)
        kinds.add((time.dtype.kind, zoned))
    if len(kinds) > 1:
        raise ValueError(
            f"A column of {name} mixes dates with a time zone, dates without one, or durations. Use one kind."
        )
    return np.array(times), zoned


def _in_utc(moment: Any) -> datetime.datetime:
    return moment.astimezone(datetime.UTC).replace(tzinfo=None)


def _from_times(times: Any, zoned: bool, name: str) -> _Column:
    if np.isnat(times).any():
        raise ValueError(
            f"{name} holds missing dates or durations (NaT), the first in row {np.isnat(times).argmax()}. "
            "Drop or fill them."
        )
    is_date = times.dtype.kind == "M"
    if np.datetime_data(times.dtype)[0] in ("Y", "M"):
        if not is_date:
            raise ValueError(f"{name} holds months or years, whose lengths vary. Pass them as numbers.")
        times = times.astype("datetime64[D]")
    seconds = times.astype("datetime64[s]" if is_date else "timedelta64[s]")
    kind = _ZONED_DATES if zoned else _DATES if is_date else _DURATIONS
    return _Column((times - seconds) / np.timedelta64(1, "s"), seconds.astype(np.int64), kind)
