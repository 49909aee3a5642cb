import time

import pytest

from tests.support.loops import TOML
from tests.support.rig import Rig


@pytest.fixture
def rig(tmp_path):
    with Rig(tmp_path, TOML) as running:
        yield running


@pytest.fixture
def wait(monkeypatch):
    def wait(seconds):
        now = time.time
        monkeypatch.setattr(time, "time", lambda: now() + seconds)

    return wait
