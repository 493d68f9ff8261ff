"""Degrees of freedom of any fitting procedure, as the divergence Σ ∂ŷᵢ/∂yᵢ (Stein 1981; Ye 1998)."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from torchsure._arrays import (
    Array,
    as_array,
    as_count,
    as_noise_std,
    as_positive,
    check_fits,
    like,
    precision,
)
from torchsure._labels import align_rows, row_labels
from torchsure._refits import Refit, as_refit, check_resolves, fitted_copy, run_all, single_precision_error
from torchsure._signs import STEP_PER_NOISE_STD, leverage_samples, mean_and_stderr, position_keys, probe_signs

# Small enough to cross few kinks, and large enough to survive float32 and a solver's tolerance.
_EXACT_STEP_PER_NOISE_STD = 0.01
# A label's own σ is √(p(1 − p)). Logistic regression is smooth, and the bias grows with the step's square.
_STEP_PER_LABEL_STD = 0.1
_PILOT_PROBES = 4


@dataclass(frozen=True)
class Divergence:
    """What `divergence` found. The arrays have the shape of the targets."""

    df: float
    stderr: float
    """The Monte Carlo error of df: 0 when exact, and NaN with one probe."""
    leverages: Array = field(repr=False)
    """Each value's share of df, ∂ŷᵢ/∂yᵢ. Singly they are noisy unless exact."""
    fitted: Array = field(repr=False)


def divergence(
    fit: Any,
    y: Any,
    noise_std: Any = None,
    num_probes: int = 32,
    *,
    X: Any = None,
    exact: bool = False,
    step: float | None = None,
    seed: int = 0,
    n_jobs: int | None = None,
    progress: bool = True,
) -> Divergence:
    """Measure how far a procedure's fitted values follow its targets, by refitting to perturbed ones.

    Each probe b of random signs gives b · (fit(y + εb) − fit(y)) / ε. For ŷ = Sy its mean is tr(S) at any ε.

    Args:
        fit: A function from targets to fitted values of the same shape, or a scikit-learn regressor or
            ``LogisticRegression`` together with ``X``.
        y: The targets: an array, a tensor or a pandas object. ``fit`` receives the same kind.
        noise_std: σ, as one number, one per output or one per value. It only sets ε. By default one σ is
            estimated from the fit's residuals, with four more refits.
        num_probes: The number of refits. The standard error falls as its square root.
        X: The estimator's inputs. Pandas rows are paired with those of ``y`` by label.
        exact: Move each value up and down in turn, with two refits a value. The fit must be continuous.
        step: ε itself. The default is 0.3σ, which also sees jumps such as a tree's, or σ/100 if exact.
        seed: Chooses the probes. No global random state is used.
        n_jobs: The number of joblib processes; -1 uses every core. The result does not depend on it.
        progress: Show a progress bar once the work has taken two seconds.

    >>> round(divergence(lambda y: y / 4, np.arange(20.0), noise_std=1.0).df, 9)
    5.0
    """
    num_probes, seed = as_count(num_probes, "num_probes", 1), as_count(seed, "seed", 0)
    has_labels = X is not None and _is_classifier(fit)
    if has_labels:
        refit, targets = _soft_label_refit(fit, X, y)
        y = targets
    else:
        refit, targets = as_refit(fit, X, y), as_array(y, "y")
    if targets.ndim == 0:
        raise ValueError("y must be an array of targets, not one number.")
    std = None if noise_std is None else as_noise_std(noise_std, targets.shape, y)
    steps = None if step is None else np.full(targets.shape, as_positive(step, "step"))
    if not exact:
        check_fits(
            num_probes,
            math.ceil(targets.size / 8),
            "The probes",
            "Use fewer: large problems need only a few.",
        )

    probing = _Probing(refit, targets, refit(targets), y, n_jobs, progress)
    if steps is None and has_labels:
        steps = _STEP_PER_LABEL_STD * np.sqrt(np.maximum(probing.fitted * (1 - probing.fitted), 1e-12))
    if steps is None:
        std = probing.pilot_noise_std(seed + 1) if std is None else std
        if exact:
            probing.check_continuous(std, seed)
        steps = std * (_EXACT_STEP_PER_NOISE_STD if exact else STEP_PER_NOISE_STD)
    return probing.exact(steps) if exact else probing.monte_carlo(steps, num_probes, seed)


