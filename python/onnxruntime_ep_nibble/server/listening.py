"""Runs the application on Uvicorn, until a signal or the engine's end."""

import gc
import resource
import signal
import socket
import sys
from types import FrameType
from typing import Protocol

import uvicorn
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from .policy import MAX_HEAD_BYTES, STALL_SECONDS

# Longer than clients keep an idle connection, or one could send a request just as it is closed.
_KEEP_ALIVE_SECONDS = 75
_FAREWELL_SECONDS = 5  # For the errors to reach their clients, once the engine has stopped.


class Application(Protocol):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None: ...

    def has_failed(self) -> bool:
        """In the event loop."""

    def check(self) -> None:
        """Raises the cause, if it has failed."""

    def kill(self) -> None:
        """The open requests then fail."""


def reserve(host: str, port: int) -> socket.socket:
    """Takes the port, which refuses connections until `serve`."""
    try:
        family, kind, protocol, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        listener = socket.socket(family, kind, protocol)
        # The option lets a server start again at once. While it is off, no other can take the port.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    except OSError as error:
        raise OSError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    return listener


def serve(app: Application, listener: socket.socket, name: str) -> None:
    """Returns after a signal, once the open requests have finished. Raises if the engine has stopped."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    sys.setswitchinterval(0.0005)  # How long a thread that reads a request can keep the streams waiting.
    gc.freeze()
    config = uvicorn.Config(
        app,
        loop="uvloop",
        http=_Connection,
        ws="none",
        lifespan="off",
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALL_SECONDS * 1000)  # Connections inherit it.
    listener.listen(config.backlog)
    host, port = listener.getsockname()[:2]
    server = _Server(config, app)
    with server.capture_signals():
        print(f"Serving {name} at http://{f'[{host}]' if ':' in host else host}:{port}/v1", file=sys.stderr, flush=True)
        server.run([listener])
    app.check()


class _Connection(HttpToolsProtocol):
    """Uvicorn's other parser needs neither of these repairs, but adds half to a token's cost."""

    _head_bytes = 0

    def data_received(self, data: bytes) -> None:
        if self.cycle is None or self.cycle.response_complete:
            # Java's client offers HTTP/2 by default, and the parser drops the body of a request that does.
            head, gap, body = data.partition(b"\r\n\r\n")
            data = head.replace(b"\r\nUpgrade: h2c", b"") + gap + body
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > MAX_HEAD_BYTES:  # The parser has no limit.
            self.send_400_response(f"The headers have more than {MAX_HEAD_BYTES} bytes.")

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, app: Application) -> None:
        super().__init__(config)
        self._app = app

    async def on_tick(self, counter: int) -> bool:
        if self._app.has_failed():
            self.config.timeout_graceful_shutdown = _FAREWELL_SECONDS
            return True
        return await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second Ctrl-C ends the open requests."""
        if self.should_exit and sig == signal.SIGINT:
            self._app.kill()
        self.should_exit = True
