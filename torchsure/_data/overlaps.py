"""Finding rows that are overlapping windows of a series, or overlapping patches of a picture.

Along one axis, a row follows another if it begins with the values that the other ends with. Rolling hashes
compare every end with every beginning, at every shift, in one sort.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import gammainc

from torchsure._data.labels import Floats, Hashes, Labels, connect, hash_values, position_weights, scramble

_BASE = 0x9E3779B97F4A7C15
_MIN_SHARE = 0.1  # of the rows: fewer links than this are taken for chance
_MAX_FLATTENED = 4096

# A row's values as (before, length, after), with the axis that slides in the middle.
View = tuple[int, int, int]


class Links(NamedTuple):
    """Row ``second[i]`` starts ``shift[i]`` places after row ``first[i]``. No row has two links each way."""

    view: View
    first: Labels
    second: Labels
    shift: Labels

    def equal_values(self) -> tuple[Labels, Labels]:
        """Pairs of places in the flattened targets that hold one measurement."""
        places = np.arange(math.prod(self.view)).reshape(self.view)
        ends, beginnings = [], []
        for shift in np.unique(self.shift):
            first, second = (rows[self.shift == shift, None] for rows in (self.first, self.second))
            ends.append((first * places.size + places[:, shift:].ravel()).ravel())
            beginnings.append((second * places.size + places[:, :-shift].ravel()).ravel())
        return np.concatenate(ends), np.concatenate(beginnings)

    def places(self, count: int) -> Labels:
        """Each row's rank along its series, with the series laid end to end."""
        series = connect(count, self.first, self.second)
        previous = np.arange(count)
        previous[self.second] = self.first
        # A series that wraps around has no first row, so it is cut open.
        heads = np.unique(series, return_index=True)[1]
        rings = heads[np.bincount(series) == np.bincount(series[self.first], minlength=len(heads))]
        previous[rings] = rings
        depth = (previous != np.arange(count)).astype(np.int64)
        for _ in range(count.bit_length()):
            depth, previous = depth + depth[previous], previous[previous]
        return np.argsort(np.lexsort((depth, series)))


def find_overlaps(targets: Floats, inputs: Floats) -> list[Links]:
    """The links along each axis on which rows overlap: one axis for windows, and more for patches."""
    count, hashes = len(targets), hash_values(targets)
    found: list[Links] = []
    joined = np.arange(count)
    for view in _views(targets.shape[1:]):
        links = _link(view, _slices(hashes, view))
        if not found and len(links.first) < 0.98 * (count - 1):
            steps, by_inputs = _steps(view, targets), _link_inputs(view, inputs)
            tried = [links, _link(view, _slices(steps, (view[0], view[1] - 1, view[2])))]
            if _agree(by_inputs, hashes.reshape(-1, *view)) or _agree(by_inputs, steps):
                tried.append(by_inputs)
            links = max(tried, key=lambda links: len(links.first))
        # Another view of an axis that was already found joins no new rows.
        if np.sum(joined[links.first] != joined[links.second]) >= max(2, _MIN_SHARE * count):
            found.append(links)
            joined = connect(count, joined[links.first], joined[links.second])[joined]
        if np.ptp(joined) == 0:
            break
    return found


