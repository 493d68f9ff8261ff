"""Taking a batch of any structure apart and putting it together again.

Lightning's ``apply_to_collection`` gives no paths, and does not look inside objects such as graph batches.
"""

import copy
from collections.abc import Mapping
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.utils.data import Dataset

from torchsure.errors import UnsupportedSetupError

Path = tuple[Any, ...]
Leaves = dict[Path, Any]

_MAX_DEPTH = 8
_OPAQUE = (Tensor, type, FunctionType, ModuleType, nn.Module, Dataset)


def children(node: Any) -> Mapping[Any, Any] | None:
    """A container's members by key, or None for a leaf. A list of names or numbers is one leaf."""
    if isinstance(node, _OPAQUE):
        return None
    if isinstance(node, list | tuple):
        if hasattr(node, "_fields"):
            return dict(zip(node._fields, node, strict=True))
        return None if all(isinstance(item, str | int | float) for item in node) else dict(enumerate(node))
    if isinstance(node, Mapping):
        return node
    slots = [name for cls in type(node).__mro__ for name in vars(cls).get("__slots__", ())]
    members = {name: getattr(node, name) for name in slots if name[:2] != "__" and hasattr(node, name)}
    return members | dict(getattr(node, "__dict__", {})) or None


def flatten(node: Any, path: Path = (), parents: tuple[int, ...] = ()) -> Leaves:
    """Every leaf by its path. An object that holds no tensor is a leaf itself."""
    if type(node) in (list, tuple) and all(type(leaf) is Tensor for leaf in node):
        return {(*path, key): leaf for key, leaf in enumerate(node)}
    members = children(node) if len(path) < _MAX_DEPTH else None
    if members is None:
        return {path: node}
    leaves: Leaves = {}
    for key, member in members.items():
        if id(member) not in parents:
            leaves.update(flatten(member, (*path, key), (*parents, id(node))))
    is_container = isinstance(node, list | tuple | Mapping)
    return (
        leaves if is_container or any(isinstance(leaf, Tensor) for leaf in leaves.values()) else {path: node}
    )


def rebuild(node: Any, leaves: Leaves, path: Path = ()) -> Any:
    """A batch like ``node`` that holds ``leaves``, which are as ``flatten`` gives them."""
    if path in leaves:
        return leaves[path]
    if type(node) in (list, tuple):
        return type(node)([rebuild(member, leaves, (*path, key)) for key, member in enumerate(node)])
    if type(node) is dict:
        return {key: rebuild(member, leaves, (*path, key)) for key, member in node.items()}
    # Any other object knows best how to copy itself. The memo makes it take our leaves for its own.
    return copy.deepcopy(node, {id(leaf): leaves[own] for own, leaf in flatten(node, path).items()})


def cloned_leaves(leaves: Leaves) -> Leaves:
    return {path: leaf.clone() if isinstance(leaf, Tensor) else leaf for path, leaf in leaves.items()}


def cloned(batch: Any) -> Any:
    """A batch with tensors of its own, which a step may change in place."""
    return rebuild(batch, cloned_leaves(flatten(batch)))


def fetch(node: Any, path: Path) -> Any:
    for key in path:
        node = (children(node) or {})[key]
    return node


def locate(batch: Any, field: int | str, argument: str) -> Path:
    """The path that a user's position, key or dotted name such as ``"labels.y"`` stands for."""
    for path in flatten(batch):
        for end in range(1, len(path) + 1):
            if str(field) in (_dotted(path[:end]), ".".join(map(str, path[:end]))):
                return path[:end]
    parent, _, last = str(field).rpartition(".")
    if last[:1] == "-" and last[1:].isdigit():
        path = locate(batch, parent, argument) if parent else ()
        keys = list(children(node) or ()) if isinstance(node := fetch(batch, path), list | tuple) else []
        if int(last[1:]) <= len(keys):
            return (*path, keys[int(last)])
    if last.isdigit() and not parent and hasattr(batch, "_fields") and int(last) < len(batch):
        return (batch._fields[int(last)],)
    raise UnsupportedSetupError(
        f"{argument}={field!r} is not in the batch, which holds {describe(batch)}. Name one of those."
    )


def name(path: Path) -> str:
    """A field as the user would pass it."""
    return repr(path[0] if len(path) == 1 else _dotted(path)) if path else "the batch"


def describe(batch: Any) -> str:
    leaves = [(path, leaf) for path, leaf in flatten(batch).items() if not path or str(path[-1])[:1] != "_"]
    return ", ".join(
        f"{name(path)} {tuple(leaf.shape) if isinstance(leaf, Tensor) else type(leaf).__name__}"
        for path, leaf in leaves[:12]
    )


def _dotted(path: Path) -> str:
    """An object's private store is not part of its fields' names."""
    return ".".join(str(key) for key in path if not str(key).startswith("_"))
