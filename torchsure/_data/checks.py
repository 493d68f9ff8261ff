"""Refusing data whose noise the twins could not perturb."""

from collections.abc import Iterable

from torch import Tensor

from torchsure._data import trees
from torchsure._data.layout import Rows
from torchsure._data.trees import Path
from torchsure.errors import UnsupportedSetupError

_MIN_DISTINCT = 16  # fewer values could agree with an input by chance


def check_inputs_are_not_targets(rows: Rows, inputs: Iterable[Path]) -> None:
    """Refuse an input that holds the noisy target in a form that the twins would not perturb."""
    layout = rows.layout
    others = [path for path in inputs if path not in layout.targets and path not in layout.copies]
    for target in (rows.leaves[path] for path in layout.targets):
        distinct = len(target.unique()) if target.is_floating_point() else 0
        for path in others if distinct >= _MIN_DISTINCT else ():
            parts = _slices_like(rows.leaves.get(path), target)
            if any(len(target[part == target].unique()) > distinct / 2 for part in parts):
                raise UnsupportedSetupError(
                    f"The field {trees.name(path)} holds much of the noisy target, but is not an exact copy, so "
                    "df would miss what passes through it. Build that input from the target inside the step."
                )


def _slices_like(leaf: object, target: Tensor) -> Iterable[Tensor]:
    if type(leaf) is not Tensor or leaf.is_sparse or leaf.dtype != target.dtype or not leaf.numel():
        return
    if leaf.numel() == target.numel():
        yield leaf.reshape(target.shape)
    elif leaf.ndim > 1 and leaf.shape[1] <= 256 and target.numel() % (plane := leaf[:, 0].numel()) == 0:
        channels = target.numel() // plane
        for start in range(leaf.shape[1] - channels + 1):
            yield leaf[:, start : start + channels].reshape(target.shape)
