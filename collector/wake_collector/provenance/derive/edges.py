"""Derives each step's edges from the gateway's events alone, in the order in which the steps happened."""

import sqlite3
from collections.abc import Callable, Iterable, Sequence

from wake.schema import events
from wake_collector.content.fingerprints import QUOTE_LENGTH, digest
from wake_collector.content.segments import HANDLE, REQUEST, RESULT, SAID, USER, Segment, same_tool
from wake_collector.content.text import shorten
from wake_collector.progress import Progress
from wake_collector.provenance.derive.fragments import fragment_leads
from wake_collector.provenance.derive.steps import LOCAL, LONG_RESULT, SKEW_NS, GatewayStep, StepStore, request_keys
from wake_collector.provenance.derive.stores import WriteFinder
from wake_collector.provenance.derive.text_match import REMOTE, SourceFinder, TextMatch
from wake_collector.provenance.derive.tiebreak import MAX_LEADS, Choice, choose
from wake_collector.provenance.ingest.database import ASKED, CARRIED, CONTINUES, READ, STORED, transaction

BATCH = 8192
# With fewer fingerprints than this, a result may be mostly the wrapping that a framework gave it.
SHORT_RESULT = 16
# How long a model's request waits for a call with the same name and arguments. One with its id may come at any time.
REQUEST_NS = 900 * 1_000_000_000

_NEXT_PENDING = f"SELECT * FROM pending ORDER BY acted_ns, event LIMIT {BATCH}"
_LAST_TO_GET = """SELECT event FROM (
    SELECT event FROM holders WHERE passage = ? AND event < ? ORDER BY event DESC LIMIT 1
) JOIN steps ON position = event WHERE acted_ns < ?"""
_SAME_WRITES = f"""INSERT OR IGNORE INTO edges
    SELECT ?, parent, how, sure, evidence, quote, call FROM edges WHERE child = ? AND how = '{STORED}'"""


def local_origin(tool: str) -> str:
    """The origin of a result that a context holds and that never passed the gateway."""
    return f"tool:{LOCAL}{tool}"


def pending(database: sqlite3.Connection) -> bool:
    return bool(database.execute("SELECT 1 FROM pending").fetchone())


def derive(steps: StepStore, progress: Progress, should_stop: Callable[[], bool] = lambda: False) -> None:
    """`should_stop` is asked after each step. The rest stay pending."""
    database, has_stopped = steps.database, False
    total, done = database.execute("SELECT count(*) FROM pending").fetchone()[0], 0
    while not has_stopped and (batch := database.execute(_NEXT_PENDING).fetchall()):
        with transaction(database):
            for acted_ns, position in batch:
                progress("Deriving edges", done, total)
                _Derivation(steps, steps.get(position)).run()
                done += 1
                last = (acted_ns, position)
                if has_stopped := should_stop():
                    break
            database.execute("DELETE FROM pending WHERE (acted_ns, event) <= (?, ?)", last)
    progress("Deriving edges", done if has_stopped else total, total)


