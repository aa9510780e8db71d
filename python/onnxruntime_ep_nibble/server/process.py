"""The front's handle on the engine's process."""

import asyncio
import itertools
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from nibble_models.errors import ModelError

from ..engine.events import Counts, Draw, Event, Failure, Token
from ..engine.request import Request
from .channel import Channel
from .errors import ApiError

if TYPE_CHECKING:
    from ..engine.core import Engine

Opener = Callable[[], "Engine"]  # It is pickled, and called in the child.
# Gets a request's index and its event. None says that the engine has taken the request.
Listener = Callable[[int, Event | None], None]


class EngineProcess:
    """After `wait_until_open`, it belongs to the event loop that first calls `join_loop`."""

    def __init__(self, open_engine: Opener) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.worker", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            )
        self._channel = Channel(ours)
        self._channel.send(open_engine)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._keys = itertools.count()
        self._listeners: dict[int, tuple[Listener, int]] = {}
        self._orders: list[tuple[int, Request | None]] = []
        self._cause: str | None = None
        self.pid = self._child.pid
        self.max_length, self.max_batch, self.counts = 0, 0, Counts()

    def wait_until_open(self) -> None:
        try:
            messages = self._channel.wait()
        except EOFError:
            raise ModelError(f"the engine stopped while it loaded: {self._exit()}") from None
        if isinstance(messages[0], str):
            raise ModelError(messages[0])
        self.max_length, self.max_batch, self.counts = messages[0]

    def join_loop(self) -> None:
        if self._loop is None:
            self._loop = asyncio.get_running_loop()
            self._loop.add_reader(self._channel.socket.fileno(), self._read)

    @property
    def failure(self) -> str | None:
        """Why the engine has stopped, if it has."""
        if self._cause is None and self._child.poll() is None:
            return None
        return f"the engine has stopped: {self._cause or self._exit()}"

    def check(self) -> None:
        if failure := self.failure:
            raise ApiError(503, failure, code="engine_stopped")

    def submit(self, requests: Sequence[Request], listener: Listener) -> list[int]:
        """Returns their keys. The listener hears of each until it is cancelled, even if it has finished."""
        if self._cause is not None:
            self.check()
        keys = [next(self._keys) for _ in requests]
        self._send(zip(keys, requests, strict=True))
        self._listeners |= {key: (listener, index) for index, key in enumerate(keys)}
        return keys

    def cancel(self, keys: Iterable[int]) -> None:
        if known := [(key, None) for key in keys if self._listeners.pop(key, None)]:
            self._send(known)

    def kill(self) -> None:
        """From any thread. The open requests then fail."""
        self._child.kill()

    def close(self) -> None:
        self.kill()
        self._child.communicate()
        if self._loop is None or self._loop.is_closed():  # Or else `_read` finds the socket's end.
            self._channel.socket.close()

    def _send(self, orders: Iterable[tuple[int, Request | None]]) -> None:
        """Those of one turn of the loop go together: each system call hands the interpreter to a busy thread."""
        if self._loop is not None and not self._orders:
            self._loop.call_soon(self._flush, self._loop)
        self._orders += orders

    def _flush(self, loop: asyncio.AbstractEventLoop) -> None:
        channel, orders, self._orders = self._channel, self._orders, []
        if self._cause is not None:
            return
        if orders:
            channel.send(orders)
        else:
            channel.flush()
        if channel.unsent:
            loop.add_writer(channel.socket.fileno(), self._flush, loop)
        else:
            loop.remove_writer(channel.socket.fileno())

    def _read(self) -> None:
        try:
            messages = self._channel.receive()
        except EOFError:
            messages = [self._exit()]
        listeners = self._listeners
        for message in messages:
            if isinstance(message, str):
                return self._stop(message)
            events, self.counts = message
            for event in events:
                if found := listeners.get(event[0]):
                    found[0](found[1], event[1] if len(event) == 2 else Token(Draw._make(event[1:4]), event[4]))

    def _stop(self, cause: str) -> None:
        assert self._loop is not None
        self._cause = cause
        self._loop.remove_reader(self._channel.socket.fileno())
        self._loop.remove_writer(self._channel.socket.fileno())
        self._channel.socket.close()
        for listener, index in list(self._listeners.values()):
            listener(index, Failure(ApiError(503, str(self.failure), code="engine_stopped")))

    def _exit(self) -> str:
        try:
            status = self._child.wait(1)
        except subprocess.TimeoutExpired:
            return "its process does not answer"
        return f"its process ended with {f'signal {-status}' if status < 0 else f'status {status}'}"
