import time

import pytest

from tests.support.credentials import Ca, DpopKey, Signer, digest, p256
from tests.support.identities import URL, accepts, configure, local_leaf, presenting, refusal, running

pytestmark = pytest.mark.anyio

IDP, HOLDER = Signer("https://idp.test"), DpopKey()
TOKEN = IDP.token("support", cnf={"jkt": HOLDER.thumbprint})


@pytest.fixture
def config(tmp_path):
    return configure(tmp_path, IDP.table(tmp_path))


@pytest.fixture
async def identity(config):
    async with running(config) as identity:
        yield identity


def with_proof(proof):
    return presenting(authorization=f"DPoP {TOKEN}", dpop=proof)


async def test_each_request_needs_a_proof_of_its_own(config, identity):
    proof = HOLDER.proof(TOKEN, URL)
    caller = await identity.identify(with_proof(proof))
    assert (caller.attributes["wake.token.bound"], caller.credential_headers) == (True, {b"authorization", b"dpop"})
    assert await refusal(identity, with_proof(proof)) == "replay"
    assert await refusal(identity, presenting(authorization=f"DPoP {TOKEN}")) == "binding"
    assert await accepts(identity, with_proof(HOLDER.proof(TOKEN, "HTTPS://Gateway.test:443/mcp/%63rm?a=b")))
    identity.reload(config)
    assert await refusal(identity, with_proof(proof)) == "replay"


@pytest.mark.parametrize(
    "change",
    [
        {"htm": "GET"},
        {"htu": URL + "2"},
        {"htu": URL.replace("https", "http")},
        {"htu": "https://[bad"},
        {"iat": 1},
        {"iat": 4_000_000_000},
        {"ath": digest(b"another token")},
        {"ath": None},
        {"jti": None},
        {"header": {"typ": "JWT"}},
        {"header": {"jwk": DpopKey().jwk}},
        {"header": {"jwk": HOLDER.jwk | {"d": "AA"}}},
    ],
)
async def test_a_wrong_proof_is_refused(identity, change):
    assert await refusal(identity, with_proof(HOLDER.proof(TOKEN, URL, **change))) == "proof"


async def test_a_thief_cannot_make_a_proof_or_use_one_up(config):
    claimed = []

    async def claim(key, until):
        claimed.append(until)
        return True

    thief = DpopKey()
    async with running(config, claim_proof=claim) as identity:
        assert await refusal(identity, with_proof(thief.proof(TOKEN, URL))) == "proof"
        thief.jwk, thief.key = HOLDER.jwk, p256()
        assert await refusal(identity, with_proof(thief.proof(TOKEN, URL))) == "proof"
        assert claimed == []
        now = time.time()
        assert await accepts(identity, with_proof(HOLDER.proof(TOKEN, URL, iat=now)))
    assert claimed[0] > now + 60


async def test_a_token_bound_to_a_certificate_counts_only_with_it(config, identity):
    svid, ordinary = local_leaf(config, "/agent/host"), Ca().issue()
    for leaf, name in [(svid, "host"), (ordinary, "support")]:
        token = IDP.token("support", cnf={"x5t#S256": digest(leaf.chain[0])})
        caller = await identity.identify(presenting(token, leaf))
        assert (caller.name, caller.unearned, caller.attributes["wake.token.bound"]) == (name, set(), True)
        assert await refusal(identity, presenting(token)) == "binding"
        assert await refusal(identity, presenting(token, local_leaf(config, "/agent/host"))) == "binding"


@pytest.mark.parametrize("cnf", [{}, "x", {"jwk": {}}, {"jkt": None}, {"jkt": ""}, {"jkt": "a", "kid": "b"}])
async def test_a_binding_that_cannot_be_checked_is_refused(identity, cnf):
    assert await refusal(identity, presenting(IDP.token("support", cnf=cnf))) == "binding"
