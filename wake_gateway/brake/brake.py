"""The brake, as the gateway's exchanges use it."""

import json
import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from time import monotonic, time
from typing import Any

import msgspec

from wake.schema.events import Event
from wake.schema.names import outermost
from wake_gateway.brake import metrics
from wake_gateway.brake.approvals.request import ApprovalRequest
from wake_gateway.brake.approvals.service import Approvals
from wake_gateway.brake.aws.sessions import AwsSessions
from wake_gateway.brake.inflight import Cuttable, StopCheck
from wake_gateway.brake.notices.notifier import Notifier
from wake_gateway.brake.policy.evaluate import evaluate
from wake_gateway.brake.policy.flow import TRUNCATED_CHAIN
from wake_gateway.brake.policy.rules import RuleSet
from wake_gateway.brake.policy.verdict import ALLOWED, Call, Denial, Verdict
from wake_gateway.brake.spend.meter import Meter, ReadDemand
from wake_gateway.brake.state.background import BackgroundWork
from wake_gateway.brake.state.database import StateError, StateUnavailable
from wake_gateway.brake.state.events import brake_event
from wake_gateway.brake.state.journal import Journal
from wake_gateway.brake.state.key import load_key
from wake_gateway.brake.state.key_claim import WRONG_KEY
from wake_gateway.brake.state.replica import Replica, refusal
from wake_gateway.brake.state.runtime import ExpiringRow, Namespace
from wake_gateway.brake.state.setup import advice_on, open_store
from wake_gateway.brake.state.store import StateVersion, Topic
from wake_gateway.brake.state.write_behind import WriteBehind
from wake_gateway.brake.tools.access import ToolAccess
from wake_gateway.brake.tools.pinning import Pinning
from wake_gateway.brake.tracking.agents import AgentRegistry
from wake_gateway.brake.tracking.budgets import Budgets
from wake_gateway.brake.tracking.misrouted import MisroutedPosts
from wake_gateway.brake.tracking.open_calls import SHARE_SECONDS, OpenCalls
from wake_gateway.brake.tracking.origins import LocalOrigins, SharedOrigins
from wake_gateway.brake.tracking.owners import Owners
from wake_gateway.brake.tracking.sdk_processes import SdkProcesses
from wake_gateway.brake.tracking.tools import ListedTools
from wake_gateway.brake.values.facts import FactFinder
from wake_gateway.brake.values.service import ContentTracking
from wake_gateway.brake.values.tracker import note_asked
from wake_gateway.config.changes import policy_of
from wake_gateway.config.file import Config
from wake_gateway.config.patterns import MAX_NAME_LENGTH
from wake_gateway.identity.caller import Caller

MAX_ORIGIN_LENGTH = MAX_NAME_LENGTH + 1
"""Longer than any pattern, so truncating an origin to this length changes no match."""
CONTINUATION_SECONDS = 7 * 86400
URGENT_SECONDS, SAVE_SECONDS, CALLERS_SECONDS, SWEEP_SECONDS = 0.02, 1, 10, 300

logger = logging.getLogger(__name__)


