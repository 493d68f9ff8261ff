"""Making the twins' state quick to write. A checkpoint costs more for each tensor than for its bytes."""

from typing import Any

import torch
from torch import Tensor

_SMALL = 2**13  # elements; a larger tensor is not worth copying once more


def pack(items: list[Any]) -> dict[str, Any]:
    """The twins' like-shaped states as one, with their tensors stacked."""
    first = items[0]
    if all(isinstance(item, Tensor) and not item.is_sparse and item.shape == first.shape for item in items):
        with torch.no_grad():
            return {"stacked": (torch.stack(items) if len(items) > 1 else first.detach()[None]).cpu()}
    if all(isinstance(item, dict) and item.keys() == first.keys() for item in items):
        return {"fields": {key: pack([item[key] for item in items]) for key in first}}
    return {"each": items}


def unpack(packed: dict[str, Any], number: int) -> Any:
    """The item that was at this position."""
    if "stacked" in packed:
        return packed["stacked"][number].clone()
    if "fields" in packed:
        return {key: unpack(field, number) for key, field in packed["fields"].items()}
    return packed["each"][number]


def bundle(state: dict[str, Any]) -> dict[str, Any]:
    """Gather the small tensors of nested dicts into one flat tensor for each type."""
    gathered: dict[str, list[Tensor]] = {}

    def without_tensors(node: Any) -> Any:
        if isinstance(node, dict):
            return {key: without_tensors(value) for key, value in node.items()}
        if isinstance(node, Tensor) and not node.is_sparse and node.numel() <= _SMALL:
            gathered.setdefault(str(node.dtype), []).append(node.reshape(-1))
            return {"bundled": str(node.dtype), "shape": tuple(node.shape)}
        return node

    tree = without_tensors(state)
    return {"tree": tree, "tensors": {dtype: torch.cat(parts) for dtype, parts in gathered.items()}}


def unbundle(bundled: dict[str, Any]) -> dict[str, Any]:
    left = dict(bundled["tensors"])

    def with_tensors(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        if node.keys() != {"bundled", "shape"}:
            return {key: with_tensors(value) for key, value in node.items()}
        tensor, left[node["bundled"]] = left[node["bundled"]].tensor_split(
            [torch.Size(node["shape"]).numel()]
        )
        return tensor.reshape(node["shape"]).to("cpu", copy=True)

    return with_tensors(bundled["tree"])
