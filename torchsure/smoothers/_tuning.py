"""Smoothers with one parameter, which a target df or a criterion can choose."""

import copy
import math
from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, ClassVar, Generic, Literal, Self, TypeVar

import numpy as np
from scipy.optimize import brentq, minimize_scalar

from torchsure import criteria
from torchsure._arrays import Array, as_positive, as_vector
from torchsure.smoothers._base import LinearSmoother

SmootherT = TypeVar("SmootherT", bound="TunableSmoother")
Scorers = tuple[Callable[[Any], float], Callable[[list[Any]], list[float]]]
"""A member's training error, and several members' leave-one-out errors. They may share work on y."""
Evaluate = Callable[[float], tuple[float, float]]
"""From a value of the parameter to its score and its df."""

# Past this share of n, GCV rests on a handful of residuals and often dips by luck.
_NEAR_INTERPOLATION = 0.9


@dataclass(frozen=True)
class Tuning(Generic[SmootherT]):
    """The best smoother, its parameter and score, and the curve over every value tried, in rising order."""

    smoother: SmootherT
    criterion: str
    value: float
    score: float
    values: Array = field(repr=False)
    dfs: Array = field(repr=False)
    scores: Array = field(repr=False)


class TunableSmoother(LinearSmoother):
    """A family of smoothers on the same inputs. Its members share the work done on those inputs."""

    _parameter: ClassVar[str]
    _whole_numbers: ClassVar[bool] = False
    _values_at_once: ClassVar[int] = 0
    """How many fitted values to hold, where scoring several members of a grid together is faster."""
    _chosen: float | None = None
    _least_penalty = 0.0

    def at(self, value: float | None = None, *, df: float | None = None) -> Self:
        """The same smoother at another value of its parameter, or at a target df."""
        other = copy.copy(self)
        other._chosen = None
        other._choose(value, df)
        return other

    def tune(
        self,
        y: Any,
        criterion: Literal["gcv", "sure", "loo"] = "gcv",
        *,
        noise_std: float | None = None,
        grid: Any = None,
    ) -> Tuning[Self]:
        """Minimise GCV, SURE (which needs ``noise_std``) or the leave-one-out error over the parameter.

        By default the whole range is scanned and its minima are refined; a separate dip at df > 0.9n is
        passed over. With ``grid``, exactly those values are tried. This smoother is left as it is.
        """
        if criterion not in ("gcv", "sure", "loo"):
            raise ValueError(f"criterion must be 'gcv', 'sure' or 'loo', not {criterion!r}.")
        if (criterion == "sure") != (noise_std is not None):
            raise ValueError(
                "Pass criterion='sure' and noise_std together: SURE needs σ, and the others do not use it. "
                "torchsure.noise estimates it."
            )
        std = None if noise_std is None else as_positive(noise_std, "noise_std")
        targets = self._targets(y)
        curve: dict[float, tuple[float, float]] = {}
        train_mse, loo = self._scorers(targets)

        def record(values: list[float]) -> None:
            members = [self.at(value) for value in values]
            if criterion == "loo":
                scores = loo(members)
            elif criterion == "gcv":
                scores = [member._gcv(train_mse(member)) for member in members]
            else:
                scores = [criteria.sure(train_mse(member), member.df, self.n, std) for member in members]
            curve.update({m._value: (score, m.df) for m, score in zip(members, scores, strict=True)})

        def evaluate(value: float) -> tuple[float, float]:
            if (value := self._checked(value)) not in curve:
                record([value])
            return curve[value]

        if grid is None:
            candidates = self._search(evaluate)
        else:
            candidates = as_vector(grid, "grid").tolist()
            together = max(1, self._values_at_once // targets.size)
            for start in range(0, len(candidates), together):
                record(candidates[start : start + together])
        best = self._checked(min(candidates, key=evaluate))
        if math.isinf(curve[best][0]):
            raise ValueError(
                f"{criterion!r} is undefined at every {self._parameter} tried, because the fit interpolates. "
                "Try smoother values, more rows, or criterion='sure'."
            )
        values = sorted(curve)
        scores, dfs = np.array([curve[value] for value in values]).T
        return Tuning(self.at(best), criterion, best, curve[best][0], np.array(values), dfs, scores)

    def __repr__(self) -> str:
        setting = "" if self._chosen is None else f", {self._parameter}={self._chosen:.6g}"
        return f"{type(self).__name__}(n={self.n}{setting})"

    @abstractmethod
    def _grid(self) -> Iterable[float]:
        """Positive values that span the family, from the smoothest fit to the roughest."""

    @abstractmethod
    def _df_range(self) -> tuple[float, float]: ...

    @property
    def _value(self) -> float:
        if self._chosen is None:
            raise ValueError(
                f"Give {type(self).__name__} {self._parameter}= or df=, or use tune(y).smoother."
            )
        return self._chosen

    def _checked(self, value: float) -> float:
        if not float(value) >= 0:
            raise ValueError(f"{self._parameter} must be zero or positive, not {value}.")
        return float(value)

    def _choose(self, value: float | None, df: float | None, default: float | None = None) -> None:
        if df is not None:
            if value is not None:
                raise ValueError(f"Give {self._parameter} or df, not both.")
            low, high = self._df_range()
            if not low - 1e-9 <= df <= high + 1e-9:
                raise ValueError(f"df={df} is impossible: on these inputs it runs from {low:g} to {high:g}.")
            value = self._value_for_df(float(df))
        value = default if value is None else value
        self._chosen = None if value is None else self._checked(value)

    def _value_for_df(self, df: float) -> float:
        """Solve for a penalty, under which df falls steadily."""
        low, high = self._df_range()
        if df <= low + 1e-9 or df >= high - 1e-9:
            return math.inf if df <= low + 1e-9 else self._least_penalty

        def penalty(log_value: float) -> float:
            return max(math.exp(log_value), self._least_penalty)

        excess = cache(lambda log_value: self.at(penalty(log_value)).df - df)
        lower = upper = math.log(next(iter(self._grid())))
        while excess(upper) > 0:
            lower, upper = upper, upper + 8
        while excess(lower) < 0:
            lower, upper = lower - 8, lower
        return penalty(brentq(excess, lower, upper, xtol=1e-11))

    def _scorers(self, y: Array) -> Scorers:
        return lambda member: member._train_mse(y), lambda members: [member._loo(y) for member in members]

    def _search(self, evaluate: Evaluate) -> list[float]:
        """Scan the grid, and return candidates for the minimum."""
        values: list[float] = []
        scores: list[float] = []
        for value in self._grid():
            score, df = evaluate(value)
            values.append(value)
            if df > _NEAR_INTERPOLATION * self.n and scores and scores[-1] > min(scores):
                scores.append(math.inf)
                break
            scores.append(score)
            if df > self._df_range()[1] - 1e-4:
                break
        padded = np.array([math.inf, *scores, math.inf])
        dips = np.flatnonzero((padded[1:-1] < padded[:-2]) & (padded[1:-1] <= padded[2:]))
        candidates = [values[int(np.argmin(scores))]]
        for dip in sorted(dips, key=scores.__getitem__)[:3]:
            if 0 < dip < len(values) - 1:
                candidates += self._refine(evaluate, *sorted([values[dip - 1], values[dip + 1]]))
        return candidates

    def _refine(self, evaluate: Evaluate, low: float, high: float) -> list[float]:
        if self._whole_numbers and high - low <= 64:
            return list(range(int(low), int(high) + 1))
        snap: Callable[[float], float] = round if self._whole_numbers else float
        found = minimize_scalar(
            lambda log_value: evaluate(snap(math.exp(log_value)))[0],
            bounds=(math.log(low), math.log(high)),
            method="bounded",
            options={"xatol": 1e-4},
        )
        return [snap(math.exp(found.x))]
