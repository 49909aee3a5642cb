"""The most that a model request can use, as far as the request shows."""

import json
import re
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import Any

import msgspec
from msgspec import Raw

from wake.schema import events
from wake_collector.content.models.api import Asked, Use
from wake_collector.content.models.registry import Endpoint
from wake_collector.content.models.usage import Usage, count
from wake_gateway.protocols import jsontext
from wake_gateway.protocols.contexts import ModelContext

COUNTED_USES = (Use.CHAT, Use.COMPLETION, Use.EMBEDDING)
TOKENS_PER_PICTURE = 6000
TOOL_PROMPT_TOKENS = 1000
"""For the instructions that a provider adds to a request that has tools."""
MAX_OPTIONS_BYTES = 1 << 20
MAX_CACHED_KEYS_LENGTH = 1024

_PICTURE = re.compile(
    rb'"(?:(?:data|bytes)": ?"|(?:image_)?url": ?"data:image/\w+;base64,)(?:iVBORw0KGgo|/9j/|R0lGOD|UklGR)[\w+/=-]*+"'
)
_MODELS_PART = re.compile(r"(\d{1,16}) (\d{1,16}) (\d{1,16}) (\d{1,16}) (.+)")
_GEMINI = ("generationConfig", "generation_config")
# By the start of an API's name. A server ignores another API's cap.
_CAPS = {
    "openai.responses": ["max_output_tokens"],
    "openai": ["max_tokens", "max_completion_tokens"],
    # Bedrock's `invoke` goes by this name for every maker. Those refuse a key that they don't know.
    "anthropic": ["max_tokens", "max_gen_len", "inferenceConfig.maxTokens", "textGenerationConfig.maxTokenCount"],
    "gemini": [f"{outer}.{inner}" for outer in _GEMINI for inner in ("maxOutputTokens", "max_output_tokens")],
    "bedrock": ["inferenceConfig.maxTokens"],
    "ollama": ["options.num_predict"],
}
_CHOICES = ("n", "best_of", "generationConfig.candidateCount")
_COUNTS = (
    *(events.INPUT_TOKENS, events.OUTPUT_TOKENS),
    *(events.CACHE_READ_TOKENS, events.CACHE_WRITE_TOKENS, events.REASONING_TOKENS),
)


class Demand(msgspec.Struct, frozen=True):
    """What a model request may use. `output` is the cap on each of its `replies`, or None if it sets none."""

    provider: str
    model: str
    input: int
    output: int | None
    replies: int = 1
    has_unseen_input: bool = False
    """Whether the provider may add input that the request doesn't hold: a stored context, or its tools' results."""
    fallbacks: tuple[tuple[str, int | None], ...] = ()
    """The other models that may be tried, each with its `output`. One that the provider chooses has no name."""
    context: ModelContext | None = None

    @property
    def attempts(self) -> tuple[tuple[str, int | None], ...]:
        return (self.model, self.output), *self.fallbacks


class EstimatedUsage(Usage):
    """Usage that is wholly or partly Wake's estimate."""


def of_request(endpoint: Endpoint, model: str | None, asked: Asked, context: ModelContext) -> Demand | None:
    """None for a request that uses no tokens."""
    if endpoint.use not in COUNTED_USES:
        return None
    members, has_more = context.members, bool(asked.ids or asked.tools or asked.sources)
    cap = 0 if endpoint.use is Use.EMBEDDING else output_cap(endpoint.api.name, members)
    fallbacks = tuple((each.model or "", each.max_tokens or cap) for each in asked.fallbacks) if asked.fallbacks else ()
    most = _most_in(context)
    return Demand(endpoint.provider, model or "", most, cap, replies(members), has_more, fallbacks, context)


def of_unknown_api(provider: str, body: bytes) -> Demand | None:
    """Beneath a route's `paths`, a request is a call to a model if it names one."""
    model = jsontext.text_at(jsontext.value_of(body), "model")
    return Demand(provider, model, most_input(body), None) if model else None


def most_input(text: bytes) -> int:
    """No token is shorter than a byte."""
    return len(text) + _for_pictures(text)


def _most_in(context: ModelContext) -> int:
    """Of a long conversation, only the new messages are searched for pictures."""
    members = context.members
    tokens = len(context.body) + TOOL_PROMPT_TOKENS * ("tools" in members or "toolConfig" in members)
    if not context.count:
        return tokens + _for_pictures(context.body)
    standing, history = context.standing, context.history_key
    tokens += context.remember("pictures", standing, lambda: sum(map(_for_pictures, standing.values())))
    tokens += sum([_for_pictures(text) for key, text in members.items() if key != history and key not in standing])
    return tokens + context.fold("pictures", None, 0, lambda found, at: found + _for_pictures(context.message(at)))


