import time

import pytest

from tests.support.credentials import Signer
from tests.support.identities import accepts, configure, local_leaf, presenting, refusal, running, until
from wake_gateway.identity import expirations as module
from wake_gateway.identity.expirations import Expirations

pytestmark = pytest.mark.anyio

IDP = Signer("https://idp.test")


@pytest.fixture
def expirations():
    return Expirations()


@pytest.fixture
def config(tmp_path):
    return configure(tmp_path, IDP.table(tmp_path, ["c-*"]) + '[agents.support]\nidentities = ["c-1"]')


@pytest.fixture
async def identity(config, expirations):
    async with running(config, expirations=expirations) as identity:
        # An expired token doesn't wait for the issuer's keys, and names nobody until they have been read.
        assert await accepts(identity, presenting(IDP.token("c-1")))
        yield identity


def names(expirations):
    return [each.caller.name for each in expirations.recent()]


async def test_an_agent_is_named_once_and_until_it_has_a_new_token(identity, expirations, caplog):
    for _ in range(3):
        assert await refusal(identity, presenting(IDP.token("c-1", exp=60))) == "expired"
    assert names(expirations) == ["support"]
    assert caplog.text.count("'support': its credential expired at 1970-01-01 00:01:00Z") == 1
    assert await accepts(identity, presenting(IDP.token("c-1")))
    assert names(expirations) == []


async def test_only_a_token_that_was_once_good_names_anyone(identity, expirations, caplog):
    for token in (Signer(IDP.issuer).token("c-1", exp=1), IDP.token("root", exp=1), IDP.token("c-1", exp=1, aud="x")):
        assert not await accepts(identity, presenting(token))
    assert (names(expirations), caplog.text) == ([], "")


async def test_an_svid_that_ends_on_an_open_connection_is_named(config, identity, expirations):
    leaf = local_leaf(config, "/agent/billing", ttl=2)
    assert await accepts(identity, presenting(leaf=leaf))
    await until(lambda: time.time() > leaf.expires)
    assert await refusal(identity, presenting(leaf=leaf)) == "expired"
    assert names(expirations) == ["billing"]


async def test_a_flood_is_bounded_in_memory_and_in_output(identity, expirations, caplog, monkeypatch):
    monkeypatch.setattr(expirations._refused, "_limit", 20)
    for n in range(100, 150):
        await refusal(identity, presenting(IDP.token(f"c-{n}", exp=1)))
    assert names(expirations) == [f"c-{n}" for n in range(149, 129, -1)]
    assert len(caplog.records) == module.MAX_WARNINGS_A_MINUTE
    monkeypatch.setattr(module, "REMEMBERED_SECONDS", 0)
    assert names(expirations) == []
