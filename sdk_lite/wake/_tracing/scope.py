"""What the running code is inside of: a run, a call, or the handling of a received message."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from wake._tracing.runs import Call, Run, Scope, entered

S = TypeVar("S", bound=Scope)
T = TypeVar("T", bound=Scope)


# A framework calls its hooks in other contexts than the code that they are about, so its adapter can't set `entered`.
# It adds a function here that finds the scope from the framework's own context.
locators: list[Callable[[], Run | Call | None]] = []


def current() -> Scope | None:
    found = entered.get()
    for locate in locators:
        if located := locate():
            found = innermost(found, located)
    return found


@contextmanager
def inside(scope: Scope) -> Iterator[None]:
    outer = entered.get()
    entered.set(scope)
    try:
        yield
    finally:
        # Not a reset by token, which raises when a generator is closed in another context than it began in.
        if entered.get() is scope:
            entered.set(outer)


def innermost(one: S | None, other: T | None) -> S | T | None:
    """Of two scopes that the code is inside of, the one that began last."""
    return one if other is None or (one is not None and one.order > other.order) else other
