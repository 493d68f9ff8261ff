"""Which of the batch's target values stands behind each value of a tensor in the step, and in what units.

The step's operations on the targets are replayed with some of them altered. That sees through any mask,
reshape or rescaling without knowing the operation.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchsure._data.layout import Rows, like, to_numpy
from torchsure._step import calls
from torchsure._step.trace import Node, Op, Trace, ancestors, descendants
from torchsure.errors import UnsupportedSetupError

Positions = NDArray[np.intp]

NONE, SEVERAL = -1, -2
"""In place of a position, for a value that depends on no target or on several."""

_ARITHMETIC = {"add", "radd", "sub", "rsub", "mul", "rmul", "div", "truediv", "neg", "log", "log1p", "sqrt"}


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


class TargetMap:
    """One tensor of the step, such as the loss's target operand, as a function of the batch's targets."""

    def __init__(self, trace: Trace, rows: Rows, node: Node, shape: torch.Size | None = None) -> None:
        """``shape`` is one that the node's value is broadcast to."""
        self._trace, self._rows, self._node = trace, rows, node
        self._shape = node.value.shape if shape is None else shape
        self._sources = {path: trace.sources[path] for path in rows.layout.targets}
        between = ancestors([node]) & descendants(trace, self._sources.values())
        self._ops = {node.op for node in between if node.op is not None}
        self.value = self.at(rows.targets)

    def at(self, targets: Tensor, whole: bool = False) -> NDArray[np.float64]:
        """The flat tensor for other targets. Unless ``whole``, masks and batch statistics stay as they were."""
        layout = self._rows.layout
        leaves = layout.target_leaves(self._rows.leaves, targets, copies=False)
        changed = {self._sources[path]: like(self._rows.leaves[path], leaf) for path, leaf in leaves.items()}
        selects = not self._node.fields  # the step makes its labels by comparing

        def constant(op: Op) -> bool:
            is_mask = op.outputs[0].value.dtype == torch.bool and not selects
            return is_mask or (self._is_statistic(op) and not whole) or not op.outputs[0].parents

        with torch.no_grad():
            (value,) = self._trace.replay([self._node], changed, constant)
            return to_numpy(as_real(value.as_subclass(Tensor).expand(self._shape))).ravel()

    def positions(self) -> Positions:
        """The flat position of each value's target.

        For each bit of the positions, the targets that have it set are altered, and then the others. A value
        that changes both times depends on several.
        """
        targets = self._rows.targets
        size = targets.numel()
        if (self._rows.layout.mixture or self._keeps_order()) and len(self.value) == size:
            return np.arange(size)
        altered, numbers = self._altered(), torch.arange(size, device=targets.device).view(targets.shape)
        found = np.zeros(len(self.value), dtype=np.intp)
        several = np.zeros(len(self.value), dtype=bool)
        for bit in range((size - 1).bit_length()):
            is_set = (numbers >> bit) % 2 == 1
            with_set, with_clear = (
                self._changes(torch.where(half, altered, targets)) for half in (is_set, ~is_set)
            )
            found += with_set.astype(np.intp) << bit
            several |= with_set & with_clear
        return np.where(several, SEVERAL, np.where(self._changes(altered), found, NONE))

    def slopes(self, position: Positions) -> tuple[NDArray[np.float64], bool]:
        """How far each value moves with its target, and whether that is the same for a move of any size."""
        if self._rows.layout.mixture or all(op.name in calls.RESHAPES | calls.SELECTIONS for op in self._ops):
            return np.ones(len(position)), True
        targets = self._rows.targets
        size = self._step_size()

        def secant(move: Tensor) -> NDArray[np.float64]:
            moved = targets + move
            return (self.at(moved) - self.value) / to_numpy(moved - targets).ravel()[position]

        with np.errstate(all="ignore"):
            near, far = secant(0.01 * size), secant(4 * size)
            judged = (position >= 0) & np.isfinite(near)
            is_affine = bool(np.isclose(near, far, rtol=0.02, atol=0)[judged].all())
            if is_affine:
                return far, not self._is_scaled_by_batch()
            # A logarithm bends within a value's own size, which may be far below the spread.
            local = 0.01 * torch.where(targets == 0, size, size.minimum(targets.abs()))
            above, below = secant(local), secant(-local)
        if np.isnan(below[judged]).any():
            raise UnsupportedSetupError(
                "Some targets lie at the very edge of what the step's transform accepts, as 0 does under a "
                "square root, so they cannot be perturbed. Transform the targets in the data set."
            )
        # Where rounding has swallowed so small a move, the larger one serves.
        return np.where(np.isfinite(above) & (above != 0), above, near), False

    def _is_scaled_by_batch(self) -> bool:
        """Whether the batch's own mean or spread undoes a change to all targets. A running one barely does."""
        if not any(map(self._is_statistic, self._ops)):
            return False
        targets = self._rows.targets
        for moved in (targets + self._step_size(), 2 * targets):
            left, full = (np.nansum(np.abs(self.at(moved, whole) - self.value)) for whole in (True, False))
            if left < 0.01 * full:
                return True
        return False

    def _keeps_order(self) -> bool:
        """Whether each operation only reshapes, or does arithmetic with something other than the targets."""
        after = {node for op in self._ops for node in op.outputs} | {*self._sources.values()}
        return (
            len(self._sources) == 1
            and not self._rows.layout.axis
            and all(
                op.name in calls.RESHAPES
                or (op.name in _ARITHMETIC and sum(node in after for node in op.inputs) == 1)
                for op in self._ops
            )
        )

    def _altered(self) -> Tensor:
        """Targets that all differ from the true ones. Labels and counts stay valid."""
        targets = self._rows.targets
        is_whole = bool((targets.nan_to_num() % 1 == 0).all())
        if is_whole and not self._rows.layout.perturbs_integers:
            return (targets == 0).to(targets.dtype)
        within_unit = bool(((targets >= 0) & (targets <= 1)).all())
        return (targets + 0.37) % 1 if within_unit else targets + 0.37 * self._step_size()

    def _step_size(self) -> Tensor:
        """For each target, a move that is neither lost to rounding nor far beyond the data."""
        targets = self._rows.targets.nan_to_num(0, 0, 0)
        columns = targets if len(targets) > 2 else targets.reshape(-1, 1)
        spread = (columns - columns.mean(dim=0)).abs().mean(dim=0)
        return torch.where(spread > 0, spread, 1) + 1e5 * torch.finfo(targets.dtype).eps * targets.abs()

    def _changes(self, targets: Tensor) -> NDArray[np.bool_]:
        value = self.at(targets)
        return (value != self.value) & ~(np.isnan(value) & np.isnan(self.value))

    def _is_statistic(self, op: Op) -> bool:
        """Whether an operation sums targets up for the step to scale them by, as opposed to making the target."""
        if op.name not in calls.STATISTICS or op.outputs[0].value.numel() >= op.inputs[0].value.numel():
            return False
        return op.outputs[0].value.numel() < self._node.value.numel() or self._is_bypassed(op)

    def _is_bypassed(self, statistic: Op) -> bool:
        """Whether the targets also reach the node by another way."""
        reached = set(self._sources.values())
        for op in self._trace.ops:
            if op is not statistic and op in self._ops and not reached.isdisjoint(op.inputs):
                reached.update(op.outputs)
        return self._node in reached
