"""Brings Wake's policy on one role into line with the halts."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from typing import Any

from wake_gateway.brake.aws.denials import ALL, NONE, DeniedSessions, statements_for
from wake_gateway.brake.aws.iam import CONNECTIONS, Iam, IamError
from wake_gateway.brake.control.confirmation import standings
from wake_gateway.brake.control.results import RoleReport
from wake_gateway.brake.state.database import StateError
from wake_gateway.brake.state.replica import Replica
from wake_gateway.brake.state.runtime import ExpiringRow, Namespace

POLICY_PREFIX = "wake-halt-"
FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS = 0.25, 5
DENIED_CHECK_SECONDS, IDLE_CHECK_SECONDS = 30, 600
TURN_SECONDS = 20
"""How long other replicas leave a role to the one that is working on it, which may have died."""
TURN_POLL_SECONDS = 0.05
STORE_SECONDS = 1
"""A store that is slower must not keep a halt from reaching IAM."""
REMEMBERED_SECONDS = 10 * 365 * 86400

logger = logging.getLogger(__name__)


class RoleContext:
    """What all roles share: the replica, IAM and its threads, and the names that Wake's policy has had."""

    def __init__(self, replica: Replica, iam: Iam, record: Callable[[Mapping[str, Any]], None]) -> None:
        self.replica, self.iam, self.record = replica, iam, record
        self.threads = ThreadPoolExecutor(CONNECTIONS, "wake-aws")
        self.own_policies: set[str] = set()

    def policy_name(self) -> str:
        """It names the state, so that a Wake with other halts never lifts these."""
        self.own_policies.add(name := POLICY_PREFIX + (self.replica.state.epoch or "unstored"))
        return name

    def run[*A, T](self, work: Callable[[*A], T], *arguments: *A) -> "asyncio.Future[T]":
        return asyncio.wrap_future(self.threads.submit(work, *arguments))

    async def in_store[*A, T](self, work: Callable[[*A], T], *arguments: *A) -> T | None:
        """None if the store fails or is slow."""
        with suppress(StateError, TimeoutError):
            return await asyncio.wait_for(self.replica.store.run_priority(work, *arguments), STORE_SECONDS)
        return None


