import json
import os
import signal
import ssl
import stat
import subprocess
import sys
from pathlib import Path

import jwt
import pytest

from tests.support.credentials import issuer_table
from tests.support.identities import configure, presenting, shake_hands
from tests.support.ports import PATIENCE, wait_for
from wake_gateway.identity.caller import Presented
from wake_gateway.identity.service import Identity

pytestmark = pytest.mark.anyio

WAKE = Path(sys.executable).with_name("wake")


def token(folder, *arguments):
    return subprocess.run([WAKE, "token", *arguments], cwd=folder, capture_output=True, text=True, check=False)


async def test_prints_the_token_alone_and_its_expiry_aside(tmp_path):
    identity = Identity(configure(tmp_path, "[agents.billing]"))
    done = token(tmp_path, "helper", "--for", "user-1", "--via", "lead", "--via", "support", "--ttl", "5m")
    caller = await identity.identify(presenting(done.stdout.removesuffix("\n")))
    assert (caller.subject, caller.actors) == ("user-1", ("helper", "lead", "support"))
    assert "Expires 20" in done.stderr
    assert caller.token_id in done.stderr
    assert "refuse it as unknown-caller" in done.stderr
    printed = json.loads(token(tmp_path, "billing", "--json").stdout)
    assert (await identity.identify(presenting(printed["token"]))).token_id == printed["id"]


async def test_one_private_file_is_an_svid_its_key_and_its_root(tmp_path):
    identity, path = Identity(configure(tmp_path)), tmp_path / "support.pem"
    assert token(tmp_path, "support/researcher", "--svid", "--out", path.name).stdout == ""
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    client = ssl.create_default_context(cafile=path)
    client.load_cert_chain(path)
    chain = shake_hands(client, identity.listener_context())[0]
    assert (await identity.identify(Presented("POST", "", {}, chain))).name == "support/researcher"


def test_an_svid_that_is_a_listed_identity_draws_no_warning(tmp_path):
    configure(tmp_path, '[agents.support]\nidentities = ["spiffe://wake.local/agent/desk"]')
    warned = ["unknown-caller" in token(tmp_path, name, "--svid", "--out", "a.pem").stderr for name in ("desk", "x")]
    assert warned == [False, True]


def test_a_shared_file_stays_shared(tmp_path):
    configure(tmp_path)
    path = tmp_path / "shared" / "support.jwt"
    path.parent.mkdir()
    path.touch()
    group = 4242 if os.geteuid() == 0 else max([os.getegid(), *os.getgroups()])
    os.chown(path, -1, group)
    path.chmod(0o660)
    assert token(tmp_path, "support", "--out", path).returncode == 0
    assert (path.stat().st_gid, stat.S_IMODE(path.stat().st_mode), path.read_text()[:3]) == (group, 0o660, "eyJ")
    assert list(path.parent.iterdir()) == [path]


def test_renewal_keeps_the_file_fresh_and_the_token_id_the_same(tmp_path):
    configure(tmp_path)
    path = tmp_path / "support.jwt"

    def claims():
        return jwt.decode(path.read_text(), options={"verify_signature": False})

    command = [WAKE, "token", "support", "--out", path, "--renew", "--ttl", "1s"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as renewer:
        try:
            wait_for(path.exists)
            first = claims()
            wait_for(lambda: claims()["exp"] > first["exp"] + 1)
            assert claims()["jti"] == first["jti"]
        finally:
            renewer.send_signal(signal.SIGTERM)
        assert "Traceback" not in renewer.communicate(timeout=PATIENCE)[1]


@pytest.mark.parametrize(
    ("text", "arguments", "code", "message"),
    [
        ("", ["a", "--ttl", "3600"], 2, "write it with a unit"),
        ("", ["a", "--ttl", "99999999d"], 1, "at most 3650d"),
        ("", [""], 2, "is not a name"),
        ("", ["a", "--via", "b"], 2, "--via needs --for"),
        ("", ["a", "--renew"], 2, "--renew needs --out"),
        ("", ["a#1", "--svid"], 1, "is no SPIFFE ID"),
        ("", ["a", "--out", "gone/a.jwt"], 1, "can't write gone/a.jwt"),
        (issuer_table("https://idp.test"), ["a"], 1, "ask https://idp.test"),
        ('[identity]\nworkload_api = "/nowhere"', ["a", "--svid"], 1, "SPIRE is configured"),
    ],
)
def test_what_cannot_be_issued_is_explained(tmp_path, text, arguments, code, message):
    configure(tmp_path, text)
    done = token(tmp_path, *arguments)
    assert (done.returncode, done.stdout) == (code, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr
