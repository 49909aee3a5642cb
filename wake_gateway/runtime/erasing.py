"""Carries out `wake erase`: empties the spool, surveys the log, asks the collector, and looks for what is left."""

import asyncio
import contextlib
import ssl
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Self

import httpx
import msgspec

from wake.schema import events
from wake.schema.events import Event
from wake_collector.erasure import operator_auth, survey
from wake_collector.erasure.request import ERASE_PATH, EraseAnswer, EraseRequest
from wake_collector.erasure.search import TextSearch
from wake_collector.erasure.selection import Selection
from wake_collector.erasure.survey import Plan, Survey
from wake_collector.errors import WakeError
from wake_collector.log.reader import LogReader
from wake_collector.log.storage import open_storage
from wake_collector.progress import Progress
from wake_collector.provenance.index import Index
from wake_collector.record.parts import references_in
from wake_collector.record.trust import Trust
from wake_collector.verification.checker import load_log_key
from wake_gateway.brake.approvals.request import OpenRequest
from wake_gateway.brake.control.client import Control, GatewayDown
from wake_gateway.capture.spool.draining import Remains, drain, remains_in, shards_in
from wake_gateway.config.file import Config
from wake_gateway.identity.local import ids_of, trust_domain_of
from wake_gateway.identity.operator import operator_pem
from wake_gateway.identity.svids.certificates import chain_pem
from wake_gateway.identity.svids.contexts import by_host_name, read_roots
from wake_gateway.identity.svids.tls import client_context, expect_spiffe_id
from wake_gateway.runtime.health import GatewayHealth, collector_health
from wake_gateway.runtime.supervisor import STOP_SECONDS, ChildProcess

COLLECTOR_SECONDS = 30.0
"""A bucket's lease outlasts a collector that was killed."""
OTHER_GATEWAYS_SECONDS = 5.0
POLL_SECONDS = 0.1

_STORED_ARGUMENTS = b'","arguments":"'
"""How a RequestContent shows in the state's files."""
_AGAIN = "Run this command again"
_UNERASABLE = {
    survey.INLINE: "payloads that stand in their log entries, as 0.1.0 and a bucket without `retain` write them",
    survey.BRAKE: "brake events, whose payloads `wake audit` needs",
    survey.ATTRIBUTES: "events whose signed attributes hold the text",
}


class Left(msgspec.Struct, frozen=True):
    """Something that an erasure leaves, or can't check. `items` are events, files or gateways."""

    kind: str
    what: str
    items: list[str]


