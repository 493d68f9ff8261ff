"""Steadying df over time, from past readings alone."""

import math
from dataclasses import dataclass


@dataclass
class Clock:
    """Counts the epochs trained, through a second fit that numbers its own from zero."""

    epoch: int = -1
    age: int = 0

    def advance(self, epoch: int) -> int:
        """Move to a reading's epoch, and return how many have passed since the last."""
        gap = epoch - self.epoch if epoch > self.epoch else epoch + 1
        self.epoch, self.age = epoch, self.age + gap
        return gap

    def fade(self, gap: int, num_probes: int) -> float:
        """The weight that earlier readings keep after ``gap`` epochs.

        Memory is a fifth of the run so far. It is shorter with more than two probes, because a line
        overshoots where df levels off, and their mean needs less steadying.
        """
        return math.exp(-gap * max(num_probes, 2) / (0.4 * self.age))


@dataclass
class Trend:
    """A straight line through the readings, whose weights fade over a share of the run so far.

    df changes ever more slowly, so the memory can grow. A line, unlike an average, does not lag.
    """

    # Weighted sums of 1, t, t², the value, and t times the value, with t = 0 at the latest reading.
    weight: float = 0.0
    time: float = 0.0
    time_squared: float = 0.0
    value: float = 0.0
    product: float = 0.0

    def add(self, value: float, fade: float, gap: int) -> float:
        """Take in a reading, and return the line's height there."""
        self.time_squared = fade * (self.time_squared - 2 * gap * self.time + gap**2 * self.weight)
        self.time = fade * (self.time - gap * self.weight)
        self.product = fade * (self.product - gap * self.value)
        self.weight, self.value = fade * self.weight + 1, fade * self.value + value
        determinant = self.weight * self.time_squared - self.time**2
        if determinant < 1e-12:
            return value
        return (self.time_squared * self.value - self.time * self.product) / determinant
