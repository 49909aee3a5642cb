"""SVIDs and bundles from the Workload API and from files."""

import json
import shutil
import ssl

import pytest
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from tests.support.credentials import Ca, Signer, pem_of
from tests.support.identities import accepts, configure, local_leaf, presenting, refusal, running, shake_hands, until
from tests.support.workload_api import WorkloadApi
from wake_collector.errors import WakeError
from wake_gateway.config.file import load_config
from wake_gateway.identity.operator import operator_context

pytestmark = pytest.mark.anyio

FILES = '[identity]\nsvid = "svid.pem"\nkey = "key.pem"\nbundle = "bundle.pem"\n'


@pytest.fixture
def spire():
    with WorkloadApi() as spire:
        yield spire


async def holds(identity, leaf):
    await until(lambda: not identity.problems() and identity.svid().chain == leaf.certificates)


def write_files(folder, ca, leaf):
    folder.mkdir(exist_ok=True)
    (folder / "bundle.pem").write_bytes(pem_of(ca.root))
    (folder / "svid.pem").write_bytes(pem_of(*leaf.certificates))
    (folder / "key.pem").write_bytes(leaf.key_pem)


async def test_spire_names_the_callers_and_the_local_trust_domain_no_longer_does(tmp_path, spire):
    spire.ca, partner = Ca(parent=spire.ca), Ca("partner.org")
    spire.federated = [partner]
    spire.rotate()
    support, (signer,) = "spiffe://example.org/agent/support", spire.signers
    config = configure(tmp_path, f'{spire.table}[agents.support]\nidentities = ["{support}"]')
    async with running(config) as identity:
        await holds(identity, spire.svids["/wake/gateway"])
        await until(lambda: accepts(identity, presenting(signer.token(support))))
        for presented in (presenting(leaf=spire.ca.issue(support)), presenting(signer.token(support))):
            caller = await identity.identify(presented)
            assert (caller.name, caller.under, caller.admitted) == ("support", {"support", support}, True)
        assert not (await identity.identify(presenting(leaf=partner.issue("/agent/support")))).admitted
        for leaf in (
            partner.issue(support),
            local_leaf(config, "/agent/support"),
            Ca().issue(support),
            spire.ca.issue(support, "/agent/other"),
            spire.ca.issue(support, ca=True),
            spire.ca.issue(),
        ):
            assert await refusal(identity, presenting(leaf=leaf)) == "certificate"
        assert await refusal(identity, presenting(signer.token(support, exp=None))) == "no-expiry"
        assert await refusal(identity, presenting(signer.token("spiffe://partner.org/a"))) == "issuer"
        assert await refusal(identity, presenting(signer.token(support, "spiffe://partner.org/a"))) == "unvouched"


async def test_a_new_ca_is_followed_and_the_old_one_dropped_but_kept_for_the_log(tmp_path, spire):
    known = [presenting(leaf=spire.ca.issue("/a")), presenting(spire.signers[0].token("spiffe://example.org/a"))]
    async with running(configure(tmp_path, spire.table)) as identity:
        for presented in known:
            await until(lambda presented=presented: accepts(identity, presented))
        spire.ca = Ca()
        spire.roots, spire.signers = [spire.ca.root], [Signer()]
        spire.rotate()
        await holds(identity, spire.svids["/wake/gateway"])
        await until(lambda: accepts(identity, presenting(spire.signers[0].token("spiffe://example.org/a"))))
        assert [await refusal(identity, presented) for presented in known] == ["certificate", "signature"]
    assert len(list((tmp_path / ".wake/public/roots/example.org").iterdir())) == 2


async def test_a_restart_of_the_agent_is_ridden_out(tmp_path, spire, caplog):
    async with running(configure(tmp_path, spire.table)) as identity:
        await holds(identity, spire.svids["/wake/gateway"])
        spire.stop()
        await until(lambda: "Is the SPIRE agent running?" in caplog.text)
        assert identity.problems() == []
        assert await accepts(identity, presenting(leaf=spire.ca.issue("/a")))
        spire.rotate()
        spire.start()
        await holds(identity, spire.svids["/wake/gateway"])


async def test_the_owner_operates_whether_spire_is_down_or_up(tmp_path, spire):
    spire.stop()
    config = configure(tmp_path, spire.table)
    async with running(config) as identity:
        control = identity.control_context()
        await until(lambda: "Is the SPIRE agent running?" in identity.problems()[0])
        with pytest.raises(WakeError, match=r"identity\.workload_api"):
            identity.svid()
        assert identity.operator(shake_hands(operator_context(config), control)[0]) == "spiffe://wake.local/owner"
        spire.start()
        await holds(identity, spire.svids["/wake/gateway"])
        assert identity.operator(shake_hands(operator_context(config), control)[0]) == "spiffe://wake.local/owner"


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        (lambda: {"ttl": -5}, "expired at"),
        (lambda: {"key": ec.generate_private_key(ec.SECP384R1())}, "is not P-256"),
        (lambda: {"key": rsa.generate_private_key(65537, 2048)}, "is not P-256"),
    ],
)
async def test_an_svid_that_cannot_sign_is_a_problem_until_the_next(tmp_path, spire, options, problem):
    spire.rotate(**options())
    async with running(configure(tmp_path, spire.table)) as identity:
        await until(lambda: problem in identity.problems()[0])
        with pytest.raises(WakeError, match=problem):
            identity.svid()
        assert await accepts(identity, presenting(leaf=spire.ca.issue("/a")))
        spire.rotate()
        await holds(identity, spire.svids["/wake/gateway"])


