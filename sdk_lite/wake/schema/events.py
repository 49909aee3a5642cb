"""The event vocabulary: what an event is, its kinds, and the names of its attributes."""

import os
from typing import Any, Final

import msgspec

# Kinds.
MODEL_CALL: Final = "model_call"
TOOL_CALL: Final = "tool_call"
AGENT_MESSAGE: Final = "agent_message"
MEMORY_READ: Final = "memory_read"
MEMORY_WRITE: Final = "memory_write"
DENIED: Final = "denied"
BRAKE: Final = "brake"
TOOL_LISTING: Final = "tool_listing"
GAP: Final = "gap"
MCP_MESSAGE: Final = "mcp_message"
ERASURE: Final = "erasure"

# Captures.
BY_SDK: Final = "sdk"
BY_PROXY: Final = "proxy"
BY_MEMORY_ADAPTER: Final = "memory_adapter"
BY_COLLECTOR: Final = "collector"

EVENT_ID: Final = "wake.event.id"
KIND: Final = "wake.event.kind"
CAPTURE: Final = "wake.capture"
PARENTS: Final = "wake.parents"
ORIGINS: Final = "wake.origins"
ROUTE: Final = "wake.route"

AGENT: Final = "wake.agent.id"
INSTANCE: Final = "wake.agent.instance"
LINEAGE: Final = "wake.agent.lineage"
UNDER: Final = "wake.agent.under"

TOKEN_SUBJECT: Final = "wake.token.subject"
TOKEN_ACTORS: Final = "wake.token.actors"
TOKEN_ACTORS_CUT: Final = "wake.token.actors_cut"
TOKEN_ID: Final = "wake.token.id"
TOKEN_EXPIRES: Final = "wake.token.expires_unix"
TOKEN_BOUND: Final = "wake.token.bound"

CALL_OK: Final = "wake.call.ok"
CALL_INTERRUPTED: Final = "wake.call.interrupted"
CALL_CONTINUES: Final = "wake.call.continues"
CALL_LOCAL: Final = "wake.call.local"
"""True on the verdict on a call that a model asked its agent to run."""
CALL_LOCAL_JUDGED: Final = "wake.call.local_judged"
"""True on a model call whose reply's local calls were judged, and so have events of their own."""
MCP_METHOD: Final = "wake.mcp.method"
MCP_SERVER: Final = "wake.mcp.server"
MCP_SESSION: Final = "wake.mcp.session"
A2A_DIRECTION: Final = "wake.a2a.direction"
A2A_TASK_ID: Final = "wake.a2a.task_id"
A2A_TASK_STATE: Final = "wake.a2a.task_state"
MODEL_API: Final = "wake.model.api"
PROVIDER_TOOLS: Final = "wake.model.provider_tools"
USAGE_ESTIMATED: Final = "wake.usage.estimated"
USAGE_BY_MODEL: Final = "wake.usage.by_model"
"""For each model that a request with fallbacks used: "INPUT OUTPUT CACHE_READ CACHE_WRITE MODEL"."""

HALT_ID: Final = "wake.brake.halt_id"
DENIED_COUNT: Final = "wake.denied.count"
RECEIVER: Final = "wake.brake.receiver"
WOULD_DENY: Final = "wake.brake.would_deny"
RULES: Final = "wake.brake.rules"
APPROVAL: Final = "wake.brake.approval"
BRAKE_ACTION: Final = "wake.brake.action"
BRAKE_ID: Final = "wake.brake.id"
BRAKE_EPOCH: Final = "wake.brake.epoch"
BRAKE_STORE: Final = "wake.brake.store"
OPERATOR: Final = "wake.brake.operator"

MEMORY_STORE: Final = "wake.memory.store"
MEMORY_ENTRY: Final = "wake.memory.entry"
MEMORY_SHA256: Final = "wake.memory.sha256"
MEMORY_ORIGINS: Final = "wake.memory.origins"
MEMORY_LABELED: Final = "wake.memory.labeled"
MEMORY_CHANGED: Final = "wake.memory.changed"
MEMORY_DELETED: Final = "wake.memory.deleted"
MEMORY_REFUSED: Final = "wake.memory.refused"
MEMORY_ROLLBACK_TO: Final = "wake.memory.rollback_to"

