"""Snapshots of all the Python state that a step can reach, to rewind it for a twin and put it back afterwards."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, compress
from operator import is_not
from typing import Any

from torch import Tensor, nn

from torchsure._isolation.places import MISSING, Collection, Log, Namespace, Place
from torchsure._isolation.reachable import Explorer, may_hold_state, member_name
from torchsure._isolation.stand_ins import stand_in
from torchsure._isolation.tensors import HeldTensor

Snapshot = dict[Place, Any]
"""What each place held at one moment."""

Changes = dict[tuple[Place, Any], Any]
"""New values by their place and their name in it. A place that has no names changes whole, under None."""

_MAX_COPIED_BYTES = 2**18
_COPY_BUDGET = 2**22
_MAX_GROWTH = 64  # places met since the last whole walk, which forgets those that have been dropped


class PythonState:
    def __init__(
        self,
        roots: Callable[[], dict[str, Any]],
        owned: Callable[[], list[Any]] = list,
        into_data: bool = False,
    ) -> None:
        """``owned`` gives the objects of which each twin has its own, and which are therefore not watched here."""
        self._roots, self._owned, self._into_data = roots, owned, into_data
        self._latest: Snapshot = {}
        self.names: dict[Place, str] = {}
        self._needs_stand_ins = False
        self._values: list[Any] = []
        self._owners: list[Namespace] = []
        self._others: list[tuple[Place, Any]] = []
        self.explore()

    def explore(self) -> Snapshot:
        """Walk all the state afresh."""
        self._growth, self._budget = 0, _COPY_BUDGET
        explorer = self._explorer()
        for name, root in self._roots().items():
            explorer.explore(root, name)
        self.names = explorer.names
        self._needs_stand_ins |= explorer.needs_stand_ins
        return self._remember(explorer.found)

    def capture(self) -> Snapshot:
        """The state now. If nothing has changed, it is the very object that the last call returned."""
        values = list(chain.from_iterable(map(dict.values, self._dicts)))
        suspects = self._others
        if len(values) != len(self._values):
            suspects = list(self._latest.items())
        elif any(map(is_not, values, self._values)):
            owners = set(compress(self._owners, map(is_not, values, self._values)))
            suspects = suspects + [(place, self._latest[place]) for place in owners]
        changed = {place: place.read() for place, contents in suspects if not place.holds(contents)}
        if not changed:
            return self._latest
        found = self._explore_new_members(changed)
        self._growth += len(found) + sum(not isinstance(place, Namespace | HeldTensor) for place in changed)
        if self._growth > _MAX_GROWTH:
            return self.explore()
        if found or len(values) != len(self._values):
            return self._remember(self._latest | changed | found)
        self._values, self._latest = values, self._latest | changed
        self._others = [(place, self._latest[place]) for place, _ in self._others]
        return self._latest

    def _explore_new_members(self, changed: Snapshot) -> Snapshot:
        new = {}
        for place, contents in changed.items():
            before = {id(member) for _, member in place.members(self._latest[place])}
            for key, member in place.members(contents):
                if id(member) not in before and may_hold_state(member):
                    new[member_name(self.names[place], key), id(member)] = member
        if not new:
            return {}
        explorer = self._explorer()
        for (name, _), member in new.items():
            explorer.explore(member, name, depth=1)
        self.names = explorer.names | self.names
        self._needs_stand_ins |= explorer.needs_stand_ins
        return explorer.found

    @contextmanager
    def thoroughly(self, copying: bool = False) -> Iterator[None]:
        """Compare tensors by value on any device. ``copying`` can also undo changes to large held data."""
        logs = [place for place in self._latest if copying and isinstance(place, Log)]
        with ExitStack() as stack:
            for place in self._latest:
                if isinstance(place, HeldTensor):
                    stack.enter_context(place.inspected(copying))
            for log in logs:
                stack.enter_context(log.copied())
            yield
        if any(log.is_edited for log in logs):
            self.explore()  # from now on they are copied whole

    def for_twins(self, snapshot: Snapshot) -> Snapshot:
        """With a stand-in for each thing that could not be put back after a twin had used it."""
        if not self._needs_stand_ins:
            return snapshot
        return {place: self._with_stand_ins(place, contents) for place, contents in snapshot.items()}

    def _with_stand_ins(self, place: Place, contents: Any) -> Any:
        name = self.names.get(place, "")
        if isinstance(place, Namespace):
            return {key: stand_in(value, member_name(name, key)) for key, value in contents.items()}
        return [stand_in(value, name) for value in contents] if isinstance(place, Collection) else contents

    def _explorer(self) -> Explorer:
        owned = self._owned()
        shapes = {thing.shape for thing in owned if isinstance(thing, nn.Parameter)}

        def watch(tensor: Tensor) -> Place:
            small = tensor.nbytes <= min(_MAX_COPIED_BYTES, self._budget)
            self._budget -= tensor.nbytes * small
            # What is shaped like a trained weight may be its average or momentum, and so about to move.
            return HeldTensor(tensor, small or tensor.shape in shapes)

        return Explorer({place.identity: place for place in self._latest}, owned, watch, self._into_data)

    def _remember(self, snapshot: Snapshot) -> Snapshot:
        # Most places are plain dicts, which are compared all at once.
        self._dicts = [place.holder for place in snapshot if type(place) is Namespace]
        self._values = list(chain.from_iterable(map(dict.values, self._dicts)))
        self._owners = [place for place in snapshot if type(place) is Namespace for _ in place.holder]
        self._others = [item for item in snapshot.items() if type(item[0]) is not Namespace]
        self._latest = snapshot
        return snapshot


def restore(snapshot: Snapshot) -> None:
    for place, contents in snapshot.items():
        if not place.holds(contents):
            place.write(contents)


def rewound(present: Snapshot, past: Snapshot) -> Snapshot:
    """The past, as far as it can be undone again: a log keeps its newest entries."""
    return present | {place: contents for place, contents in past.items() if not isinstance(place, Log)}


def changes_since(snapshot: Snapshot) -> Changes:
    return differences(
        snapshot, {place: place.read() for place, was in snapshot.items() if not place.holds(was)}
    )


def differences(before: Snapshot, after: Snapshot) -> Changes:
    changes: Changes = {}
    for place, now in () if before is after else after.items():
        was: Any = before.get(place, now)
        if was is now or isinstance(place, Log):
            continue
        if isinstance(place, Namespace):
            for key in was.keys() | now.keys():
                if (value := now.get(key, MISSING)) is not was.get(key, MISSING):
                    changes[place, key] = value
        elif isinstance(place, HeldTensor) or not place.holds(was):
            changes[place, None] = now
    return changes


def apply(changes: Changes) -> None:
    for (place, key), value in changes.items():
        if isinstance(place, Namespace):
            place.assign(key, value)
        else:
            place.write(value)


@contextmanager
def state_kept(roots: dict[str, Any], stand_ins: bool) -> Iterator[None]:
    """Undo whatever reading a data set does to it, such as moving a generator that it holds."""
    state = PythonState(lambda: roots, into_data=True)
    before = state.capture()
    try:
        if stand_ins:
            restore(state.for_twins(before))
        yield
    finally:
        restore(before)
