"""Finding which tensors of a step are its targets, and how they are laid out in rows."""

from contextlib import closing
from dataclasses import dataclass
from typing import Any

from torchsure._data import trees
from torchsure._data.layout import Layout, Rows, is_copy, is_held
from torchsure._data.loading import TrainingSet
from torchsure._data.trees import Path
from torchsure._engine.trials import TRAINING, Trials
from torchsure._settings import Fields
from torchsure._step.meetings import Meeting, find_meetings
from torchsure._step.objective import targets_among
from torchsure._step.trace import Trace
from torchsure.errors import UnsupportedSetupError

_MAX_EMPTY_BATCHES = 16
_MAX_TABLE_COLUMNS = 8


@dataclass
class FirstBatch:
    """The first batch that the step trains on."""

    rows: Rows
    number: int
    """How many batches came before it."""
    only_held: bool
    """Whether no tensor of the batch reaches the loss."""


def find_first_batch(trials: Trials, data: TrainingSet, fields: Fields) -> FirstBatch:
    """A step may skip a batch, or mask all of it, so a few are tried."""
    errors = []
    data.first()  # raises if there is none
    with closing(data.batches(1, _MAX_EMPTY_BATCHES)) as batches:
        for number, (_, batch) in enumerate(batches):
            try:
                trace = trials.trace(batch, TRAINING)
                rows = _find_layout(trials, trace, batch, fields, data.single_samples).read(batch)
            except UnsupportedSetupError as error:
                errors.append(error)
                continue
            finally:
                trials.twins.rest()
            assert trace.loss is not None
            return FirstBatch(rows, number, all(map(is_held, (*trace.loss.fields, *trace.loss.selectors))))
    raise errors[0]


def add_held_copies(trials: Trials, rows: Rows, inputs: tuple[Path, ...]) -> None:
    """An input that the module holds may be a copy of the targets, and must then be perturbed with them."""
    layout = rows.layout
    for path in filter(is_held, inputs):
        for target in layout.targets:
            if path != target and is_copy(trials.held[path], rows.leaves[target]):
                layout.held[path], layout.copies[path] = trials.held[path], target


def _find_layout(trials: Trials, trace: Trace, batch: Any, fields: Fields, is_one_sample: bool) -> Layout:
    named = [trees.locate(batch, field, "target") for field in fields.named("target")]
    given = [path for path in trees.flatten(batch) if any(_is_within(path, root) for root in named)]
    meetings, candidates = find_meetings(trace, given)
    targets = [path for path in given if path in candidates] or targets_among(trace, meetings, candidates)
    for root in named:
        if not any(_is_within(path, root) for path in targets):
            raise UnsupportedSetupError(
                f"target= names {trees.name(root)}, which the loss does not compare with the network. "
                "Leave it out."
            )
    held = {path: trials.held[path] for path in targets if is_held(path)}
    one_row = not _has_rows(trace, targets[0], meetings[0]) if held else is_one_sample
    layout = Layout(fields, batch, targets, held, one_row)
    if given:
        layout.other_targets = [
            p for p in targets_among(trace, *find_meetings(trace, [])) if p not in targets
        ]
    return layout


def _has_rows(trace: Trace, target: Path, meeting: Meeting) -> bool:
    """Held targets are rows of a table if the batch picks from them, or if an input has as many rows."""
    if not all(map(is_held, meeting.target.selectors)):
        return True
    shape = trace.sources[target].value.shape
    inputs = [trace.sources[path].value for path in meeting.prediction.fields]
    is_narrow = len(shape) < 3 and shape[1:].numel() <= _MAX_TABLE_COLUMNS
    return is_narrow and any(tensor.shape[:1] == shape[:1] for tensor in inputs)


def _is_within(path: Path, root: Path) -> bool:
    return path[: len(root)] == root