class Erasing:
    """One run of `wake erase`. If no collector holds the log, one runs from entry to exit."""

    def __init__(self, config: Config, selection: Selection, progress: Progress) -> None:
        self._config, self._selection, self._progress = config, selection, progress
        self._spool = config.home / "spool"
        self._pem = operator_pem(config)
        storage, key = open_storage(location := config.log.location(config.home)), load_log_key(config.home / "public")
        self._storage, reader = storage, LogReader(storage, key)
        self._origin = reader.checkpoint().origin
        self._survey = Survey(storage, reader, Trust.load(config.home / "public"), selection)
        self._index = Index(config.home, location, progress)
        self._child: ChildProcess | None = None

    def __enter__(self) -> Self:
        try:
            self._url = self._find_collector()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if self._child:
            self._child.stop(STOP_SECONDS)

    def plan(self) -> tuple[Plan, list[Left]]:
        unreached = self._drain()
        plan = self._survey.plan(self._progress)
        for digest in self._spared() & plan.orphans:
            plan.orphans.remove(digest)
            del plan.files[digest]
        return plan, [*_unerasable(plan), *self._elsewhere(plan), *unreached]

    def carry_out(self, plan: Plan, reason: str) -> tuple[EraseAnswer, list[Left]]:
        # Edges that only the text shows must be found while it is there.
        with contextlib.suppress(WakeError):
            self._index.checkpoint()
            self._index.scrub()
        answer = self._ask(EraseRequest({each.index for each in plan.events}, reason, self._spared()))
        theirs = plan.files.keys() - plan.orphans - set(answer.locked)
        needed = sorted(each.digest for each in self._storage.payload_files() if each.digest in theirs)
        left = [*_unerasable(plan), *self._drain(forget=True)]
        if answer.locked:
            left.append(Left("locked", f"files under object lock. {_AGAIN} when it has ended", answer.locked))
        if needed:
            what = "files that calls made meanwhile need too. To remove them, erase those calls once they have ended"
            left.append(Left("needed", what, needed))
        # The spool is read first, so that an event on its way from there to the log shows in one or the other.
        left += self._elsewhere(plan)
        later = self._survey.since(plan.size)
        if newer := sorted({*(each.index for each in later.events), *later.unerasable.get(survey.INLINE, ())}):
            left.append(Left("newer", f"events that were logged meanwhile. {_AGAIN}", [f"@{each}" for each in newer]))
        return answer, left + self.scrub_index()

    def scrub_index(self) -> list[Left]:
        try:
            self._index.scrub()
        except WakeError as error:
            return [Left("index", f"the index, which you may delete: {error}", [str(self._config.home / "index")])]
        return []

    def _find_collector(self) -> str:
        config, deadline = self._config, time.monotonic() + COLLECTOR_SECONDS
        if (health := collector_health(config)).healthy:
            return health.url
        if all(each.startswith("nothing answers") for each in health.problems):
            self._child = ChildProcess("collector", config, lambda _: None)
            self._config = config = _with_own_collector(config)
        while not (health := collector_health(config)).healthy:
            if self._child and self._child.process.poll() is not None:
                self._child.wait_until_ready()
            if time.monotonic() > deadline:
                raise WakeError(f"nothing was erased, as no collector holds the log: {'; '.join(health.problems)}")
            time.sleep(POLL_SECONDS)
        return health.url

    def _drain(self, *, forget: bool = False) -> list[Left]:
        """Has the spool sent to the log. Returns the gateways whose spools are not on this disk."""
        segments, control = list(self._spool.glob("*/*.segment")), Control(self._config)
        try:
            control.call("drain", forget=forget)
            running = [each.name for each in control.ask(GatewayHealth, "status").replicas if each.has_lease]
            unseen = len(running := running or [str(self._config.gateway.control_listen)]) > len(shards_in(self._spool))
        except GatewayDown:
            if shards_in(self._spool):
                # Without a gateway's SVID nothing can be sent, and what stays is listed.
                with contextlib.suppress(WakeError):
                    asyncio.run(_send_dead_shards(self._config))
            running, unseen = ["any that share state.url"], self._config.state.url is not None
        deadline = time.monotonic() + OTHER_GATEWAYS_SECONDS
        while any(each.exists() for each in segments) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        what = "the spools of gateways, some of which are not on this disk and were not checked"
        return [Left("replicas", what, running)] if unseen else []

    def _spared(self) -> set[str]:
        """The files that events in the spool will need. Their gateway may no longer be able to send them again."""
        roots = []
        for remains in remains_in(self._spool):
            lists = [each.payload or b"" for each in (*remains.finished, *remains.under_way) if _is_in_parts(each)]
            lists += [part.data for _, part in remains.parts if part.is_list and part.data]
            roots += [reference for listed in lists for reference in references_in(listed)]
        return self._survey.files_under(roots)

    def _elsewhere(self, plan: Plan) -> Iterator[Left]:
        """What the spool and the brake's state hold of the selection."""
        under_way, unsent, ids = list[str](), list[str](), {each.id for each in plan.events}
        for remains in remains_in(self._spool):
            holds, has_more = self._matchers(remains, ids)
            under_way += [str(each.attributes[events.EVENT_ID]) for each in remains.under_way if holds(each)]
            if has_more or any(map(holds, remains.finished)):
                unsent.append(str(remains.folder))
        if under_way:
            yield Left("under_way", f"calls under way, in the spool. {_AGAIN} when they have ended", under_way)
        if unsent:
            yield Left("spool", f"parts of the spool that are not yet sent and deleted. {_AGAIN}", unsent)
        yield from self._in_state(plan)

    def _in_state(self, plan: Plan) -> Iterator[Left]:
        selection, state = self._selection, self._config.home / "state"
        search = TextSearch(selection.text, self._survey.read) if selection.text else None

        def is_selected(request: OpenRequest) -> bool:
            if search:
                return search.is_in(msgspec.json.encode(msgspec.structs.astuple(request)))
            is_theirs = selection.owns(request.caller) or selection.subject == (request.user or request.caller)
            return is_theirs or request.id in plan.approvals

        try:
            requests = Control(self._config).ask(list[OpenRequest], "approvals")
        except WakeError:
            requests = []
            if not search and (found := files_where(state, lambda content: _STORED_ARGUMENTS in content)):
                yield Left(
                    "state", f"the arguments of calls that asked for approval. {_AGAIN} with a gateway up", found
                )
        if ids := [each.id for each in requests if is_selected(each)]:
            yield Left("approval", f"requests for approval, with their arguments. {_AGAIN} after `wake deny ID`", ids)
        if search and (found := files_where(state, search.is_in)):
            yield Left(
                "state", "the brake's state, which holds names, halts, charters and requests for approval", found
            )

    def _matchers(self, remains: Remains, ids: set[str]) -> tuple[Callable[[Event], bool], bool]:
        """A test for the shard's events, and whether anything else in it is selected."""
        selection = self._selection
        if not selection.text:
            return (
                lambda event: (
                    bool(event.payload)
                    and (event.attributes.get(events.EVENT_ID) in ids or selection.names(event.attributes))
                )
            ), bool(remains.unreadable) or any(selection.owns(owner) for owner, _ in remains.parts)
        parts = {part.digest: part.data or b"" for _, part in remains.parts}
        search = TextSearch(selection.text, lambda digest: parts.get(digest) or self._survey.read(digest))
        return (
            lambda event: (
                search.is_in_values(event.attributes)
                or search.is_in_payload(event.payload or b"", is_list=_is_in_parts(event))
            )
        ), any(map(search.is_in, [*parts.values(), *remains.unreadable]))

    def _ask(self, request: EraseRequest) -> EraseAnswer:
        body = msgspec.json.encode(request)
        headers = {operator_auth.HEADER: operator_auth.make_header(self._pem, self._origin, body, time.time_ns())}
        tls, patience = _trusting_collector(self._config), httpx.Timeout(None, connect=COLLECTOR_SECONDS)
        try:
            reply = httpx.post(
                self._url + ERASE_PATH, content=body, headers=headers, verify=tls, timeout=patience, trust_env=False
            )
            problem = "it is older than this command" if reply.status_code == 404 else reply.text[:600]
        except httpx.HTTPError as error:
            reply, problem = None, str(error)
        if reply is None or reply.status_code != 200:
            raise WakeError(
                f"the collector at {self._url} did not finish: {problem}. If it has logged the erasure, it deletes the "
                "files as soon as it can. Run this command again to be sure"
            )
        return msgspec.json.decode(reply.content, type=EraseAnswer)


