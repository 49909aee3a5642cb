"""The files in spire/, with the real SPIRE. The other tests use a stand-in for its agent."""

import os
import shutil
import subprocess
import tempfile

import pytest

from tests.support.ports import PATIENCE, free_port, wait_for
from tests.support.stack import ROOT, Stack
from tests.support.upstream import Upstream, tool_call

pytestmark = pytest.mark.skipif(
    not (shutil.which("spire-server") and shutil.which("spire-agent")),
    reason="spire-server and spire-agent are not on PATH",
)

SUPPORT = "spiffe://example.org/agent/support"


@pytest.fixture
def spire(tmp_path):
    output = tmp_path / "spire.out"
    with tempfile.TemporaryDirectory(prefix="spire") as folder, output.open("w") as out:
        env = os.environ | {"SPIRE_DIR": folder, "SPIRE_PORT": str(free_port()), "SPIRE_TRUST_DOMAIN": "example.org"}
        process = subprocess.Popen([ROOT / "spire/start"], env=env, stdout=out, stderr=out)
        try:
            wait_for(lambda: "SPIRE ready" in output.read_text() or process.poll() is not None, "SPIRE")
            assert process.poll() is None, output.read_text()
            yield folder
        finally:
            process.terminate()
            process.wait(PATIENCE)


def test_a_call_by_jwt_svid_is_signed_with_the_gateways_svid(tmp_path, spire):
    mint = ["spire-server", "jwt", "mint", "-spiffeID", SUPPORT, "-audience", "wake"]
    token = subprocess.check_output([*mint, "-socketPath", f"{spire}/server/api.sock"], text=True).strip()
    with Upstream() as upstream:
        toml = f"""
            [identity]
            workload_api = "unix://{spire}/agent.sock"
            [agents.support]
            identities = ["{SUPPORT}"]
            [routes.crm]
            kind = "mcp"
            upstream = "{upstream.url}/mcp"
        """
        with Stack(tmp_path, toml) as stack, stack.client(None) as client:
            headers = {"authorization": f"Bearer {token}"}
            wait_for(lambda: client.post("/mcp/crm", json=tool_call(), headers=headers).status_code == 200)
            (event,) = stack.events("tool_call", agent="support")
            assert (event.entry.signer, event.entry.valid) == ("spiffe://example.org/wake/gateway", True)
            stack.wake("log", "verify")
