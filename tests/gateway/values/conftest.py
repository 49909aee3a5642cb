import pytest

from tests.support.loops import TOML
from tests.support.rig import Rig


@pytest.fixture
def rig(tmp_path):
    with Rig(tmp_path, TOML) as running:
        yield running