PAYLOAD: Final = "wake.payload"
PAYLOAD_SHA256: Final = "wake.payload.sha256"
PAYLOAD_FORMAT: Final = "wake.payload.format"
PAYLOAD_BYTES: Final = "wake.payload.bytes"
PAYLOAD_REDACTED: Final = "wake.payload.redacted"

ERASURE_ENTRIES: Final = "wake.erasure.entries"
ERASURE_COUNT: Final = "wake.erasure.count"
ERASURE_OPERATOR: Final = "wake.erasure.operator"
ERASURE_REASON: Final = "wake.erasure.reason"

SIGNER: Final = "wake.signer"
SIGNATURE: Final = "wake.signature"
CERTIFICATE: Final = "wake.signature.certificate"
SIGNATURE_VALID: Final = "wake.signature.valid"
SIGNATURE_ERROR: Final = "wake.signature.error"
RECEIVED: Final = "wake.received_unix_nano"
SENDER: Final = "wake.sender"
LATE: Final = "wake.late"
TRUE_START: Final = "wake.late.start_unix_nano"
TRUE_END: Final = "wake.late.end_unix_nano"
GAP_EVENTS: Final = "wake.gap.events"
GAP_REASON: Final = "wake.gap.reason"
INVALID_REASON: Final = "wake.invalid.reason"
ATTRIBUTES_CUT: Final = "wake.attributes.cut"
ATTRIBUTES_REMOVED: Final = "wake.attributes.removed"

OPERATION: Final = "gen_ai.operation.name"
AGENT_NAME: Final = "gen_ai.agent.name"
MODEL: Final = "gen_ai.request.model"
TOOL_NAME: Final = "gen_ai.tool.name"
TOOL_CALL_ID: Final = "gen_ai.tool.call.id"
INPUT_TOKENS: Final = "gen_ai.usage.input_tokens"
OUTPUT_TOKENS: Final = "gen_ai.usage.output_tokens"
CACHE_READ_TOKENS: Final = "gen_ai.usage.cache_read.input_tokens"
CACHE_WRITE_TOKENS: Final = "gen_ai.usage.cache_creation.input_tokens"
REASONING_TOKENS: Final = "gen_ai.usage.reasoning.output_tokens"
PROVIDER: Final = "gen_ai.provider.name"
RESPONSE_ID: Final = "gen_ai.response.id"
RESPONSE_MODEL: Final = "gen_ai.response.model"

# Every string above, to tell Wake's own attribute names from an app's.
VOCABULARY: Final = frozenset(value for value in list(globals().values()) if isinstance(value, str))

# The SDK's limits on one event. A log entry holds 64 KiB, and each parent takes 39 bytes of it.
MAX_PARENTS: Final = 1024
MAX_PAYLOAD_BYTES: Final = 4 << 20


class Event(msgspec.Struct, array_like=True):
    """One span. Ids are lowercase hex. `payload` is the attribute `wake.payload`, held apart as it is never signed."""

    name: str
    trace_id: str
    span_id: str
    start_ns: int
    end_ns: int
    attributes: dict[str, Any]
    payload: bytes | None = None
    parent_span_id: str = ""


def new_event_id() -> str:
    return new_ids()[0]


def new_ids() -> tuple[str, str, str]:
    """An event's id, which is a version 4 UUID, a trace's and a span's, from one system call."""
    digits = os.urandom(40).hex()
    event_id = f"{digits[:8]}-{digits[8:12]}-4{digits[13:16]}-a{digits[17:20]}-{digits[20:32]}"
    return event_id, digits[32:64], digits[64:]


def new_trace_id() -> str:
    return os.urandom(16).hex()


def new_span_id() -> str:
    return os.urandom(8).hex()
