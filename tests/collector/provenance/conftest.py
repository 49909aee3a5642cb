import pytest

from tests.support.history import History


@pytest.fixture
def history(tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")
    return History(tmp_path)
