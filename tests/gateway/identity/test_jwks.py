import asyncio
import ssl

import pytest
import trustme

from tests.support.credentials import OidcServer, Signer, issuer_table
from tests.support.identities import accepts, configure, presenting, refusal, running, until
from wake_gateway.identity import jwks

pytestmark = pytest.mark.anyio


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(jwks, "REFETCH_SECONDS", 3600)
    monkeypatch.setattr(jwks, "FETCH_SECONDS", 3600)
    with OidcServer() as server:
        yield server


async def test_a_new_key_is_fetched_once_for_all_and_stalls_nobody_else(tmp_path, server):
    (old,), new = server.signers, Signer(server.url)
    async with running(configure(tmp_path, issuer_table(server.url))) as identity:
        assert await accepts(identity, presenting(old.token("a")))
        server.signers.append(new)
        server.answering.clear()
        waiting = [asyncio.create_task(accepts(identity, presenting(new.token(f"n{n}")))) for n in range(20)]
        await until(lambda: server.fetches == 2)
        waiting.pop(0).cancel()
        assert await accepts(identity, presenting(old.token("b")))
        assert not any(task.done() for task in waiting)
        server.answering.set()
        assert all(await asyncio.gather(*waiting))
        for _ in range(20):
            assert await refusal(identity, presenting(Signer(server.url).token("a"))) == "signature"
        assert server.fetches == 2


async def test_a_withdrawn_key_ends_its_known_callers(tmp_path, server):
    known = presenting(server.signers[0].token("a"))
    async with running(configure(tmp_path, issuer_table(server.url, more='refresh = "50ms"'))) as identity:
        caller = await identity.identify(known)
        await until(lambda: server.fetches > 3)
        assert await identity.identify(known) is caller
        server.signers = [Signer(server.url)]

        async def is_refused():
            return not await accepts(identity, known)

        await until(is_refused)


async def test_keys_outlast_an_outage_and_a_reload_but_not_for_ever(tmp_path, server, monkeypatch):
    config = configure(tmp_path, issuer_table(server.url, more='refresh = "50ms"'))
    async with running(config) as identity:
        assert await accepts(identity, presenting(server.signers[0].token("a")))
        server.status, before = 503, server.fetches
        identity.reload(config)
        assert await refusal(identity, presenting(Signer(server.url).token("a"))) == "keys"
        assert await accepts(identity, presenting(server.signers[0].token("b")))
        monkeypatch.setattr(jwks, "MAX_STALE_SECONDS", 0)
        await until(identity.problems)
        assert "answered 503" in identity.problems()[0]
        assert await refusal(identity, presenting(server.signers[0].token("b"))) == "keys"
        server.status = 200
        await until(lambda: not identity.problems())
        assert server.fetches > before
        assert await accepts(identity, presenting(server.signers[0].token("b")))


@pytest.mark.parametrize(
    ("body", "discovery", "problem"),
    [
        (b"<html>", {}, "not a JWKS"),
        (b'{"keys": [{"kty": "oct", "k": "AAAA"}]}', {}, "no public key"),
        (b" " * (2 << 20), {}, "more than 1 MiB"),
        (None, {"issuer": "https://other.test"}, "`issuer` must be the same"),
        (None, {"jwks_uri": "ftp://127.0.0.1/keys"}, "not https"),
    ],
    ids=range(5),
)
async def test_a_bad_answer_is_a_named_problem(tmp_path, server, body, discovery, problem):
    server.body, server.discovery = body, server.discovery | discovery
    async with running(configure(tmp_path, issuer_table(server.url))) as identity:
        assert await refusal(identity, presenting(server.signers[0].token("a"))) == "keys"
        assert problem in identity.problems()[0]


async def test_an_issuer_behind_a_private_ca(tmp_path):
    ca, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    ca.issue_cert("127.0.0.1").configure_cert(tls)
    ca.cert_pem.write_to_path(tmp_path / "ca.pem")
    with OidcServer(tls) as server:
        presented = presenting(server.signers[0].token("a", aud="api://wake"))
        table = issuer_table(server.url, more=f'audience = "api://wake"\njwks_url = "{server.url}/keys"')
        async with running(configure(tmp_path, table)) as identity:
            assert await refusal(identity, presented) == "keys"
            assert "CERTIFICATE_VERIFY_FAILED" in identity.problems()[0]
            identity.reload(configure(tmp_path, table + 'ca = "ca.pem"'))
            assert await accepts(identity, presented)
            assert await refusal(identity, presenting(server.signers[0].token("a"))) == "audience"


async def test_an_issuer_vouches_for_every_name_in_a_chain_with_its_own_keys(tmp_path):
    one, two = Signer("https://one.test"), Signer("https://two.test")
    async with running(configure(tmp_path, one.table(tmp_path, ["a"]) + two.table(tmp_path, ["b"]))) as identity:
        assert await accepts(identity, presenting(one.token("a", "a/helper")))
        for names in ("b", "ab", "ba", "aab", "a" * 12 + "b"):
            assert await refusal(identity, presenting(one.token(*names))) == "unvouched"
        assert await refusal(identity, presenting(one.token("b", iss=two.issuer))) == "signature"
