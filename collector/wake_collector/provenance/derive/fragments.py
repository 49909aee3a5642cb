"""Finds leads (possible edges) from values too short to be evidence, such as a command that a page spelled out."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set

from wake_collector.content.fingerprints import ENOUGH, PHRASE_WORDS, QUOTE_LENGTH, SHORTEST_WHOLE_TEXT, words_of
from wake_collector.content.text import values_by_line
from wake_collector.provenance.derive.steps import ANY_INPUT, SKEW_NS, GatewayStep, StepStore
from wake_collector.provenance.derive.text_match import TextMatch
from wake_collector.provenance.derive.tiebreak import MAX_LEADS, Choice

# More fragments than this are sought in one pass over a text.
FEW = 128
MIN_WORDS = 3
RECENT_NS = 900 * 1_000_000_000
SHORT = "too short to be sure"

# A few ordinary words recur by chance. A command or a path does not.
LOOKS_LIKE_CODE = re.compile(r"[/\\|=<>;$]| -[\w-]")
_BEFORE_QUERY = re.compile(r"(https?://[^\s?#]+)[?#]")


def fragment_leads(steps: StepStore, step: GatewayStep, text: str, found: Sequence[TextMatch]) -> Iterator[TextMatch]:
    """These values have no fingerprints, so each is searched for literally in the agent's latest inputs."""
    in_order = list(dict.fromkeys(_fragments(text)))
    wanted = set(in_order)
    for position in {source.position for match in found for source in match.choice.sources} if wanted else ():
        wanted -= _held(wanted, steps.received(position))
    if not wanted:
        return
    holders = defaultdict(list)
    for source in recent_inputs(steps, step):
        if held := _held(wanted, steps.received(source.position)):
            for fragment in held - _held(held, steps.question(source)):
                holders[fragment].append(source)
    for fragment in in_order:
        for source in holders[fragment][:MAX_LEADS]:
            yield TextMatch(Choice([source], False, SHORT), fragment)


def recent_inputs(steps: StepStore, step: GatewayStep) -> list[GatewayStep]:
    """The agent's latest results, messages and listings, the newest first."""
    latest = steps.holding(step, ANY_INPUT)
    return [each for each in latest if -SKEW_NS <= each.age_ns(step) < RECENT_NS and each.start_ns < step.acted_ns]


def _held(fragments: Set[str], text: str) -> set[str]:
    if len(fragments) <= FEW:
        return {each for each in fragments if each in text}
    lengths = defaultdict(set)
    for each in fragments:
        lengths[each[:SHORTEST_WHOLE_TEXT]].add(len(each))
    places = ((at, size) for at in range(len(text)) for size in lengths.get(text[at : at + SHORTEST_WHOLE_TEXT], ()))
    return {piece for at, size in places if (piece := text[at : at + size]) in fragments}


def _fragments(text: str) -> Iterator[str]:
    for value in values_by_line(text):
        # Data is smuggled out by adding it to an address that the page gave.
        address = _BEFORE_QUERY.match(value)
        value = address[1] if address else value
        may_tell = SHORTEST_WHOLE_TEXT <= len(value) <= QUOTE_LENGTH and LOOKS_LIKE_CODE.search(value)
        if may_tell and (address or MIN_WORDS <= len(words_of(value)) < PHRASE_WORDS + ENOUGH - 1):
            yield value
