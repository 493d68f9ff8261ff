"""Refusing twins that would not fit in memory."""

from pathlib import Path

import psutil
import torch

from torchsure._engine.twins import Twins
from torchsure.errors import UnsupportedSetupError

_COPIES = 5  # the weight, its gradient, two optimiser moments, and the best epoch's weight
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUPS = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)


def twins_that_fit(twins: Twins) -> int:
    # The model has yet to make its own gradients and optimiser state, and the control is one more copy.
    return _free_bytes(twins.device) // _bytes_for_each(twins) - 2


def check_memory(twins: Twins, num_twins: int) -> None:
    if num_twins > (fitting := twins_that_fit(twins)):
        needed, free = _bytes_for_each(twins) * (num_twins + 2), _free_bytes(twins.device)
        remedy = (
            f"Pass folds=0 and num_probes={fitting} or fewer"
            if fitting > 0
            else "Use a smaller model or a larger device"
        )
        raise UnsupportedSetupError(
            f"{num_twins} twins need about {needed / 1e9:,.1f} GB on {twins.device}, and {free / 1e9:,.1f} GB is "
            f"free. {remedy}."
        )


def _bytes_for_each(twins: Twins) -> int:
    return max(_COPIES * sum(tensor[0].nbytes for tensor in twins.tensors.values()), 1)


def _free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = [psutil.virtual_memory().available, *_within_container(_CGROUP_ROOT)]
    if device.type == "mps":
        free.append(torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    if hasattr(psutil, "RLIMIT_AS") and (limit := psutil.Process().rlimit(psutil.RLIMIT_AS)[0]) > 0:
        free.append(limit - psutil.Process().memory_info().vms)
    return min(free)


def _within_container(root: Path) -> list[int]:
    """What a container's or a batch job's limit leaves, if there is one. Cached files can be dropped."""
    free = []
    for limit_file, usage_file, key in _CGROUPS:
        try:
            usage = dict(line.split() for line in (root / usage_file).read_text().splitlines())
            free.append(int((root / limit_file).read_text()) - int(usage[key]))
        except (OSError, ValueError, KeyError):
            continue  # no such controller, or its limit reads "max"
    return free
