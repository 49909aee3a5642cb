import secrets

import pytest

from tests.support.stack import Stack


@pytest.fixture(scope="module", params=["direct", "stock"], autouse=True)
def adapter(request):
    """Every end-to-end test runs on both adapters."""
    Stack.default_adapter = request.param
    yield request.param
    Stack.default_adapter = "direct"


@pytest.fixture
def agent():
    """A name that no other test of a shared stack uses."""
    return f"fleet/{secrets.token_hex(4)}"
