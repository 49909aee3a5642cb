"""What following content needs of a place to keep journals and marks, and for how long."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from wake_gateway.brake.policy.flow import Origin
from wake_gateway.brake.state.runtime import Namespace
from wake_gateway.brake.values.marks import Mark

JOURNAL_SECONDS = 7 * 86400
MARK_SECONDS = 30 * 86400


class Row(NamedTuple):
    """Some entries of a journal, written together."""

    number: int
    entries: bytes
    """Empty if they were stored under another key."""
    written: float


class Storage(Protocol):
    """Its methods may block, and raise StateError."""

    is_shared: bool
    """Whether other gateways write to it too."""

    def rows(self, agent: str, first: int) -> list[Row]:
        """In order, from the number `first`."""

    def append(self, agent: str, row: Row) -> bool:
        """False if its number is taken."""

    def drop_rows(self, agent: str, before: int) -> None: ...

    def may_have_marks(self) -> bool: ...

    def marks_version(self) -> object:
        """Equal to an earlier one only if no mark has been added since."""

    def find_marks(self, fingerprints: Iterable[int]) -> Mapping[int, Sequence[Mark]]: ...

    def route_origins(self, route: str) -> Sequence[Origin]:
        """They stand for all that agents sent to this route and that has no marks of its own."""

    def add_marks(self, agent: str, marks: Mapping[int, Mark], namespace: Namespace = Namespace.MARKS) -> None: ...

    def touch(self, agent: str) -> None:
        """Notes that the agent has had some forbidden text."""

    def find_call(self, fingerprint: int) -> Sequence[Mark]:
        """What was added under `Namespace.FORBIDDEN_CALLS`."""
