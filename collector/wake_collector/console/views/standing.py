"""What keeps an agent's calls from passing, besides a halt, and how to end it."""

import shlex
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

import msgspec

from wake.schema import events
from wake.schema.names import names_under_any
from wake_collector.content.extract import read_payload
from wake_collector.content.text import fields, string
from wake_collector.provenance.index import Index
from wake_collector.provenance.ingest.indexed_events import Filter

RECENT_REFUSALS = 5000

type Listing = Sequence[Mapping[str, Any]]


class Obstacle(msgspec.Struct, frozen=True):
    """One thing that refuses an agent's calls. `advice` is a sentence whose commands stand between backticks."""

    blocks_all: bool
    what: str
    advice: str
    view: str
    """The view that shows it."""


class Refusal(msgspec.Struct, frozen=True):
    """An agent's latest refusal. `message` and `room_at` are read only for a limit's or a charter's."""

    index: int
    cause: str
    end_ns: int
    message: str = ""
    room_at: float | None = None
    is_budget: bool = False


class LatestRefusals:
    """Follows the log for each agent's latest refusal. It blocks, and threads may share it."""

    def __init__(self, index: Index) -> None:
        self._index, self._lock, self._after = index, threading.Lock(), -1
        self._latest: dict[str, Refusal] = {}

    def by_agent(self) -> dict[str, Refusal]:
        with self._lock:
            found = self._index.events(Filter(refused=True, after=self._after), RECENT_REFUSALS)
            read = self._index.payload_reader()
            for agent, event in {each.agent: each for each in found if each.from_gateway}.items():
                cause, room_at = event.refused_by or "", None
                said = fields(read_payload(read(event))) if cause.startswith(("limit:", "charter:")) else {}
                with suppress(ValueError):
                    room_at = datetime.fromisoformat(string(said.get("room_at"))).timestamp()
                is_budget = said.get("why") == "budget" and events.TOOL_NAME not in event.attributes
                message = string(said.get("message"))
                self._latest[agent] = Refusal(event.index, cause, event.end_ns, message, room_at, is_budget)
            self._after = found[-1].index if found else self._after
            return dict(self._latest)


def from_credential(caller: Mapping[str, Any]) -> Iterator[Obstacle]:
    if caller["expired"] is not None:
        yield Obstacle(True, "Its credential has expired", "Give it a new one, as with `wake token`.", "")


def from_charters(name: str, callers: Listing, charters: Listing, last: Refusal | None) -> Iterator[Obstacle]:
    """`last` is given if the agent's last call was refused, which is how a nearly spent budget of tokens shows."""
    for report in charters:
        terms = report["charter"]
        covered = [_covers(terms, name, each) for each in callers or [{}]]
        if not any(covered):
            continue
        budgets = zip(terms["budget"], report["used"], strict=True)
        spent = [
            each for each, used in budgets if used >= next(each[k] for k in ("calls", "tokens", "usd") if k in each)
        ]
        is_refused = bool(last and last.cause == terms["id"] and last.end_ns / 1e9 > terms["since"])
        if report["state"] != "active":
            blocks_all, why = True, "has expired" if report["state"] == "expired" else "is done"
        elif spent or (is_refused and last and last.is_budget):
            is_general = any("calls" in each and not (each.get("tools") or each.get("receivers")) for each in spent)
            blocks_all, why = is_general or is_refused, "has spent a budget"
        else:
            continue
        end = shlex.join(["wake", "charter", "end", report["id"]])
        advice = f"Start it afresh with `wake charter put --replace`, or end it: `{end}`"
        yield Obstacle(blocks_all and all(covered), f"Charter {report['id']} {why}", advice, "brake")


def from_limit(refusal: Refusal, is_last_call: bool, policies: Listing) -> Iterator[Obstacle]:
    """A refusal's message has the limit's terms, and is out of date once those have changed."""
    limit = next((each for each in policies if each["cause"] == refusal.cause and each["allows"]), None)
    if limit is None or (refusal.message and f" {limit['allows']}:" not in refusal.message):
        return
    if is_last_call if refusal.room_at is None else refusal.room_at > time.time():
        advice = "To raise it, edit wake.toml and run `wake reload`."
        if refusal.room_at is not None:
            advice = (
                f"There is room at {time.strftime('%Y-%m-%d %H:%M', time.gmtime(refusal.room_at + 59))} UTC. {advice}"
            )
        is_general = limit["terms"].keys().isdisjoint(("tools", "receivers", "path_prefixes"))
        yield Obstacle(is_last_call and is_general, f"Limit {limit['id']} allows {limit['allows']}", advice, "usage")


def _covers(terms: Mapping[str, Any], name: str, caller: Mapping[str, Any]) -> bool:
    under = names_under_any((name, *caller.get("actors", ()), caller.get("subject") or name))
    return not under.isdisjoint(terms["agents"]) or caller.get("token") in terms["tokens"]
