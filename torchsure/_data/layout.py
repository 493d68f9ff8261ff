"""Reading a batch as rows of target values, and writing other targets back into it."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchsure._data import trees
from torchsure._data.identity import RowIdentity
from torchsure._data.mixture import Mixture
from torchsure._data.trees import Leaves, Path
from torchsure._settings import Fields
from torchsure.errors import UnsupportedSetupError

if TYPE_CHECKING:
    from torchsure._step.objective import Objective

RowShapes = tuple[tuple[int, ...], ...]

HELD = "_held"
"""Begins the path of a tensor that the step takes from the module or a variable, and not from its batch."""


def is_held(path: Path) -> bool:
    return path[:1] == (HELD,)


@dataclass
class Rows:
    """One batch, with its target tensors laid side by side as ``(rows, width)``."""

    layout: "Layout"
    batch: Any
    leaves: Leaves
    shapes: RowShapes  # of one row, for each target tensor
    targets: Tensor
    observed: Tensor | None  # as far as the user's arguments say; None when every value is
    error_bars: Tensor | None
    batch_idx: int | None = None  # where the step picks held targets, which it may do by this number
    objective: "Objective | None" = None  # where this batch's loss is made of other calls than the first's

    def __len__(self) -> int:
        return len(self.targets)

    @cached_property
    def keys(self) -> NDArray[np.uint64]:
        return self.layout.identity.keys(self.layout.hashed_targets(self), self.leaves, len(self))


class Layout:
    """Where things lie in this run's batches."""

    def __init__(self, fields: Fields, batch: Any, targets: list[Path], held: Leaves, one_row: bool) -> None:
        """``held`` are the targets that are not in the batch. With ``one_row``, a batch has no axis of rows."""
        self.fields, self.targets, self.held = fields, targets, held
        self.mask, self.error_bars, self.sample_id, self.groups = (
            None if (field := getattr(fields, role)) is None else trees.locate(batch, field, role)
            for role in ("mask", "error_bars", "sample_id", "groups")
        )
        leaves = trees.flatten(batch) | held
        self.one_row = one_row or leaves[targets[0]].ndim == 0
        self.axis = 0
        """The targets' axis along which the rows lie."""
        self.perturbs_integers = False
        self.other_targets: list[Path] = []
        """Fields that the loss also compares with the network, but which the user did not name."""
        self.is_picked_by_batch = False
        """Whether each batch selects some of the held targets."""
        self.mixture: Mixture | None = None
        self.input_slices: frozenset[Any] = frozenset()
        """Where the step cuts the network's inputs out of a tensor that also holds targets."""
        self.fillers: list[float] = []
        """Values that stand for a gap. The step finds gaps by them, so twins must get them unchanged."""
        self.identity = RowIdentity([], self.one_row)
        # A denoiser's input is a copy of the target and must move with it. The census drops any field
        # that turns out to equal the target in the first batch only.
        self.copies = {
            path: target
            for path, leaf in leaves.items()
            for target in targets
            if path not in (*targets, self.mask, self.error_bars) and is_copy(leaf, leaves[target])
        }

    @property
    def holds_targets(self) -> bool:
        return is_held(self.targets[0])

    def read(self, batch: Any, batch_idx: int | None = None) -> Rows:
        leaves = trees.flatten(batch) | self.held
        tensors = [self._by_row(leaves[path]) for path in self.targets]
        count = len(tensors[0])
        if any(len(tensor) != count for tensor in tensors):
            names = " and ".join(map(trees.name, self.targets[:3]))
            raise UnsupportedSetupError(
                f"The targets {names} have different numbers of rows. If they are measurements of different "
                f"kinds, name the one to stop on, as in target={trees.name(self.targets[0])}. If they are the "
                "samples of a list, join them into one tensor in the loader's collate_fn."
            )
        targets = _side_by_side([t if t.is_floating_point() else t.float() for t in tensors], count)
        observed = self._spread(leaves, self.mask, "mask")
        observed = None if observed is None else observed != 0
        if (missing := self.fields.missing_value) is not None:
            present = ~targets.isnan() if math.isnan(missing) else targets != missing
            observed = present if observed is None else observed & present
        shapes = tuple(tuple(tensor.shape[1:]) for tensor in tensors)
        if self.mixture is not None:
            targets = self.mixture.mixed(targets)
            shapes = ((targets.shape[1],),)
        error_bars = self._spread(leaves, self.error_bars, "error_bars")
        return Rows(self, batch, leaves, shapes, targets, observed, error_bars, batch_idx)

    def hashed_targets(self, rows: Rows) -> list[Tensor]:
        """The target tensors with zero for gaps, so that padding does not change a row's key."""
        observed = self.movable(rows)
        if observed is None:
            own = [rows.leaves[path] for path in self.targets]
            return own if self.one_row or not self.axis else [self._by_row(leaf) for leaf in own]
        parts = torch.where(observed, rows.targets, 0).split(
            [math.prod(shape) for shape in rows.shapes], dim=1
        )
        return [part.reshape(len(rows), *shape) for part, shape in zip(parts, rows.shapes, strict=True)]

    def movable(self, rows: Rows) -> Tensor | None:
        """The values that a twin may be given other ones for. None when that is all."""
        movable = rows.observed
        for filler in self.fillers:
            is_data = ~rows.targets.isnan() if math.isnan(filler) else rows.targets != filler
            movable = is_data if movable is None else movable & is_data
        return movable

    def split(self, leaves: Leaves, table: Tensor) -> dict[Path, Tensor]:
        """A table of shape ``(..., rows, width)`` as tensors shaped like the targets, complex ones as pairs."""
        if self.mixture is not None:
            own = self._by_row(leaves[self.targets[0]]).reshape(table.shape[-2], -1)
            if table.dtype == torch.bool:  # a mask of whole rows
                table = table[..., :1].expand(*table.shape[:-1], own.shape[1])
            else:
                table = self.mixture.unmixed(own, table)
        lanes, parts, start = table.shape[:-2], {}, 0
        for path in self.targets:
            shape = self._by_row(leaves[path]).shape
            part = table if len(self.targets) == 1 else table[..., start : start + shape[1:].numel()]
            part, start = part.reshape(lanes + shape), start + shape[1:].numel()
            parts[path] = (
                part.squeeze(len(lanes)) if self.one_row else part.movedim(len(lanes), len(lanes) + self.axis)
            )
        return parts

    def target_leaves(self, leaves: Leaves, targets: Tensor, copies: bool = True) -> dict[Path, Tensor]:
        """What replaces ``leaves`` in a batch that holds ``targets``, which has shape ``(..., rows, width)``."""
        parts = {}
        for path, part in self.split(leaves, targets).items():
            leaf = leaves[path]
            if leaf.is_complex():
                part = torch.view_as_complex(part.contiguous())
            # Whole numbers that the step casts to float must be given as floats to be perturbed.
            keeps_type = leaf.is_floating_point() or leaf.is_complex() or not self.perturbs_integers
            parts[path] = part.to(leaf.dtype) if keeps_type else part
        for path, target in self.copies.items() if copies else ():
            parts[path] = (
                parts[target]
                .reshape(targets.shape[:-2] + leaves[path].shape)
                .to(leaves[path].dtype, copy=True)
            )
        return parts

    def with_targets(self, rows: Rows, targets: Tensor | None) -> tuple[Any, list[tuple[Tensor, Tensor]]]:
        """A batch of its own with these targets, and each held tensor beside the values that it should have."""
        own = {} if targets is None else self.target_leaves(rows.leaves, targets)
        leaves = {
            path: like(leaf, own[path]) if path in own else leaf.clone() if torch.is_tensor(leaf) else leaf
            for path, leaf in rows.leaves.items()
            if path not in self.held
        }
        held = [(self.held[path], own[path].clone()) for path in own if path in self.held]
        return trees.rebuild(rows.batch, leaves), held

    def flat_like_targets(self, rows: Rows, tensors: list[Tensor]) -> Tensor:
        """Tensors with as many values as the targets, laid out as those are."""
        shaped = [
            tensor.reshape(rows.leaves[path].shape)
            for tensor, path in zip(tensors, self.targets, strict=True)
        ]
        return _side_by_side([self._by_row(tensor) for tensor in shaped], len(rows))

    def _by_row(self, leaf: Tensor) -> Tensor:
        leaf = leaf if type(leaf) is Tensor else leaf.as_subclass(Tensor)
        leaf = torch.view_as_real(leaf.resolve_conj()) if leaf.is_complex() else leaf
        return leaf[None] if self.one_row else leaf.movedim(self.axis, 0) if self.axis else leaf

    def _spread(self, leaves: Leaves, path: Path | None, argument: str) -> Tensor | None:
        """A field with one entry a row or one a value, or one that broadcasts, in the targets' shape."""
        if path is None:
            return None
        leaf, targets = leaves.get(path), [leaves[target] for target in self.targets]
        if isinstance(leaf, Tensor):
            count = len(self._by_row(targets[0]))
            if len(targets) > 1 and leaf.numel() == sum(target.numel() for target in targets):
                return leaf.reshape(count, -1)
            if None not in (parts := [_expanded(leaf, target) for target in targets]):
                return _side_by_side([self._by_row(part) for part in parts], count)  # type: ignore[arg-type]
        raise UnsupportedSetupError(
            f"{argument}={getattr(self.fields, argument)!r} must be a tensor with the target's shape "
            f"{tuple(targets[0].shape)}, or with its leading axes."
        )