async def test_a_missing_entry_is_named_and_jwt_bundles_are_optional(tmp_path):
    with WorkloadApi(paths=()) as spire:
        spire.serves_jwt = False
        async with running(configure(tmp_path, spire.table)) as identity:
            await until(lambda: "Register an entry" in identity.problems()[0])
            spire.paths = ["/other", "/wake/gateway"]
            spire.rotate()
            await holds(identity, spire.svids["/wake/gateway"])


async def test_nothing_is_signed_under_a_root_that_could_not_be_published(tmp_path, spire):
    config = configure(tmp_path, spire.table)
    (config.home / "public").write_text("in the way")
    async with running(config) as identity:
        await until(lambda: "can't add the trust bundle" in identity.problems()[0])
        (config.home / "public").unlink()
        await holds(identity, spire.svids["/wake/gateway"])


async def test_a_federated_bundle_cannot_take_the_local_trust_domains_name(tmp_path, spire):
    spire.federated = [impostor := Ca("wake.local")]
    async with running(configure(tmp_path, spire.table)) as identity:
        await until(lambda: "must have another" in identity.problems()[0])
        assert identity.operator(impostor.issue("/owner").chain) is None


async def test_files_are_followed_and_a_half_done_renewal_changes_nothing(tmp_path, caplog):
    ca, signer = Ca(), Signer()
    first, second = ca.issue("/gw"), ca.issue("/gw")
    (tmp_path / "jwks.json").write_text(json.dumps({"keys": [signer.jwk | {"use": "jwt-svid"}]}))
    async with running(configure(tmp_path, FILES + 'jwt_bundle = "jwks.json"')) as identity:
        await until(lambda: "identity.svid: can't read" in identity.problems()[0])
        write_files(tmp_path, ca, first)
        await holds(identity, first)
        assert await accepts(identity, presenting(signer.token("spiffe://example.org/a")))
        (tmp_path / "svid.pem").write_bytes(pem_of(*second.certificates))
        await until(lambda: "the key is not the certificate's" in caplog.text)
        assert identity.svid().chain == first.certificates
        (tmp_path / "key.pem").write_bytes(second.key_pem)
        await holds(identity, second)
        third = (next_ca := Ca()).issue("/gw")
        write_files(tmp_path, ca, third)
        await until(lambda: "does not chain to the bundle" in caplog.text)
        assert identity.svid().chain == second.certificates
        write_files(tmp_path, next_ca, third)
        await holds(identity, third)


async def test_only_listed_operators_operate_and_only_on_the_real_gateway(tmp_path, spire):
    listed = '["spiffe://example.org/operator/kim", "spiffe://example.org/wake/gateway"]'
    config = configure(tmp_path / "gateway", f"{spire.table}operators = {listed}")
    kim = spire.ca.issue("/operator/kim")
    write_files(tmp_path / "laptop", spire.ca, kim)
    shutil.rmtree(configure(tmp_path / "laptop", FILES).home)
    remote = operator_context(load_config(tmp_path / "laptop/wake.toml"))
    async with running(config) as identity, running(config, role="collector") as collector:
        await holds(identity, spire.svids["/wake/gateway"])
        await holds(collector, spire.svids["/wake/collector"])
        assert identity.operator(shake_hands(remote, identity.control_context())[0]).endswith("/operator/kim")
        with pytest.raises(ssl.SSLCertVerificationError, match=r"wake/collector, not \S+/wake/gateway"):
            shake_hands(remote, collector.listener_context())
        for leaf in (
            spire.ca.issue("/agent/support"),
            spire.svids["/wake/gateway"],
            spire.ca.issue("/operator/kim", ttl=-5),
            spire.ca.issue("spiffe://wake.local/owner"),
            Ca().issue("/operator/kim"),
            local_leaf(config, "/agent/owner"),
            local_leaf(config, "/wake/gateway"),
        ):
            assert identity.operator(leaf.chain) is None
        assert identity.operator(()) is None
        identity.reload(configure(tmp_path / "gateway", spire.table))
        assert identity.operator(kim.chain) is None
        with pytest.raises(WakeError, match=r"identity\.workload_api needs a restart"):
            identity.reload(configure(tmp_path / "gateway"))
