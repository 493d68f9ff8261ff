"""Finding the height, the width and the channels among an array's axes."""

import numpy as np
from numpy.typing import NDArray

MIN_SIDE = 24
"""A smaller picture has too few blocks to estimate anything from."""


def as_planes(array: NDArray) -> tuple[NDArray, int | None]:
    """``array`` as (channels, height, width), and which of its axes held the channels, or None.

    Axes of length one are passed over. Of the last three others, the channels are the first or the last: the
    one with up to four entries, else the one that leaves a square, else the shorter. Earlier axes count as
    more channels. ``np.moveaxis(array, axis, 0)`` has its values in the order of the planes.
    """
    axes = [axis for axis, length in enumerate(array.shape) if length != 1]
    if len(axes) < 2:
        raise ValueError(f"A picture needs a height and a width, but the shape is {array.shape}.")
    if len(axes) == 2:
        return array.reshape(1, *(array.shape[axis] for axis in axes)), None
    first, middle, last = (array.shape[axis] for axis in axes[-3:])
    square = min(first, last) > 4 and middle in (first, last) and first != last
    if first == middle if square else last < first:
        return np.moveaxis(array, axes[-1], 0).reshape(-1, first, middle), axes[-1]
    return np.moveaxis(array, axes[-3], 0).reshape(-1, middle, last), axes[-3]
