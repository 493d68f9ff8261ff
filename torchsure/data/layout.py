"""Reading a batch as rows of target values, and writing other targets back into it."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from torchsure.data import trees
from torchsure.data.fields import Fields, find_inputs, find_targets, network_name
from torchsure.data.hashing import RowHasher
from torchsure.data.trees import Path
from torchsure.errors import UnsupportedSetupError

RowShapes = tuple[tuple[int, ...], ...]


@dataclass
class Rows:
    """One batch, with its target tensors laid side by side as ``(rows, width)``."""

    batch: Any
    leaves: dict[Path, Any]
    shapes: RowShapes  # of one row, for each target tensor
    targets: Tensor
    observed: Tensor | None  # None when every value is
    error_bars: Tensor | None
    keys: NDArray[np.uint64]


class Layout:
    """Where things lie in this run's batches, worked out from the first."""

    def __init__(self, fields: Fields, batch: Any, module: nn.Module, single_samples: bool) -> None:
        self.fields, self.predict_fn = fields, fields.predict_fn
        roles = {role: fields.paths(batch, role) for role in ("mask", "error_bars", "sample_id")}
        self.mask, self.error_bars, self.sample_id = (paths[0] if paths else None for paths in roles.values())
        reserved = [path for paths in roles.values() for path in paths]
        self.targets = find_targets(batch, fields, reserved)
        self.network = network_name(module)
        self.inputs = find_inputs(batch, fields, module, self.targets, reserved)
        leaves = trees.flatten(batch)
        # Unbatched samples, such as one picture, have no axis of rows.
        self.one_row = single_samples or leaves[self.targets[0]].ndim == 0
        # A denoiser's input is a copy of the target and must move with it. The census strikes out the rest.
        self.copies = {
            path: target
            for path, leaf in leaves.items()
            for target in self.targets
            if path not in self.targets + reserved and is_copy(leaf, leaves[target])
        }
        self._hash = RowHasher()

    def read(self, batch: Any) -> Rows:
        leaves = trees.flatten(batch)
        tensors = [leaves[path] for path in self.targets]
        count = 1 if self.one_row else len(tensors[0])
        if not self.one_row and any(tensor.shape[:1] != (count,) for tensor in tensors):
            raise UnsupportedSetupError(
                f"The targets have different numbers of rows in a batch that holds {trees.describe(batch)}. "
                "Name only the measured values with target=."
            )
        shapes = tuple(tuple(tensor.shape[0 if self.one_row else 1 :]) for tensor in tensors)
        targets = _side_by_side(tensors, count)
        observed = self._spread(leaves, self.mask, "mask", count)
        observed = None if observed is None else observed != 0
        if (missing := self.fields.missing_value) is not None:
            present = ~targets.isnan() if math.isnan(missing) else targets != missing
            observed = present if observed is None else observed & present
        if observed is not None:
            parts = torch.where(observed, targets, 0).split([math.prod(shape) for shape in shapes], dim=1)
            tensors = [part.reshape(count, *shape) for part, shape in zip(parts, shapes, strict=True)]
        keys = self._hash([*tensors, *self._identifying(leaves, count)], count)
        error_bars = self._spread(leaves, self.error_bars, "error_bars", count)
        return Rows(batch, leaves, shapes, targets, observed, error_bars, keys)

    def target_leaves(
        self, leaves: dict[Path, Any], targets: Tensor, copies: bool = True
    ) -> dict[Path, Tensor]:
        """What replaces ``leaves`` in a batch that holds ``targets``, which has shape ``(..., rows, width)``."""
        split = [targets]
        if len(self.targets) > 1:
            split = list(
                targets.split([leaves[path].numel() // targets.shape[-2] for path in self.targets], dim=-1)
            )
        parts = dict(zip(self.targets, split, strict=True))
        if copies:
            parts |= {path: parts[target].clone() for path, target in self.copies.items()}
        lanes = targets.shape[:-2]
        return {
            path: part.reshape(lanes + leaves[path].shape).to(leaves[path].dtype)
            for path, part in parts.items()
        }

    def with_targets(self, rows: Rows, targets: Tensor, copies: bool = True) -> Any:
        """A batch of its own that holds other targets."""
        return trees.cloned(rows.batch, self.target_leaves(rows.leaves, targets, copies))

    def predict(self, module: nn.Module, batch: Any, like: Tensor) -> Tensor:
        """The module's predictions, laid out as the targets ``like`` are."""
        if self.predict_fn is not None:
            output = self.predict_fn(module, batch)
        else:
            output = module.get_submodule(self.network)(*(trees.fetch(batch, path) for path in self.inputs))
        parts = [leaf for leaf in trees.flatten(output).values() if isinstance(leaf, Tensor)]
        parts = parts[: len(self.targets)]
        if sum(part.numel() for part in parts) != like.numel() or any(p.numel() % len(like) for p in parts):
            raise UnsupportedSetupError(
                f"The predictions ({trees.describe(output)}) and the targets ({len(like)} rows of "
                f"{like.shape[1]}) differ in size. Pass predict_fn=lambda module, batch: ... to return one "
                "prediction for each target value, or target= if the wrong field was taken."
            )
        return _side_by_side(parts, len(like)).detach()

    def _identifying(self, leaves: dict[Path, Any], count: int) -> list[Any]:
        """The fields, beside the targets, that tell one row from another."""
        columns = []
        for path in leaves if self.sample_id is None else [self.sample_id]:
            leaf = leaves.get(path)
            if self.one_row and isinstance(leaf, str | int | list | tuple):
                leaf = [leaf]
            if isinstance(leaf, np.ndarray):
                leaf = torch.tensor(leaf) if leaf.dtype.kind in "biuf" else leaf.tolist()
            if isinstance(leaf, Tensor):
                per_row = not leaf.is_sparse and leaf.numel() and (self.one_row or leaf.shape[:1] == (count,))
            else:
                per_row = isinstance(leaf, list | tuple) and len(leaf) == count
            if per_row and path not in self.targets:
                columns.append(leaf)
        if self.sample_id is not None and not columns:
            raise UnsupportedSetupError(
                f"sample_id={self.fields.sample_id!r} must hold one number or name for each row of the batch."
            )
        return columns

    def _spread(self, leaves: dict[Path, Any], path: Path | None, argument: str, count: int) -> Tensor | None:
        """A field with one entry a row, or one a value, repeated to the targets' shape."""
        if path is None:
            return None
        leaf, tensors = leaves.get(path), [leaves[target] for target in self.targets]
        if isinstance(leaf, Tensor):
            if leaf.numel() == sum(tensor.numel() for tensor in tensors):
                return leaf.reshape(count, -1)
            if all(_fits(leaf.shape, tensor.shape) for tensor in tensors):
                padded = [
                    leaf.reshape(leaf.shape + (1,) * (t.ndim - leaf.ndim)).expand_as(t) for t in tensors
                ]
                return _side_by_side(padded, count)
        raise UnsupportedSetupError(
            f"{argument}={getattr(self.fields, argument)!r} must be a tensor with the target's shape "
            f"{tuple(tensors[0].shape)}, or with its leading axes."
        )


def to_numpy(tensor: Tensor) -> NDArray[np.float64]:
    return tensor.detach().cpu().to(torch.float64).numpy()


def is_copy(leaf: Any, target: Tensor) -> bool:
    if not (isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.numel() == target.numel()):
        return False
    leaf, target = leaf.reshape(-1), target.reshape(-1).to(leaf)
    return bool(((leaf == target) | target.isnan()).all())


def _fits(shape: torch.Size, target: torch.Size) -> bool:
    return len(shape) <= len(target) and all(
        size in (1, full) for size, full in zip(shape, target, strict=False)
    )


def _side_by_side(tensors: list[Tensor], rows: int) -> Tensor:
    flat = [tensor.reshape(rows, -1) for tensor in tensors]
    return flat[0] if len(flat) == 1 else torch.cat(flat, dim=1)
