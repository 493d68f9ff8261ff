"""Pairing the rows and columns of pandas objects by their labels."""

from typing import Any


def row_labels(values: Any) -> Any:
    """The index of a Series or a frame, and None for anything else."""
    return values.index if hasattr(values, "iloc") else None


def column_labels(values: Any) -> Any:
    return getattr(values, "columns", None)


def positions(labels: Any, reference: Any, name: str, other: str, derived: bool = False) -> list[int] | None:
    """Where each of the ``reference`` labels is among ``labels``, or None to pair them as they stand.

    The default labels 0, 1, 2, … may be only what a trip through NumPy left behind. Against other labels they
    give way to position, and against a shuffle of themselves either reading could be meant. ``derived`` says
    that ``labels`` were computed from ``reference``, which then counts whatever it looks like.
    """
    if labels is None or reference is None or len(labels) != len(reference):
        return None
    levels, wanted = (list(getattr(each, "names", [])) for each in (labels, reference))
    if levels != wanted and set(levels) == set(wanted) and len(set(levels)) == len(levels) == len(wanted):
        labels = labels.reorder_levels(wanted)
    if hasattr(labels, "equals") and labels.equals(reference):
        return None
    given, expected = list(labels), list(reference)
    if given == expected:
        return None
    place = {label: position for position, label in enumerate(given)}
    missing = [label for label in expected if label not in place]
    unlabelled = _is_default(labels) or (_is_default(reference) and not derived)
    if unlabelled and place.keys() != set(expected):
        return None
    if missing:
        problem = f"{len(missing)} are missing, such as {missing[0]!r}"
    elif len(set(expected)) < len(expected):
        problem = "they repeat, and come in another order"
    elif unlabelled:
        problem = "they come in another order, and 0, 1, 2, … may be labels or mere positions"
    else:
        return [place[label] for label in expected]
    raise ValueError(
        f"The labels of {name} do not match those of {other}: {problem}. Put both in one order, as .loc "
        f"does, or use .to_numpy() on {name} to pair them by position."
    )


def align_rows(values: Any, index: Any, name: str, other: str, derived: bool = False) -> Any:
    """``values`` with its rows in the order of ``index``, if both have labels."""
    order = positions(row_labels(values), index, name, other, derived)
    return values if order is None else values.iloc[order]


def align(values: Any, template: Any, name: str, other: str, derived: bool = False) -> Any:
    """``values`` with its rows and columns in the order of the template's, where both have labels."""
    values = align_rows(values, row_labels(template), name, other, derived)
    columns, wanted = column_labels(values), column_labels(template)
    # Predictions and noise levels often have column names of their own.
    if row_labels(values) is None or columns is None or wanted is None or set(columns).isdisjoint(wanted):
        return values
    order = positions(columns, wanted, name, other, derived)
    return values if order is None else values.iloc[:, order]


def select_columns(values: Any, wanted: Any, name: str, other: str) -> Any:
    """A frame's ``wanted`` columns, in that order. It may hold others, such as the target."""
    columns = column_labels(values)
    if columns is None or wanted is None:
        return values
    if len(columns) > len(wanted) and not _is_default(wanted) and set(wanted) <= set(columns):
        return values[list(wanted)]
    return values if positions(columns, wanted, name, other) is None else values[list(wanted)]


def _is_default(labels: Any) -> bool:
    if getattr(labels, "name", None) is not None:
        return False
    return all(type(label) is int and label == position for position, label in enumerate(labels))
