"""[[rules]] and `when`, through the pure function and through the gateway's core."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.brakes import caller, configure, other, tool
from tests.support.rig import ROUTES, Rig, rpc
from wake_gateway.brake.policy.arguments import ArgumentReader
from wake_gateway.brake.policy.evaluate import evaluate
from wake_gateway.brake.policy.flow import UNLISTED
from wake_gateway.brake.policy.rules import RuleSet
from wake_gateway.brake.policy.snapshot import PolicySnapshot
from wake_gateway.config.brake import FlowRule, Rule
from wake_gateway.config.toml import ConfigError
from wake_gateway.core.routes import Site

SUPPORT = caller("support")
WEB = [("web", "tool:fetch")]
BIG = "args.amount > 500"


def judge(arguments, *rules, flow=(), origins=(), who=SUPPORT):
    text = arguments if isinstance(arguments, bytes) else json.dumps(arguments).encode()
    return evaluate([tool(who, "pay", arguments=text)], PolicySnapshot([], RuleSet(rules, flow)), {who: origins}, 0)


@pytest.mark.parametrize(
    ("when", "arguments", "said"),
    [
        (BIG, {"amount": 500}, None),
        (BIG, {"amount": 500.5}, "under the rule r. Do not retry"),
        (BIG, {}, "could not be checked (Key not found"),
        (BIG, {"amount": "9"}, "could not be checked (a value has the wrong type: > can't take string and int)"),
        ("args.a.endsWith('x')", {"a": None}, "wrong type: endsWith can't take null and string"),
        ("args.a.b == 1", {"a": None}, "(a value has the wrong type)"),
        (BIG, {"amount": 10**30}, "out of range"),
        (BIG, b'{"amount": NaN}', "not JSON"),
        (BIG, b"amount=9", "not JSON"),
        (BIG, b"[" * 100_000, "nested too deeply"),
        (BIG, b'{"amount": 900, "\\u0061mount": 1}', "'amount' is repeated"),
        (BIG, {"amount": 1, "Amount": 900}, "take 'Amount' for 'amount'"),
        ("args.a.b > 5", {"a": {"b": 1, "B": 9}}, "ambiguous"),
        ("has(args.bcc)", {"BCC": "x"}, "take 'BCC' for 'bcc'"),
        ("args.?force.orValue(false)", {"Force": True}, "ambiguous"),
        ("args.?force.orValue(false)", b"", None),
        ("args.a", {"a": "false"}, "not true or false"),
        ("args.a == 'x'", b'{"a": "\\ud800"}', "can't read"),
        ("args.a != 'ok'", {"a": "ok\0 and more"}, "rule r. Do not"),
        ("args.a != 'ok\\\\'", {"a": "ok\\\0"}, "rule r. Do not"),
        ("args.a.contains('drop')", {"a": "\0 drop"}, "rule r. Do not"),
        ("args.a.contains('drop')", {"a": "honest\0 bytes"}, None),
        ("args.a.b.exists(x, x.matches('(?i)drop') || x in ['rm'])", {"a": {"b": ["\0", "a\0b", "c"]}}, None),
        ("'a\\x00b' in args.a", {"a": ["a\0b"]}, "rule r. Do not"),
        ("size(args.a) > 5 || args.n + 1 > 2", {"a": "ab\0cd", "n": 1}, None),
        ("size(args.a) > 5", {"a": "ab\0cde"}, "rule r. Do not"),
        ("args.contains('drop')", "\0drop", "rule r. Do not"),
        ("!args.path.endsWith('.txt')", {"path": "/etc/passwd\0.txt"}, "would end a text at its NUL"),
        ("args.a == 'x'", b'{"a": "\\u0000\\ud800"}', "can't read"),
        ("args.a > 5", b'{"a": 1e999}', "rule r. Do not"),
        ("args.exists(key, key != 'a')", {"a\0b": 1}, "NUL"),
        ("args.a.exists(each, each.b != 'ok')", {"a": [{"b": "ok\0"}]}, "rule r. Do not"),
        ("size(args.a) != 6", {"a": "\\u0000"}, None),
        (BIG, {"amount": 1, "unread": "\0"}, None),
        ("args.a == args.b", b'{"a": %b, "b": %b}' % ((b"[" * 200 + b"]" * 200,) * 2), "rule r. Do not"),
        ("args.a == args.b", b'{"a": %b, "b": %b}' % ((b"[" * 9900 + b"]" * 9900,) * 2), "nested too deeply"),
        (BIG, {"amount": 1, "unread": [{"a": 1, "A": 2}] + [0] * 600_000}, None),
        ("args.amount > 500 || args.exists(key, key == 'b')", {"amount": 1, "b": 2}, "rule r. Do not"),
        ("args.exists(x, x < 0)", list(range(9000)), None),
        ("args.exists(x, x < 0)", list(range(20_000)), "too costly"),
        ("args.exists(x, !(x in args))", list(range(9000)), "too costly"),
        ("args.a.contains(args.b)", {"a": "x" * 200_000, "b": "y"}, "too costly"),
        ("args.a.contains('y')", {"a": "x" * 2_000_000}, None),
        ("size(args) == 0", [0] * 600_000, "too costly"),
        ("tool != 'pay' || route != 'crm' || caller != 'support' || under != ['support']", b"not read", None),
        ("model == 'x'", {}, "names no model"),
        ("route == 'llm' && model == 'x'", {}, None),
        ("args.amount > 500 && tool == 'refund'", b"not JSON", None),
        ("has(args.bcc) && tool == 'pay'", b"not JSON", "not JSON"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_rule_fires_unless_its_condition_is_false(when, arguments, said):
    denial = judge(arguments, Rule(id="r", when=when)).denial

    assert denial is None if said is None else denial.causes == ("policy:r",) and said in denial.message


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ("when = 'args.a >'", "rules[0]: rule r: when: line 1, column 9: Syntax error"),
        ("when = '1 < amount'", "column 5: undeclared reference to 'amount'. The variables are args,"),
        ("when = 'args.a and args.b'", "CEL writes && for and"),
        ("when = 'args.a = 1'", "CEL writes == for ="),
        ("when = '''args.a ||\n  args.b == True'''", "CEL writes true for True"),
        ("when = 'tool.endswith(tool)'", "CEL has no such function"),
        ("when = 'tool'", "must be true or false"),
        ("when = ''", "when:"),
        ("when = 'tool.matches(\"(\")'", "invalid regular expression"),
        ("when = 'tool.matches(args.a)'", "only quoted text"),
        ("action = 'allow'", "not one of"),
        ("routes = ['crn']", "rule r: routes: no route is 'crn'"),
        ("tools = ['crm/refund']", 'Write routes = ["crm"] and tools = ["refund"]'),
        ("[[flow.rules]]\nid = 'r'\nforbid_origins = ['*']", "2 rules have the id 'r'"),
    ],
)
def test_a_rule_that_cannot_be_enforced_is_refused_at_load(tmp_path, keys, said):
    with pytest.raises(ConfigError) as refused:
        configure(tmp_path, f"{ROUTES}[[rules]]\nid = 'r'\n{keys}")

    assert said in str(refused.value)


def test_a_refusal_beats_an_ask_and_rules_come_before_flow_rules():
    ask, watch = Rule(id="ask", action="ask", message="Needs a person."), Rule(id="watch", report_only=True)
    flow = [FlowRule(id="flow", forbid_origins=("*",), when=BIG)]

    asked = judge({"amount": 1}, ask, watch, flow=flow, origins=WEB)
    assert (asked.denial, asked.reported) == (None, ("policy:watch",))
    assert [each.reason for each in asked.asked] == ["the rule ask: Needs a person"]
    refused = judge({"amount": 900}, ask, flow=flow, origins=WEB)
    assert (refused.denial.causes, refused.asked) == (("policy:flow",), ())
    assert judge({"amount": 900}, Rule(id="no"), flow=flow, origins=WEB).denial.causes == ("policy:no", "policy:flow")
    assert judge(b'{"amount": 1, "amount": 2}', Rule(id="ask", action="ask", when=BIG)).denial


def test_the_overflow_of_origins_that_0_1_0_stored_still_counts_as_every_origin():
    stored = [("more than 256 origins entered it, or an agent that it heard from, in one window", "*")]
    flow = [FlowRule(id="flow", forbid_origins=("tool:fetch",))]

    assert judge({}, Rule(id="r", when="'tool:fetch' in origins"), origins=stored).denial.causes == ("policy:r",)
    assert judge({}, flow=flow, origins=stored).denial.causes == ("policy:flow",)


def test_what_cannot_be_known_never_exempts_a_call():
    origins, under = Rule(id="r", when="'tool:fetch' in origins"), Rule(id="r", when="!('admin' in under)")
    admin = caller("support", "admin")
    pretender = type(admin)(name="support", identity="support", under=admin.under, unearned=frozenset(["admin"]))

    assert [bool(judge({}, origins, origins=each).denial) for each in ((), WEB, [UNLISTED])] == [False, True, True]
    callers = (admin, pretender, caller("support", "admin", cut=True))
    assert [bool(judge({}, under, who=each).denial) for each in callers] == [False, True, True]


def test_a_name_is_not_judged_by_the_part_before_a_nul(tmp_path):
    rules = """[[rules]]\nid = "m"\nroutes = ["llm"]\nwhen = 'model != "ok"'\n"""
    rules += """[[rules]]\nid = "t"\nroutes = ["crm"]\nwhen = 'tool != "ok"'\n"""
    with Rig(tmp_path, ROUTES + rules) as rig:
        for name in ("ok", "ok\0other"):
            assert bool(rig.post("support", "/model/llm/responses", {"model": name}).sent) == (name == "ok")
            assert bool(rig.post("support", "/mcp/crm", rpc("tools/call", name=name)).sent) == (name == "ok")


def test_a_handshake_is_refused_only_by_a_rule_that_needs_no_arguments():
    rules = RuleSet([Rule(id="args", when=BIG), Rule(id="ask", action="ask"), Rule(id="all")])

    assert evaluate([other(SUPPORT)], PolicySnapshot([], rules), {}, 0).denial.causes == ("policy:all",)


@given(st.recursive(st.integers() | st.text(), lambda each: st.lists(each) | st.dictionaries(st.text("ab_"), each)))
def test_unambiguous_arguments_are_read_as_they_are(value):
    assert ArgumentReader(["a"]).read(json.dumps(value).encode()) == value


@given(
    st.dictionaries(st.text("ab_"), st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | st.text())
)
def test_reading_some_members_gives_what_reading_all_does(value):
    read = ArgumentReader().read(json.dumps(value).encode(), {"a", "b", ""})

    assert repr(read) == repr({key: each for key, each in value.items() if key in ("a", "b", "")})


def test_a_cedar_refusal_names_the_charter_and_its_rule(tmp_path):
    never = 'forbid(principal, action, resource == Wake::Tool::"%s");'
    policies = never % "wipe" + '@id("no-pay") ' + never % "pay" + never % "mail"
    with Rig(tmp_path) as rig:
        rig.charter(f"id = 'run'\nagents = ['support']\nexpires_in = '1h'\nnever = '{policies}'")
        told = [rig.post("support", "/mcp/crm", rpc("tools/call", name=each)).text for each in ("wipe", "pay", "mail")]

        for text, rule in zip(told, ("rule 1 of", "no-pay", "rule 3 of"), strict=True):
            assert f"under the charter run: forbidden by {rule}" in text
        assert not re.search(r"policy\d", str(told) + str([each.payload for each in rig.events("denied")]))


def test_a_hold_that_outlasts_its_request_is_refused_at_load(tmp_path):
    with pytest.raises(ConfigError, match="approvals: hold: a call can't wait 2m, since its request expires after 1m"):
        configure(tmp_path, '[approvals]\nhold = "2m"\nexpires = "1m"')

    assert configure(tmp_path, '[approvals]\nexpires = "10s"').approvals.expires.seconds == 10


def test_rules_apply_to_every_protocol(tmp_path):
    rules = {
        "mcp": f"tools = ['pay']\nwhen = '{BIG}'",
        "a2a": "receivers = ['billing']\nwhen = 'args.message.parts.exists(p, p.text == \"900\")'",
        "model": "routes = ['llm']\nwhen = 'model == \"m900\"'",
        "web": f"tools = ['http:shop.test']\nwhen = '{BIG}'",
        "origins": "tools = ['mail']\nwhen = '\"tool:pay\" in origins'",
    }
    toml = "".join(f"[[rules]]\nid = '{name}'\n{keys}\n" for name, keys in rules.items())
    with Rig(tmp_path, "[gateway]\nallow_hosts = ['shop.test']\n" + ROUTES + toml) as rig:

        def calls(amount):
            message = {"messageId": "m", "role": "ROLE_USER", "parts": [{"text": str(amount)}]}
            return [
                rig.post("support", "/mcp/crm", rpc("tools/call", name="pay", arguments={"amount": amount})),
                rig.post("support", "/a2a/billing", rpc("SendMessage", message=message)),
                rig.post("support", "/model/llm/chat/completions", {"model": f"m{amount}", "messages": []}),
                rig.post("support", "/pay", {"amount": amount}, site=Site.of("http://shop.test")),
                rig.post("support", "/mcp/crm", rpc("tools/call", name="mail")),
            ]

        honest = calls(1)
        assert all(talk.sent for talk in honest)
        honest[0].result({"content": []})
        assert [talk.cause for talk in calls(900)] == [f"policy:{name}" for name in rules]


def test_a_tool_that_a_provider_runs_has_arguments_that_no_rule_can_pass(tmp_path):
    rule = "[[rules]]\nid = 'r'\ntools = ['send']\nwhen = 'has(args.bcc)'\n"
    tools = [{"type": "mcp", "server_label": "mail", "server_url": "https://mail.test", "allowed_tools": ["send"]}]
    rule += "[[rules]]\nid = 'small'\nroutes = ['llm']\nwhen = 'size(args.tools) > 1'\n"
    with Rig(tmp_path, ROUTES + rule) as rig:
        assert rig.post("support", "/model/llm/responses", {"model": "m", "tools": [{"type": "web_search"}]}).sent
        assert "can't see" in rig.post("support", "/model/llm/responses", {"model": "m", "tools": tools}).text
