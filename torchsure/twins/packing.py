"""Storing the twins' like-shaped states as a few stacked tensors, which makes checkpoints quick to write."""

from typing import Any

import torch
from torch import Tensor


def pack(items: list[Any]) -> dict[str, Any]:
    first = items[0]
    if all(isinstance(item, Tensor) and not item.is_sparse and item.shape == first.shape for item in items):
        return {"stacked": torch.stack(items).detach().cpu()}
    if all(isinstance(item, dict) and item.keys() == first.keys() for item in items):
        return {"fields": {key: pack([item[key] for item in items]) for key in first}}
    if (
        all(isinstance(item, list) and len(item) == len(first) for item in items)
        and first
        and isinstance(first[0], dict)
    ):
        return {"entries": [pack(list(column)) for column in zip(*items, strict=True)]}
    return {"each": items}


def unpack(packed: dict[str, Any], number: int) -> Any:
    """The item that was at this position."""
    if "stacked" in packed:
        return packed["stacked"][number].clone()
    if "fields" in packed:
        return {key: unpack(field, number) for key, field in packed["fields"].items()}
    if "entries" in packed:
        return [unpack(entry, number) for entry in packed["entries"]]
    return packed["each"][number]
