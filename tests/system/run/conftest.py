import pytest

from tests.support.sandboxes import require_sandbox


@pytest.fixture(scope="session", autouse=True)
def _bubblewrap():
    require_sandbox()


@pytest.fixture
def folder(tmp_path):
    """The agent's working folder."""
    (tmp_path / "project").mkdir()
    return tmp_path / "project"
