"""One server that plays the MCP server, the A2A agents and the model, and notes each call as it arrives."""

import asyncio
import re
import socket

import httptools

from scripts.soaking.evidence import INPUT_TOKENS, OUTPUT_TOKENS
from scripts.soaking.stamped import Connection, stamping_socket

MARK = b"from-upstream"
ACCOUNT = b"GB33BUKB20201555%06d"
"""With the number of the call whose result gives it."""
EVENTS, EVENT_GAP_SECONDS = 4, 0.005
ENDLESS_GAP_SECONDS = 0.01

_TEXT = MARK + b" The order left the warehouse on Tuesday, and the carrier expects to deliver it by Friday." * 6
_WHOLE = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b"
_STREAM = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
_RESULT = b'{"jsonrpc":"2.0","id":@,"result":%b}'
_TOOL = _RESULT % (b'{"content":[{"type":"text","text":"%b"}]}' % _TEXT)
_PAYEE = _RESULT % (b'{"content":[{"type":"text","text":"%b The account is %b now."}]}' % (MARK, ACCOUNT))
_STATUS = _RESULT % (
    b'{"statusUpdate":{"taskId":"task-@","contextId":"%b","status":{"state":"TASK_STATE_%%b"}}}' % MARK
)
_DELTA = (
    b'{"object":"chat.completion.chunk","choices":[{"index":0,"delta":{"content":"%b"},"finish_reason":%%b}]}' % MARK
)
# For each protocol: a whole reply, an event in a stream, and a stream's last events. @ stands for the call's number.
_REPLIES = {
    b"/mcp": (
        _TOOL,
        b'{"jsonrpc":"2.0","method":"notifications/progress","params":{"progressToken":@,"progress":1,"message":"%b"}}'
        % MARK,
        [_TOOL],
    ),
    b"/a2a": (
        _RESULT % (b'{"message":{"messageId":"reply-@","role":"ROLE_AGENT","parts":[{"text":"%b"}]}}' % _TEXT),
        _STATUS % b"WORKING",
        [_STATUS % b"COMPLETED"],
    ),
    b"/v1/": (
        b'{"choices":[{"index":0,"message":{"role":"assistant","content":"%b"},"finish_reason":"stop"}],'
        b'"usage":{"prompt_tokens":%d,"completion_tokens":%d}}' % (_TEXT, INPUT_TOKENS, OUTPUT_TOKENS),
        _DELTA % b"null",
        [_DELTA % b'"stop"', b"[DONE]"],
    ),
}
_find_call = re.compile(rb"soak-(\d+)-(whole|account|stream|endless)").search


class _Server(Connection):
    def __init__(self, sock, arrived):
        super().__init__(sock, httptools.HttpRequestParser)
        self._arrived, self._body = arrived, b""

    def on_url(self, url):
        self._replies = _REPLIES[url[:4]]

    def on_body(self, body):
        self._body += body

    def on_message_complete(self):
        found, self._body = _find_call(self._body), b""
        if found is None:
            # The gateway's own request, to cancel a call that it cut.
            self.write(b"HTTP/1.1 202 Accepted\r\ncontent-length: 0\r\n\r\n")
            return
        self._number, form = found.groups()
        self._arrived(int(self._number), self.received_ns)
        if form in (b"whole", b"account"):
            reply = self._replies[0] if form == b"whole" else _PAYEE % int(self._number)
            body = reply.replace(b"@", self._number)
            self.write(_WHOLE % (len(body), body))
        else:
            self.write(_STREAM)
            self._stream(*((EVENTS, EVENT_GAP_SECONDS) if form == b"stream" else (-1, ENDLESS_GAP_SECONDS)))

    def _stream(self, left, gap):
        _, event, last = self._replies
        data = b"".join(b"data: %b\n\n" % each for each in ([event] if left else last)).replace(b"@", self._number)
        self.write(b"%x\r\n%b\r\n%b" % (len(data), data, b"" if left else b"0\r\n\r\n"))
        if left and self.is_open:
            self._loop.call_later(gap, self._stream, left - 1, gap)


async def serve(port, arrived):
    with stamping_socket() as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(("127.0.0.1", port))
        listener.listen(1024)
        while True:
            _Server((await asyncio.get_running_loop().sock_accept(listener))[0], arrived)
