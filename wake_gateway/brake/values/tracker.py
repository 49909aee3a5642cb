"""What becomes of content as it passes: the steps that the gateway and `wake rules test` both take."""

import re
from collections.abc import Collection, Sequence
from hashlib import sha256
from typing import NamedTuple

from msgspec import Raw
from msgspec.structs import replace

from wake.schema.names import lineage
from wake_collector.content import prints, segments
from wake_collector.content.extract import a2a_text, mcp_texts
from wake_collector.content.models.reader import model_speech
from wake_collector.content.prints import BREAK
from wake_gateway.bounded import BoundedDict
from wake_gateway.brake.policy.arguments import Ambiguous
from wake_gateway.brake.policy.evaluate import Judgements
from wake_gateway.brake.policy.flow import FlowRules, Origin
from wake_gateway.brake.policy.selector import chosen
from wake_gateway.brake.policy.verdict import Call, Judgement, Trace, Verdict
from wake_gateway.brake.state.runtime import Namespace
from wake_gateway.brake.values.arguments import Arguments, Value
from wake_gateway.brake.values.contexts import ContextReader, Outline, call_fingerprint, request_of
from wake_gateway.brake.values.judge import Finding, Judge, Vouchers
from wake_gateway.brake.values.marks import UNFOLLOWED, Mark, marked_pieces, marks_for
from wake_gateway.brake.values.memory import Approved, Called, Memory, Replied, Tied, Turn
from wake_gateway.brake.values.passages import (
    REFUSAL,
    SENT,
    USER,
    Passage,
    Role,
    Source,
    disguised_passages,
    divided,
    passage,
    readable,
    result_prints,
    text_digest,
)
from wake_gateway.brake.values.storage.interface import Storage
from wake_gateway.brake.values.storage.journal import Journal
from wake_gateway.brake.values.transcript import Evidence
from wake_gateway.brake.values.wording import described

CACHED_ARGUMENTS, MAX_CACHED_BYTES = 256, 8 << 10
REMARKED_SECONDS = 3600
"""Text that is sent again is marked again after this long."""
MAX_REQUESTS = 256

_SHORT_LINE = re.compile(r"^(?:[\w-]+: )+(.{1,200})$", re.MULTILINE)


class Agent(NamedTuple):
    """Whose content a step is about, and when. `name` is an outermost name."""

    name: str
    memory: Memory
    now: float


class Arrival(NamedTuple):
    """A result or a message on its way to an agent."""

    origin: Origin
    content: bytes | Raw
    form: str
    """`mcp` or `a2a` for JSON in that protocol's shapes, or else `text`."""
    event: str | None
    call: Call | None = None
    """The call that it answers."""


class ModelReply(NamedTuple):
    """A model's whole reply. Its provider keeps the conversation under `handles`, and ran the tools in `origins`."""

    body: object
    event: str
    handles: Sequence[str] = ()
    origins: Sequence[Origin] = ()


