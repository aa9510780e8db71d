"""Messages between the server's two processes."""

import pickle
import select
import socket
from typing import Any

_HEADER = 8  # Bytes of a message's length.
_READ = 1 << 16


class Channel:
    """Only `wait` waits. The other end is a process of our own, so its pickles are trusted."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(False)
        self.socket = end
        self.unsent, self._received = bytearray(), bytearray()

    def send(self, message: object) -> None:
        """What the socket does not take stays in `unsent`, for `flush`."""
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self.unsent += len(data).to_bytes(_HEADER) + data
        self.flush()

    def flush(self) -> None:
        try:
            del self.unsent[: self.socket.send(self.unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:  # `receive` reports it.
            self.unsent.clear()

    def wait(self) -> list[Any]:
        """For at least one message. Meanwhile it sends what is unsent."""
        while not (messages := self.receive()):
            if select.select([self.socket], [self.socket] if self.unsent else [], [])[1]:
                self.flush()
        return messages

    def receive(self) -> list[Any]:
        """The whole messages that have come. After the last of a closed end, it raises EOFError."""
        received, messages, is_closed = self._received, [], False
        try:
            while len(data := self.socket.recv(_READ)) == _READ:
                received += data
            received += data
            is_closed = not data
        except BlockingIOError:
            pass
        except ConnectionError:
            is_closed = True
        while len(received) >= (end := _HEADER + int.from_bytes(received[:_HEADER])):
            messages.append(pickle.loads(received[_HEADER:end]))
            del received[:end]
        if is_closed and not messages:
            raise EOFError
        return messages
