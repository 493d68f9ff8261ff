"""Checking that the targets are noisy measurements that the twins can perturb."""

from collections.abc import Iterable

from torch import Tensor

from torchsure.data import trees
from torchsure.data.layout import Layout, Rows, is_copy
from torchsure.errors import UnsupportedSetupError

_MIN_DISTINCT = 16  # fewer values could agree with an input by chance


def check_targets(layout: Layout, rows: Rows) -> None:
    """Refuse targets that cannot be noisy measurements, and forget copies that this batch disproves."""
    for path in layout.targets:
        if not rows.leaves[path].is_floating_point():
            raise UnsupportedSetupError(
                f"The target {trees.name(path)} has type {rows.leaves[path].dtype}, like class labels, and SURE "
                "is for regression. If these are measurements, convert them to float in the data set; if "
                "another field is the target, name it with target=."
            )
    if not _observed(rows, rows.targets).isfinite().all():
        raise UnsupportedSetupError(
            "The targets hold NaN or infinite values. Remove those rows or, if your loss skips them, say so "
            "with missing_value=float('nan') or mask=<field>."
        )
    if rows.error_bars is not None:
        bars = _observed(rows, rows.error_bars)
        if not (bars.isfinite() & (bars > 0)).all():
            raise UnsupportedSetupError(
                "error_bars must be positive and finite for every observed target. Correct or mask those rows."
            )
    layout.copies = {
        path: target
        for path, target in layout.copies.items()
        if is_copy(rows.leaves[path], rows.leaves[target])
    }


def check_inputs_are_not_targets(layout: Layout, rows: Rows) -> None:
    """Refuse an input that holds the noisy target in a form that the twins would not perturb."""
    for target_path in layout.targets:
        target = rows.leaves[target_path]
        distinct = len(target.unique())
        for path, leaf in rows.leaves.items():
            if path in layout.targets or path in layout.copies or distinct < _MIN_DISTINCT:
                continue
            if any(
                len(target[part == target].unique()) > distinct / 2 for part in _slices_like(leaf, target)
            ):
                raise UnsupportedSetupError(
                    f"The field {trees.name(path)} holds much of the noisy target, but is not an exact copy, so "
                    "df would miss what passes through it. Build that input from the target inside forward."
                )


def _slices_like(leaf: object, target: Tensor) -> Iterable[Tensor]:
    if not isinstance(leaf, Tensor) or leaf.is_sparse or leaf.dtype != target.dtype:
        return
    if leaf.numel() == target.numel():
        yield leaf.reshape(target.shape)
    elif leaf.ndim > 1 and leaf.shape[1] <= 256 and target.numel() % (plane := leaf[:, 0].numel()) == 0:
        channels = target.numel() // plane
        for start in range(leaf.shape[1] - channels + 1):
            yield leaf[:, start : start + channels].reshape(target.shape)


def _observed(rows: Rows, values: Tensor) -> Tensor:
    return values if rows.observed is None else values[rows.observed]
