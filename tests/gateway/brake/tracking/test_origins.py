import pytest

from tests.support import brakes
from tests.support.brakes import OPERATOR, caller, configure, eventually, message, other, tool
from wake_collector.errors import WakeError
from wake_gateway.brake.policy.flow import MAX_ORIGINS
from wake_gateway.brake.tracking import origins
from wake_gateway.config.toml import ConfigError
from wake_gateway.identity.caller import Caller

pytestmark = pytest.mark.anyio

ROUTES = "".join(f'[routes.{name}]\nkind = "mcp"\nupstream = "http://127.0.0.1:1/"\n' for name in ("crm", "web"))
NO_PAY = '[[flow.rules]]\nid = "no-pay"\ntools = ["pay*"]\nforbid_origins = ["tool:fetch"]\n'
REFUSED = "policy:no-pay"


def rule(*lines):
    return ROUTES + '[[flow.rules]]\nid = "r"\n' + "\n".join(lines)


async def test_a_rule_refuses_only_its_calls_and_only_after_the_origin(start):
    async with start(NO_PAY) as gateway:
        await gateway.read("billing", "lookup")
        assert await gateway.cause(tool("billing", "pay")) is None
        await gateway.read("billing", "fetch")
        denial = await gateway.denial(tool("billing", "pay_invoice"))
        assert (denial.causes, denial.details) == ((REFUSED,), {"origins": ["tool:fetch"]})
        for call in (tool("billing", "lookup"), other("billing"), tool("support", "pay")):
            assert await gateway.cause(call) is None


async def test_a_fresh_sub_agent_launders_nothing_in_either_direction(start):
    async with start(NO_PAY) as gateway:
        await gateway.read("billing/reader#1", "fetch")
        await gateway.read(caller("scout", "planner", subject="user-1"), "fetch")
        for who in (
            "billing",
            "billing/new#2",
            caller("x", "billing", subject="user-2"),
            caller("x", subject="billing"),
        ):
            assert await gateway.cause(tool(who, "pay")) == REFUSED
        assert await gateway.cause(tool("planner", "pay")) == REFUSED


async def test_agents_of_one_user_share_nothing_until_that_name_calls_as_an_agent(start):
    async with start(NO_PAY) as gateway:
        await gateway.read(caller("one", subject="user-1"), "fetch")
        assert await gateway.cause(tool(caller("two", subject="user-1"), "pay")) is None
        assert await gateway.cause(tool("user-1", "pay")) is None
        await gateway.restart()
        await gateway.read(caller("one", subject="user-1"), "fetch")
        assert await gateway.cause(tool(caller("two", subject="user-1"), "pay")) == REFUSED


async def test_origins_pass_through_messages_replies_and_restarts(start):
    async with start(NO_PAY) as gateway:
        await gateway.read("reader", "fetch")
        await gateway.send("reader", "second")
        await gateway.restart()
        await gateway.send("second/helper", "third")
        await gateway.hear("asker", "third")
        await gateway.send("clean", "reader")
        await gateway.restart()
        for name in ("second", "third", "asker"):
            assert await gateway.cause(tool(name, "pay")) == REFUSED
        assert await gateway.cause(tool("clean", "pay")) is None


async def test_a_sender_that_reads_something_mid_stream_passes_it_on(start):
    async with start(NO_PAY) as gateway:
        await gateway.hear("asker", "reader")
        await gateway.read("reader", "fetch")
        assert await gateway.cause(tool("asker", "pay")) is None
        await gateway.hear("asker", "reader")
        assert await gateway.cause(tool("asker", "pay")) == REFUSED


async def test_origins_are_recorded_before_any_rule_exists(start, tmp_path, url):
    async with start() as gateway:
        await gateway.read("reader", "fetch")
        await gateway.brake.origins.flush()
        await gateway.send("reader#4", "billing")
        listed = await gateway.queries.origins(OPERATOR, "billing/x")
        assert [(each.origin, each.route) for each in listed] == [("agent:reader", "billing"), ("tool:fetch", "web")]
        gateway.brake.reload(configure(tmp_path, NO_PAY, url))
        assert await gateway.cause(tool("billing", "pay")) == REFUSED


