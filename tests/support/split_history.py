"""A scripted log whose payloads are files, split as a gateway splits them, and which can be erased."""

import json
import math
import time

from tests.support.history import History, id_of
from wake.schema import events
from wake_collector import keys
from wake_collector.log.storage import open_storage
from wake_collector.log.tiles import payload_path
from wake_collector.log.writer import LogWriter
from wake_collector.record import parts
from wake_collector.record.entry import encode_entry
from wake_collector.record.erasure import erasure_entries
from wake_gateway.capture.splitting import Splitter, join, literal
from wake_gateway.protocols.contexts import ModelContext


class SplitHistory(History):
    def __init__(self, folder, epoch_ns=None):
        super().__init__(folder, epoch_ns=epoch_ns)
        self.inline = False
        self._known, self._logged = {}, []

    def model(self, agent, request, reply, **options):
        """`request` may be JSON already."""
        request = request if isinstance(request, bytes) else json.dumps(request).encode()
        splitter = Splitter(self._known.get, math.inf)
        context = splitter.context(ModelContext.read(request, frozenset()).divide())
        output = splitter.value(json.dumps(reply).encode())
        whole = join([literal(b'{"input":'), context, literal(b',"output":'), output, literal(b"}")])
        self._known |= splitter.learnt
        for digest, part in splitter.parts.items():
            self.file(digest).parent.mkdir(parents=True, exist_ok=True)
            self.file(digest).write_bytes(part.data)
        named = {events.MODEL: "m", events.PAYLOAD_FORMAT: parts.FORMAT, events.PAYLOAD_BYTES: whole.size}
        return self.event(events.MODEL_CALL, agent, b"[%b]" % whole.pieces, named, **options)

    def file(self, digest):
        return self.home / "log" / payload_path(digest)

    def flush(self, only=None):
        self._logged += map(id_of, self.made if only is None else only)
        return super().flush(only)

    def erase(self, *erased, key=None):
        """Logs the erasure, and deletes each event's own file."""
        self.flush()
        indexes = [self._logged.index(id_of(each)) for each in erased]
        (entry,) = erasure_entries(key or self.collector, indexes, "dana", "asked to be forgotten", time.time_ns())
        with LogWriter(open_storage(self.location), keys.log_signer(self.home)) as writer:
            writer.append([encode_entry(entry)[0]])
        self._logged.append(None)
        for each in erased:
            self.file(each.attributes[events.PAYLOAD_SHA256]).unlink(missing_ok=True)

    def index_bytes(self):
        return b"".join(path.read_bytes() for path in (self.home / "index").iterdir())