class Tracker:
    """Takes one step at a time for one agent. Its methods may block, and raise StateError."""

    def __init__(self, flow: FlowRules, window: float, storage: Storage) -> None:
        self.journal = Journal(storage, window, flow)
        self._flow, self._storage = flow, storage
        self._vouchers = {place: Vouchers(flow, place) for place in chosen(flow.judging_values, range(len(flow.rules)))}
        self._anyone = Vouchers(flow)
        self._arguments = BoundedDict[bytes, Arguments](CACHED_ARGUMENTS)

    def read_context(self, agent: Agent, call: Call, given: Outline, held: Collection[Origin]) -> Collection[Source]:
        """Gives the sources of all that the model is being sent. `held` are the agent's forbidden origins."""
        name, memory, now = agent
        self.journal.catch_up(*agent)
        if not given.prompt.context.members:
            # It looks up a stored reply, which may be the first sight of one that ran in the background.
            _trace(call).turns = tuple(
                memory.by_handle[each].id for each in given.prompt.continues if each in memory.by_handle
            )
            return ()
        is_delegate = len(lineage(call.caller.name.partition("#")[0])) > 1
        reader = ContextReader(name, memory, self._storage, self._flow, call.route, now, is_delegate=is_delegate)
        turn = reader.read(given)
        _trace(call).turns = (turn.id,)
        sources = turn.sources.union(each.source for each in turn.system if each.source.origins)
        if held and reader.local_requests:
            self._mark(agent, Mark(call.route, tuple(held)), reader.local_requests, [turn.evidence], turn.id.hex())
        return sources

    def note_reply(self, agent: Agent, trace: Trace, reply: ModelReply) -> None:
        memory, event = agent.memory, reply.event
        self.journal.catch_up(*agent)
        for turn in memory.among_turns(trace.turns or ()):
            said = model_speech(None, reply.body).received
            if turn.reply and (turn.reply.requests or not any(each.text for each in said)):
                continue
            requests = [each for each in said if each.role == segments.REQUEST]
            texts = [each.text for each in said if each.text]
            texts += [line for each in requests for line in _SHORT_LINE.findall(each.text)]
            sources = (*turn.sources, *(each.source for each in turn.system))
            carried = {
                origin for each in sources for origin in (*each.origins, *each.alongside) if self._flow.matters(origin)
            }
            given = b"".join(map(prints.prose, texts))
            read = memory.keep([passage(Source(Role.DISGUISED, origin), given, event) for origin in reply.origins])
            if any(map(self._flow.matters, reply.origins)):
                self._note_forbidden(agent, {})
            [words] = memory.keep([passage(Source(Role.MODEL, None, tuple(sorted(carried)), True), given, event)])
            asked = tuple(map(request_of, requests[:MAX_REQUESTS]))
            memory.note(Replied(turn.id, agent.now, event, words, read, asked, tuple(reply.handles)))
        self.journal.save(*agent)

    def judge(self, agent: Agent, call: Call, rules: int) -> dict[int, Judgement]:
        """By the place of each of these rules. Where several conversations could have asked, all must vouch."""
        self.journal.catch_up(*agent)
        arguments, memory, found = self._arguments_of(call), agent.memory, {}
        for place in chosen(rules, range(len(self._flow.rules))):
            paths = self._flow.rules[place].arguments or ()
            if isinstance(arguments.problem, Ambiguous) or (arguments.problem and paths):
                found[place] = Judgement(
                    problem=str(arguments.problem), is_ambiguous=isinstance(arguments.problem, Ambiguous)
                )
                continue
            turns = self._askers(agent, call, paths)
            # A retry or a poll gets the same answer, until the agent's memory has grown.
            known = (arguments, call.tool, place, memory.size, agent.now >= memory.cut_until, *turns)
            if (judgement := memory.judged.get(known)) is None:
                judgement = self._judgement(agent, call, place, turns)
                if len(call.arguments or b"") <= MAX_CACHED_BYTES:
                    memory.judged.put(known, judgement)
            found[place] = judgement
        if call.is_local:
            agent.memory.note(Tied(arguments.digest, _trace(call).turns or ()))
        if self._storage.is_shared or any(each.values for each in found.values()):
            self.journal.save(*agent)
        return found

    def _judgement(self, agent: Agent, call: Call, place: int, turns: Sequence[Turn]) -> Judgement:
        vouchers, paths = self._vouchers[place], self._flow.rules[place].arguments or ()
        values, flagged = {}, []
        for turn in [*turns] if turns else (None,):
            evidence = turn.evidence if turn else _loose(agent)
            for value, hit in Judge(vouchers, evidence).findings(call.tool or "", paths, self._arguments_of(call)):
                flagged.append(value.prints)
                event = turn.event_at(hit.position) if turn and hit else None
                # The agent's code may have read a result that its model never saw.
                finding = Finding(value, hit) if hit else Judge(vouchers, _loose(agent)).traced(value)
                values[value.path, value.text] = described(finding, vouchers, event, is_whole=evidence.is_whole)
        # A framework may hand the refusal to the model as a user's message, and it names the value.
        agent.memory.keep([passage(REFUSAL, prints.prose(each.reason)) for each in values.values()])
        return Judgement(tuple(values.values()), has_conversation=bool(turns), prints=BREAK.join((b"", *flagged, b"")))

    def note_sent(self, agent: Agent, call: Call, held: Collection[Origin]) -> None:
        """An admitted call is about to leave. `held` are its caller's forbidden origins."""
        memory = agent.memory
        self.journal.catch_up(*agent)
        arguments = self._arguments_of(call)
        turns = self._askers(agent, call, ())
        if turns and (approved := _trace(call).asked_about):
            memory.note(Approved(memory.keep([passage(USER, approved)])[0], tuple(each.id for each in turns)))
            self.journal.save(*agent)
        known = (arguments.digest, _trace(call).url, call.route, *held, *(each.id for each in turns))
        if held and agent.now - memory.marked.get(known, 0) > REMARKED_SECONDS:
            evidence = [each.evidence for each in turns] or [_loose(agent)]
            plain = Mark(call.route, tuple(held), is_talk=call.is_message)
            self._mark(agent, plain, arguments.values, evidence, f"{arguments.digest:x}")
            memory.marked.put(known, agent.now)

    def note_answer(self, agent: Agent, route: str, content: bytes | Raw, held: Collection[Origin]) -> None:
        """The agent's A2A message or reply is about to reach another."""
        self.journal.catch_up(*agent)
        value = Value("", a2a_text(readable(content)))
        evidence = [each.evidence for each in agent.memory.replies_holding([value.prints], agent.now)]
        plain = Mark(route, tuple(held), is_talk=True)
        self._mark(agent, plain, [value], evidence or [_loose(agent)], sha256(content).hexdigest()[:16])

    def note_arrival(self, agent: Agent, arrival: Arrival, carried: Collection[Origin] = ()) -> Collection[Source]:
        """Gives the sources of what stores have carried into it. `carried` is what a message's sender hands on."""
        memory, call = agent.memory, arrival.call
        self.journal.catch_up(*agent)
        arguments = self._arguments_of(call) if call else None
        turns = (_trace(call).turns or ()) if call else ()
        known = (arrival.origin, sha256(arrival.content).digest(), arguments and arguments.digest, turns, *carried)
        version = self._storage.marks_version()
        if (seen := memory.results.get(known)) and seen[0] == version:
            return seen[1]
        texts, structured = _texts_in(arrival)
        passages = self._passages(arrival, texts, structured, arguments, tuple(sorted(carried)))
        sources = tuple({each.source for each in passages if each.source.carried and not each.source.is_inherited})
        if seen is None or set(sources) != set(seen[1]):
            sent = memory.keep([passage(SENT, arguments.prints)])[0] if arguments and not turns else None
            tool = (call and call.tool) or arrival.origin[1].partition(":")[2]
            digest = arguments.digest if arguments else 0
            memory.note(Called(tool, digest, memory.keep(passages), text_digest(texts), turns, sent))
            self.journal.save(*agent)
            origins = dict.fromkeys(origin for each in passages for origin in each.source.origins)
            if any(map(self._flow.matters, (*origins, *carried))):
                self._note_forbidden(
                    agent, {call_fingerprint(agent.name, digest): Mark("", tuple(origins), call=tool)} if call else {}
                )
        memory.results.put(known, (version, sources))
        return sources

    def _note_forbidden(self, agent: Agent, calls: dict[int, Mark]) -> None:
        """Outlasts the journal, so that a forbidden result in an old conversation is never taken for a local tool's."""
        for key, mark in calls.items():
            if agent.now - agent.memory.marked.get((key, mark), 0) > REMARKED_SECONDS:
                self._storage.add_marks(agent.name, {key: mark}, Namespace.FORBIDDEN_CALLS)
                agent.memory.marked.put((key, mark), agent.now)
        if agent.now - agent.memory.marked.get(agent.name, 0) > REMARKED_SECONDS:
            self._storage.touch(agent.name)
            agent.memory.marked.put(agent.name, agent.now)

    def _passages(
        self,
        arrival: Arrival,
        texts: list[str],
        structured: object,
        arguments: Arguments | None,
        carried: tuple[Origin, ...],
    ) -> list[Passage]:
        source, is_talk = Source(Role.RESULT, arrival.origin), arrival.form == "a2a"
        pieces, given = [], result_prints(texts, structured)
        if self._storage.may_have_marks():
            if not is_talk and (origins := self._storage.route_origins(arrival.origin[0])):
                source = source._replace(carried=tuple(origins))
            pieces = marked_pieces(
                passage(source, given, arrival.event), arguments.prints if arguments else b"", self._storage.find_marks
            )
        if is_talk:
            # Origins pass from agent to agent by their own rule. Marks only say which values to doubt.
            pieces = [each._replace(source=each.source._replace(is_inherited=True)) for each in pieces]
            pieces = [each for each in pieces if carried or each.end - each.start == prints.SIZE]
        found = divided(passage(source, given, arrival.event, arguments.sites if arguments else b""), pieces)
        if carried:
            found[0] = passage(source._replace(alongside=carried), found[0].prints, arrival.event)
        if any(map(self._flow.matters, source.origins)):
            found += disguised_passages(source, texts, arrival.event)
        return found

    def _mark(
        self, agent: Agent, plain: Mark, values: Sequence[Value], evidence: Sequence[Evidence], call: str
    ) -> None:
        if UNFOLLOWED in plain.origins:
            # A mark would keep it for weeks after the replica has been given its key.
            plain = replace(plain, origins=tuple(each for each in plain.origins if each != UNFOLLOWED))
        if not plain.origins:
            return
        if marks := marks_for(
            values, [Judge(self._anyone, each) for each in evidence], agent.memory.copies, plain, call
        ):
            # Kept apart, so that saying a text doesn't replace the mark of having stored it.
            self._storage.add_marks(f"{agent.name}/talk" if plain.is_talk else agent.name, marks)

    def _askers(self, agent: Agent, call: Call, paths: Sequence[str]) -> list[Turn]:
        """The turns that asked for exactly this call, or else those whose replies hold its values."""
        memory, trace, arguments = agent.memory, _trace(call), self._arguments_of(call)
        if not memory.replied and trace.turns is None:
            return []
        if trace.turns is None:
            trace.turns = tuple(each.id for each in memory.tie(call.tool or "", arguments.digest, agent.now)) or None
        if trace.turns is not None:
            return memory.among_turns(trace.turns)
        values = arguments.beneath(paths) or sorted(arguments.values, key=lambda each: len(each.prints))[-1:]
        return memory.replies_holding([each.prints for each in values], agent.now) if values else []

    def _arguments_of(self, call: Call) -> Arguments:
        trace, sent = _trace(call), bytes(call.arguments or b"")
        if trace.arguments is not None and (call.arguments is None or trace.arguments[0] == sent):
            found: Arguments = trace.arguments[1]
            return found
        if trace.url or (known := self._arguments.get(sent)) is None:
            known = Arguments(sent, trace.url)
            if len(sent) <= MAX_CACHED_BYTES and not trace.url:
                self._arguments.put(sent, known)
        trace.arguments = sent, known
        return known


def note_asked(calls: Sequence[Call], verdict: Verdict, judgements: Judgements) -> None:
    """If a call that was asked about is then sent, a person approved these values."""
    for ask in verdict.asked:
        if ask.values and (trace := calls[ask.position].trace):
            trace.asked_about += next(
                each.prints for each in judgements[ask.position].values() if each.values == ask.values
            )


def _trace(call: Call) -> Trace:
    return call.trace or Trace()


def _loose(agent: Agent) -> Evidence:
    loose = agent.memory.loose
    return Evidence(loose, len(loose.passages), (), agent.now >= agent.memory.cut_until)


def _texts_in(arrival: Arrival) -> tuple[list[str], object]:
    if arrival.form == "mcp":
        return mcp_texts(readable(arrival.content))
    if arrival.form == "a2a":
        return [a2a_text(readable(arrival.content))], None
    data = bytes(arrival.content)
    return [] if b"\0" in data[:8192] else [data.decode(errors="replace")], None
