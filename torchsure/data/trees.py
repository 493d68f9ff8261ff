"""Taking a batch of any structure apart and putting it together again.

Lightning's ``apply_to_collection`` gives no paths, and skips the fields of a frozen dataclass.
"""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from torchsure.errors import UnsupportedSetupError

Path = tuple[Any, ...]


def children(node: Any) -> Mapping[Any, Any] | None:
    """A container's members by key, or None for a leaf. A list of names or numbers is one leaf."""
    if isinstance(node, Tensor):
        return None
    if isinstance(node, list | tuple):
        if hasattr(node, "_fields"):
            return dict(zip(node._fields, node, strict=True))
        return None if all(isinstance(item, str | int | float) for item in node) else dict(enumerate(node))
    if isinstance(node, Mapping):
        return node
    if dataclasses.is_dataclass(node):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    attributes = getattr(node, "__dict__", {})
    return attributes if any(isinstance(value, Tensor) for value in attributes.values()) else None


def flatten(node: Any, path: Path = ()) -> dict[Path, Any]:
    members = children(node)
    if members is None:
        return {path: node}
    leaves: dict[Path, Any] = {}
    for key, member in members.items():
        leaves.update(flatten(member, (*path, key)))
    return leaves


def rebuild(node: Any, leaves: Mapping[Path, Any], path: Path = ()) -> Any:
    """A batch like ``node``, with the given leaves in place of its own."""
    members = children(node)
    if members is None:
        return leaves.get(path, node)
    new = {key: rebuild(member, leaves, (*path, key)) for key, member in members.items()}
    if isinstance(node, list | tuple):
        return type(node)(*new.values()) if hasattr(node, "_fields") else type(node)(new.values())
    result = copy.copy(node)
    for key, member in new.items():
        if isinstance(node, Mapping):
            result[key] = member
        else:
            object.__setattr__(result, key, member)
    return result


def cloned(batch: Any, replacements: Mapping[Path, Tensor] | None = None) -> Any:
    """A batch with tensors of its own, which a step may change in place."""
    if type(batch) is list and not replacements and all(type(leaf) is Tensor for leaf in batch):
        return [leaf.clone() for leaf in batch]  # the usual batch, met at every step
    leaves = flatten(batch) | dict(replacements or {})
    return rebuild(batch, {path: leaf.clone() for path, leaf in leaves.items() if isinstance(leaf, Tensor)})


def fetch(node: Any, path: Path) -> Any:
    for key in path:
        node = (children(node) or {})[key]
    return node


def locate(batch: Any, field: int | str, argument: str) -> Path:
    """The path that a user's position, key or dotted name such as ``"labels.y"`` stands for."""
    path: Path = ()
    for part in [field] if field in (children(batch) or {}) else str(field).split("."):
        node = fetch(batch, path)
        members = children(node) or {}
        position = int(part) if str(part).lstrip("-").isdigit() else None
        if part in members:
            path += (part,)
        elif position in members:
            path += (position,)
        elif (
            position is not None
            and isinstance(node, list | tuple)
            and -len(members) <= position < len(members)
        ):
            path += (list(members)[position],)
        else:
            raise UnsupportedSetupError(
                f"{argument}={field!r} is not in the batch, which holds {describe(batch)}. Name one of those."
            )
    return path


def name(path: Path) -> str:
    return repr(path[0] if len(path) == 1 else ".".join(map(str, path))) if path else "the batch"


def describe(batch: Any) -> str:
    leaves = list(flatten(batch).items())[:12]
    return ", ".join(
        f"{name(path)} {tuple(leaf.shape) if isinstance(leaf, Tensor) else type(leaf).__name__}"
        for path, leaf in leaves
    )
