"""One upstream for a module's stack, which each test gets with a clean slate. A module imports both fixtures."""

import pytest

from tests.support.upstream import Upstream, echo


@pytest.fixture(scope="module")
def shared_upstream():
    with Upstream() as upstream:
        yield upstream


@pytest.fixture
def upstream(shared_upstream):
    shared_upstream.script, shared_upstream.received = echo, []
    return shared_upstream
