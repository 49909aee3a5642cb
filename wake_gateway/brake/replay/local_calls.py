"""Finds the calls to local tools in replies that no rule was looking at, and which so have no events of their own."""

from collections import defaultdict
from collections.abc import Collection, Iterable

import msgspec
from msgspec import Raw

from wake.schema import events
from wake.schema.names import outermost
from wake_collector.provenance.ingest.indexed_events import IndexedEvent
from wake_gateway.brake.local.listings import signatures_in
from wake_gateway.brake.local.routed import RoutedTools
from wake_gateway.brake.policy.verdict import Call
from wake_gateway.brake.replay.calls import NotKept, ReadPayload, caller_of
from wake_gateway.brake.tools.lists import ToolLists
from wake_gateway.config.patterns import LOCAL
from wake_gateway.protocols import jsontext
from wake_gateway.protocols.http import Refused
from wake_gateway.protocols.tool_calls.gate import decode
from wake_gateway.protocols.tool_calls.reply import WholeReply


class _Payload(msgspec.Struct):
    input: Raw = Raw()
    output: Raw = Raw()
    truncated: bool = False
    withheld: bool = False


class _Request(msgspec.Struct, rename="camel"):
    tools: Raw = Raw()
    tool_config: Raw = Raw()


_decode_payload, _decode_request = msgspec.json.Decoder(_Payload).decode, msgspec.json.Decoder(_Request).decode


class UnjudgedCalls:
    """Give it model calls in the log's order. `listings` are all the log's, and `patterns` those being tried."""

    def __init__(
        self, listings: Iterable[IndexedEvent], patterns: Collection[str], lists: ToolLists, read_payload: ReadPayload
    ) -> None:
        self._waiting = [each for each in listings if each.from_gateway][::-1]
        self._patterns, self._lists, self._read_payload = patterns, lists, read_payload
        self._pages = defaultdict[str, dict[tuple[str, str], dict[str, str]]](dict)
        """For each agent, the signatures of its tools, by route and page."""
        self._stored: set[tuple[str, str]] = set()

    def calls(self, event: IndexedEvent) -> list[Call]:
        """Each is judged by itself. Raises NotKept."""
        attributes, response = event.attributes, event.text(events.RESPONSE_ID)
        is_reply = events.MODEL_API in attributes or response
        if not (event.from_gateway and event.kind == events.MODEL_CALL and is_reply):
            return []
        if events.CALL_LOCAL_JUDGED in attributes or attributes.get(events.CALL_OK) is not True:
            return []
        try:
            payload = _decode_payload(self._read_payload(event) or b"")
            if payload.withheld or payload.truncated:
                raise NotKept
            reply = decode(bytes(payload.output))[0]
            found = WholeReply(reply).calls if isinstance(reply, dict) else []
        except (ValueError, RecursionError, Refused):
            raise NotKept from None
        # A stored response may be fetched many times.
        asked = [each for each in found if each.standing == "new" and (response, each.id) not in self._stored]
        self._stored.update((response, each.id) for each in asked if response)
        if not asked:
            return []
        caller, route, model = caller_of(event), event.text(events.ROUTE), attributes.get(events.MODEL)
        routed, follows = self._routed(event, payload), tuple((route, each) for each in event.texts(events.ORIGINS))
        call = Call(caller, route, f"/model/{route}", is_local=True, follows=follows, model=model)
        return [
            msgspec.structs.replace(call, tool=LOCAL + each.name, arguments=each.arguments)
            for each in asked
            if not any(self._lists.allows(caller, *listed) for listed in routed.candidates(each.name))
        ]

    def _routed(self, event: IndexedEvent, payload: _Payload) -> RoutedTools:
        while self._waiting and self._waiting[-1].index < event.index:
            listing = self._waiting.pop()
            said = jsontext.value_of(self._read_payload(listing))
            page = listing.text(events.ROUTE), str(jsontext.object_at(said, "input").get("cursor"))
            tools = jsontext.objects_in(jsontext.object_at(said, "output").get("tools"))
            self._pages[outermost(listing.agent)][page] = signatures_in(tools)
        pages = self._pages[outermost(event.agent)].items()
        listed = {(route, name): signed for (route, _), tools in pages for name, signed in tools.items()}
        request = jsontext.leniently(_decode_request, payload.input) or _Request()
        return RoutedTools(listed, bytes(request.tools or request.tool_config), self._patterns)
