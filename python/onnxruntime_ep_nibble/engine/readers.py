"""Lets several threads and streams share an engine. Whichever needs an event takes the next step, for all."""

import atexit
import itertools
import os
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Sequence

from nibble_models.errors import ModelError

from .._messages import cause_of
from .core import Engine
from .events import Event, Failure
from .request import Request

Mailbox = deque[tuple[int, Event]]


class SharedEngine:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._keys = itertools.count()
        # Requests, and None to cancel one. No lock guards them: the garbage collector may close a stream at any time.
        self._orders: deque[tuple[int, Request | None]] = deque()
        self._mailboxes: dict[int, Mailbox] = {}
        self._submitted: set[int] = set()
        self._changed = threading.Condition()
        self._is_stepping = self._is_closed = self._is_spoiled = False
        self._last_thread: threading.Thread | None = None  # The only one that may step, once the program ends.
        _LIVING.add(self)

    def submit(self, requests: Sequence[Request], mailbox: Mailbox) -> list[int]:
        """Returns their keys, each of which the caller must `leave`."""
        keys = [next(self._keys) for _ in requests]
        self._mailboxes.update(dict.fromkeys(keys, mailbox))
        self._orders.extend(zip(keys, requests, strict=True))
        return keys

    def leave(self, key: int) -> None:
        """Cancels the request, unless it has ended."""
        if self._mailboxes.pop(key, None) is not None:
            self._orders.append((key, None))

    def next_event(self, mailbox: Mailbox) -> tuple[int, Event]:
        while not mailbox or self._is_closed:
            is_mine = False
            try:
                with self._changed:
                    self._changed.wait_for(lambda: mailbox or not self._is_stepping)
                    if self._is_closed:
                        raise ModelError("the model is closed")
                    if self._last_thread not in (None, threading.current_thread()):
                        raise SystemExit  # It ends a thread without a word.
                    if not mailbox:
                        self._is_stepping = is_mine = True
                if is_mine:
                    self._step()
            finally:
                if is_mine:
                    with self._changed:
                        self._is_stepping = False
                        self._changed.notify_all()
        return mailbox.popleft()

    def _step(self) -> None:
        try:
            if self._is_spoiled:
                self.engine.reset()
                self._is_spoiled = False
            self._follow_orders()
            self._deliver(self.engine.step())
        except BaseException as error:
            self._is_spoiled = True
            is_device = isinstance(error, RuntimeError | ModelError) or type(error).__module__.startswith("onnxruntime")
            cause = cause_of(error) if is_device else "a step that this answer shared with another was interrupted"
            self._deliver([(key, Failure(ModelError(cause))) for key in self._submitted])
            self._submitted.clear()
            # A traceback would keep the device's memory for as long as the caller keeps the error.
            traceback.clear_frames(error.__traceback__)
            if is_device:
                raise ModelError(cause) from None
            raise

    def _follow_orders(self) -> None:
        while self._orders:
            key, request = self._orders.popleft()
            if request is None:
                self._submitted.discard(key)
                self.engine.cancel(key)
            else:
                self._submitted.add(key)
                self.engine.submit(key, request)

    def _deliver(self, events: list[tuple[int, Event]]) -> None:
        for event in events:
            if (mailbox := self._mailboxes.get(event[0])) is not None:
                mailbox.append(event)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.wait_for(lambda: not self._is_stepping)
            self.engine.close()

    def end_other_threads(self) -> None:
        with self._changed:
            self._last_thread = threading.current_thread()
            self._changed.wait_for(lambda: not self._is_stepping)


_LIVING: weakref.WeakSet[SharedEngine] = weakref.WeakSet()
os.register_at_fork(after_in_child=_LIVING.clear)


@atexit.register
def _end_daemon_threads() -> None:
    """One that returns from ONNX Runtime while Python shuts down would abort the process."""
    for shared in list(_LIVING):
        shared.end_other_threads()
