"""Follows the halts and wake.toml, and keeps each role's sessions denied as they call for."""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from wake_gateway.brake.aws.denials import NONE, DeniedSessions, RoleOwners, hides_siblings
from wake_gateway.brake.aws.iam import Iam
from wake_gateway.brake.aws.role import Role, RoleContext
from wake_gateway.brake.control.confirmation import pauses
from wake_gateway.brake.control.results import ChangeResult, RoleReport
from wake_gateway.brake.policy.directives import Halt
from wake_gateway.brake.state.replica import Replica
from wake_gateway.brake.state.runtime import Namespace
from wake_gateway.config.file import Config

OPERATOR = "wake"
STAGGER_SECONDS = 0.5
"""Between the first checks of roles that nothing denies, since IAM takes only a few requests a second."""
RELOAD_SECONDS = 5
REREAD_SECONDS = 1


class AwsSessions:
    """The roles in `aws_roles`, and any others that may still hold Wake's policy. Nothing here delays a halt."""

    def __init__(self, replica: Replica, config: Config, record: Callable[[str, str, Mapping[str, Any]], None]) -> None:
        self._replica, self._record = replica, record
        self._context = RoleContext(replica, Iam(None), partial(record, "aws-policy", OPERATOR))
        self._roles: dict[str, Role] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._planned: object = None
        self.configure(config)

    def configure(self, config: Config) -> None:
        """It takes effect with the replica's next snapshot."""
        self._owners, self._context.iam = RoleOwners(config.agents), Iam(config.gateway.outbound_proxy)

    def start(self) -> None:
        self._tasks.add(asyncio.create_task(self._follow()))

    async def stop(self) -> None:
        """What is denied stays denied."""
        for task in (tasks := list(self._tasks)):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._context.threads.shutdown(wait=False, cancel_futures=True)

    def status(self) -> list[RoleReport]:
        """Leaves out a role that nothing denies, until it has been checked."""
        return [role.report() for _, role in sorted(self._roles.items()) if role.wanted or role.tried is not None]

    def problems(self) -> list[str]:
        return [each.sentence for each in self.status() if not each.confirmed]

    async def confirm(self, halt: Halt, since: float, wait: float, outcome: ChangeResult) -> None:
        """Reports on the roles of a halt that was made or lifted at `since`, within `wait` of that monotonic time."""
        if not self._owners.agents_of:
            return
        self._plan()
        owners = self._owners
        asked = owners.denied_by([halt])
        outcome.roles = await self._reports([self._roles[arn] for arn in sorted(asked)], since, since + wait)
        if unconfirmed := [each for each in outcome.roles if not each.confirmed]:
            outcome.confirmed = False
            outcome.unconfirmed += [each.sentence for each in unconfirmed]
            self._record("aws-unconfirmed", OPERATOR, {"halt": halt.id, "roles": unconfirmed})
        if halt.id in self._replica.snapshot.directives:
            for each in outcome.roles:
                outcome.notes += _wider_than_asked(
                    each, asked[each.role], [] if halt.fleet else owners.agents_of[each.role]
                )

    def unreached(self, halt: Halt, is_agent: Callable[[str], bool]) -> list[str]:
        """Says so if a halt names what no session belongs to."""
        if self._owners.agents_of and (halt.tokens or not all(map(is_agent, halt.agents))):
            return ["No AWS session belongs to a token or a user. To deny an agent's sessions, halt the agent."]
        return []

    async def after_reload(self) -> list[str]:
        """A sentence for each role whose denial the reload changed. Call it at once."""
        before = {arn: role.tried or NONE for arn, role in self._roles.items()}
        self._plan()
        roles = [role for arn, role in sorted(self._roles.items()) if role.wanted != before.get(arn, NONE)]
        now = time.monotonic()
        return [each.sentence for each in await self._reports(roles, now, now + RELOAD_SECONDS)]

    async def _reports(self, roles: list[Role], since: float, until: float) -> list[RoleReport]:
        for role in roles:
            # Even a role that was denied already is read again.
            if role.began_at < since:
                role.is_due.set()
        for pause in pauses(until - time.monotonic()):
            await asyncio.sleep(pause)
            if all(role.is_tried(since) for role in roles):
                break
        return [role.report(since) for role in roles]

    async def _follow(self) -> None:
        replica, read_epoch = self._replica, ""
        while True:
            changed = replica.rules_changed
            self._plan()
            if (epoch := replica.state.epoch) != read_epoch:
                stored = await self._context.in_store(replica.store.runtime.get, Namespace.AWS_ROLES)
                for arn in {value.decode() for value, _ in stored or ()} | (
                    self._roles.keys() if read_epoch else set()
                ):
                    self._role(arn).is_due.set()
                read_epoch = read_epoch if stored is None else epoch
            with suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), None if epoch == read_epoch else REREAD_SECONDS)

    def _plan(self) -> None:
        snapshot, owners = self._replica.snapshot, self._owners
        if not (owners.agents_of or self._roles) or self._planned == (snapshot, owners):
            return
        denied = owners.denied_by(snapshot.halts)
        for arn in dict.fromkeys((*owners.agents_of, *self._roles)):
            role, wanted, is_listed = self._role(arn), denied.get(arn, NONE), arn in owners.agents_of
            if wanted != role.wanted or (role.is_listed and not is_listed):
                role.is_due.set()
            role.wanted, role.is_listed = wanted, is_listed
        self._planned = (snapshot, owners)

    def _role(self, arn: str) -> Role:
        if (role := self._roles.get(arn)) is None:
            role = self._roles[arn] = Role(arn, self._context, self._plan)
            self._tasks.add(task := asyncio.create_task(self._keep(role, (len(self._roles) - 1) * STAGGER_SECONDS)))
            task.add_done_callback(self._tasks.discard)
        return role

    async def _keep(self, role: Role, pause: float) -> None:
        await role.keep(pause)
        del self._roles[role.arn]


def _wider_than_asked(report: RoleReport, asked: DeniedSessions, agents: list[str]) -> Iterable[str]:
    """Says whose sessions are denied, though this halt doesn't name them."""
    if asked.is_all and len(agents) > 1:
        yield f"{report.role} is shared by {', '.join(agents)}. The sessions of all of them are denied."
    if report.denied == "named":
        for name in filter(hides_siblings, sorted(asked.sub_agents)):
            yield f"{name} is too long for a session's name, so sessions whose names begin alike are denied too."
