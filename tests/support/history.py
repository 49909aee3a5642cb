"""Writes a real, signed log of made-up events, without running a gateway."""

import json
import time
from base64 import b64encode

from click.testing import CliRunner

from wake.schema import events
from wake.schema.events import Event
from wake_collector import keys
from wake_collector.log.storage import open_storage
from wake_collector.log.writer import LogWriter
from wake_collector.provenance.index import Index
from wake_collector.record.canonical import encode_json, signed_bytes
from wake_collector.record.entry import Entry, encode_entry
from wake_collector.record.signing import SvidSigner, set_digest
from wake_collector.record.trust import publish_roots, publish_signer
from wake_gateway.cli.main import wake
from wake_gateway.identity import authority

GATEWAY = "spiffe://wake.local/gateway"
SECOND = 1_000_000_000


class Script:
    """Makes events in the shapes that the gateway gives them. Times are seconds from `epoch_ns`, and run on by one."""

    def __init__(self, epoch_ns=None):
        self.epoch_ns = epoch_ns or time.time_ns() - 20 * 3600 * SECOND
        self.now = 0.0
        self.made = []

    def event(self, kind, agent, payload=None, attributes=(), *, at=None, took=0.1, parents=(), by="proxy", trace=None):
        at = self.now + 1 if at is None else at
        self.now = max(self.now, at + took)
        named = {events.EVENT_ID: events.new_event_id(), events.KIND: kind, events.AGENT: agent, events.CAPTURE: by}
        if parents:
            named[events.PARENTS] = [each if isinstance(each, str) else id_of(each) for each in parents]
        start_ns = self.epoch_ns + int(at * SECOND)
        body = payload if payload is None or isinstance(payload, bytes) else encode_json(payload)
        trace = trace or events.new_trace_id()
        event = Event(
            kind, trace, events.new_span_id(), start_ns, start_ns + int(took * SECOND), named | dict(attributes), body
        )
        self.made.append(event)
        return event

    def tool(self, agent, name, arguments=None, result="ok", attributes=(), **options):
        named = {events.TOOL_NAME: name, events.ORIGINS: [f"tool:{name}"], **dict(attributes)}
        if options.get("by") == "sdk":
            return self.event(events.TOOL_CALL, agent, {"input": arguments or {}, "output": result}, named, **options)
        named = {events.MCP_METHOD: "tools/call", events.CALL_OK: True, **named}
        output = {"content": [{"type": "text", "text": result}]} if isinstance(result, str) else result
        payload = {"input": {"name": name, "arguments": arguments or {}}, "output": output}
        return self.event(events.TOOL_CALL, agent, payload, named, **options)

    def message(self, sender, receiver, text, attributes=(), direction="message", **options):
        said = {"messageId": events.new_event_id(), "role": "ROLE_USER", "parts": [{"text": text}]}
        payload = {"from": sender, "to": receiver, "content": {"message": said} if isinstance(text, str) else text}
        named = {events.A2A_DIRECTION: direction, events.ORIGINS: [f"agent:{sender}"], **dict(attributes)}
        return self.event(events.AGENT_MESSAGE, receiver, payload, named, **{"took": 0, **options})

    def reply(self, message, text, **options):
        receiver = message.attributes[events.ORIGINS][0].removeprefix("agent:")
        sender = message.attributes[events.AGENT]
        return self.message(
            sender, receiver, text, direction="reply", parents=[message], trace=message.trace_id, **options
        )

    def model(self, agent, request, reply, **options):
        return self.event(events.MODEL_CALL, agent, {"input": request, "output": reply}, {events.MODEL: "m"}, **options)

    def memory(self, kind, agent, entry, content, origins=(), attributes=(), **options):
        named = {events.MEMORY_STORE: "notes", events.MEMORY_ENTRY: entry, events.MEMORY_ORIGINS: list(origins)}
        named[events.MEMORY_SHA256] = b64encode(content.encode()).decode()
        if kind == events.MEMORY_READ:
            named[events.ORIGINS] = [f"memory:notes/{entry}"]
        return self.event(kind, agent, {"content": content}, named | dict(attributes), by="memory_adapter", **options)


class History(Script):
    """A Wake folder whose log holds what was scripted, as of the last `flush`."""

    def __init__(self, folder, location=None, epoch_ns=None):
        super().__init__(epoch_ns)
        self.home = folder / ".wake"
        self.home.mkdir(parents=True, exist_ok=True)
        self.config = folder / "wake.toml"
        self.config.write_text(f'[log]\nurl = "{location}"\n' if location else "")
        self.location = location or self.home / "log"
        keys.create(self.home)
        authority.create(self.home)
        publish_roots(self.home / "public", "wake.local", [authority.Authority(self.home).root])
        publish_signer(self.home / "public", events.BY_PROXY, GATEWAY)
        self.gateway = self.new_gateway()
        self.collector = keys.collector_signer(self.home)
        self.forged, self._noticed = set(), set()
        self.inline = True  # Set it to False for a file for each payload, as a collector writes a folder.
        self.index = Index(self.home, self.location)

    def new_gateway(self):
        return SvidSigner(authority.issue_svid(self.home, GATEWAY, 86400))

    def forge(self, event, *, noticed=False):
        """Has it logged with a signature that doesn't hold and, if the collector `noticed`, marked as invalid."""
        self.forged.add(id(event))
        if noticed:
            self._noticed.add(id(event))
        return event

    def flush(self, only=None):
        """Appends the events that are waiting, or `only` those, in the order given."""
        chosen = self.made if only is None else only
        taken = set(map(id, chosen))
        self.made = [each for each in self.made if id(each) not in taken]
        encoded = [encode_entry(self._entry(event), inline=self.inline) for event in chosen]
        writer = LogWriter(open_storage(self.location), keys.log_signer(self.home))
        try:
            if encoded:
                writer.append(
                    [entry for entry, _ in encoded], [payload for _, payload in encoded if payload is not None]
                )
        finally:
            writer.close()
        return self.index

    def wake(self, *arguments, code=0):
        """Runs the command in this process, on all that was scripted, and gives what it printed."""
        self.flush()
        result = CliRunner().invoke(wake, ["--config", str(self.config), *arguments], catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result.output

    def json(self, *arguments, code=0):
        return json.loads(self.wake(*arguments, "--json", code=code))

    def _entry(self, event):
        set_digest(event)
        signed = signed_bytes(event)
        message = b"something else" if id(event) in self.forged else signed
        if event.attributes[events.CAPTURE] == events.BY_PROXY:
            proof = {
                "signature": self.gateway.signature(message),
                "signer": GATEWAY,
                "certificate": self.gateway.certificate,
            }
        else:
            proof = {"signature": b64encode(self.collector.sign(message)).decode(), "signer": self.collector.name}
        return Entry(
            signed=signed,
            attributes=event.attributes,
            trace_id=event.trace_id,
            span_id=event.span_id,
            start_ns=event.start_ns,
            end_ns=event.end_ns,
            payload=event.payload,
            received_ns=time.time_ns(),
            valid=id(event) not in self._noticed,
            **proof,
        )


def id_of(event):
    return event.attributes[events.EVENT_ID]