def to_numpy(tensor: Tensor) -> NDArray[np.float64]:
    return tensor.as_subclass(Tensor).detach().cpu().to(torch.float64).numpy()


def like(leaf: Tensor, values: Tensor) -> Tensor:
    """A new tensor of these values. A subclass keeps what it carries, such as its columns' labels."""
    return values.clone() if type(leaf) is Tensor else leaf.clone().copy_(values)


def is_copy(leaf: Any, target: Tensor) -> bool:
    if not (isinstance(leaf, Tensor) and leaf.dtype == target.dtype and leaf.numel() == target.numel()):
        return False
    if leaf.layout != torch.strided or not (leaf.is_floating_point() or leaf.is_complex()):
        return False
    leaf, target = leaf.reshape(-1), target.reshape(-1).to(leaf.device)
    return bool(((leaf == target) | target.isnan()).all())


def _expanded(leaf: Tensor, target: Tensor) -> Tensor | None:
    padding = (1,) * (target.ndim - leaf.ndim)
    shapes = (
        [target.shape] if leaf.numel() == target.numel() else [leaf.shape + padding, padding + leaf.shape]
    )
    for shape in shapes:
        if len(shape) == target.ndim and all(a in (1, b) for a, b in zip(shape, target.shape, strict=True)):
            full = leaf.reshape(shape).expand(target.shape)
            return full[..., None].expand(*full.shape, 2) if target.is_complex() else full
    return None


def _side_by_side(tensors: list[Tensor], rows: int) -> Tensor:
    flat = [tensor.reshape(rows, -1) for tensor in tensors]
    return flat[0] if len(flat) == 1 else torch.cat(flat, dim=1)
