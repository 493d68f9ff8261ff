"""Finding one noisy measurement that stands in several rows. Probes and folds must treat it as one."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchsure._data.copies import find_copies
from torchsure._data.labels import Floats, Labels, connect, first_of_each, hash_rows, number, scramble
from torchsure._data.overlaps import find_overlaps
from torchsure._data.replicates import find_replicates


@dataclass(frozen=True)
class Repeats:
    """Which values are one measurement. All numbers run from 0, without gaps.

    ``measurement`` has shape (rows, width), and an unobserved value has a number to itself. Rows with one
    ``cluster`` must share a fold: copies, replicates, or the patches of one picture. Windows chain through
    their whole series, so they are not clustered; they have a ``time``, their rank along the series laid end
    to end, at which to cut blocks. ``kind`` names what was found.
    """

    measurement: Labels
    cluster: Labels
    time: Labels | None
    kind: str


def find_repeats(targets: NDArray[Any], inputs: NDArray[Any]) -> Repeats | None:
    """The repeats, or None if every value is its own measurement. Values equal by chance are not repeats.

    ``targets`` has shape (rows, ...), with NaN where unobserved. ``inputs`` has shape (rows, features), in
    any scales, and may be a random projection of the real inputs.
    """
    if len(inputs) != len(targets):
        raise ValueError(
            f"There are {len(targets)} rows of targets but {len(inputs)} of inputs; pass one each."
        )
    count, width = len(targets), math.prod(targets.shape[1:])
    flat = np.asarray(targets, np.float64).reshape(count, width)
    inputs = np.asarray(inputs, np.float64).reshape(count, math.prod(inputs.shape[1:]))
    observed = ~np.isnan(flat)
    rows = np.flatnonzero(observed.any(axis=1))
    if len(rows) < 2:
        return None
    # Working in an order that the content fixes makes the result the same for any order of the rows.
    value, cell = hash_rows(flat)[rows], hash_rows(inputs)[rows]
    order = np.argsort(scramble(value) + cell)
    rows = rows[order]
    label, kind = _same_rows(flat[rows], inputs[rows], number(value[order]), number(cell[order]))
    kept = rows[first_of_each(label)]
    axes = find_overlaps(flat[kept].reshape(-1, *targets.shape[1:]), inputs[kept]) if len(kept) > 2 else []
    if not axes and len(kept) == len(rows):
        return None

    # Rows with nothing observed come last, each on its own.
    row = np.full(count, -1)
    row[rows] = label
    row[row < 0] = np.arange(len(kept), len(kept) + count - len(rows))
    distinct = int(row.max()) + 1
    measurement: Labels = np.arange(distinct * width)
    cluster, time = row, None
    if axes:
        measurement = connect(distinct * width, *np.hstack([links.equal_values() for links in axes]))
        if len(axes) == 1:
            time, kind = axes[0].places(distinct)[row], "overlapping windows"
        else:
            pictures = connect(distinct, *np.hstack([(links.first, links.second) for links in axes]))
            cluster, kind = pictures[row], "overlapping patches"
    measurement = measurement.reshape(distinct, width)[row]
    if not observed.all():
        measurement[~observed] = distinct * width + np.arange((~observed).sum())
        measurement = number(measurement.ravel()).reshape(count, width)
    return Repeats(measurement, cluster, time, kind) if measurement.max() + 1 < measurement.size else None


def _same_rows(targets: Floats, inputs: Floats, value: Labels, cell: Labels) -> tuple[Labels, str]:
    """Number the rows so that those whose targets are all one measurement share a number."""
    if value.max() + 1 == len(value):
        return np.arange(len(value)), ""
    variety = (np.diff(np.sort(np.nan_to_num(targets), axis=0), axis=0) > 0).sum(axis=0)
    level = np.nan_to_num(targets[:, variety.argmax()], posinf=0.0, neginf=0.0)
    value = number(number(level) * len(value) + value)
    copy = find_copies(targets, inputs, value, cell, np.unique(level))
    kept = first_of_each(copy)
    replicate = number(find_replicates(value[kept], level[kept], inputs[kept]))
    label = replicate[copy]
    inputs_differ = np.any(cell != cell[first_of_each(label)][label])
    return label, "rows that share a measured target" if inputs_differ else "copies of a row"
