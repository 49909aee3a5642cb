"""What is kept of an event so that later ones can name it as a parent."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Iterable
from typing import Final

import msgspec

from wake._export.process import state_lock
from wake.schema.events import MAX_PARENTS

PRUNE_ABOVE_PARENTS: Final = 64
MAX_KNOWN_IDS: Final = 65_536

# Where a run is in its trace: for each run from the outermost to it, the agent's name and an id.
Place = tuple[tuple[str, str], ...]

_NO_ORIGINS: Final[frozenset[str]] = frozenset()


class Step(msgspec.Struct, eq=False):
    """An event as a possible parent of later ones. `Step(id)` stands for an event that was recorded elsewhere.

    `upstream` is the origins of all its ancestors and, once it has ended, its own. `returned` is what came back inside
    a call, such as a reply or a memory read. Those descend from the call, so they can't be its parents: they are
    parents of whatever reads its result.
    """

    id: str
    upstream: frozenset[str] = _NO_ORIGINS
    parents: tuple[str, ...] = ()
    place: Place = ()
    returned: tuple[Step, ...] = ()
    is_task: bool = False

    def visible_from(self, place: Place) -> bool:
        """A task is read only by the run that it was handed to, and by those that it starts."""
        return place[: len(self.place)] == self.place if self.is_task else not _are_copies(place, self.place)

    def add_returned(self, step: Step) -> None:
        """Adds to `returned`. Only the newest of a chain is kept, since the rest are its ancestors."""
        if step.id != self.id:
            with state_lock:
                kept = [other for other in self.returned if other.id != step.id and other.id not in step.parents]
                self.returned = (*kept[1 - MAX_PARENTS :], step, *step.returned)

    def inside(self) -> Step:
        """This step as a parent of work inside it, which inherits the replies so far but not concurrent work."""
        return Step(self.id, self.upstream, returned=tuple(step for step in self.returned if not step.place))


def inherit(parents: Iterable[Step | None]) -> tuple[tuple[str, ...], frozenset[str]]:
    """The parent ids and the upstream origins of an event that these steps fed."""
    if type(parents) is list and len(parents) == 1 and (only := parents[0]) and not only.returned:
        return (only.id,), only.upstream
    steps: dict[str, Step] = {}
    upstream = _NO_ORIGINS
    for parent in parents:
        if parent is None:
            continue
        for step in (parent, *parent.returned):
            steps[step.id] = step
            # Most steps share one set, so a long run copies none.
            if step.upstream is not upstream:
                if upstream <= step.upstream:
                    upstream = step.upstream
                elif not step.upstream <= upstream:
                    upstream |= step.upstream
    if len(steps) <= PRUNE_ABOVE_PARENTS:
        return tuple(steps), upstream
    # A parent's parent is an ancestor anyway.
    implied = {earlier for step in steps.values() for earlier in step.parents}
    return tuple(each for each in steps if each not in implied)[-MAX_PARENTS:], upstream


def _are_copies(one: Place, other: Place) -> bool:
    """Whether the places are in different copies of one agent, which never take each other's steps as parents."""
    for mine, theirs in zip(one[1:], other[1:], strict=False):
        if mine != theirs:
            return mine[0] == theirs[0] and one[0] == other[0]
    return False


class KnownIds:
    """Maps a framework's latest ids to their steps. An id may be unique only within its run, as `call_1` is."""

    def __init__(self) -> None:
        self._steps: OrderedDict[tuple[Place | None, Hashable], Step | None] = OrderedDict()

    def remember(self, place: Place, key: Hashable, step: Step) -> None:
        with state_lock:
            steps = self._steps
            steps[place, key] = step
            anywhere = steps.setdefault((None, key), step)
            if anywhere is not step:
                steps[None, key] = step if anywhere and anywhere.place == place else None
            while len(steps) > MAX_KNOWN_IDS:
                steps.popitem(last=False)

    def recall(self, place: Place, key: Hashable, anywhere: bool = True) -> Step | None:
        """From this run, else from one that started it, else from the only other run that used the id."""
        for depth in range(len(place), 0, -1):
            if step := self._steps.get((place[:depth], key)):
                return step
        step = self._steps.get((None, key)) if anywhere else None
        return step if step and step.visible_from(place) else None
