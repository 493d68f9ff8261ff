"""Telling rows that were listed twice from independent rows that happen to be equal."""

import numpy as np
from scipy.ndimage import minimum_filter1d

from torchsure._data.labels import Floats, Labels, first_of_each, number

# With fewer distinct values or inputs than this, ties are what one expects.
FEW = 15
# A row of this many distinct values, such as a picture, does not recur by chance.
_RICH = 12


def finely_measured(levels: Floats) -> bool:
    """Whether these sorted distinct values leave most of the values between them unused.

    Coarse rounding fills a grid, where most gaps equal the smallest. That is judged locally, because the
    grid may have been through a logarithm.
    """
    gaps = np.diff(levels)
    return len(levels) >= FEW and bool(np.mean(gaps < 1.5 * minimum_filter1d(gaps, 21)) < 0.35)


def find_copies(targets: Floats, inputs: Floats, value: Labels, cell: Labels, levels: Floats) -> Labels:
    """Number the rows so that copies share a number.

    ``value`` ranks the distinct rows of targets, and ``cell`` numbers those of the inputs.
    ``levels`` are the distinct values of the most varied target.
    """
    label = np.arange(len(value))
    if cell.any():
        pair = number(cell * len(value) + value)
        if pair.max() + 1 < len(pair) and _are_copies(inputs, value, cell, pair, finely_measured(levels)):
            label = pair
    if targets.shape[1] >= _RICH:
        rich = (np.diff(np.sort(targets, axis=1), axis=1) > 0).sum(axis=1) >= _RICH - 1
        label = number(np.where(rich, len(value) + value, label))
    return label


def _are_copies(inputs: Floats, value: Labels, cell: Labels, pair: Labels, fine: bool) -> bool:
    """Whether rows that are equal in both inputs and targets are too many for chance."""
    kept, listed = first_of_each(pair), np.bincount(pair)
    if len(kept) >= FEW and np.gcd.reduce(listed) > 1:
        return True  # the whole table, several times over
    # Discrete inputs recur, but a finely measured value then recurs only in copies.
    repeated = np.bincount(value) > 1
    in_one_cell = np.bincount(value[kept])[repeated] == 1
    if fine and len(in_one_cell) >= 5 and in_one_cell.mean() >= 0.9:
        return True
    # Otherwise equal inputs must go with equal targets far more surely than independent noise would allow.
    rows = np.bincount(cell)
    if len(rows) < FEW or _inputs_recur_by_chance(inputs, cell):
        return False
    mixed = np.mean(np.bincount(cell[kept])[rows > 1] > 1)
    agree = np.sum((np.bincount(value[kept]) / len(kept)) ** 2)
    if agree < 0.05 and rows.mean() <= 4 and mixed > 0:
        # Independent rows with equal inputs would take neighbouring values as often as equal ones.
        neighbouring = np.sum((np.diff(cell[kept]) == 0) & (np.diff(value[kept]) == 1))
        values = np.bincount(cell[kept])
        chance = max(neighbouring, 2 * agree * np.sum(values * (values - 1) / 2))
        return bool(len(value) - len(kept) >= 5 * (chance + 1))
    # Good inputs predict a class nearly always, so here next to no cell may hold two.
    return bool(mixed <= min(0.04, 0.1 * (1 - agree)) and (agree < 0.05 or np.median(rows) <= 8))


def _inputs_recur_by_chance(inputs: Floats, cell: Labels) -> bool:
    """Whether independent columns as discrete as these would give about so many pairs of equal rows."""
    distinct = inputs[first_of_each(cell)[:1000]]
    expected = len(cell) * (len(cell) - 1.0)
    rows = np.bincount(cell)
    seen = np.sum(rows * (rows - 1))
    for column in distinct.T:
        counts = np.unique(column, return_counts=True)[1]
        expected *= np.sum(counts * (counts - 1)) / (len(column) * (len(column) - 1))
        if seen > 3 * expected:
            return False
    return True