@dataclass(frozen=True)
class _Probing:
    refit: Refit
    y: Array
    fitted: Array
    template: Any
    n_jobs: int | None
    progress: bool

    def monte_carlo(self, steps: Array, num_probes: int, seed: int) -> Divergence:
        self._check_survives_rounding(steps)

        def probe(signs: Any) -> Any:
            return leverage_samples(signs, self.refit(self.y + steps * signs) - self.fitted, steps)

        per_probe, total = [], np.zeros_like(self.y)
        all_signs = self._signs(num_probes, seed)
        for samples in run_all(probe, all_signs, num_probes, self.n_jobs, self.progress):
            per_probe.append(samples.sum())
            total += samples
        return Divergence(*mean_and_stderr(np.array(per_probe)), total / num_probes, self.fitted)

    def exact(self, steps: Array) -> Divergence:
        self._check_survives_rounding(steps, exact=True)

        def slope(index: int, sign: int) -> float:
            moved = self.y.copy()
            moved.flat[index] += sign * steps.flat[index]
            return sign * (self.refit(moved).flat[index] - self.fitted.flat[index]) / steps.flat[index]

        def central_slope(index: int) -> float:
            up, down = slope(index, 1), slope(index, -1)
            # At a kink, such as the lasso's, the two sides differ by at most 1.
            if abs(up - down) > 2:
                raise ValueError(
                    f"The fit has no derivative at value {index}: its slope is {up:.3g} above and {down:.3g} "
                    "below. It jumps, is random or has not converged. Use exact=False."
                )
            return (up + down) / 2

        slopes = run_all(central_slope, range(self.y.size), self.y.size, self.n_jobs, self.progress)
        leverages = np.array(list(slopes)).reshape(self.y.shape)
        # A rounded intercept errs alike in every value, and the sum of those errors must stay within 1% of df.
        self._check_fit_resolves(steps, 0.01 * max(abs(leverages.sum()), 1) / self.y.size)
        return Divergence(float(leverages.sum()), 0.0, leverages, self.fitted)

    def check_continuous(self, std: Array, seed: int) -> None:
        """Refuse a fit that jumps within the noise's reach. Its derivative misses what the jumps spend.

        Along each of a few lines through y, keep halving the stretch where the fit changes most.
        """
        self._check_survives_rounding(_EXACT_STEP_PER_NOISE_STD * std, exact=True)
        smallest = _EXACT_STEP_PER_NOISE_STD * float(np.sqrt(np.mean(std**2)))
        for signs in self._signs(_PILOT_PROBES, seed):
            ends = [self.y - std * signs, self.y + std * signs]
            fits = [self.refit(end) for end in ends]
            for _ in range(math.ceil(math.log2(np.linalg.norm(2 * std) / smallest))):
                middle = (ends[0] + ends[1]) / 2
                fit = self.refit(middle)
                calmer = int(np.linalg.norm(fits[1] - fit) < np.linalg.norm(fits[0] - fit))
                ends[calmer], fits[calmer] = middle, fit
            if np.linalg.norm(fits[1] - fits[0]) > 20 * smallest:
                raise ValueError(
                    "The fit jumps near y, as trees and subset selection do, or is random, so its derivative "
                    "would understate df. Use exact=False, or pass step= for the bare derivative."
                )

    def pilot_noise_std(self, seed: int) -> Array:
        """√(RSS/(n − df)) from a few probes. Near interpolation that is 0/0, and std(y)/2 stands in."""
        n, rss = self.y.size, float(((self.y - self.fitted) ** 2).sum())
        size = float(np.abs(self.y).max())
        std = float(self.y.std()) / 2 or size or 1.0
        if math.sqrt(rss / n) > 1e-6 * std:
            # Never so small that the targets' rounding would lose the step.
            floor = min(std, 1e4 * precision(self.template) * size)
            steps = np.full(self.y.shape, STEP_PER_NOISE_STD * max(math.sqrt(rss / n), floor))
            df = self.monte_carlo(steps, _PILOT_PROBES, seed).df
            if df < 0.9 * n:
                std = max(math.sqrt(rss / (n - df)), floor)
        return np.full(self.y.shape, std)

    def _signs(self, num_probes: int, seed: int) -> Any:
        return probe_signs(position_keys((self.y.size,), 0).reshape(self.y.shape), num_probes, seed)

    def _check_survives_rounding(self, steps: Array, exact: bool = False) -> None:
        moved = as_array(like(self.y + steps, self.template), "y") - self.y
        if np.sqrt(np.mean((moved / steps - 1) ** 2)) > 0.02:
            raise ValueError(
                f"A step of {steps.min():.3g} is lost in the rounding of targets as large as "
                f"{np.abs(self.y).max():.3g}. Centre y, pass it as float64, or pass a larger step."
            )
        # An exact df has no standard error to show the rounding, which adds up over the values.
        self._check_fit_resolves(steps, 0.04 / math.sqrt(self.y.size) if exact else 0.02)

    def _check_fit_resolves(self, steps: Array, limit: float) -> None:
        # Round targets can have round fitted values at any precision, so confirm it on targets that are not.
        if single_precision_error(self.fitted, steps) > limit:
            check_resolves(self.refit(self.y + steps / math.pi), steps, limit)


def _is_classifier(estimator: Any) -> bool:
    # scikit-learn is not a dependency, so it cannot be asked. Its tags replaced the attribute in 1.6.
    if hasattr(estimator, "__sklearn_tags__"):
        return estimator.__sklearn_tags__().estimator_type == "classifier"
    return getattr(estimator, "_estimator_type", None) == "classifier"


def _has_fractions(labels: Any) -> bool:
    return labels.dtype.kind == "f" and bool((labels % 1).any())


def _soft_label_refit(classifier: Any, X: Any, labels: Any) -> tuple[Refit, Array]:
    """Logistic regression as a map from one-hot labels to probabilities, and those labels.

    Labels cannot move a little, so each row enters once for every class, weighted by its soft label.
    """
    if type(classifier).__name__ != "LogisticRegression" or classifier.class_weight is not None:
        raise TypeError(
            "Among classifiers, only a plain LogisticRegression without class weights has a derivative in "
            "its labels that can be measured. Use torchsure.covariance.simulate_labels for the others."
        )
    has_gaps = hasattr(labels, "isna") and np.asarray(labels.isna()).any()
    X = align_rows(X, row_labels(labels), "X", "y")
    inputs, labels = as_array(X, "X"), np.asarray(labels).ravel()
    if len(labels) != len(inputs) or has_gaps or (labels != labels).any() or _has_fractions(labels):
        raise ValueError(f"y must hold one class label, never NaN, for each of the {len(inputs)} rows of X.")
    classes, codes = np.unique(labels, return_inverse=True)
    check_fits(len(classes), inputs.size, "X, once for each class,", "y must hold labels, not measurements.")
    repeated = np.repeat(inputs, len(classes), axis=0)
    every_class = np.tile(np.arange(len(classes)), len(inputs))

    def refit(soft: Array) -> Array:
        return fitted_copy(classifier, repeated, every_class, sample_weight=soft.ravel()).predict_proba(
            inputs
        )

    return refit, np.eye(len(classes))[codes]
