"""Halts reaching AWS roles, with moto's server as IAM: through the brake, and through a real gateway and command."""

import asyncio
import json
import os
import re
import threading

import pytest

from tests.support.aws import ACCOUNT, PAGE, Moto, environment, works
from tests.support.brakes import OPERATOR, Gateway, configure, eventually, lose_state, tool
from tests.support.ports import PATIENCE, free_port, wait_for
from tests.support.stack import Stack
from wake.aws import session_name
from wake_gateway.brake.aws import role as roles
from wake_gateway.brake.aws.iam import Iam, IamError
from wake_gateway.brake.breakers.breakers import Breakers

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def moto():
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in environment(f"http://127.0.0.1:{free_port()}").items():
            patch.setenv(name, value)
        with Moto() as running:
            for name, value in running.env.items():
                patch.setenv(name, value)
            yield running


@pytest.fixture
def role(moto):
    return moto.role()


def agents(**listed):
    return "".join(f"[agents.{name}]\naws_roles = {json.dumps(roles)}\n" for name, roles in listed.items())


async def halt(gateway, *names, **options):
    return await gateway.halt(*names, **{"wait": 60} | options)


async def lift(gateway, halted):
    return await gateway.control.lift(OPERATOR, halted.id)


def denied(outcome):
    assert outcome.confirmed, outcome.unconfirmed
    return {each.role: each.denied for each in outcome.roles}


@pytest.fixture(autouse=True)
def patient_lifts(monkeypatch):
    monkeypatch.setattr("wake_gateway.brake.control.commands.WAIT_SECONDS", 60)


async def test_overlapping_halts_and_a_shared_role(tmp_path, moto, role):
    own, researcher = moto.role(), session_name("support/researcher#7")
    async with Gateway(configure(tmp_path, agents(support=[role, own], billing=[role]))) as gateway:
        child = await halt(gateway, "support/researcher")
        assert denied(child) == {role: "named", own: "named"}
        assert [moto.denies(role, each) for each in (researcher, session_name("support/writer"))] == [True, False]

        other, fleet = await halt(gateway, "billing"), await halt(gateway, fleet=True)
        assert (denied(other), denied(fleet)) == ({role: "all"}, {role: "all", own: "all"})
        assert "shared by support, billing" in other.notes[0]
        assert denied(await lift(gateway, fleet)) == {role: "all", own: "named"}
        assert [moto.denies(role), moto.denies(own), moto.denies(own, researcher)] == [True, False, True]

        await lift(gateway, other)
        assert denied(await lift(gateway, child)) == {role: "none", own: "none"}
        assert [list(moto.policies(each)) for each in (role, own)] == [["work"], ["work"]]
        written = [details for action, details in gateway.changes() if action == "aws-policy"]
        assert [len(each["statements"]) for each in written if each["role"] == own] == [2, 1, 2, 0]


async def test_a_token_or_a_user_denies_nothing_and_a_breaker_denies_all(tmp_path, moto, role):
    config = configure(tmp_path, agents(support=[role]) + '[[breakers]]\nid = "b"\nrefusals = 1')
    async with Gateway(config) as gateway:
        for outcome in (await halt(gateway, tokens=("t1",)), await halt(gateway, "ada")):
            assert denied(outcome) == {}
            assert any("No AWS session belongs to" in note for note in outcome.notes)
        assert not moto.denies(role)

        Breakers(gateway.brake, config).refused([tool("support")], "policy:no")

        await eventually(lambda: moto.denies(role))


async def test_a_reload_or_a_restart_moves_the_denial_to_the_roles_now_listed(tmp_path, moto, role):
    second = moto.role()
    async with Gateway(configure(tmp_path, agents(support=[role]))) as gateway:
        await halt(gateway, "support")

        gateway.brake.reload(configure(tmp_path, agents(support=[second])))

        assert len(await gateway.brake.aws.after_reload()) == 2
        await eventually(lambda: moto.denies(second) and not moto.denies(role))
        gateway.config = configure(tmp_path, agents(support=[]))
        await gateway.restart()
        await eventually(lambda: not moto.denies(second) and not gateway.brake.aws.status())


