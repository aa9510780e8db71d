"""The engine's process. It does no text or HTTP work, and never waits for the front while it has a step to take.

It is sent a function that opens the engine, and then lists of (key, request), where None cancels. It answers with its
limits, then with the events and the counts of each step, and at last with a text that says why it stops.
"""

import gc
import os
import signal
import socket
import sys
import threading
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from nibble_models.errors import ModelError

from .._messages import cause_of
from ..engine.events import Event, Failure, Token
from .channel import Channel
from .errors import log_fault

if TYPE_CHECKING:
    from ..engine.core import Engine


def main() -> None:
    # A terminal or a service manager signals both processes. The front decides when this one ends.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    channel, is_open = Channel(socket.socket(fileno=int(sys.argv[1]))), False
    try:
        [open_engine] = channel.wait()
        engine, is_open = open_engine(), True
        gc.freeze()
        channel.send((engine.max_length, engine.max_batch, engine.counts()))
        while True:
            _turn(engine, channel)
    except Exception as error:  # ONNX Runtime's exceptions have no base class of their own.
        if is_open and not isinstance(error, ModelError | EOFError):
            log_fault(error)
        with suppress(ConnectionError):
            channel.send(cause_of(error) or type(error).__name__)
            channel.socket.setblocking(True)
            channel.socket.sendall(channel.unsent)
    os._exit(1)  # To free the memory of a device that has failed could hang.


def _end_with_parent() -> None:
    """Only the parent has the other end of standard input, and it writes nothing."""
    os.read(0, 1)
    os._exit(1)


def _turn(engine: "Engine", channel: Channel) -> None:
    events: list[tuple[Any, ...]] = []
    taken = []
    for message in channel.receive() if engine.is_busy else channel.wait():
        for key, request in message:
            if request is None:
                engine.cancel(key)
                continue
            taken.append((key, None))
            try:
                engine.submit(key, request)
            except ModelError as error:
                events.append((key, Failure(error)))
    for key, event in _step(engine) if engine.is_busy else ():
        # Plain tuples are pickled ten times as fast.
        events.append((key, *event.draw, event.finish_reason) if isinstance(event, Token) else (key, event))
    channel.send((events + taken, engine.counts()))


def _step(engine: "Engine") -> list[tuple[int, Event]]:
    """A lack of memory may pass, as when another program has taken the GPU's. It fails only the open requests."""
    try:
        return engine.step()
    except Exception as error:  # ONNX Runtime's exceptions have no base class of their own.
        if "out of memory" not in str(error):
            raise
        return engine.abandon(ModelError(cause_of(error)))


if __name__ == "__main__":
    main()
