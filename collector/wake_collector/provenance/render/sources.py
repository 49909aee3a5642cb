"""The conclusion of `wake why`: where the event's values came from, in sentences."""

import re
from collections.abc import Iterator, Mapping

from wake_collector.provenance.ingest.indexed_events import IndexedEvent
from wake_collector.provenance.query.sources import REQUEST, Source
from wake_collector.provenance.query.why import Why
from wake_collector.provenance.render.lines import Line, Refs, stamp, summary

SOURCES_SHOWN = 5
EQUALS_SHOWN = 5

_ONE_OF = re.compile(r"one of (\d+) ")


def named_events(why: Why) -> list[int]:
    """The events that `source_lines` prints."""
    sources = (at for each in _shown(why) for at in _equals(each)[:EQUALS_SHOWN])
    return [*sources, *(each.event for each in why.forbidden)]


def source_lines(why: Why, known: Mapping[int, IndexedEvent], refs: Refs) -> Iterator[Line]:
    local = {each.event: each for each in reversed(why.sources) if each.local_tool}

    def deed(at: int, source: Source | None = None) -> Line:
        event = known[at]
        if source is None or not source.local_tool:
            return [*summary(event), stamp(event, refs, why.event)]
        called: Line = [(event.agent, "strong"), (" called ", ""), (source.local_tool, "strong")]
        return [*called, (f" ({source.local_arguments})", ""), stamp(event, refs, why.event)]

    for source in _shown(why):
        quote: Line = [(f'"{source.quote}"', "quote")]
        if source.one_of:
            equals = _equals(source)
            count, shown = count_equals(why, source), equals[:EQUALS_SHOWN]
            which = f"these {count}" if count == len(shown) else f"{count:,} events, such as"
            yield [*quote, (f" came from one of {which}:", "")]
            yield from ([("  ", ""), *deed(at, local.get(at))] for at in shown)
        elif source.gave == REQUEST:
            yield [("Perhaps asked for by ", ""), *quote, (", which came when ", ""), *deed(source.event, source)]
        else:
            came = " first came when " if source.sure else " perhaps came when "
            yield [*quote, (came, ""), *deed(source.event, source)]
    for each in why.forbidden:
        origin: Line = [("The rule forbids ", ""), (each.origin, "origin"), (", which entered when ", "")]
        yield [*origin, *deed(each.event), (each.arguments and f"  {each.arguments}", "faint")]


def _shown(why: Why) -> list[Source]:
    """Sources that are equals are told once, together."""
    told: dict[object, Source] = {}
    for each in why.sources:
        told.setdefault(each.one_of or each, each)
    return list(told.values())[:SOURCES_SHOWN]


def _equals(source: Source) -> list[int]:
    return list(dict.fromkeys((source.event, *source.one_of)))


def count_equals(why: Why, source: Source) -> int:
    """Only the latest of many that fit are leads, and their evidence says how many there were."""
    said = (_ONE_OF.search(edge.evidence) for edge in why.leads if edge.parent in source.one_of)
    return max([len(source.one_of), *(int(found[1]) for found in said if found)])
