"""Serves an ASGI app on a free loopback port, from a thread."""

import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import uvicorn
from starlette.applications import Starlette

from wake_collector.errors import WakeError


@contextmanager
def serving(make_app: Callable[[str], Starlette]) -> Iterator[str]:
    """`make_app` is given the URL, since an agent's card must state it."""
    with socket.create_server(("127.0.0.1", 0)) as listening:
        url = f"http://127.0.0.1:{listening.getsockname()[1]}"
        server = uvicorn.Server(uvicorn.Config(make_app(url), log_config=None, timeout_graceful_shutdown=1, ws="none"))
        thread = threading.Thread(target=server.run, args=([listening],), daemon=True)
        thread.start()
        while not server.started:
            if not thread.is_alive():
                raise WakeError(f"the server for {url} didn't start")
            time.sleep(0.01)
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()
