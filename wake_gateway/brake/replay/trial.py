"""Puts the calls in the log to the gateway's own `evaluate`, under rules that need not be in force."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import replace

from wake.schema import events
from wake_collector.provenance.index import Index
from wake_collector.provenance.ingest.indexed_events import Filter, IndexedEvent
from wake_gateway.brake.local.spellings import in_each_spelling
from wake_gateway.brake.policy.evaluate import evaluate
from wake_gateway.brake.policy.rules import RuleSet
from wake_gateway.brake.policy.snapshot import PolicySnapshot
from wake_gateway.brake.policy.verdict import ALLOWED, Call, Verdict
from wake_gateway.brake.replay.calls import KINDS, CallReader, NotKept
from wake_gateway.brake.replay.limits import TriedLimits
from wake_gateway.brake.replay.local_calls import UnjudgedCalls
from wake_gateway.brake.replay.timeline import Timeline
from wake_gateway.brake.tools.lists import ToolLists
from wake_gateway.config.file import Config, Settings
from wake_gateway.config.toml import convert, expand_variables, read_table

_TRIED = ("rules", "flow", "agents", "limits", "prices")


class Fired(msgspec.Struct, frozen=True, gc=False):
    """A logged call on which a rule fires."""

    id: str
    start_ns: int
    agent: str
    route: str
    tool: str | None
    verdict: Literal["refused", "asked", "reported"]
    causes: Sequence[str]
    reason: str
    refused_by: str | None
    """What refused it at the time, if anything did."""


class Trial(msgspec.Struct):
    """What rules would have done. The other counts are parts of `calls`."""

    calls: int = 0
    refused: int = 0
    asked: int = 0
    reported: int = 0
    unjudged: int = 0
    events: list[Fired] = []


def with_rules_from(path: Path, config: Config) -> Config:
    """Of a whole wake.toml, only the rules, limits, prices and tool lists count. Raises ConfigError."""
    table = read_table(path)
    given = {key: value for key, value in table.items() if key in _TRIED or not hasattr(Settings, key)}
    # Only their names and kinds matter, to catch a wrong one.
    own = own if isinstance(own := table.get("routes"), dict) else {}
    kinds = {name: each.get("kind", "mcp") if isinstance(each, dict) else "mcp" for name, each in own.items()}
    kinds |= {name: each.kind for name, each in config.routes.items()}
    routes = {name: {"kind": kind, "upstream": "http://localhost"} for name, kind in kinds.items()}
    tried = convert(expand_variables(given, str(path)) | {"routes": routes}, Settings, str(path), path.parent)
    flow = tried.flow if "window" in table.get("flow", ()) else replace(tried.flow, window=config.flow.window)
    lists = {name: each.tools for name, each in tried.agents.items()}
    agents = {name: replace(each, tools=lists.get(name)) for name, each in (tried.agents | config.agents).items()}
    config = replace(config, limits=tried.limits, prices=config.prices | tried.prices)
    return replace(config, agents=agents, rules=tried.rules, flow=flow, routes=tried.routes | config.routes)


def try_rules(index: Index, config: Config, since_ns: int | None) -> Trial:
    snapshot, read_payload = PolicySnapshot((), RuleSet.of(config)), index.payload_reader()
    reader, trial, timeline = CallReader(config.routes, read_payload), Trial(), None
    if snapshot.flow.rules or snapshot.flow.watches_all:
        timeline = Timeline(snapshot, config.flow.window.seconds, config.agents, reader)
    limits = TriedLimits(config, reader.with_arguments) if config.limits else None
    judge = _Judge(snapshot, lists := ToolLists(config), reader, limits, timeline)
    listings = index.scan(Filter(kinds=(events.TOOL_LISTING,))) if judge.local_patterns else ()
    unjudged = UnjudgedCalls(listings, judge.local_patterns, lists, read_payload)

    def try_each(event: IndexedEvent, requests: Callable[[IndexedEvent], list[list[Call]]], trial: Trial) -> None:
        try:
            verdicts = [(calls[0], judge.verdict(event, calls)) for calls in requests(event) if calls]
        except NotKept:
            count = event.attributes.get(events.DENIED_COUNT, 1)
            trial.calls, trial.unjudged = trial.calls + count, trial.unjudged + count
            return
        trial.calls += len(verdicts)
        for call, verdict in verdicts:
            if verdict is not ALLOWED:
                trial.events.append(fired := _fired(event, call, verdict))
                setattr(trial, fired.verdict, getattr(trial, fired.verdict) + 1)

    # Earlier calls count against limits too, but are not reported.
    start_ns = since_ns - limits.lookback_ns if since_ns and limits else since_ns
    if timeline:
        # From the log's start, since agents can pass an origin on for much longer than one window.
        moments = timeline.moments(index.scan_by_start())
    else:
        moments = ((each, is_end) for each in index.scan(Filter(since_ns=start_ns)) for is_end in (False, True))
    for event, is_end in moments:
        if start_ns and event.end_ns < start_ns:
            continue
        counted_in = Trial() if since_ns and event.start_ns < since_ns else trial
        if not is_end and event.kind in KINDS:
            try_each(event, lambda each: [reader.calls(each)], counted_in)
        if is_end and judge.local_patterns and event.kind == events.MODEL_CALL:
            try_each(event, lambda each: [[call] for call in unjudged.calls(each)], counted_in)
    return trial


class _Judge:
    """Reads of a payload only what the rules need."""

    def __init__(
        self,
        snapshot: PolicySnapshot,
        lists: ToolLists,
        reader: CallReader,
        limits: TriedLimits | None,
        timeline: Timeline | None,
    ) -> None:
        self._lists, self._limits, self._timeline = lists, limits, timeline
        self._snapshot, self._reader, rules = snapshot, reader, snapshot.rules
        self.local_patterns = self._snapshot.local_patterns.union(limits.local_patterns if limits else ())
        self._prefixes = [prefix for rule in rules.written for prefix in rule.path_prefixes or ()]
        self._reading = {rule for rule in rules.call_rules if "args" in rule.reads}
        self._flow_reading = sum(1 << place for place, rule in enumerate(rules.flow_rules) if "args" in rule.reads)

    def verdict(self, event: IndexedEvent, calls: list[Call]) -> Verdict:
        call = calls[0]
        if denial := self._lists.denial(call):
            return Verdict(denial)
        if self._prefixes and any(each != call.path and each.startswith(call.path) for each in self._prefixes):
            if (path := self._reader.path(event, call)) is None:
                raise NotKept
            calls = [replace(each, path=path) for each in calls]
        if call.is_local:
            calls = in_each_spelling(calls[0], self.local_patterns)
        for place, each in enumerate(calls):
            match = self._snapshot.match(each)
            if match.rules & self._flow_reading or not self._reading.isdisjoint(match.call_rules):
                calls[place] = self._reader.with_arguments(event, each)
        verdict = self._timeline.verdict(event, calls) if self._timeline else evaluate(calls, self._snapshot, {}, 0)
        if self._limits and not (verdict.denial or verdict.asked) and (denial := self._limits.denial(event, calls)):
            return Verdict(denial)
        return verdict


def _fired(event: IndexedEvent, call: Call, verdict: Verdict) -> Fired:
    about = (event.ref, event.start_ns, call.caller.name, call.route, call.tool)
    if denial := verdict.denial:
        return Fired(*about, "refused", denial.causes, denial.message, event.refused_by)
    if asked := verdict.asked:
        return Fired(*about, "asked", [each.cause for each in asked], asked[0].reason, event.refused_by)
    return Fired(*about, "reported", verdict.would_deny, "", event.refused_by)