class Role:
    """One role: the sessions that the halts call for denying, and what came of the last attempt."""

    def __init__(self, arn: str, context: RoleContext, replan: Callable[[], None]) -> None:
        """`replan` brings `wanted` and `is_listed` up to date."""
        self.arn = arn
        self.wanted, self.is_listed = NONE, False
        self.tried: DeniedSessions | None = None
        self.began_at = self._tried_at = -math.inf
        """When the latest attempt began, and the last one that has ended, on the monotonic clock."""
        self.is_due = asyncio.Event()
        self._context, self._replan = context, replan
        self._problem: str | None = None
        self._is_widened = self._has_written = False
        self._others: tuple[str, ...] = ()

    def report(self, since: float = -math.inf) -> RoleReport:
        """It is confirmed only by an attempt that began after `since`."""
        denied = ALL if self._is_widened and self.tried == self.wanted else self.wanted
        problem = self._problem or (None if self.is_tried(since) else "IAM has not answered yet")
        kind = "all" if denied.is_all else "named" if denied else "none"
        return RoleReport(self.arn, kind, tuple(sorted(self.wanted.sub_agents)), not problem, problem, self._others)

    def is_tried(self, since: float) -> bool:
        return self.tried == self.wanted and self._tried_at >= since

    async def keep(self, pause: float) -> None:
        """Runs until the role is no longer listed, and holds nothing of Wake's. It first waits `pause`, unless due."""
        retry = FIRST_RETRY_SECONDS
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.is_due.wait(), pause)
            self.is_due.clear()
            self.began_at, wanted, before = time.monotonic(), self.wanted, self._problem
            try:
                wanted, self._problem = await self._attempt(), None
            except Exception as error:
                self._problem = str(error) if isinstance(error, IamError) else repr(error)
                if before is None:
                    logger.warning("Wake can't check or change the AWS role %s, and keeps trying: %s", self.arn, error)
            self.tried, self._tried_at = wanted, self.began_at
            if self._problem:
                pause, retry = retry, min(2 * retry, LAST_RETRY_SECONDS)
            elif self.is_listed or self.is_due.is_set():
                pause, retry = DENIED_CHECK_SECONDS if wanted else IDLE_CHECK_SECONDS, FIRST_RETRY_SECONDS
            else:
                return

    async def _attempt(self) -> DeniedSessions:
        context, runtime = self._context, self._context.replica.store.runtime
        if not self.is_listed:
            stored = await context.in_store(runtime.get, Namespace.AWS_ROLES, [self.arn])
            if stored == [] and not self._has_written:
                return NONE
        async with self._turn() as has_turn:
            policy = context.policy_name()
            held = await self._read(policy)
            # The halts are read after the policy, so they include each one that another replica has put in it.
            doubt = await self._doubt(has_turn)
            self._replan()
            if (wanted := self.wanted) != NONE or held:
                await self._change(policy, held, wanted, doubt)
            if policy != context.policy_name():
                self.is_due.set()
            elif doubt is None:
                await self._tidy(policy, wanted)
        return wanted

    async def _read(self, policy: str) -> list[Any]:
        try:
            return await self._context.run(self._context.iam.read, self.arn, policy)
        except IamError as error:
            if error.is_missing and not self.is_listed:
                return []
            raise

    async def _change(self, policy: str, held: list[Any], wanted: DeniedSessions, doubt: str | None) -> None:
        """A gateway that is in `doubt` only adds to what is denied."""
        context, statements = self._context, statements_for(wanted)
        kept = [each for each in held if each not in statements] if doubt and not wanted.is_all else []
        is_widened = False
        if wanted:
            # Stored first, so that the policy is found after a crash, even if the role has left wake.toml.
            row = ExpiringRow(Namespace.AWS_ROLES, self.arn, self.arn.encode(), time.time() + REMEMBERED_SECONDS)
            self._has_written = True
            await context.in_store(context.replica.store.runtime.put, [row])
        if any(each not in held for each in statements) or len(held) != len(kept + statements):
            try:
                await context.run(context.iam.write, self.arn, policy, statements := kept + statements)
            except IamError as error:
                if not error.is_too_large:
                    raise
                is_widened, statements = True, statements_for(ALL)
                if held != statements:
                    await context.run(context.iam.write, self.arn, policy, statements)
            if held != statements:
                context.record({"role": self.arn, "policy": policy, "statements": statements})
        self._is_widened = is_widened
        if kept:
            raise IamError(f"{doubt}, so this gateway lets no session back in")

    async def _tidy(self, policy: str, wanted: DeniedSessions) -> None:
        """Deletes the policies that this gateway wrote before a reset of the state, and notes those of other Wakes."""
        context = self._context
        for earlier in context.own_policies - {policy}:
            await context.run(context.iam.write, self.arn, earlier, [])
        self._others = ()
        if not wanted:
            self._is_widened = self._has_written = False
            await context.in_store(context.replica.store.runtime.delete, Namespace.AWS_ROLES, self.arn)
            with suppress(IamError):
                names = await context.run(context.iam.policies, self.arn)
                self._others = tuple(
                    it for it in names if it.startswith(POLICY_PREFIX) and it not in context.own_policies
                )

    async def _doubt(self, has_turn: bool) -> str | None:
        """Catches up with the store, and says why this gateway may still not know all that must be denied."""
        replica = self._context.replica
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.shield(replica.catch_up()), STORE_SECONDS)
            if has_turn and replica.is_trusted():
                agree = all(each.agrees for each in await standings(replica) if each.has_lease)
                return None if agree else "another replica has other settings"
        return "the brake's state can't be read"

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[bool]:
        """Replicas take turns, or one's late delete could undo a halt that another had just confirmed."""
        context, store, name = self._context, self._context.replica.store, f"aws {self.arn}"
        if store.is_exclusive:
            yield True
            return
        while (is_taken := await context.in_store(store.runtime.claim, name, time.time() + TURN_SECONDS)) is False:
            await asyncio.sleep(TURN_POLL_SECONDS)
        ends = time.monotonic() + TURN_SECONDS
        try:
            yield bool(is_taken)
        finally:
            if is_taken and time.monotonic() < ends:
                await context.in_store(store.runtime.delete, Namespace.PROOFS, name)
