"""Reading the state that torchsure 0.1 stored."""

from typing import Any

import torch
from torch import nn

from torchsure._data.hashing import words

_COLUMNS = ("epoch", "df", "df_stderr", "df_lower", "df_upper", "train_mse", "risk", "smoothed_risk")
_COLUMNS += ("signal_mse", "noise_std", "gcv")  # type: ignore[assignment]


def from_version_1(stored: dict[str, Any]) -> dict[str, Any]:
    """The same results in today's form. Its run goes on with its probes, and with every value independent."""
    state = _unbundled(stored["tree"], dict(stored["tensors"]))
    table, rows = state["history"]["table"].numpy(), state.pop("leverages")
    columns = dict(zip(_COLUMNS, table.T, strict=True))
    return state | {
        "history": {"columns": columns, "best_epoch": state["history"]["best_epoch"], "best_step": None},
        "details": {"leverages": {name: column.numpy() for name, column in rows.items()}} if rows else {},
        "tick": int(table[-1, 0]) if len(table) else -1,
        "run": state["run"] and _run(state["run"]),
    }


def fingerprint_in_version_1(module: nn.Module) -> int:
    weights = [p.detach().cpu().reshape(1, -1) for p in module.parameters() if not nn.parameter.is_lazy(p)]
    return int(words(torch.cat(weights, dim=1), 1).sum()) if weights else 0


def _run(run: dict[str, Any]) -> dict[str, Any]:
    twins = run["twins"]
    fields = twins["packed"]["fields"]
    weights = {name: own["stacked"] for name, own in fields["weights"]["fields"].items() if "stacked" in own}
    optimizers = [own["fields"] for own in fields["optimizers"]["fields"].values()]
    added = {"folds": 0, "noise_gain": None, "noise_correlation": None}
    return {
        **{key: run[key] for key in ("sample_keys", "global_step", "module", "initial_weights")},
        "identity": run["identity"] | added,
        "models_dependence": False,
        "names": None,
        "weights": [run["weights"]],
        "scale": twins["scale"],
        "estimators": {"probes": run["estimator"]},
        "twins": {
            # The control was not stored, and its place is never read.
            "tensors": {name: torch.cat([stack[:1], stack]) for name, stack in weights.items()},
            "averages": {},
            "optimizers": [
                {"state": own["state"], "groups": _adapted(own["param_groups"]["each"])} for own in optimizers
            ],
            "alive": fields["alive"]["each"],
            "obstacle": twins["obstacle"],
            "hooks_move_weights": twins["hooks_move_weights"],
        },
    }


def _adapted(groups: list[list[dict[str, Any]]]) -> Any:
    """Of each twin's optimiser groups, the numbers in which the twins differ."""
    own = [
        [
            {k: v for k, v in group.items() if isinstance(v, float) and any(t[n][k] != v for t in groups)}
            for n, group in enumerate(twin)
        ]
        for twin in groups
    ]
    return own if any(map(any, own)) else None


def _unbundled(node: Any, tensors: dict[str, torch.Tensor]) -> Any:
    """Small tensors were stored end to end, in one flat tensor for each type."""
    if not isinstance(node, dict):
        return node.cpu() if isinstance(node, torch.Tensor) else node
    if node.keys() != {"bundled", "shape"}:
        return {key: _unbundled(value, tensors) for key, value in node.items()}
    tensor, tensors[node["bundled"]] = tensors[node["bundled"]].tensor_split(
        [torch.Size(node["shape"]).numel()]
    )
    return tensor.reshape(node["shape"]).to("cpu", copy=True)