async def test_origins_follow_a_chain_of_messages_that_came_before_any_rule(start, tmp_path, url):
    async with start() as gateway:
        await gateway.read("hop0", "fetch")
        for number in range(20):
            await gateway.send(f"hop{number}", f"hop{number + 1}")
        await gateway.brake.origins.flush()
        gateway.brake.reload(configure(tmp_path, NO_PAY, url))
        assert await gateway.cause(tool("hop20", "pay")) == REFUSED


async def test_an_origin_ends_with_its_window(start):
    async with start('[flow]\nwindow = "200ms"\n' + NO_PAY) as gateway:
        await gateway.read("billing", "fetch")

        async def is_allowed():
            return await gateway.cause(tool("billing", "pay")) is None

        await eventually(is_allowed)
        assert await gateway.queries.origins(OPERATOR) == []


async def test_a_route_in_a_pattern_tells_tools_of_one_name_apart(start):
    async with start(rule('allow_origins = ["crm/tool:*", "agent:support"]')) as gateway:
        await gateway.read("billing", "lookup", route="crm")
        await gateway.send("support/researcher#7", "billing")
        assert await gateway.cause(tool("billing")) is None
        await gateway.read("billing", "lookup", route="web")
        assert (await gateway.denial(tool("billing"))).details == {"origins": ["tool:lookup"]}


async def test_the_number_of_origins_refuses_nothing_and_hides_nothing(start):
    async with start(NO_PAY) as gateway:
        for number in range(MAX_ORIGINS + 50):
            await gateway.read("billing", f"doc{number}")
        await gateway.send("billing", "next")
        for name in ("billing", "next"):
            assert await gateway.cause(tool(name, "pay")) is None
        await gateway.read("billing", "fetch")
        await gateway.send("billing", "next")
        await gateway.restart()
        for name in ("billing", "next"):
            assert (await gateway.denial(tool(name, "pay"))).details == {"origins": ["tool:fetch"]}


async def test_talk_cannot_keep_an_origin_alive(start):
    async with start('[flow]\nwindow = "300ms"\n' + NO_PAY) as gateway:
        await gateway.read("reader", "fetch")
        await gateway.send("reader", "hub")
        assert await gateway.cause(tool("hub", "pay")) == REFUSED

        async def are_allowed_after_talking():
            await gateway.send("reader", "hub")
            await gateway.hear("reader", "hub")
            return [await gateway.cause(tool(name, "pay")) for name in ("reader", "hub")] == [None, None]

        await eventually(are_allowed_after_talking)
        await gateway.read("reader", "fetch")
        await gateway.send("reader", "hub")
        assert await gateway.cause(tool("hub", "pay")) == REFUSED


async def test_a_hub_with_many_callers_costs_none_of_them_anything(start):
    async with start(NO_PAY) as gateway:
        for number in range(MAX_ORIGINS + 10):
            await gateway.send(f"caller-{number}", "hub")
        await gateway.hear("billing", "hub")
        assert await gateway.cause(tool("billing", "pay")) is None


async def test_a_truncated_chain_is_every_caller_with_every_origin(start):
    async with start(NO_PAY + 'callers = ["billing"]') as gateway:
        assert "cut" in (await gateway.denial(tool(caller("x", cut=True), "pay"))).details["every_origin"]
        await gateway.send(caller("x", cut=True), "billing")
        assert await gateway.cause(tool("billing", "pay")) == REFUSED


async def test_a_report_only_rule_refuses_nothing(start):
    async with start(NO_PAY + "report_only = true") as gateway:
        await gateway.read("billing", "fetch")
        verdict = await brakes.admit(gateway.brake, [tool("billing", "pay"), message("billing", "support")])
        assert (verdict.denial, verdict.would_deny) == (None, (REFUSED,))