async def test_what_does_not_fit_denies_the_whole_role_until_it_does(tmp_path, moto, role, monkeypatch):
    async with Gateway(configure(tmp_path, agents(support=[role]))) as gateway:
        few = await halt(gateway, *(f"support/researcher#{number}" for number in range(50)))
        many = await halt(gateway, *(f"support/writer#{number}" for number in range(50)))

        assert (denied(few), denied(many), moto.denies(role)) == ({role: "named"}, {role: "all"}, True)
        assert "no room to name" in many.roles[0].sentence
        assert (denied(await lift(gateway, many)), moto.denies(role)) == ({role: "named"}, False)

        # moto doesn't count a role's other policies against the limit.
        call = Iam._call

        def crowded(self, action, role, **parameters):
            if len(parameters.get("PolicyDocument", "")) > 100:
                raise IamError("Maximum policy size of 10240 bytes exceeded", "LimitExceeded")
            return call(self, action, role, **parameters)

        monkeypatch.setattr(Iam, "_call", crowded)
        assert (denied(await halt(gateway, "support/one")), moto.denies(role)) == ({role: "all"}, True)


async def test_a_missing_role_and_a_namesake_in_another_account_are_not_confirmed(tmp_path, moto, role):
    foreign, missing, sound = role.replace(ACCOUNT, "210987654321"), role + "-typo", moto.role()
    async with Gateway(configure(tmp_path, agents(support=[foreign, missing, sound]))) as gateway:
        outcome = await halt(gateway, "support")

        problems = {each.role: each.problem for each in outcome.roles}
        assert ("another account" in problems[foreign], "NoSuchEntity" in problems[missing]) == (True, True)
        assert (outcome.confirmed, moto.denies(sound), moto.denies(role)) == (False, True, False)
        assert "aws-unconfirmed" in dict(gateway.changes())
        gateway.brake.reload(configure(tmp_path, agents(support=[sound])))
        await eventually(lambda: not gateway.brake.aws.problems())


async def test_a_silent_iam_delays_neither_the_halt_nor_its_event(tmp_path, moto, role, monkeypatch):
    answers, call = threading.Event(), Iam._call
    monkeypatch.setattr(Iam, "_call", lambda *given, **more: answers.wait(PATIENCE) and call(*given, **more))
    async with Gateway(configure(tmp_path, agents(support=[role]))) as gateway:
        halting = asyncio.create_task(halt(gateway, "support"))
        await eventually(lambda: gateway.events)
        assert (await gateway.cause(tool("support")), halting.done()) == (gateway.changes()[0][1]["id"], False)
        assert "IAM has not answered yet" in (await halt(gateway, "support", wait=0)).unconfirmed[0]

        answers.set()

        assert denied(await halting) == {role: "all"}


async def test_a_lost_state_lets_nobody_back_in_and_still_denies_more(tmp_path, moto, role):
    config = configure(tmp_path, agents(support=[role]))
    async with Gateway(config) as gateway:
        await halt(gateway, "support/one")
        lose_state(config.home)
        await eventually(lambda: gateway.brake.replica.error)

        held = await halt(gateway, "support/two")

        assert not held.confirmed
        assert [moto.denies(role, session_name(f"support/{each}")) for each in ("one", "two")] == [True, True]
        await gateway.control.reset(OPERATOR)
        await eventually(lambda: not moto.denies(role, session_name("support/one")))
        assert moto.denies(role, session_name("support/two"))


