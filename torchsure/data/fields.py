"""Finding the target and the inputs in a batch, from the user's arguments or by the usual conventions."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from torchsure.data import trees
from torchsure.data.trees import Path
from torchsure.errors import UnsupportedSetupError
from torchsure.packages import overrides

Field = int | str

_TARGET_NAMES = ("y", "target", "targets", "label", "labels", "output", "outputs", "response")
_INPUT_NAMES = ("x", "input", "inputs", "features", "data", "image", "images")


@dataclass(frozen=True)
class Fields:
    """What the user said about the batch. ``SUREMonitor`` documents each entry."""

    target: Field | Sequence[Field] | None = None
    inputs: Field | Sequence[Field] | None = None
    mask: Field | None = None
    error_bars: Field | None = None
    sample_id: Field | None = None
    missing_value: float | None = None
    predict_fn: Callable[[Any, Any], Any] | None = None

    def paths(self, batch: Any, argument: str) -> list[Path]:
        """Where the fields named by one argument lie; empty if it was not given."""
        given = getattr(self, argument)
        named = [] if given is None else [given] if isinstance(given, int | str) else given
        return [trees.locate(batch, field, argument) for field in named]


def find_targets(batch: Any, fields: Fields, reserved: list[Path]) -> list[Path]:
    """The tensors that hold the targets. ``reserved`` fields have another role."""
    roots = fields.paths(batch, "target") or _default_target(batch, reserved)
    leaves = {
        path: leaf for root in roots for path, leaf in trees.flatten(trees.fetch(batch, root), root).items()
    }
    if not leaves or not all(isinstance(leaf, Tensor) for leaf in leaves.values()):
        raise UnsupportedSetupError(
            f"No target tensor was found in the batch, which holds {trees.describe(batch)}. The twins train "
            "on perturbed targets, so the targets must come with the batch. Return (x, y), or say where they "
            "are with target=<position or key>."
        )
    return list(leaves)


def _default_target(batch: Any, reserved: list[Path]) -> list[Path]:
    members = trees.children(batch)
    if members is None:
        return [()]
    free = [key for key in members if (key,) not in reserved]
    usual = [key for key in free if str(key).lower() in _TARGET_NAMES]
    if len(usual) == 1:
        return [(usual[0],)]
    return [(free[-1],)] if len(free) == 1 or (len(free) == 2 and isinstance(batch, list | tuple)) else []


def network_name(module: nn.Module) -> str:
    """Empty for the module itself or, when it defines no ``forward``, its only child that has weights."""
    names = [name for name, child in module.named_children() if next(child.parameters(), None) is not None]
    return names[0] if len(names) == 1 and not overrides(module, "forward") else ""


def find_inputs(
    batch: Any, fields: Fields, module: nn.Module, targets: list[Path], reserved: list[Path]
) -> list[Path]:
    """The arguments of ``forward``. The loss check later confirms that this guess is the step's own."""
    if fields.inputs is not None:
        return fields.paths(batch, "inputs")
    parameters = inspect.signature(module.get_submodule(network_name(module)).forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    members = trees.children(batch) or {}
    taken = {path[:1] for path in targets} | set(reserved)
    free = [key for key in members if (key,) not in taken]
    by_name = [name for name in names if name in members and (name,) not in targets]
    if by_name and by_name == names[: len(by_name)]:
        return [(name,) for name in by_name]
    usual = [key for key in free if str(key).lower() in _INPUT_NAMES]
    # With nothing else in the batch, the network is a denoiser.
    inputs = [(key,) for key in usual[:1] + [key for key in free if key not in usual[:1]]] or targets
    return inputs if any(p.kind is p.VAR_POSITIONAL for p in parameters) else inputs[: len(names)]
