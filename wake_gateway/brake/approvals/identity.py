"""Decides which calls are the same call, so that an approval covers one and its repeats, and nothing else."""

import json
from typing import Any

import msgspec

from wake.schema.link import PARENTS_KEY, TRACEPARENT
from wake_gateway.brake.policy.arguments import ArgumentReader
from wake_gateway.brake.policy.verdict import Call
from wake_gateway.brake.state.key import StateKey
from wake_gateway.config.policies.conditions import Undecided
from wake_gateway.protocols.jsontext import object_at

# A float would make one number of two that differ in a late digit.
_reader = ArgumentReader(parse_float=msgspec.Raw)


def key_of(call: Call, request: str, key: StateKey) -> str:
    """`request` is the HTTP method and URL. Spacing and the order of keys make no difference. Raises Ambiguous."""
    caller, text = call.caller, bytes(call.arguments or b"")
    same = (caller.name, caller.subject, caller.actors, caller.clients, call.route, call.tool, call.receiver, request)
    try:
        arguments = b"json " + msgspec.json.encode(_without_ids(call, _reader.read(text)), order="sorted")
    except (Undecided, UnicodeError, RecursionError):
        arguments = b"bytes " + text
    # A plain digest would confirm a guess at an argument that redaction keeps out of the state.
    return key.digest(json.dumps(same).encode() + arguments)


def _without_ids(call: Call, arguments: Any) -> Any:
    """Drops what a client makes anew each time that it sends the same message."""
    if call.is_message:
        message = object_at(arguments, "message")
        message.pop("messageId", None)
        for key in (TRACEPARENT, PARENTS_KEY):
            object_at(message, "metadata").pop(key, None)
    return arguments