def _for_pictures(text: bytes | Raw) -> int:
    """How many more tokens than bytes its pictures may take."""
    return len(found := _PICTURE.findall(text)) * TOKENS_PER_PICTURE - sum(map(len, found))


def output_cap(api: str, members: jsontext.Members) -> int | None:
    """The highest that a server could read. Some take 0 and -1 for no cap."""
    paths = _cap_paths(api)
    caps, is_capped = [], False
    for spelt, value in _values_at(paths, members):
        if value is not None:
            caps.append(_whole(value))
            is_capped = is_capped or spelt in paths
    return max(caps) if is_capped and all(caps) else None


def replies(members: jsontext.Members) -> int:
    """A request may ask for several, and a completion for several to each of a list of prompts."""
    choices = 1
    for _, value in _values_at(_CHOICES, members):
        choices = max(choices, _whole(value))
    prompts = jsontext.value_of(members["prompt"]) if "prompt" in members else None
    is_batch = isinstance(prompts, list) and prompts and not isinstance(prompts[0], int)
    return choices * (len(prompts or ()) if is_batch else 1)


def usage_in(attributes: Mapping[str, Any]) -> Usage | None:
    """The tokens that a model call's event gives, if any."""
    if events.INPUT_TOKENS not in attributes and events.OUTPUT_TOKENS not in attributes:
        return None
    kind = EstimatedUsage if events.USAGE_ESTIMATED in attributes else Usage
    sent, received, read, written, reasoning = [count(attributes, key) if key in attributes else 0 for key in _COUNTS]
    usage = kind(sent, received, read, written, reasoning)
    if isinstance(parts := attributes.get(events.USAGE_BY_MODEL), list):
        found = filter(None, (_MODELS_PART.fullmatch(str(part)) for part in parts))
        usage.by_model = tuple((m[5], Usage(int(m[1]), int(m[2]), int(m[3]), int(m[4]))) for m in found)
    return usage


def by_model(usage: Usage) -> list[tuple[str | None, Usage]]:
    """The parts of a call that are priced apart. None stands for the model of whatever the reply didn't divide."""
    if not usage.by_model:
        return [(None, usage)]
    rest = Usage(usage.input, usage.output, usage.cache_read, usage.cache_write)
    for _, part in usage.by_model:
        for key in ("input", "output", "cache_read", "cache_write"):
            setattr(rest, key, max(getattr(rest, key) - getattr(part, key), 0))
    return [*usage.by_model, *([(None, rest)] if rest.input or rest.output else [])]


@cache
def _cap_paths(api: str) -> tuple[str, ...]:
    return next((tuple(paths) for start, paths in _CAPS.items() if api.startswith(start)), ())


def _values_at(paths: tuple[str, ...], members: jsontext.Members) -> list[tuple[str, object]]:
    """Each spelling of the paths with its value, and again each time that a key is repeated."""
    keys, found = tuple(members), list[tuple[str, object]]()
    # The caller chooses the keys, and must not choose the size of the cache.
    spell = _cached_spellings if len("".join(keys)) + len(keys) <= MAX_CACHED_KEYS_LENGTH else _spellings
    for key, inner in spell(paths, keys):
        if len(text := members[key]) <= MAX_OPTIONS_BYTES:
            try:
                value = int(data) if (data := bytes(text)).isdigit() else json.loads(data, object_pairs_hook=tuple)
            except (ValueError, RecursionError):
                value = 0
            if not inner:
                found.append((key, value))
            elif isinstance(value, tuple):
                found += [(f"{key}.{name}", each) for name, each in value if _folded(name) == inner]
    return found


def _spellings(paths: tuple[str, ...], keys: tuple[str, ...]) -> list[tuple[str, str]]:
    """Each key that a server could take for the start of a path, with the rest of that path."""
    steps = dict.fromkeys(_folded(path).partition(".") for path in paths)
    return [(key, inner) for outer, _, inner in steps for key in keys if _folded(key) == outer]


_cached_spellings = lru_cache(256)(_spellings)


def _folded(key: str) -> str:
    return key.casefold().replace("_", "")


def _whole(value: Any) -> int:
    """Zero unless it is a positive number. Some servers take one in quotes."""
    try:
        return max(int(float(value)), 0)
    except (TypeError, ValueError, OverflowError):
        return 0
