import pytest

from tests.support.brakes import Gateway, configure
from tests.support.postgres import Postgres


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request):
    return request.getfixturevalue("postgres").database() if request.param == "postgresql" else None


@pytest.fixture
def start(tmp_path, url):
    """`async with start(toml) as gateway`, once on each store."""
    return lambda text="", **options: Gateway(configure(tmp_path, text, url, **options))
