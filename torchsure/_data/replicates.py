"""Finding rows with different inputs that share one measured target, such as three scans of one patient.

Equal targets alone show little, since values are rounded and heaped. Three things do show it: rows that lie
in tight clumps, rows of equal value that are more alike than rows of nearly equal value, and finely measured
values that recur more regularly than chance can make them.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from torchsure._data.copies import FEW, finely_measured
from torchsure._data.labels import Floats, Labels, connect, first_of_each

_MAX_FEATURES = 48
_NEIGHBOURS = 24  # a clump holds fewer rows than this
_MAX_GROUP = 64  # more rows of one value are a heap or a class, whose neighbouring values say nothing of it
_MAX_PAIRS = 20_000  # enough to decide by
_MIN_SHARE = 0.1  # of the rows: fewer replicates than this do little harm, and are hard to be sure of


def find_replicates(value: Labels, level: Floats, inputs: Floats) -> Labels:
    """Number the rows so that replicates share a number.

    ``value`` numbers the distinct rows of targets in the order of ``level``, each row's most varied target.
    """
    count, sizes, levels = len(value), np.bincount(value), np.unique(level)
    if count - len(sizes) < max(5, _MIN_SHARE * count / 2):
        return np.arange(count)
    points = _standardise(inputs)
    if points.size and (clumps := _clumps(value, points)) is not None:
        return clumps
    is_class = levels[0] in (0, 1) and np.all(np.diff(levels) == 1)
    if len(levels) < FEW or is_class or np.sum(sizes > 1) < 5:
        return np.arange(count)
    order = np.argsort(value, kind="stable")
    # Far more rows than usual mark a heap, such as the zeros at a detection limit.
    typical = np.median(sizes[sizes > 1])
    usual = sizes <= min(8 * typical, _MAX_GROUP)
    first, second = order[_pairs(value[order], usual)]
    distances = _distance(points, first, second)
    times, fine = np.gcd.reduce(sizes), finely_measured(levels)
    if times > 1 and (fine or np.ptp(sizes) > 0):
        # Every value is held by a multiple of so many rows, so that is how many each subject has.
        linked = _mutually_nearest(first, second, distances, times - 1)
    else:
        radius, independent = _radius(value[order], points[order], usual)
        linked = distances < radius
        if fine and (independent < 0.1 or _regular(sizes[usual])):
            linked |= sizes[value[first]] <= 4 * typical
    return connect(count, first[linked], second[linked])


def _pairs(value: Labels, usual: NDArray[np.bool_]) -> Labels:
    """Every pair of rows with one usual value, in shape (2, pairs). The rows must be sorted by value."""
    pairs, first = [], np.flatnonzero(usual[value])
    for lag in range(1, _MAX_GROUP):
        first = first[first + lag < len(value)]
        first = first[value[first] == value[first + lag]]
        pairs.append(np.stack([first, first + lag]))
    return np.concatenate(pairs, axis=1)


def _mutually_nearest(first: Labels, second: Labels, distances: Floats, count: int) -> NDArray[np.bool_]:
    """For each pair, whether each of its rows is among the other's ``count`` nearest."""
    rows = np.concatenate([first, second])
    order = np.lexsort((np.tile(distances, 2), rows))
    ranks = np.empty(len(rows), np.int64)
    ranks[order] = np.arange(len(rows)) - np.searchsorted(rows[order], rows[order])
    return ranks.reshape(2, -1).max(axis=0) < count


def _standardise(inputs: Floats) -> Floats:
    points = np.nan_to_num(inputs, nan=0.0, posinf=0.0, neginf=0.0)
    points = points[:, np.ptp(points, axis=0) > 0]
    points = (points - points.mean(axis=0)) / points.std(axis=0)
    if points.shape[1] > _MAX_FEATURES:
        points = points @ np.random.default_rng(0).standard_normal((points.shape[1], _MAX_FEATURES))
    return points


