"""Recognising a step that keeps a running average of its output, which is then the picture that the user wants."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchsure._data.layout import Rows
from torchsure._engine.trials import TRAINING, Trials
from torchsure._engine.twins import Twins
from torchsure._engine.weights import Slot
from torchsure._isolation.places import Namespace
from torchsure._step.calls import Site
from torchsure._step.meetings import Meeting, find_meetings
from torchsure._step.trace import Trace, ancestors
from torchsure.errors import UnsupportedSetupError


@dataclass(frozen=True)
class OutputAverage:
    site: Site
    name: str
    place: Namespace
    key: str
    shape: torch.Size

    @classmethod
    def find(cls, trials: Trials, rows: Rows) -> "OutputAverage | None":
        """A first step often only copies its output, so it is the second that shows an average."""
        trials.trace(rows.batch, TRAINING)
        trace = trials.trace(rows.batch, TRAINING, again=True)
        try:
            meetings, _ = find_meetings(trace, rows.layout.targets)
        except UnsupportedSetupError:
            return None  # that draw skipped the batch
        for place in trials.twins.present:
            for key, value in place.read().items() if isinstance(place, Namespace) else ():
                is_output = isinstance(value, Tensor) and value.numel() > 1 and not value.requires_grad
                if (
                    is_output
                    and isinstance(place, Namespace)
                    and (site := _averaged_call(trace, meetings, value))
                ):
                    return cls(
                        site, f"{trials.twins.state.names[place]}.{key}".lstrip("."), place, key, value.shape
                    )
        return None

    def adopt_once_there(self, twins: Twins) -> None:
        """Make the average one of each twin's own tensors, so that it is saved and restored with the weights."""
        value = self.place.read().get(self.key)
        if self.name not in twins.slots and isinstance(value, Tensor) and value.shape == self.shape:
            twins.adopt(self.name, Slot(self.place.holder, self.key), value)
            for number, lane in enumerate(twins.lanes):
                for (place, key), own in list(lane.assigned.items()):
                    if (place, key) == (self.place, self.key) or place.holder is value:
                        twins.tensors[self.name][number] = own if isinstance(own, Tensor) else own.copy
                        del lane.assigned[place, key]
            twins.state.explore()


def _averaged_call(trace: Trace, meetings: list[Meeting], state: Tensor) -> Site | None:
    """The call whose result ``state`` has just taken in a share of, if it is such an average."""
    assert trace.loss is not None
    average = trace.node(state)
    if average.op is None or not average.from_weights or average in ancestors([trace.loss]):
        return None
    shared = ancestors([average]) & ancestors(meeting.prediction for meeting in meetings)
    for op in reversed(trace.ops):
        if (output := op.outputs[0]) in shared and output.trained:
            if output.value.numel() != state.numel():
                return None
            with torch.no_grad():
                (moved,) = trace.replay([average], {output: output.value + 1})
                share = (moved - state).real
            least, most = float(share.min()), float(share.max())
            return op.site if least > 0 and most < min(0.9, least + 0.01) else None
    return None
