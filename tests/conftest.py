import gc
import secrets

import pytest
from hypothesis import HealthCheck, settings

from tests.support.postgres import Postgres

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

MAX_WORKERS = 8
SLOW_FOLDERS = ("tests/transport/", "tests/system/")


@pytest.hookimpl(wrapper=True)
def pytest_xdist_auto_num_workers():
    """More workers than cores, since many tests spend their time waiting for a lease, a process or the disk."""
    return min((yield) + 2, MAX_WORKERS)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The frameworks that tests import are a large heap that never dies, so the garbage collector is spared it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests go to one worker, which starts its stack once, and so do all that need S3 or the browser.

    Slow ones go first.
    """
    for item in items:
        shared = next((name for name in ("s3", "browser") if name in item.fixturenames), None)
        item.add_marker(pytest.mark.xdist_group(shared or item.nodeid.partition("::")[0]))
    items.sort(key=lambda item: ("s3" not in item.fixturenames, not item.nodeid.startswith(SLOW_FOLDERS)))


@pytest.fixture(scope="session")
def postgres():
    """For tests that only need `postgres.database()`. One that stops or changes a server starts its own."""
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """Tests use it through `s3`, in tests/support/bucket.py."""
    from tests.support.bucket import seaweedfs

    with seaweedfs(tmp_path_factory.mktemp("seaweedfs")) as server:
        yield server


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture
def agent():
    """A name that no other test of a shared gateway uses."""
    return f"fleet/{secrets.token_hex(4)}"