def _distance(points: Floats, first: Labels, second: Labels) -> Floats:
    blocks = np.array_split(np.stack([first, second]), 1 + len(first) // 50_000, axis=1)  # to bound memory
    return np.concatenate([np.linalg.norm(points[a] - points[b], axis=1) for a, b in blocks])


def _regular(sizes: Labels) -> bool:
    """Whether so many rows to a value are too even for chance.

    By chance, the number of other rows with a row's value is a mixture of Poisson counts, however the values
    are heaped. Its variance is then at least its mean.
    """
    mean = np.average(sizes - 1, weights=sizes)
    variance = np.average((sizes - 1 - mean) ** 2, weights=sizes)
    return bool(variance < mean * min(0.7, 1 - 3.5 * np.sqrt(2 / len(sizes))))


def _clumps(value: Labels, points: Floats) -> Labels | None:
    """Small clumps of rows with one value, and with empty space around them. This serves any targets.

    Where rows are spread smoothly, a radius half as large again holds at least half as many pairs again.
    """
    count = len(points)
    asked = np.arange(0, count, -(-count // int(np.clip(2e7 / count, 100, 400))))
    distances, neighbours = _nearest(points, asked, min(_NEIGHBOURS, count - 1))
    by_distance = np.argsort(distances, axis=None)
    spans = distances.ravel()[by_distance]
    alike = np.cumsum((value[neighbours] == value[asked, None]).ravel()[by_distance])
    within, wider = np.searchsorted(spans, spans, "right"), np.searchsorted(spans, 1.5 * spans, "right")
    growth = wider / within - 1
    # A row whose last neighbour is within reach has more that were not counted.
    crowded = np.searchsorted(np.sort(distances[:, -1]), 1.5 * spans, "right") > 0.02 * len(asked)
    clumped = (growth <= 0.15) & (alike[within - 1] >= 0.98 * within) & (spans > 0) & ~crowded
    clumped &= within >= max(80, 2 * _MIN_SHARE * len(asked))
    if not clumped.any():
        return None
    # The middle of the emptiest stretch.
    radius = 1.25 * spans[clumped][np.argmin(growth[clumped])]
    # The first coordinate keeps different values apart. Asking in the tree's own order suits the cache.
    tree = KDTree(np.column_stack([(np.ptp(points) + radius) * value, points]), balanced_tree=False)
    _, found = tree.query(tree.data[tree.indices], 8, distance_upper_bound=radius)
    first, turn = np.nonzero(found < count)
    label = connect(count, tree.indices[first], found[first, turn])
    # The rows of a regular grid also have a gap beyond their nearest neighbours, but they link into chains.
    strays = _distance(points, np.arange(count), first_of_each(label)[label]) > 1.5 * radius
    return label if strays.mean() <= 0.02 else None


def _nearest(points: Floats, asked: Labels, count: int) -> tuple[Floats, Labels]:
    """The distances to each asked row's nearest other rows, in order, and those rows."""
    norms = np.square(points).sum(axis=1)
    found = []
    for rows in np.array_split(asked, min(len(asked), 1 + len(asked) * len(points) // 4_000_000)):
        squares = norms - 2 * points[rows] @ points.T
        squares[np.arange(len(rows)), rows] = np.inf
        found.append(np.argpartition(squares, count - 1, axis=1)[:, :count].copy())
    neighbours = np.concatenate(found)
    distances = np.linalg.norm(points[neighbours] - points[asked, None], axis=2)
    order = np.argsort(distances, axis=1)
    return np.take_along_axis(distances, order, 1), np.take_along_axis(neighbours, order, 1)


def _radius(value: Labels, points: Floats, usual: NDArray[np.bool_]) -> tuple[float, float]:
    """The distance within which rows of one value are more likely replicates than not, or 0.

    With it comes the share of such pairs that are independent. Rows whose values nearly agree show how alike
    the inputs of those would be. The rows must be sorted by value, and only ``usual`` values are looked at.
    """
    sizes = np.bincount(value)
    starts = np.cumsum(sizes) - sizes
    rows = np.flatnonzero((sizes[value] > 1) & usual[value])
    others = sizes[value[rows]] - 1
    if not len(rows) or not points.size:
        return 0.0, 1.0
    # Every ordered pair of rows with one value, or an even sample of them.
    step = 1 + others.sum() // _MAX_PAIRS
    picks, ends = np.arange(0, others.sum(), step), np.cumsum(others)
    which = np.searchsorted(ends, picks, "right")
    first, turn = rows[which], ends[which] - picks
    start, size = starts[value[first]], sizes[value[first]]
    second = start + (first - start + turn) % size
    own = np.sort(_distance(points, first, second))
    side = np.where(picks // step % 2, size, -size)
    side = np.where((second + 2 * side < 0) | (second + 2 * side >= len(value)), -side, side)
    near, far = (np.sort(_distance(points, first, (second + k * side) % len(value))) for k in (1, 2))
    if np.median(near) < 0.75 * np.median(far):
        return 0.0, 1.0  # the inputs all but fix the value, so equal values are bound to be close
    seen, chance = np.searchsorted(own, own, "right"), np.searchsorted(near, own, "right")
    # Each pair was counted from both ends, so about half as many are independent.
    sure = (seen >= 5 * chance) & (seen - chance >= 5 * np.sqrt(2 * (seen + chance)))
    if not sure.any():
        return 0.0, 1.0
    asked, close = np.unique(first), np.unique(first[_distance(points, first, second) <= own[sure][-1]])
    if len(close) < 0.7 * len(asked) or len(rows) < 2 * _MIN_SHARE * len(value):
        return 0.0, 1.0
    # Storey's estimate: twice the share of pairs beyond the median of independent ones.
    independent = min(1.0, 2 * float(np.mean(own > np.median(near))))
    # A false link joins two whole subjects, while a missed one is mostly made up for by another.
    return float(np.nextafter(own[np.argmax(seen - 5 * independent * chance)], np.inf)), independent