def files_where(folder: Path, matches: Callable[[bytes], bool]) -> list[str]:
    """A gateway may be running, and SQLite's journals come and go."""
    found = []
    for path in sorted(folder.glob("*")):
        with contextlib.suppress(FileNotFoundError, IsADirectoryError):
            found += [str(path)] * matches(path.read_bytes())
    return found


def _unerasable(plan: Plan) -> Iterator[Left]:
    return (Left(kind, _UNERASABLE[kind], [f"@{each}" for each in found]) for kind, found in plan.unerasable.items())


def _is_in_parts(event: Event) -> bool:
    return events.PAYLOAD_FORMAT in event.attributes


def _with_own_collector(config: Config) -> Config:
    return msgspec.structs.replace(config, collector=msgspec.structs.replace(config.collector, url=None))


def _trusting_collector(config: Config) -> ssl.SSLContext:
    """Trusts what a gateway would, with the roots that the public folder holds."""
    if path := config.identity.collector_ca:
        return by_host_name(read_roots("identity.collector_ca", path))
    if path := config.collector.certificate:
        context = client_context(b"", chain_pem(read_roots("collector.certificate", path)[:1]))
        context.check_hostname = False
        return context
    roots = config.home / "public" / "roots"
    ids = {each for folder in roots.iterdir() for each in ids_of("collector", config.identity, folder.name)}
    files = [file for domain in set(map(trust_domain_of, ids)) for file in (roots / domain).glob("*.pem")]
    return expect_spiffe_id(client_context(b"", b"".join(each.read_bytes() for each in files)), ids)


async def _send_dead_shards(config: Config) -> None:
    """Does what the next gateway would, without opening a port."""
    from wake_collector.redaction import redactor
    from wake_gateway.capture.export.exporter import Exporter
    from wake_gateway.capture.recorder import Recorder
    from wake_gateway.capture.spool.spool import Spool
    from wake_gateway.identity.service import Identity

    redactor.configure(config.redact.patterns, config.redact.fields)
    async with contextlib.AsyncExitStack() as running:
        await (identity := Identity(config)).start()
        running.push_async_callback(identity.stop)
        spool = Spool(config.home / "spool", config.spool.max_bytes)
        await (exporter := Exporter(spool, config, identity, Recorder(spool))).start()
        running.push_async_callback(exporter.stop)
        await drain(spool)
