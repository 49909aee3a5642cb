"""What a breaker compares of a model call: the call itself, and the tool calls whose results it brings."""

import re
from collections.abc import Iterable, Iterator
from hashlib import sha256

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from wake_collector.content.models.api import ModelApi
from wake_collector.content.models.reader import message_segments, reply_segments
from wake_collector.content.segments import REQUEST, RESULT, SAID, Segment
from wake_gateway.brake.policy.verdict import Call
from wake_gateway.brake.spend.known_inputs import digest_of
from wake_gateway.config.patterns import LOCAL, MAX_NAME_LENGTH
from wake_gateway.protocols import jsontext
from wake_gateway.protocols.contexts import HISTORY_KEYS, ModelContext

MAX_TURN_MESSAGES = 64
MAX_READ_BYTES = 1 << 20
"""A larger message is taken for something new."""

_RETRIED = (408, 409, 429)
# Segments hold no pictures or files, and two screenshots must not pass for the same result.
_MEDIA = re.compile(rb'"(?:data|bytes|url|image_url|images|file_id|file_data|result|b64_json)": ?\[?"[^"]*"')

type LocalAnswer = tuple[Call, bytes, str]
"""A call, its result, and a name that is the same when a retried request shows it again."""


def request_gist(context: ModelContext) -> bytes:
    return digest_of(context) if context.count else context.body


def reply_gist(status: int, reply: object, api: ModelApi) -> bytes | None:
    """What the model said and asked for, without ids, times and counts. None after a failure that is worth a retry."""
    if status >= 300 or reply is None:
        return b"%d" % status if 400 <= status < 500 and status not in _RETRIED else None
    said = [(each.role, each.text, each.name, each.arguments) for each in reply_segments(reply, api)]
    return sha256(msgspec.json.encode(said) + _media_in(msgspec.json.encode(reply))).digest()


def local_answers(model_call: Call, context: ModelContext) -> Iterator[LocalAnswer]:
    """The tool calls that the model last asked for, if the context ends with their results."""
    count, messages = _last_messages(context)
    requests, results, media = list[Segment](), list[Segment](), b""
    for message in messages if count > 1 else ():
        if len(message) > MAX_READ_BYTES:
            yield replace(model_call, tool=LOCAL, is_local=True, arguments=None), sha256(message).digest(), f"{count}"
            return
        segments = message_segments(jsontext.value_of(message))
        asked = [each for each in segments if each.role == REQUEST]
        if not asked and (requests or (not results and any(each.role == SAID for each in segments))):
            break
        requests[:0] = asked
        if answered := [each for each in segments if each.role == RESULT]:
            results[:0] = answered
        if not asked:
            media += _media_in(message)
        elif results and {each.call for each in results} <= {each.call for each in requests if each.call}:
            break
    by_id = {each.call: each for each in requests if each.call}
    for place, result in enumerate(results):
        has_ids = len(by_id) == len(requests) and result.call in by_id
        if request := by_id[result.call] if has_ids else requests[place] if place < len(requests) else None:
            tool, arguments = (LOCAL + request.name)[:MAX_NAME_LENGTH], b'"%d"' % request.arguments
            digest = sha256(result.text.encode(errors="surrogatepass") + media).digest()
            call = replace(model_call, tool=tool, is_local=True, arguments=arguments)
            yield call, digest, f"{count} {place} {result.call[:100]!a} {request.arguments} {digest[:8].hex()}"


def _last_messages(context: ModelContext) -> tuple[int, Iterable[Raw]]:
    """How many there are in all, and the last of them, newest first."""
    if count := context.count:
        return count, map(context.message, range(count)[: -MAX_TURN_MESSAGES - 1 : -1])
    history = next((context.members[key] for key in HISTORY_KEYS if key in context.members), b"")
    messages = jsontext.all_items(history) or []
    return len(messages), messages[: -MAX_TURN_MESSAGES - 1 : -1]


def _media_in(text: bytes | Raw) -> bytes:
    return b"".join(_MEDIA.findall(text))
