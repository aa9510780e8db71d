"""One HTTP request's way through the engine."""

import asyncio
from concurrent.futures import Executor
from time import monotonic

from pydantic_core import to_json
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from nibble_models.chat import Chat

from ..engine.answers import Answer, Answering
from ..engine.events import Event
from .errors import api_error
from .forms import Form, Pieces
from .guard import disconnection
from .metrics import Metrics
from .process import EngineProcess

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold the events back.
]
_MANY_PIECES = 256  # So many are written out in a thread, so that they hold no other stream up.


class Job:
    """Events become pieces as they arrive, so a stop string ends a choice even while its client is not reading."""

    def __init__(self, form: Form, chat: Chat, engine: EngineProcess, metrics: Metrics, arrival: float) -> None:
        self.form, self._engine, self._metrics, self._arrival = form, engine, metrics, arrival
        self._answerings = [Answering(request, chat) for request in form.requests]
        self._last_times = [0.0] * len(form.requests)
        self._unfinished = len(form.requests)
        self._keys: list[int] = []
        self._pieces: list[tuple[int, Answer]] = []
        self._error: Exception | None = None
        self._news = asyncio.Event()

    async def respond(self, scope: Scope, receive: Receive, send: Send, threads: Executor) -> None:
        """It raises only before it has sent anything. However it ends, the engine drops the request."""
        self._keys = self._engine.submit(self.form.requests, self._hear)
        watcher = asyncio.create_task(self._watch(receive))
        try:
            await self._news.wait()
            if self._error is not None:
                raise self._error
            if self.form.is_streamed:
                return await self._stream(send, threads)
            body = await asyncio.wrap_future(threads.submit(lambda: to_json(self.form.whole(self._pieces))))
            self._metrics.responses.labels(200).inc()
            await Response(body, media_type="application/json")(scope, receive, send)
        finally:
            watcher.cancel()
            self._engine.cancel(self._keys)
            self._error = None  # Its traceback refers to this job.

    async def _stream(self, send: Send, threads: Executor) -> None:
        form, data, status = self.form, self.form.start(), 200
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while True:
                self._news.clear()
                pieces, self._pieces = self._pieces, []
                is_last, error = not self._unfinished, self._error
                if len(pieces) > _MANY_PIECES or any([piece.prompt_logprobs for _, piece in pieces]):
                    data += await asyncio.wrap_future(threads.submit(self._events, pieces))
                else:
                    data += self._events(pieces)
                if is_last:
                    data += form.end()
                    break
                if error is not None:
                    raise error
                await send({"type": "http.response.body", "body": data, "more_body": True})
                data = b""
                await self._news.wait()
        except (ClientDisconnect, OSError):
            status = 499
        except Exception as cause:
            failure = api_error(cause)
            data, status = data + form.fail(failure), failure.status
        self._metrics.responses.labels(status).inc()
        await send({"type": "http.response.body", "body": data})

    def _events(self, pieces: Pieces) -> bytes:
        return b"".join([self.form.add(index, piece) for index, piece in pieces])

    def _hear(self, index: int, event: Event | None) -> None:
        try:
            piece = None if event is None else self._answerings[index].add(event)
        except Exception as error:
            return self._fail(error)
        if piece is not None:
            self._pieces.append((index, piece))
            now, last = monotonic(), self._last_times[index]
            self._last_times[index] = now
            (self._metrics.between_tokens if last else self._metrics.first_token).observe(now - (last or self._arrival))
            if piece.finish_reason:
                self._metrics.duration.observe(now - self._arrival)
                self._engine.cancel([self._keys[index]])
                self._unfinished -= 1
        if self.form.is_streamed or not self._unfinished:
            self._news.set()

    async def _watch(self, receive: Receive) -> None:
        await disconnection(receive)
        self._fail(ClientDisconnect())

    def _fail(self, error: Exception) -> None:
        self._error = self._error or error
        self._engine.cancel(self._keys)
        self._news.set()
