import pytest

from tests.support.intake import Intake, RulesPort


@pytest.fixture
def intake():
    with Intake() as served:
        yield served


@pytest.fixture
def port():
    with RulesPort() as served:
        yield served