async def test_clearing_frees_one_agent_until_it_reads_again(start):
    async with start(NO_PAY) as gateway:
        for name in ("billing", "support"):
            await gateway.read(name, "fetch")
        with pytest.raises(WakeError, match="clear those of billing"):
            await gateway.control.clear_origins(OPERATOR, "billing/x")
        await gateway.control.clear_origins(OPERATOR, "billing")
        assert [await gateway.cause(tool(name, "pay")) for name in ("billing", "support")] == [None, REFUSED]
        await gateway.read("billing", "fetch")
        assert await gateway.cause(tool("billing", "pay")) == REFUSED


@pytest.mark.parametrize(
    "identity", ["spiffe://example.org/billing", "client-1", "spiffe://wake.local/agent/billing/x"]
)
async def test_clearing_frees_an_agent_whose_identity_is_not_its_name(start, identity):
    listing = '[agents.billing]\nidentities = ["spiffe://example.org/billing", "client-1"]\n'
    billing = Caller(name="billing", identity=identity, under=frozenset(("billing", identity)))
    async with start(listing + NO_PAY) as gateway:
        assert await gateway.cause(tool(billing, "fetch")) is None
        await gateway.read(billing, "fetch")
        assert await gateway.cause(tool(billing, "pay")) == REFUSED
        await gateway.control.clear_origins(OPERATOR, "billing")
        assert await gateway.cause(tool(billing, "pay")) is None


async def test_endless_names_take_bounded_memory_and_flush_out_no_origin(start, monkeypatch):
    monkeypatch.setattr(origins, "CACHED_ORIGINS", 20)
    async with start(NO_PAY) as gateway:
        await gateway.read("billing", "fetch")
        for number in range(100):
            await gateway.read(f"worker{number}", "fetch")
            await gateway.read(f"support/r#{number}", "\0\ud800" + "é" * 5000)
        assert len(gateway.brake.origins._holdings) <= 11
        assert await gateway.cause(tool("billing", "pay")) == REFUSED


async def test_a_busy_stream_writes_its_origin_once(start, monkeypatch):
    async with start(NO_PAY) as gateway:
        await gateway.read("billing", "fetch")
        monkeypatch.setattr(gateway.brake.store, "submit_write", None)
        assert [gateway.brake.add_origin(caller("billing"), "web", "tool:fetch") for _ in range(100)] == [None] * 100


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (rule('tools = ["*pay"]', "allow_origins = []"), r"tools: '\*pay' may have \* only at its end"),
        (rule('callers = [" "]', "allow_origins = []"), "callers: a name is blank"),
        (rule('callers = ["billing "]', "allow_origins = []"), "callers: .* a space"),
        (rule("tools = []", "allow_origins = []"), "tools: an empty list"),
        (rule('tools = ["a"]', 'receivers = ["b"]', "allow_origins = []"), "no call has both"),
        (rule('tools = ["pay"]'), "needs forbid_origins or allow_origins"),
        (rule('forbid_origins = ["fetch"]'), "forbid_origins: the gateway never notes 'fetch'"),
        (rule('forbid_origins = ["user"]'), "never notes 'user'"),
        (rule('forbid_origins = ["agent:a#1"]'), "no #instance"),
        (rule('forbid_origin = ["tool:a"]'), "Did you mean forbid_origins"),
        (rule('path_prefixes = ["mcp"]', "allow_origins = []"), "path_prefixes: .* must start with /"),
        (rule('routes = ["crn"]', "allow_origins = []"), "routes: no route is 'crn'"),
        (rule('forbid_origins = ["wbe/tool:*"]'), "forbid_origins: no route is 'wbe'"),
        (NO_PAY + NO_PAY, "2 rules have the id"),
        (NO_PAY.replace("no-pay", "a, b"), "id: "),
        ("[flow]\nwindow = 900000", "window: .* with a unit"),
        ('[state]\nurl = "mysql://x"', "postgresql://"),
    ],
)
def test_a_rule_that_could_not_be_enforced_is_refused(tmp_path, text, complaint):
    def load():
        config = configure(tmp_path, text)
        config.flow.check_routes(config.routes)

    with pytest.raises((ConfigError, ValueError), match=complaint):
        load()
