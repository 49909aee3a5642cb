import ssl

import pytest
import trustme

from tests.support.credentials import Ca, pem_of, serving
from tests.support.identities import configure, local_leaf, running, shake_hands, until
from tests.support.workload_api import WorkloadApi
from wake_collector.errors import WakeError
from wake_gateway.identity.caller import Presented
from wake_gateway.identity.service import Identity

pytestmark = pytest.mark.anyio

ROUTE = '[routes.crm]\nkind = "mcp"\nupstream = "https://crm.test/"\n'


def client(roots, certificate=None):
    context = ssl.create_default_context(cadata=roots.decode())
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    if certificate:
        context.load_cert_chain(certificate)
    return context


def write_certificate(folder, ca, host="localhost"):
    issued = ca.issue_cert(host)
    issued.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    issued.private_key_pem.write_to_path(folder / "key.pem")
    issued.private_key_and_cert_chain_pem.write_to_path(folder / "both.pem")
    ca.cert_pem.write_to_path(folder / "ca.pem")
    return folder / "cert.pem", folder / "key.pem"


async def test_an_ordinary_client_checks_the_local_svid_by_name_and_may_show_its_own(tmp_path):
    config = configure(tmp_path, '[gateway]\npublic_url = "https://wake.test"\n[identity]\nclient_ca = "ca.pem"')
    (tmp_path / "ca.pem").write_bytes(pem_of((corporate := Ca()).root))
    async with running(config) as identity:
        roots, listener = (
            next((config.home / "public/roots/wake.local").iterdir()).read_bytes(),
            identity.listener_context(),
        )
        assert shake_hands(client(roots), listener, "wake.test")[0] == ()
        for leaf in (local_leaf(config, "/agent/a"), corporate.issue()):
            shown = shake_hands(client(roots, leaf.write(tmp_path / "a.pem")), listener, "127.0.0.1")[0]
            assert shown[0] == leaf.chain[0]
        with pytest.raises(ssl.SSLError):
            shake_hands(client(roots), identity.control_context())


def test_a_configured_certificate_is_followed(tmp_path):
    identity, old, new = Identity(configure(tmp_path)), trustme.CA(), trustme.CA()
    certificate, key = write_certificate(tmp_path, old)
    listener = identity.listener_context(certificate, key)
    new.private_key_pem.write_to_path(key)
    shake_hands(client(old.cert_pem.bytes()), listener)
    with pytest.raises(WakeError, match="is not the PEM key of"):
        Identity(configure(tmp_path)).listener_context(certificate, key)
    write_certificate(tmp_path, new)
    shake_hands(client(new.cert_pem.bytes()), listener)


async def test_an_upstream_is_checked_by_spiffe_id_and_shown_the_svid_through_rotation(tmp_path):
    with WorkloadApi() as spire:
        spire.federated = [partner := Ca("partner.org")]
        config = configure(tmp_path, f'{spire.table}{ROUTE}spiffe_id = "spiffe://example.org/crm"')
        async with running(config) as identity:
            route, retired = config.routes["crm"], spire.ca
            context = identity.upstream_context(route)
            spire.ca = Ca()
            spire.roots = [spire.ca.root]
            spire.rotate()
            own = spire.svids["/wake/gateway"]
            await until(lambda: not identity.problems() and identity.svid().chain == own.certificates)
            crm = spire.ca.issue("/crm")
            assert (
                shake_hands(context, serving(crm.write(tmp_path / "a.pem"), pem_of(spire.ca.root)))[0][:1] == own.chain
            )
            for leaf in (spire.ca.issue("/agent"), retired.issue("/crm"), partner.issue(route.spiffe_id)):
                with pytest.raises(ssl.SSLCertVerificationError):
                    shake_hands(context, serving(leaf.write(tmp_path / "a.pem")))


def test_an_upstream_is_checked_by_name_under_a_private_ca(tmp_path):
    write_certificate(tmp_path, trustme.CA(), "crm.test")
    upstream = serving(tmp_path / "both.pem")

    def context(text):
        config = configure(tmp_path, text)
        return Identity(config).upstream_context(config.routes["crm"])

    shake_hands(context(ROUTE + 'ca = "ca.pem"'), upstream, "crm.test")
    for text, host in [(ROUTE + 'ca = "ca.pem"', "other.test"), (ROUTE, "crm.test")]:
        with pytest.raises(ssl.SSLCertVerificationError):
            shake_hands(context(text), upstream, host)


@pytest.mark.parametrize(
    "text", ["", '[collector]\ncertificate = "cert.pem"\nkey = "key.pem"', '[identity]\ncollector_ca = "ca.pem"']
)
async def test_gateway_and_collector_know_each_other(tmp_path, text):
    files = write_certificate(tmp_path, trustme.CA()) if text else ()
    config = configure(tmp_path, text)
    gateway, collector = Identity(config), Identity(config, role="collector")
    chain = shake_hands(gateway.collector_context(), collector.listener_context(*files))[0]
    assert gateway.collector_context() is gateway.collector_context()
    assert (await collector.identify(Presented("POST", "", {}, chain))).identity == gateway.svid().spiffe_id
    with pytest.raises(ssl.SSLCertVerificationError):
        shake_hands(gateway.collector_context(), serving(local_leaf(config, "/agent/a").write(tmp_path / "a.pem")))
