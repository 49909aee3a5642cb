"""Which sessions a halt denies, and which roles wake.toml takes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.aws import denies
from tests.support.brakes import configure
from wake.aws import session_name
from wake_gateway.brake.aws.denials import ALL, DeniedSessions, RoleOwners, hides_siblings, statements_for
from wake_gateway.brake.policy.directives import Halt
from wake_gateway.config import identity
from wake_gateway.config.file import load_config
from wake_gateway.config.identity import AgentSettings
from wake_gateway.config.toml import ConfigError

A, B, C = (f"arn:aws:iam::123456789012:role/{name}" for name in "abc")
OWNERS = RoleOwners(
    {
        "support": AgentSettings(aws_roles=(A,), identities=("repo:acme/app:main", "client-7")),
        "support/payer": AgentSettings(aws_roles=(B,)),
        "billing": AgentSettings(aws_roles=(C,)),
        "plain": AgentSettings(),
    }
)


def named(*sub_agents):
    return DeniedSessions(sub_agents=frozenset(sub_agents))


@pytest.mark.parametrize(
    ("scope", "denied"),
    [
        ({"fleet": True}, {A: ALL, B: ALL, C: ALL}),
        ({"agents": ("support",)}, {A: ALL, B: ALL}),
        ({"agents": ("support/payer",)}, {A: named("support/payer"), B: ALL}),
        ({"agents": ("support/payer#1",)}, {A: named("support/payer#1"), B: named("support/payer#1")}),
        ({"agents": ("support#2", "billing/x", "billing")}, {A: named("support#2"), C: ALL}),
        ({"agents": ("repo:acme",)}, {A: ALL}),
        ({"agents": ("client-7/x",)}, {A: named("support/x")}),
        ({"agents": ("plain", "ada", "supporter", "bill")}, {}),
        ({"tokens": ("support",)}, {}),
    ],
)
def test_each_kind_of_halt_denies_its_own_sessions(scope, denied):
    assert OWNERS.denied_by([Halt(id="h", **scope)]) == denied


@given(st.text(min_size=1, max_size=60), st.sampled_from(["", "/", "#"]), st.text(max_size=20))
def test_a_sub_agents_policy_denies_all_that_its_halt_covers(name, separator, rest):
    statements = statements_for(named(sub_agent := f"support/{name}"))
    covered = session_name(sub_agent + (separator and separator + rest))

    assert denies(statements, covered)
    assert denies(statements, "another-name", source_identity=covered)
    assert not denies(statements, "support", "support")


def test_parents_siblings_and_namesakes_are_left_alone():
    statements = statements_for(named("support/researcher#1"))
    others = ("support/researcher", "support/researcher#10", "support/researcher#2", "support-researcher-1-bot")

    assert not [name for name in others if denies(statements, session_name(name), session_name(name))]
    assert [hides_siblings("support/" + "x" * size) for size in (38, 39)] == [False, True]


@pytest.mark.parametrize(
    ("roles", "said"),
    [
        ('"support-agent"', "is not one role's ARN"),
        (f'"{A} "', "is not one role's ARN"),
        ('"arn:aws:iam::123456789012:role/*/a"', "is not one role's ARN"),
        ('"arn:aws:iam::123456789012:user/a"', "is not one role's ARN"),
        ('"arn:aws:sts::123456789012:assumed-role/a/b"', "is not one role's ARN"),
        ('"arn:aws:iam::123456789012:role/aws-service-role/x.amazonaws.com/a"', "AWS manages"),
        (f'"{A}", "arn:aws:iam::123456789012:role/team/A"', "are one role"),
    ],
)
def test_a_role_that_wake_could_not_deny_is_refused_at_load(tmp_path, roles, said):
    with pytest.raises(ConfigError, match=f"agents.support: aws_roles: .*{said}"):
        configure(tmp_path, f"[agents.support]\naws_roles = [{roles}]")


def test_only_the_gateway_is_refused_without_the_extra(tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "find_spec", lambda _: None)
    config = configure(tmp_path, f'[agents.support]\naws_roles = ["{A}"]')

    with pytest.raises(ConfigError, match=r"agents.support: .*wake-gateway\[aws\]"):
        load_config(config.path, serving=True)
