"""Telling a denoiser from a step that cuts its inputs and its targets out of one tensor, as from a window."""

import torch

from torchsure._data.alignment import Alignment
from torchsure._data.layout import Rows
from torchsure._step import calls
from torchsure._step.aligning import meetings_in
from torchsure._step.calls import Site
from torchsure._step.objective import Objective
from torchsure._step.trace import Trace, ancestors


def input_slices(
    trace: Trace, objective: Objective, rows: Rows, alignment: Alignment
) -> frozenset[tuple[Site, int]] | None:
    """The calls, each with the number of its result, that leave the targets behind on the way to the network.

    None if the network is given target values.
    """
    layout = rows.layout
    paths = [path for path in (*layout.targets, *layout.copies) if path in objective.inputs]
    if not paths:
        return frozenset()
    if alignment.observed.all() or any(
        path in layout.copies or rows.leaves[path].is_complex() for path in paths
    ):
        return None
    is_target = layout.split(rows.leaves, torch.from_numpy(alignment.observed).to(rows.targets.device))
    marks = {trace.sources[path]: is_target[path] for path in paths}
    predictions = [meeting.prediction for meeting in meetings_in(trace, objective)]
    network, found = ancestors(predictions), set()
    for op in trace.ops:
        if not any(node in network and not marks.keys().isdisjoint(node.parents) for node in op.outputs):
            continue
        if op.name not in calls.SLICES or any(node in marks for node in op.inputs[1:]):
            return None
        parts = op.run([marks[op.inputs[0]], *(node.value for node in op.inputs[1:])])
        for number, (node, part) in enumerate(zip(op.outputs, parts, strict=True)):
            if part.any():
                marks[node] = part
            else:
                found.add((op.site, number))
    return frozenset(found) if marks.keys().isdisjoint(predictions) else None