async def test_a_policy_is_mended_and_another_wakes_is_left_alone(tmp_path, moto, role, monkeypatch):
    monkeypatch.setattr(roles, "DENIED_CHECK_SECONDS", 0.2)
    configs = [configure(tmp_path / name, agents(support=[role])) for name in ("one", "other")]
    async with Gateway(configs[0]) as one, Gateway(configs[1]) as other:
        await halt(one, "support")
        [name] = moto.policies(role).keys() - {"work"}
        moto.iam.delete_role_policy(RoleName=role.rpartition("/")[2], PolicyName=name)
        await eventually(lambda: moto.denies(role))

        lifted = await lift(other, await halt(other, "support"))

        assert (lifted.roles[0].other_policies, list(moto.policies(role))) == ((name,), ["work", name])


async def test_replicas_agree_on_the_policy_and_none_undoes_anothers(tmp_path, moto, role, postgres):
    url, added = postgres.database(), moto.role()
    config = configure(tmp_path, agents(support=[role], billing=[added]), url, lease="5s")
    async with Gateway(config) as one, Gateway(config, create=False) as other:
        halted = await halt(one, "support")
        for halting, lifting in ((one, other), (other, one)):
            _, halted = await asyncio.gather(lift(lifting, halted), halt(halting, "support"))
            assert (denied(halted), moto.denies(role)) == ({role: "all"}, True)

        edited = configure(tmp_path, agents(support=[role, added]), url, lease="5s")
        one.brake.reload(edited)
        await eventually(lambda: moto.denies(added))
        await eventually(lambda: len(policy_digests(other)) > 1)
        behind = await lift(other, await halt(other, "billing"))
        assert (behind.confirmed, moto.denies(added)) == (False, True)
        assert "another replica has other settings" in behind.unconfirmed[0]

        other.brake.reload(edited)
        await lift(other, halted)
        await eventually(lambda: not (moto.denies(role) or moto.denies(added)))


def policy_digests(gateway):
    replica = gateway.brake.replica
    return {each.policy for each in replica.store.leases(replica.state.epoch).values()}


def test_the_command_halts_a_session_reports_failures_and_mends_after_a_crash(tmp_path, moto, role):
    toml = re.sub(r"arn:[^\"]*", role, re.search(r"(?s)```toml\n(.*?)```", PAGE)[1])
    session = moto.session(role)
    with Stack(tmp_path, toml, env=moto.env) as stack:
        with moto.evaluating():
            assert works(session)
            said = stack.wake("halt", "support", "--wait", "60s").stdout
            assert (f"AWS role {role}: every session denied" in said, works(session)) == (True, False)
            assert f"{role}: every session denied" in stack.wake("status").stdout
            stack.wake("lift", re.search(r"halt-\w+", said)[0], status=None)
            wait_for(lambda: works(session), "the lift")

        # Without its permissions, and then with them again.
        held = moto.iam.get_user_policy(UserName="wake", PolicyName="own")["PolicyDocument"]
        moto.iam.delete_user_policy(UserName="wake", PolicyName="own")
        with moto.evaluating():
            refused = stack.wake("halt", "support", "--wait", "60s", status=1)
            assert re.search(f"{role}: NOT known to have every session denied.*AccessDenied", refused.stderr)
            assert "AccessDenied" in stack.wake("status", status=1).stdout
            assert works(session)
        moto.iam.put_user_policy(UserName="wake", PolicyName="own", PolicyDocument=json.dumps(held))
        wait_for(lambda: not stack.control("status")["problems"], "another try")
        assert moto.denies(role)

        # A lift that never reached IAM, since nothing listens at its address.
        stack.kill_gateway()
        stack.env |= environment(f"http://127.0.0.1:{free_port()}")
        stack.start_gateway()
        lifted = stack.wake("lift", re.search(r"halt-\w+", refused.stdout)[0], status=1)
        assert ("NOT known to have no session denied" in lifted.stderr, moto.denies(role)) == (True, True)
        stack.kill_gateway()
        stack.env |= moto.env
        stack.start_gateway()

        wait_for(lambda: list(moto.policies(role)) == ["work"], "the policy's removal")
        stack.events("brake", where=lambda each: each["wake.brake.action"] == "aws-policy")
        stack.wake("log", "verify")
