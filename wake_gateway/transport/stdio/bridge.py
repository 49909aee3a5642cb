"""`wake stdio`: carries a stdio client's lines to an MCP route, and what comes back to its stdout, both unchanged."""

import asyncio
import codecs
import ssl
import sys
import threading
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import CancelledError
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any
from urllib.parse import urljoin

import httpx

from wake_collector.errors import WakeError
from wake_gateway.protocols import jsonrpc, jsontext, mcp, sse
from wake_gateway.protocols.http import MAX_BODY_BYTES, Problem, Refused, size_in_words
from wake_gateway.transport.stdio import messages
from wake_gateway.transport.stdio.messages import Message, encode
from wake_gateway.transport.stdio.routing_headers import RoutingHeaders

CONNECT_SECONDS = 30
RETRY_SECONDS = 1
LAST_CALLS_SECONDS = 30
"""When stdin closes, calls under way get this long to finish."""
_NO_ENDPOINT = (400, 404, 405)
_ENDED = "The session with the route has ended."
_BROKEN = (httpx.HTTPError, OSError, Refused, WakeError)


class Bridge:
    """The HTTP side of one client: its session, its calls under way, and the stream on which it listens."""

    def __init__(
        self, http: httpx.AsyncClient, url: str, token: Callable[[], str], write: Callable[[bytes], None]
    ) -> None:
        self._http, self._url, self._token, self._write = http, url, token, write
        self._session: dict[bytes, bytes] = {}
        """The headers that each request of the session carries."""
        self._greeting = b""
        self._endpoint: str | None = None
        """Where requests go when the route's server speaks HTTP+SSE."""
        self._on_stream: dict[str, jsonrpc.Id] = {}
        """The requests whose answers are then due on its stream."""
        self._settled = asyncio.Event()
        """Set whenever one of those is no longer due."""
        self._renewing = asyncio.Lock()
        self._listening: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._stateless: dict[str, asyncio.Task[None]] = {}
        self._routing = RoutingHeaders()

    async def take(self, line: bytes) -> None:
        """Requests run side by side. All else is delivered before the next line is taken, so it keeps its order."""
        if not (sent := jsonrpc.read_server_messages(line)):
            self._write(encode(jsonrpc.error_for(None, Problem(400, "This line is not JSON-RPC."), -32700)))
            return
        first, params = sent[0], messages.read_params(sent[0].params)
        if first.method == messages.CANCELLED:
            self._settle(cancelled := jsonrpc.id_key(jsontext.value_of(params.request_id)))
            # With no session, HTTP cancels a call by hanging up.
            if (call := self._stateless.get(cancelled)) is not None:
                call.cancel()
            if call is not None or not self._greeting:
                return
        if first.method == messages.INITIALIZE or not _request_ids(sent):
            await self._post(line, sent)
            return
        task = self._begin(self._post(line, sent))
        if params.meta.version:
            self._stateless[key := jsonrpc.id_key(first.id)] = task
            task.add_done_callback(lambda _: self._stateless.pop(key, None))

    async def close(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(LAST_CALLS_SECONDS):
                if self._tasks:
                    await asyncio.wait(self._tasks)
                # On HTTP+SSE a call's own request ends before its answer comes.
                while self._on_stream:
                    self._settled.clear()
                    await self._settled.wait()
        for task in (*self._tasks, *filter(None, [self._listening])):
            task.cancel()
        if mcp.SESSION_HEADER in self._session:
            with suppress(*_BROKEN):
                await self._http.delete(self._url, headers=self._headers(), timeout=CONNECT_SECONDS)

    def _begin(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _post(self, line: bytes, sent: list[Message]) -> None:
        """Every request gets an answer: the route's, or else an error that says why not."""
        awaited, first = _request_ids(sent), sent[0]
        try:
            if first.method == messages.INITIALIZE:
                self._greeting = line
                why = await self._initialize(awaited, is_wanted=True)
            else:
                why = await self._send_in_session(line, first, awaited)
        except WakeError as error:
            why = f"Wake has no token to send: {error}."
        except _BROKEN as error:
            why = f"Wake's gateway at {self._url} gave no complete reply ({str(error) or 'no reason given'}). Is it up?"
        if first.method == messages.INITIALIZED:
            self._listen()
        if why:
            self._fail(awaited, why)

    def _fail(self, awaited: dict[str, jsonrpc.Id], why: str) -> None:
        for key, request_id in list(awaited.items()):
            self._settle(key)
            self._write(encode(jsonrpc.error_for(request_id, Problem(502, why))))

    def _settle(self, key: str) -> None:
        self._on_stream.pop(key, None)
        self._settled.set()

    async def _send_in_session(self, line: bytes, first: Message, awaited: dict[str, jsonrpc.Id]) -> str:
        """A stdio client can't begin a session again, as after the gateway's restart, so this does it in its place."""
        async with self._renewing:
            session = self._session
        if (why := await self._send(line, first, awaited)) is not None:
            return why
        async with self._renewing:
            if self._session is session:
                await self._renew()
        return _ENDED if (why := await self._send(line, first, awaited)) is None else why

    async def _send(self, line: bytes, first: Message, awaited: dict[str, jsonrpc.Id]) -> str | None:
        """Why no answer came, or "" if none is due on this reply. None if the session is gone and nothing has run."""
        headers = self._headers() | self._routing.headers_for(first)
        self._on_stream |= awaited if self._endpoint else {}
        async with self._open("POST", self._endpoint or self._url, headers, line) as reply:
            if reply.status_code == 404 and (mcp.SESSION_HEADER in headers or self._endpoint):
                return None
            return await self._read(reply, first, awaited)

    async def _read(
        self, reply: httpx.Response, first: Message, awaited: dict[str, jsonrpc.Id], shows: bool = True
    ) -> str:
        why = f"The route answered HTTP {reply.status_code}, with no answer to this request."
        async for text in self._messages(reply, awaited):
            found = jsonrpc.read_server_messages(text) or []
            answers = [each for each in found if each.method is None and (each.result or each.error)]
            if answers and jsonrpc.id_key(answers[0].id) not in awaited and reply.is_error:
                # Such an error comes before the request is read, and so can't name it.
                why = jsontext.text_at(jsontext.value_of(answers[0].error), "message") or why
                continue
            for answer in answers:
                awaited.pop(key := jsonrpc.id_key(answer.id), None)
                self._settle(key)
                self._learn(first, answer)
            if answers and not shows:
                continue
            if answers or any(each.method for each in found):
                self._write(text)
        return "" if reply.status_code == 202 else why

    def _learn(self, request: Message, answer: Message) -> None:
        if request.method == mcp.TOOLS_LIST:
            self._routing.learn(answer)
        elif request.method == messages.INITIALIZE:
            version = jsontext.text_at(jsontext.value_of(answer.result), "protocolVersion")
            self._session |= {b"mcp-protocol-version": mcp.header_value(version)} if version else {}

    async def _messages(self, reply: httpx.Response, awaited: dict[str, jsonrpc.Id]) -> AsyncIterator[bytes]:
        """A server may end a call's stream early, and expect to be asked for the rest."""
        if not _is_stream(reply):
            yield await reply.aread()
            return
        last_id = None
        async for event in _events(reply):
            last_id = event.id or last_id
            yield event.data
        while awaited and last_id:
            await asyncio.sleep(RETRY_SECONDS)
            async with self._open("GET", self._url, self._headers() | {b"last-event-id": last_id}) as rest:
                if not _is_stream(rest):
                    return
                async for event in _events(rest):
                    last_id = event.id or last_id
                    yield event.data
                    if not awaited:
                        return

    async def _initialize(self, awaited: dict[str, jsonrpc.Id], *, is_wanted: bool) -> str:
        """Tries Streamable HTTP and then HTTP+SSE, as MCP says. The client sees the answer only if `is_wanted`."""
        if self._listening is not None:
            self._listening.cancel()
        self._session, self._endpoint, self._listening = {}, None, None
        first = Message(method=messages.INITIALIZE)
        async with self._open("POST", self._url, self._headers(), self._greeting) as reply:
            if session := reply.headers.get("mcp-session-id"):
                self._session[mcp.SESSION_HEADER] = session.encode()
            if reply.status_code in _NO_ENDPOINT:
                opened: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
                self._listening = asyncio.create_task(self._read_http_sse(opened, set(() if is_wanted else awaited)))
                self._endpoint = await opened
            if self._endpoint is None:
                return await self._read(reply, first, awaited, is_wanted)
        return await self._send(self._greeting, first, awaited) or ""

    async def _renew(self) -> None:
        """If it fails, the lost session stays in place, so that the next call tries again."""
        lost = self._session, self._endpoint
        awaited = _request_ids(jsonrpc.read_server_messages(self._greeting) or [])
        try:
            await self._initialize(awaited, is_wanted=False)
        finally:
            if not (self._session or self._endpoint):
                self._session, self._endpoint = lost
        initialized = Message(method=messages.INITIALIZED)
        await self._send(messages.line_for(initialized, None), initialized, {})
        self._listen()

    def _listen(self) -> None:
        if self._listening is None and mcp.SESSION_HEADER in self._session:
            self._listening = asyncio.create_task(self._read_stream())

    async def _read_stream(self) -> None:
        """Opens it again whenever it is cut, as by a halt, unless the server has none."""
        while True:
            with suppress(*_BROKEN):
                async with self._open("GET", self._url, self._headers()) as reply:
                    if reply.status_code in _NO_ENDPOINT:
                        return
                    async for event in _events(reply):
                        self._write(event.data)
            await asyncio.sleep(RETRY_SECONDS)

    async def _read_http_sse(self, opened: asyncio.Future[str | None], hidden: set[str]) -> None:
        """`hidden` has the id of a repeated `initialize`, whose answer the client has had."""
        with suppress(*_BROKEN):
            async with self._open("GET", self._url, self._headers()) as reply:
                async for event in _events(reply):
                    if opened.done():
                        self._take_from_stream(event.data, hidden)
                    elif event.name == b"endpoint":
                        opened.set_result(urljoin(self._url, event.data.decode(errors="replace")))
                    else:
                        break
        if not opened.done():
            opened.set_result(None)
        self._fail(self._on_stream, _ENDED)

    def _take_from_stream(self, text: bytes, hidden: set[str]) -> None:
        answered = {jsonrpc.id_key(each.id) for each in jsonrpc.read_server_messages(text) or () if not each.method}
        for key in answered:
            self._settle(key)
        if hidden & answered:
            hidden.clear()
        else:
            self._write(text)

    def _headers(self) -> dict[bytes, bytes]:
        token = self._token()
        credential = {b"authorization": f"Bearer {token}".encode()} if token else {}
        return {b"accept": b"application/json, text/event-stream", **credential, **self._session}

    def _open(
        self, method: str, url: str, headers: dict[bytes, bytes], body: bytes | None = None
    ) -> AbstractAsyncContextManager[httpx.Response]:
        typed = headers | {b"content-type": b"application/json"} if body else headers
        return self._http.stream(method, url, headers=typed, content=body)


async def serve(url: str, token: Callable[[], str], tls: ssl.SSLContext | None) -> None:
    """Until stdin closes."""
    loop, lines = asyncio.get_running_loop(), asyncio.Queue[bytes](16)
    # A thread can read a file or a terminal too, which asyncio's pipes can't.
    threading.Thread(target=_read_stdin, args=(loop, lines), daemon=True).start()
    timeout, limits = httpx.Timeout(None, connect=CONNECT_SECONDS), httpx.Limits(max_connections=None)
    async with httpx.AsyncClient(timeout=timeout, limits=limits, verify=tls or False, trust_env=False) as http:
        bridge = Bridge(http, url, token, _write_line)
        try:
            while line := await lines.get():
                if len(line) > MAX_BODY_BYTES:
                    raise WakeError(f"the client sent a line longer than {size_in_words(MAX_BODY_BYTES)}")
                if line := line.removeprefix(codecs.BOM_UTF8).strip():
                    await bridge.take(line)
        finally:
            await bridge.close()


def _read_stdin(loop: asyncio.AbstractEventLoop, lines: asyncio.Queue[bytes]) -> None:
    # Python can't shut down while a thread is reading sys.stdin itself.
    with open(0, "rb", closefd=False) as stdin, suppress(RuntimeError, CancelledError):
        while True:
            line = stdin.readline(MAX_BODY_BYTES + 1)
            asyncio.run_coroutine_threadsafe(lines.put(line), loop).result()
            if not line:
                return


def _write_line(text: bytes) -> None:
    if text:
        sys.stdout.buffer.write(text.replace(b"\n", b" ").replace(b"\r", b" ") + b"\n")
        sys.stdout.buffer.flush()


def _request_ids(sent: list[Message]) -> dict[str, jsonrpc.Id]:
    return {jsonrpc.id_key(each.id): each.id for each in sent if each.method is not None and each.id is not None}


def _is_stream(reply: httpx.Response) -> bool:
    return str(reply.headers.get("content-type", "")).lower().startswith("text/event-stream")


async def _events(reply: httpx.Response) -> AsyncIterator[sse.SseEvent]:
    splitter = sse.SseSplitter()
    async for chunk in reply.aiter_bytes():
        for event in splitter.feed(chunk):
            if event.id or (event.data and event.name in (b"", b"message", b"endpoint")):
                yield event
