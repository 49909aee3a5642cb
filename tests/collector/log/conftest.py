import pytest

from wake_collector.log.note import NoteSigner
from wake_collector.log.storage import open_storage


@pytest.fixture
def signer():
    return NoteSigner.generate("example.org/log")


@pytest.fixture
def storage(tmp_path):
    return open_storage(tmp_path / "log")
