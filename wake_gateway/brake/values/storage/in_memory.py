"""Journals and marks in memory, for trying rules on the log."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from wake_gateway.brake.policy.flow import Origin
from wake_gateway.brake.state.runtime import Namespace
from wake_gateway.brake.values.marks import Mark
from wake_gateway.brake.values.storage.interface import MARK_SECONDS, Row


class MemoryStorage:
    """Journals and marks that last as long as this object. `now` is the time by which marks expire."""

    is_shared = False

    def __init__(self) -> None:
        self.now = 0.0
        self._rows = defaultdict[str, list[Row]](list)
        self._marks = defaultdict[Namespace, dict[int, dict[str, tuple[Mark, float]]]](dict)
        self._version = 0

    def rows(self, agent: str, first: int) -> list[Row]:
        return [row for row in self._rows[agent] if row.number >= first]

    def append(self, agent: str, row: Row) -> bool:
        self._rows[agent].append(row)
        return True

    def drop_rows(self, agent: str, before: int) -> None:
        self._rows[agent] = self.rows(agent, before)

    def may_have_marks(self) -> bool:
        return bool(self._marks[Namespace.MARKS])

    def marks_version(self) -> object:
        return self._version

    def find_marks(self, fingerprints: Iterable[int]) -> Mapping[int, Sequence[Mark]]:
        marks = self._marks[Namespace.MARKS]
        return {each: self._live(marks[each]) for each in fingerprints if each in marks}

    def route_origins(self, route: str) -> Sequence[Origin]:
        return ()

    def touch(self, agent: str) -> None:
        pass

    def find_call(self, fingerprint: int) -> Sequence[Mark]:
        return self._live(self._marks[Namespace.FORBIDDEN_CALLS].get(fingerprint, {}))

    def add_marks(self, agent: str, marks: Mapping[int, Mark], namespace: Namespace = Namespace.MARKS) -> None:
        self._version += namespace is Namespace.MARKS
        for fingerprint, mark in marks.items():
            self._marks[namespace].setdefault(fingerprint, {})[agent] = (mark, self.now + MARK_SECONDS)

    def _live(self, by_agent: Mapping[str, tuple[Mark, float]]) -> list[Mark]:
        return [mark for mark, until in by_agent.values() if until > self.now]
