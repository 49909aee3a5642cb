"""Which route a request gets, and who may use it."""

import pytest

from tests.support.calls import every_kind
from tests.support.rig import ROUTES, UPSTREAM, Rig
from tests.support.stack import route
from tests.support.upstream import tool_call

PRIVATE = route("private", "mcp", f"{UPSTREAM}/private?key=k", 'callers = ["trusted"]\npayloads = false')


@pytest.fixture
def rig(tmp_path):
    with Rig(tmp_path, ROUTES + PRIVATE) as rig:
        yield rig


@every_kind
@pytest.mark.parametrize("climb", ["/../../admin", "/%2e%2e/admin", "/..%2fadmin", "/%252e%252e/x", "/..;/x", "/..\\x"])
def test_no_path_leaves_its_route(rig, path, call, kind, saying, climb):
    talk = rig.post("support", path + climb, call)

    assert (talk.status, talk.sent) == (400, None)


def test_a_route_serves_only_its_callers_and_can_keep_only_digests(rig):
    call = tool_call(arguments={"diagnosis": "private"})

    refused = rig.post("support", "/mcp/private", call)
    served = rig.post("trusted/worker", "/mcp/private", call).result({"content": ["private"]})

    assert (refused.cause, refused.sent) == ("route:private", None)
    assert (served.sent.target, served.json["result"]) == ("/private?key=k", {"content": ["private"]})
    [denied], [recorded] = rig.events("denied", "support"), rig.events(agent="trusted/worker")
    assert denied.payload["input"].keys() == recorded.payload.keys() == {"withheld", "sha256", "bytes"}


def test_an_unknown_route_names_the_callers_own(rig):
    talk = rig.post("support", "/mcp/cmr", tool_call())

    assert talk.status == 404
    assert "/mcp/crm" in talk.json["error"]["message"]
    assert "private" not in talk.text


@pytest.mark.parametrize("name", ["star*", "a*b/helper", "zero\u200bwidth", "spaced "])
def test_a_caller_that_no_halt_could_name_is_refused(rig, name):
    talk = rig.get(name, "/mcp/crm")
    assert (talk.status, "no halt could name" in talk.text) == (401, True)
    assert rig.get(f"parent/{name}", "/mcp/crm").sent