def _views(shape: tuple[int, ...]) -> Iterator[View]:
    shape = tuple(length for length in shape if length > 1)
    for axis, length in enumerate(shape):
        yield math.prod(shape[:axis]), length, math.prod(shape[axis + 1 :])
    # A flat row may be several channels one after another, or the lines of a patch.
    if len(shape) == 1 and shape[0] <= _MAX_FLATTENED:
        lines = range(2, max(8, math.isqrt(3 * 3 * shape[0])) + 1)
        yield from ((n, shape[0] // n, 1) for n in lines if shape[0] % n == 0 and shape[0] >= 3 * n)


def _slices(hashes: Hashes, view: View) -> Hashes:
    """One hash for each row and each place along the axis."""
    before, _, after = view
    weights = position_weights(before * after).reshape(before, after)
    return scramble(np.einsum("nblc,bc->nl", hashes.reshape(-1, *view), weights))


def _link(view: View, slices: Hashes) -> Links:
    """Link each row to the nearest that follows it, where that is unambiguous and beyond chance."""
    count, length = slices.shape
    powers, inverses = (np.cumprod(np.full(length, b, np.uint64)) for b in (_BASE, pow(_BASE, -1, 2**64)))
    sums = np.cumsum(slices * powers, axis=1)
    # Line s - 1 holds the hashes of the rows without their first s places, or without their last s.
    ends = np.ascontiguousarray(((sums[:, -1:] - sums[:, :-1]) * inverses[:-1]).T)
    beginnings = np.ascontiguousarray(sums[:, :-1].T[::-1])
    # Ends equal other ends only by chance, and about as often as they equal beginnings by chance.
    (tied_ends, twos), (tied_beginnings, more_twos) = _ties(ends), _ties(beginnings)
    shared = _ties(np.hstack([ends, beginnings]))[0] - tied_ends - tied_beginnings
    open_end, open_beginning = np.ones(count, bool), np.ones(count, bool)
    links = [np.empty((3, 0), np.int64)]
    for line in np.flatnonzero(shared[: view[1] - 1] > 0):
        open_share = open_end.mean() * open_beginning.mean()
        # Seeing no tie does not rule chance out, unless the overlap is long.
        unseen = 0.5 ** max(0, (length - 1 - line) * view[0] * view[2] - 4)
        chance = (twos[line] + more_twos[line] + unseen) * open_share
        if shared[line] < 4 * chance:
            continue
        first, second = _unique_matches(ends[line], beginnings[line])
        usable = open_end[first] & open_beginning[second] & (first != second)
        matches = usable.sum()
        if matches >= max(1, 4 * chance) and gammainc(matches, chance) < 1e-4:  # Poisson's upper tail
            first, second = first[usable], second[usable]
            open_end[first] = open_beginning[second] = False
            links.append(np.stack([first, second, np.full(matches, line + 1)]))
            if open_end.sum() <= 1:
                break
    return Links(view, *np.concatenate(links, axis=1))


def _ties(keys: Hashes) -> tuple[Labels, Labels]:
    """For each line, how many keys repeat an earlier one, and how many keys occur more than once."""
    keys = np.sort(keys, axis=1)
    same = keys[:, 1:] == keys[:, :-1]
    return same.sum(axis=1), same.sum(axis=1) - (same[:, 1:] & same[:, :-1]).sum(axis=1)


def _unique_matches(ends: Hashes, beginnings: Hashes) -> tuple[Labels, Labels]:
    singles = []
    for keys in ends, beginnings:
        _, rows, counts = np.unique(keys, return_index=True, return_counts=True)
        singles.append(rows[counts == 1])
    _, first, second = np.intersect1d(ends[singles[0]], beginnings[singles[1]], True, True)
    return singles[0][first], singles[1][second]


def _steps(view: View, targets: Floats) -> Hashes:
    """Hashes of the steps along the axis, which windows share even if each had a constant taken off.

    Steps that differ by no more than single precision's rounding get one hash.
    """
    finite = np.where(np.isfinite(targets), targets, np.nan).reshape(-1, *view)
    steps = np.diff(finite, axis=2).ravel()
    order = np.argsort(steps)
    tolerance = 4 * np.finfo(np.float32).eps * np.abs(np.nan_to_num(finite)).max()
    ranks = np.empty(len(steps), np.uint64)
    ranks[order] = np.cumsum(np.diff(steps[order], prepend=-np.inf) > tolerance)
    ranks[np.isnan(steps)] = 0
    return scramble(ranks).reshape(len(targets), view[0], view[1] - 1, view[2])


def _link_inputs(view: View, inputs: Floats) -> Links:
    """A few counts do not identify a window, but its longer inputs may, if they slide along with it."""
    before, _, after = view
    lags, rest = divmod(inputs.shape[1], before * after)
    if rest or lags < 2:
        return Links(view, *np.empty((3, 0), np.int64))
    return _link(view, _slices(hash_values(inputs), (before, lags, after)))


def _agree(links: Links, hashes: Hashes) -> bool:
    """Whether linked rows agree where they overlap. ``hashes`` has shape (rows, before, length, after)."""
    if not np.any(links.shift < hashes.shape[2]):
        return False
    view = links.view[0], hashes.shape[2], links.view[2]
    ends, beginnings = (hashes.ravel()[places] for places in links._replace(view=view).equal_values())
    by_chance = np.mean(ends != np.random.default_rng(0).permutation(beginnings))
    return bool(np.mean(ends != beginnings) < 0.02 * by_chance)