class _Derivation:
    def __init__(self, steps: StepStore, step: GatewayStep) -> None:
        self._steps = steps
        self._step = step
        self._database = steps.database

    def run(self) -> None:
        step = self._step
        if step.kind == events.MODEL_CALL or len(step.sent) > 1 or min(step.sent, default=0) < 0:
            self._model_call()
        elif step.sent:
            said = self._steps.segments.get(step.sent[0])
            asker = self._link_request(said) if said.role == REQUEST else None
            matches = SourceFinder(self._steps, step, said.text).matches(asker)
            self._link_text(CARRIED, [*matches, *fragment_leads(self._steps, step, said.text, matches)])
            if step.kind == events.TOOL_CALL and step.received:
                self._link_writes(said)

    def _link_writes(self, call: Segment) -> None:
        """A long result that the same call got before has the same writes behind it, and is not searched again."""
        step, result = self._step, self._steps.received(self._step.position)
        if len(result) >= LONG_RESULT:
            last = self._database.execute(_LAST_TO_GET, (step.received[0], step.position, step.acted_ns)).fetchone()
            if last and (earlier := self._steps.get(last[0])).target == step.target and earlier.sent == step.sent:
                self._database.execute(_SAME_WRITES, (step.position, earlier.position))
                return
        self._link_text(STORED, WriteFinder(self._steps, step, call, result).matches())

    def _link_request(self, call: Segment) -> GatewayStep | None:
        """Links a tool call to the model call that asked for it."""
        by_arguments, *by_id = request_keys(call)
        for key in (*by_id, by_arguments):
            evidence = f"tool-use id {call.call}" if key in by_id else "same tool and arguments"
            waiting = {}
            for asker in self._steps.holding(self._step, key):
                for asked in self._unanswered(asker):
                    if self._is_request_for(call, asker, asked, by_id=key in by_id):
                        waiting[asker.position] = asked
                        break
            if waiting:
                askers = [self._steps.get(position) for position in waiting]
                choice = choose(self._step, self._finished(askers), alike=True)
                for asker in choice.sources[:MAX_LEADS]:
                    self._link(asker, ASKED, choice, evidence, call=waiting[asker.position].call)
                return choice.sources[0] if choice.sure else None
        return None

    def _is_request_for(self, call: Segment, asker: GatewayStep, asked: Segment, *, by_id: bool) -> bool:
        same_arguments, name = asked.arguments == call.arguments, call.name.removeprefix(LOCAL)
        if by_id:
            return asked.call == call.call and (same_arguments or same_tool(asked.name, name))
        return same_arguments and asker.age_ns(self._step) < REQUEST_NS and same_tool(asked.name, name)

    def _finished(self, sources: Sequence[GatewayStep]) -> Sequence[GatewayStep]:
        """Prefers replies that had ended. Some frameworks start a tool while the reply is still streaming."""
        return [each for each in sources if each.age_ns(self._step) >= -SKEW_NS] or sources

    def _unanswered(self, asker: GatewayStep) -> list[Segment]:
        asked = "SELECT call FROM edges WHERE parent = ? AND how = ? AND sure"
        answered = {call for (call,) in self._database.execute(asked, (asker.position, ASKED))}
        # Without an id there is no telling which of a reply's requests was answered.
        return [each for each in self._steps.requests(asker.position) if not each.call or each.call not in answered]

    def _model_call(self) -> None:
        """Links what is new in the context. The call before it in the conversation stands for the rest."""
        step, previous = self._step, self._previous() or self._extended()
        self._steps.set_thread(step, self._steps.thread(previous) if previous else step.position)
        for segment, request in self._steps.new_in(step, previous):
            if segment.role == RESULT:
                self._result(segment, previous, request)
            elif segment.role != HANDLE and not (previous and segment.role in (SAID, REQUEST)):
                matches = SourceFinder(self._steps, step, segment.text).matches()
                self._link_text(READ, matches)
                if segment.role == USER and all(match.choice.reason == REMOTE for match in matches):
                    self._entered("user", segment)

    def _previous(self) -> GatewayStep | None:
        for key in self._step.turn:
            earlier = [each for each in self._steps.holding(self._step, key) if each.age_ns(self._step) >= -SKEW_NS]
            if len(earlier) > 1:
                earlier = self._closest(earlier)
            if earlier:
                choice = choose(self._step, earlier, alike=True)
                for each in choice.sources[:MAX_LEADS]:
                    self._link(each, CONTINUES, choice, "its reply is in the context")
                return choice.sources[0] if choice.sure else None
        return None

    def _extended(self) -> GatewayStep | None:
        """The latest call whose whole context is in this one, for a client that rewrites or drops a model's replies."""
        step = self._step
        for key in self._steps.ending_keys(step):
            for each in self._steps.holding(step, key):
                if each.start_ns < step.start_ns and not self._steps.segments.beyond(each.sent, step.sent):
                    self._link(each, CONTINUES, Choice(), "its context is in this one")
                    return each
        return None

    def _closest(self, earlier: list[GatewayStep]) -> list[GatewayStep]:
        """Among calls that gave the same reply, prefers those with the most similar context and no next turn yet."""
        context, beyond = self._step.sent, self._steps.segments.beyond
        distance = {each.position: len(beyond(context, each.sent) + beyond(each.sent, context)) for each in earlier}
        closest = [each for each in earlier if distance[each.position] == min(distance.values())]
        continued = "SELECT 1 FROM edges WHERE parent = ? AND how = ? AND sure"
        return [
            each for each in closest if not self._database.execute(continued, (each.position, CONTINUES)).fetchone()
        ] or closest

    def _result(self, result: Segment, previous: GatewayStep | None, request: Segment | None) -> None:
        calls, is_sure = self._answers(result, previous)
        if is_sure:
            self._link(calls[0], READ, Choice(), f"tool-use id {result.call}", call=result.call)
            if not calls[0].is_local:
                return
        else:
            matches = SourceFinder(self._steps, self._step, result.text, previous.start_ns if previous else 0).matches()
            self._link_text(READ, matches)
            copies = [each.choice for each in matches if self._is_copy(result, each.choice.sources[0])]
            if any(each.sure for each in copies):
                return
            calls += [each.sources[0] for each in copies]
        if request is None or not request.name:
            return
        if routed := [each.target for each in calls if not each.is_local and same_tool(request.name, each.target)]:
            # It passed the gateway, though nothing tells in which of several calls.
            self._entered(f"tool:{routed[0]}", result)
        else:
            self._entered(local_origin(request.name), result)
            self._link_text(STORED, WriteFinder(self._steps, self._step, request, result.text).matches())

    def _is_copy(self, result: Segment, source: GatewayStep) -> bool:
        """Whether the result is what the source gave. A local tool's may merely have an address in common with it."""
        if source.kind == events.MODEL_CALL:
            return False
        ours, theirs = self._steps.segments.fingerprints(result.text).every, self._steps.given(source.position).every
        return 4 * len(ours & theirs) >= len(ours) or len(ours) < SHORT_RESULT

    def _answers(self, result: Segment, previous: GatewayStep | None) -> tuple[list[GatewayStep], bool]:
        """The calls that may have been made for the request that `result` answers, and whether the first surely was."""
        if not previous:
            calls = self._steps.holding(self._step, digest("answer", result.call))
            return calls, len(calls) == 1
        rows = self._database.execute(
            "SELECT child, sure FROM edges WHERE parent = ? AND how = ? AND call = ? ORDER BY sure DESC",
            (previous.position, ASKED, result.call),
        ).fetchall()
        return [self._steps.get(child) for child, _ in rows], sum(sure for _, sure in rows) == 1

    def _entered(self, origin: str, segment: Segment) -> None:
        """Notes an origin for text that reached a model unseen by the gateway: from a person, or a local tool."""
        self._database.execute(
            "INSERT OR REPLACE INTO origins VALUES (?, ?, 1, ?)",
            (self._step.position, origin, shorten(segment.text, QUOTE_LENGTH)),
        )

    def _link_text(self, how: str, matches: Iterable[TextMatch]) -> None:
        for match in matches:
            self._link(match.choice.sources[0], how, match.choice, "shared text", match.quote)

    def _link(
        self, source: GatewayStep, how: str, choice: Choice, evidence: str, quote: str = "", call: str = ""
    ) -> None:
        evidence = f"{evidence}, {choice.reason}" if choice.reason else evidence
        self._database.execute(
            """INSERT INTO edges VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7) ON CONFLICT DO UPDATE
            SET how = ?3, sure = ?4, evidence = ?5, quote = ?6, call = ?7 WHERE ?4 > sure""",
            (self._step.position, source.position, how, choice.sure, evidence, quote, call),
        )
