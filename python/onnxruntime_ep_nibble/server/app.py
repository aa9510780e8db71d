"""The ASGI application: the routes, and the limits of the body and the queue."""

import asyncio
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Match, Route
from starlette.types import Receive, Scope, Send

from nibble_models.chat import Chat
from nibble_models.folder import Folder

from .chat import ChatForm
from .completions import CompletionsForm
from .errors import ApiError, log_fault
from .fields import Json
from .forms import Form
from .guard import guarded, read_body
from .job import Job
from .metrics import Metrics
from .policy import Policy
from .process import EngineProcess, Opener
from .responses import ResponsesForm
from .served import Served

# For parsing, templates, tokenizing and schemas. More would take the interpreter from the streams.
_THREADS = 4


@dataclass(frozen=True)
class _Generating:
    """An endpoint that is an ASGI application, which Starlette does not wrap."""

    app: "App"
    form: type[Form]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.app.generate(self.form, scope, receive, send)


class App:
    def __init__(self, folder: Folder, open_engine: Opener, policy: Policy) -> None:
        """Starts the engine's process, and waits until the model has loaded."""
        self.engine = engine = EngineProcess(open_engine)
        try:
            chat = Chat(folder.path)
            engine.wait_until_open()
        except BaseException:
            engine.close()
            raise
        self.capacity = engine.max_batch + policy.max_queue
        self._open_choices = 0
        self._policy, self._served = policy, Served(policy.name, folder, chat, engine.max_length)
        self.metrics, self._threads = Metrics(engine), ThreadPoolExecutor(_THREADS)
        self._started = int(time.time())
        self._routes = [
            Route("/v1/chat/completions", _Generating(self, ChatForm), methods=["POST"]),
            Route("/v1/completions", _Generating(self, CompletionsForm), methods=["POST"]),
            Route("/v1/responses", _Generating(self, ResponsesForm), methods=["POST"]),
            Route("/v1/models", self._list_models),
            Route("/v1/models/{name:path}", self._show_model),
            Route("/health", self._health),
            Route("/metrics", self._show_metrics),
        ]
        self._outermost = guarded(self._route, policy, self.metrics.responses)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """It has nothing to do at a lifespan's start or end."""
        if scope["type"] == "http":
            self.engine.join_loop()
            await self._outermost(scope, receive, send)

    def has_failed(self) -> bool:
        self.engine.join_loop()
        return self.engine.failure is not None

    def kill(self) -> None:
        self.engine.kill()

    def check(self) -> None:
        """Raises once the engine has stopped."""
        self.engine.check()

    def close(self) -> None:
        self.engine.close()
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def generate(self, form: type[Form], scope: Scope, receive: Receive, send: Send) -> None:
        arrival = time.monotonic()
        with self._room_for(1):
            body = await read_body(Request(scope, receive), self._policy.max_body_bytes)
            job = await asyncio.wrap_future(self._threads.submit(self._job, form, body, arrival))
            del body
            if (choices := len(job.form.requests)) > self.capacity:
                raise ApiError(400, f"the server takes at most {self.capacity} choices at once", "n")
            with self._room_for(choices - 1):
                await job.respond(scope, receive, send, self._threads)

    def _job(self, form: Callable[[bytes, Served], Form], body: bytes, arrival: float) -> Job:
        try:
            return Job(form(body, self._served), self._served.chat, self.engine, self.metrics, arrival)
        except ApiError:
            raise
        except Exception as error:  # It follows from the body alone, so a client must not try again.
            log_fault(error)
            raise ApiError(400, f"the request cannot be read: {type(error).__name__}: {error}") from None

    @contextmanager
    def _room_for(self, choices: int) -> Iterator[None]:
        if self._open_choices + choices > self.capacity:
            raise ApiError(429, f"the queue is full: {self._open_choices} choices are open", code="queue_full")
        self._open_choices += choices
        try:
            yield
        finally:
            self._open_choices -= choices

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Starlette's own router would answer a wrong path or method in plain text."""
        for route in self._routes:
            match, found = route.matches(scope)
            if match is Match.FULL:
                return await route.handle({**scope, **found}, receive, send)
            if match is Match.PARTIAL:
                raise ApiError(405, f"{route.path} takes {' or '.join(sorted(route.methods or ()))}")
        raise ApiError(404, f"there is no route {scope['path']:.200}", code="unknown_url")

    async def _list_models(self, _: Request) -> Response:
        return JSONResponse({"object": "list", "data": [self._model()]})

    async def _show_model(self, request: Request) -> Response:
        self._served.require_name(request.path_params["name"])
        return JSONResponse(self._model())

    def _model(self) -> Json:
        model = {"id": self._served.name, "object": "model", "created": self._started, "owned_by": "nibble"}
        return model | {"max_model_len": self._served.max_length}

    async def _health(self, _: Request) -> Response:
        self.check()
        return JSONResponse({"status": "ok"})

    async def _show_metrics(self, _: Request) -> Response:
        return Response(self.metrics.text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)