class Brake:
    """Admits or refuses calls, tracks their origins and budgets, and cuts those in progress when a halt comes."""

    def __init__(self, config: Config, record: Callable[[Event], None]) -> None:
        config.flow.check_routes(config.routes)
        self.config = config
        key = load_key(config.home)
        self.store = store = open_store(config)
        rules = RuleSet.of(config)
        self.replica = Replica(store, config, rules, self._refresh_caches)
        self.notices = Notifier(store, self.replica.name)
        self.journal = Journal(self.replica, self.notices.telling_of_halts(record))
        self.approvals = Approvals(store, key, self.journal, config.approvals, self._tell_of_request)
        self._background = BackgroundWork(self.replica)
        self._rows = WriteBehind(store)
        origins_class = LocalOrigins if store.is_exclusive else SharedOrigins
        self.origins: LocalOrigins | SharedOrigins = origins_class(store, rules.flow, config.flow.window.seconds)
        self.agents = AgentRegistry(store, config, self._background.save_soon.set)
        self.content = ContentTracking(store, key, self.origins, self.agents, rules.flow, config.flow.window.seconds)
        self._facts = FactFinder(self.content, self.origins, self.agents)
        self.processes = SdkProcesses(store, self._background.save_soon.set)
        self.tools = ListedTools(store, config)
        self.tool_access = ToolAccess(config)
        self.pinning = Pinning(self.tool_access, self.replica, self.journal, self.notices)
        self.misrouted = MisroutedPosts(store)
        self.open_calls = OpenCalls(self.replica)
        self._owners = Owners(store, self._rows)
        self.budgets = Budgets(store)
        self.meter = Meter(store, config, self.notices, self._background.warn)
        self.aws = AwsSessions(self.replica, config, self.record_change)
        self._record = record
        self._open = self.replica.exchanges.open

    async def start(self) -> None:
        """On return, all that is stored is in force. If the state can't be read, the brake starts and refuses calls."""
        store, replica, agents, work = self.store, self.replica, self.agents, self._background
        store.lock()
        self.notices.configure(self.config)
        metrics.IN_FLIGHT.set_function(self._open.__len__)
        await replica.catch_up()
        with suppress(StateError):
            await self.journal.recover()
            if replica.error is None:
                await replica.maintain_store()
        work.start(self._on_announcement)
        self.aws.start()
        work.repeat(URGENT_SECONDS, agents.save_new, self.processes.save, after=work.save_soon)
        work.repeat(SAVE_SECONDS, self.journal.save_halts)
        work.repeat(SAVE_SECONDS, *self._saves(), replica.maintain_store)
        work.repeat(CALLERS_SECONDS, agents.save, self.journal.recover)
        work.repeat(CALLERS_SECONDS, self._drop_expired_requests, self.content.renew_key)
        work.repeat(SWEEP_SECONDS, replica.sweep_store, self.meter.sweep, self.content.sweep)
        work.repeat(SAVE_SECONDS, self.content.shrink)
        if not store.is_exclusive:
            work.repeat(URGENT_SECONDS, agents.sync, after=agents.sync_soon)
            work.repeat(replica.poll_seconds, agents.sync)
            work.repeat(SHARE_SECONDS, self.open_calls.share)

    async def stop(self) -> None:
        """Cuts whatever is still in progress, since no halt could reach it afterwards."""
        await self._background.stop(
            self.journal.save_halts,
            self.journal.settle,
            *self._saves(),
            self.agents.save,
            self.meter.accounts.give_back,
        )
        for halt in self.replica.unsaved.values():
            logger.warning("The halt %s on %s was never stored, so it ends here. Halt again.", halt.id, halt.scope)
        await self.aws.stop()
        await self.replica.resign()
        await self.notices.stop()
        self.store.close()

    def reload(self, config: Config) -> None:
        """Raises ValueError, with nothing changed, for a rule that names no route. [state] needs a restart."""
        config.flow.check_routes(config.routes)
        rules = RuleSet.of(config)
        self.origins.configure(rules.flow, config.flow.window.seconds)
        self.content.configure(rules.flow, config.flow.window.seconds)
        self.agents.configure(config)
        self.meter.configure(config)
        self.approvals.settings = config.approvals
        self.tools.routes = config.routes
        self.notices.configure(config)
        self.tool_access.configure(config)
        self.aws.configure(config)
        self.config, self.replica.policy = config, policy_of(config)
        self.replica.rebuild(rules)

    def problems(self) -> list[str]:
        found = [f"the halt {name} is not stored, so it holds on this gateway alone" for name in self.replica.unsaved]
        if self.content.storage.has_wrong_key and (self.content.is_on or self._may_ask()):
            found.append(WRONG_KEY)
        if error := self.replica.error:
            advice = "" if isinstance(error, StateUnavailable) else f". {advice_on(error, self.config)}"
            found.insert(0, f"every call is refused as {error.cause}: {error}{advice}")
        return found

    def require_state(self) -> None:
        if self.replica.error:
            raise StateError(self.problems()[0])

    def record_change(self, action: str, operator: str, details: Mapping[str, Any]) -> None:
        metrics.CHANGES.labels(action).inc()
        self._record(brake_event(action, operator, details))

    def track(self, exchange: Cuttable) -> None:
        self._open[id(exchange)] = exchange

    def untrack(self, exchange: Cuttable) -> None:
        self._open.pop(id(exchange), None)

    def on_stop(self, listener: Callable[[StopCheck], None]) -> None:
        """Has `listener` called after each halt and each charter's expiry, with a check for whom they stop."""
        self.replica.exchanges.after_stop.append(listener)

    def epoch(self) -> str:
        """The id of the state whose halts this gateway enforces. Empty until it has read one."""
        return self.replica.state.epoch

    def halted(self, caller: Caller, receiver: str | None) -> Denial | None:
        return self.replica.snapshot.halted(caller, receiver)

    def stopped(self, caller: Caller, receiver: str | None) -> Denial | None:
        """As `halted`, but it also refuses while this gateway can't be sure of what is in force."""
        if monotonic() >= self.replica.trusted_until:
            return self.replica.untrusted_denial()
        return self.replica.snapshot.halted(caller, receiver)

    def screen(self, caller: Caller, receiver: str | None) -> Denial | None:
        """The cheap check, for a request's head: whether all its calls would be refused."""
        self.agents.saw(caller, time())
        return self.stopped(caller, receiver)

    def check_lease(self) -> None:
        """Call before forwarding bytes: a process that was frozen gets them before its lease's timer fires."""
        if monotonic() >= self.replica.trusted_until:
            self.replica.untrusted_denial()

    async def evaluate(self, calls: Sequence[Call], *, is_repeat: bool = False) -> Verdict:
        """The first step of admission, which spends nothing."""
        if monotonic() >= self.replica.trusted_until:
            return Verdict(self.replica.untrusted_denial())
        snapshot = self.replica.snapshot
        try:
            origins, judgements = await self._facts.gather(calls, snapshot) if self.content.is_on else ({}, {})
        except StateError as error:
            return self.refusal_for(error)
        verdict = evaluate(calls, snapshot, origins, time(), judgements)
        if verdict.asked:
            note_asked(calls, verdict, judgements)
        for rule in () if is_repeat else verdict.reported:
            metrics.WOULD_DENY.labels(rule).inc()
        return verdict

    async def commit(self, calls: Sequence[Call], demand: ReadDemand | None = None) -> Verdict:
        """The second step: takes tickets, limits and budgets, all or none, and checks again for a halt."""
        taken: list[str] = []
        spent: list[str] = []
        try:
            if self.content.is_on:
                await self._facts.note_sent(calls)
            for call in calls:
                if call.ticket:
                    calls = [await self._take_ticket(each, taken, spent) for each in calls]
                    break
            is_metered = self.meter.written or self.replica.snapshot.has_model_budgets
            verdict = await (self._reserve_and_spend(calls, demand) if is_metered else self._spend(calls))
            for ticket in taken if verdict.denial else ():
                await self.store.query(self.store.runtime.delete, Namespace.PROOFS, ticket)
        except StateError as error:
            return self.refusal_for(error)
        return msgspec.structs.replace(verdict, spent_tickets=tuple(spent)) if spent and not verdict.denial else verdict

    async def _take_ticket(self, call: Call, taken: list[str], spent: list[str]) -> Call:
        if call.ticket is None:
            return call
        is_fresh = await self.store.query(self.store.runtime.claim, call.ticket, time() + CONTINUATION_SECONDS)
        (taken if is_fresh else spent).append(call.ticket)
        return call if is_fresh else msgspec.structs.replace(call, continues=False)

    async def _reserve_and_spend(self, calls: Sequence[Call], demand: ReadDemand | None) -> Verdict:
        reserved = await self.meter.reserve(calls, self.replica.snapshot.match(calls[0]).charters, demand)
        if isinstance(reserved, Denial):
            return Verdict(reserved)
        verdict = None
        try:
            verdict = await self._spend(calls)
        finally:
            if reserved and (verdict is None or verdict.denial):
                reserved.release()
        return verdict if verdict.denial else Verdict(reserved=reserved)

    async def _spend(self, calls: Sequence[Call]) -> Verdict:
        matches = [self.replica.snapshot.match(call) for call in calls]
        budgets = []
        for position, match in enumerate(matches):
            if match.with_goals and (denial := await self.budgets.done_denial(match.with_goals)):
                return Verdict(denial, position)
            budgets += match.budgets
        if budgets and (spent := await self.budgets.spend(budgets)):
            return Verdict(spent.denial, [spent in match.budgets for match in matches].index(True))
        # A halt may have landed, or a charter expired, while the call or the store was waited for.
        for position, call in enumerate(calls):
            if denial := self.stopped(call.caller, call.receiver) or matches[position].charter_denial(time()):
                if budgets:
                    await self.budgets.spend(budgets, -1)
                return Verdict(denial, position)
        return ALLOWED

    def add_origin(self, caller: Caller, route: str, origin: str, sender: str | None = None) -> Future[None] | None:
        """Records that content entered the caller. If an agent sent it, that agent's origins enter too."""
        self._require_trust()
        try:
            if sender is None:
                return self.origins.add(self.agents.sharing_with(caller), ((route, origin[:MAX_ORIGIN_LENGTH]),))
            return self.origins.pass_on((outermost(sender),), self.agents.sharing_with(caller), (route, origin))
        except StateError as error:
            raise self._for_agents(error) from None

    def propagate_origins(self, caller: Caller, route: str, receiver: str) -> Future[None] | None:
        """Gives the receiver of a message the caller's origins, and the caller itself as one more."""
        self._require_trust()
        holders = self.agents.holders(caller)
        added = ((route, holders.origin), TRUNCATED_CHAIN) if caller.chain_truncated else ((route, holders.origin),)
        try:
            return self.origins.pass_on(holders.read_from, (outermost(receiver),), *added)
        except StateError as error:
            raise self._for_agents(error) from None

    async def clear_origins(self, holder: str) -> None:
        """Also the entries that it has had, and the marks on whole routes that it left for lack of room."""
        for namespace in (Namespace.ENTRIES, Namespace.ORIGINS):
            await self.store.query(self.store.runtime.delete, namespace, holder)
        await self.store.query(self.content.storage.drop_route_marks, holder, self.config.routes)
        self.origins.forget(holder)

    def follow(self, work: Coroutine[Any, Any, None]) -> Future[None] | None:
        """Starts one of `content`'s steps. The content may pass on return, or else when the future is done."""
        try:
            return self.content.start(work)
        except StateError as error:
            raise self._for_agents(error) from None

    def record_success(self, call: Call, *, completed_task: str | None = None) -> Future[None] | None:
        goals = self.replica.snapshot.has_goals and self.replica.snapshot.match(call).goals
        try:
            return self.budgets.record_success(call, goals, completed_task) if goals else None
        except StateError as error:
            raise self._for_agents(error) from None

    async def claim_proof(self, key: str, until: float) -> bool:
        """Whether this is the first use of a proof. Raises StateError when it can't tell."""
        self._require_trust()
        return await self._hiding_errors(self.store.query(self.store.runtime.claim, key, until))

    def remember(
        self, caller: Caller, owned_ids: Iterable[str], continuations: Iterable[tuple[str, bytes]] = ()
    ) -> Future[None] | None:
        """Stores that an upstream gave these ids to the caller, and what ties its later requests to this one."""
        rows, until = self._owners.rows_giving(caller, owned_ids), time() + CONTINUATION_SECONDS
        for key, value in continuations:
            rows.append(ExpiringRow(Namespace.CONTINUATIONS, key, value, until, outermost(caller.name)))
        try:
            return self._rows.write_with_timeout(rows) if rows else None
        except StateError as error:
            raise self._for_agents(error) from None

    async def recall(self, keys: Sequence[str]) -> dict[str, bytes]:
        """The latest continuation under each key. None is worth failing a call for, so a store error gives none."""
        with suppress(StateError):
            found = {key: await self._rows.read(Namespace.CONTINUATIONS, [key]) for key in keys}
            return {key: max(rows, key=lambda row: row[1])[0] for key, rows in found.items() if rows}
        return {}

    async def first_foreign(self, caller: Caller, ids: Iterable[str]) -> str | None:
        """The first of these sessions, tasks and contexts that is another agent's."""
        return await self._hiding_errors(self._owners.first_foreign(caller, ids))

    async def not_foreign(self, caller: Caller, ids: Sequence[str]) -> set[str]:
        return await self._hiding_errors(self._owners.not_foreign(caller, ids))

    def _tell_of_request(self, request: ApprovalRequest) -> None:
        text = f"A call by {request.caller} on {request.route} waits for approval under the rule {request.rules[0]}."
        self.notices.send("approval", request.id, f"{text} See request {request.id} in `wake approvals`.")

    async def _drop_expired_requests(self) -> None:
        """Sooner than the sweep would, since they hold arguments."""
        if self._may_ask():
            await self.approvals.drop_expired()

    def _may_ask(self) -> bool:
        return any(rule.action == "ask" for rule in self.replica.snapshot.rules.written)

    def _require_trust(self) -> None:
        if monotonic() >= self.replica.trusted_until:
            raise StateUnavailable(f"it can't check its brake ({self.replica.untrusted_denial().causes[0]})")

    def _saves(self) -> list[Callable[[], Awaitable[None]]]:
        return [self.origins.flush, self.processes.save, self._rows.save, self.tools.save, self.budgets.give_back]

    def _on_announcement(self, announcement: list[str]) -> None:
        # Fleets in other schemas of the database use the same channel, so the epoch must match.
        match announcement:
            case [Topic.DIRECTIVES, *_]:
                self.replica.poll_soon.set()
            case [Topic.NEW_AGENTS, self.replica.state.epoch, ""]:
                self.agents.sync_soon.set()
            case [Topic.NEW_AGENTS, self.replica.state.epoch, names]:
                self.agents.learn(json.loads(names))
            case [Topic.MISROUTED, self.replica.state.epoch, report]:
                self.misrouted.heard(report)

    async def _refresh_caches(self, state: StateVersion, is_full_reload: bool) -> None:
        """Drops what is cached of the store, where `state` outdates it."""
        await self.pinning.refresh(is_full_reload)
        if is_full_reload:
            self.agents.learn(await self.store.run_priority(self.agents.stored, Namespace.AGENTS))
            self.agents.holders.cache_clear()
            self.budgets.forfeit_blocks()
            for cache in (self.origins, self.content, self.processes, self.tools, self._owners, self.meter.accounts):
                cache.forget()
            await self.content.check_key()
        if state.clearings != self.replica.state.clearings and not self.store.is_exclusive:
            # Another replica may have deleted origins that the cache takes for stored.
            self.origins.forget()
        if is_full_reload or state.version != self.replica.state.version:
            self.budgets.forget()

    def refusal_for(self, error: StateError) -> Verdict:
        self._background.warn("Wake refused a call", error)
        return Verdict(refusal(error))

    def _for_agents(self, error: StateError) -> StateError:
        """Logs `error` and gives one that the caller may read, which doesn't say where the state is kept."""
        self._background.warn("Wake stopped a call", error)
        return StateUnavailable("the brake's state can't be written")

    async def _hiding_errors[T](self, work: Awaitable[T]) -> T:
        try:
            return await work
        except StateError as error:
            raise self._for_agents(error) from None
