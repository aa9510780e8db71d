"""The application in front of the replicas.

Ray Serve's own proxy would take a body of any size from anyone, and routes before it has read the prompt.
"""

import asyncio
import re
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from pydantic_core import to_json
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from nibble_models.errors import ModelError
from nibble_models.folder import Folder

from .errors import ApiError
from .guard import disconnection, guarded, read_body
from .metrics import count_responses
from .policy import Policy
from .process import Opener
from .replica import WATCH_SECONDS, Replica
from .routing import PrefixRouter, starts_of

_NO_LIMIT = 1 << 20  # A replica's application has its own, and answers at once beyond it.
_TAKING_SECONDS = 5  # For some replica to take a request.


def _cause() -> str | None:
    """Ray keeps a constructor's traceback."""
    messages = [each.message for app in serve.status().applications.values() for each in app.deployments.values()]
    return next(reversed(re.findall(r"^[\w.]+Error: (.*)", "\n".join(messages), re.MULTILINE)), None)


class Front:
    def __init__(self, folder: Folder, open_engine: Opener, policy: Policy, replicas: int, on_gpus: bool) -> None:
        """Waits until every replica has loaded."""
        deployment = serve.deployment(
            num_replicas=replicas,
            ray_actor_options={"num_cpus": 0, "num_gpus": int(on_gpus)},
            max_ongoing_requests=_NO_LIMIT,
            health_check_period_s=1,
            max_constructor_retry_count=1,
            request_router_config={"request_router_class": PrefixRouter},
            logging_config={"enable_access_log": False},
        )(Replica)
        try:
            inner = replace(policy, api_key=None, origins=())
            self._handle = serve.run(deployment.bind(folder, open_engine, inner, replicas), route_prefix=None)
        except RuntimeError as error:
            raise ModelError(f"a replica did not start: {_cause() or error}") from None
        self._capacity = replicas * self._handle.capacity.remote().result()
        self._policy, self._registry = policy, CollectorRegistry()
        self._open = 0
        self._relays: set[asyncio.Task[None]] = set()
        ProcessCollector(registry=self._registry)
        self._outermost = guarded(self._route, policy, count_responses(self._registry))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._outermost(scope, receive, send)

    def has_failed(self) -> bool:
        """Ray replaces the replicas that have."""
        return False

    def check(self) -> None:
        pass

    def kill(self) -> None:
        for relay in list(self._relays):
            relay.get_loop().call_soon_threadsafe(relay.cancel)

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (scope["method"], scope["path"]) == ("GET", "/metrics"):
            return await Response(await self._metrics(), media_type=CONTENT_TYPE_PLAIN_0_0_4)(scope, receive, send)
        if scope["method"] != "POST":
            return await self._forward(scope, b"", receive, send)
        if self._open >= self._capacity:
            raise ApiError(429, f"the queue is full: {self._open} requests are open", code="queue_full")
        self._open += 1
        try:
            body = await read_body(Request(scope, receive), self._policy.max_body_bytes)
            await self._forward(scope, body, receive, send)
        finally:
            self._open -= 1

    async def _forward(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        """It raises only before it has sent anything."""
        has_begun = has_ended = False

        async def relay() -> None:
            nonlocal has_begun, has_ended
            inner = {"type": "http", "method": scope["method"], "path": scope["path"], "headers": []}
            starts = await asyncio.to_thread(starts_of, body)
            groups: Any = None
            try:
                async with asyncio.timeout(_TAKING_SECONDS):
                    while True:
                        groups = self._handle.options(stream=True).respond.remote(inner, body, starts=starts)
                        try:
                            await anext(groups)
                            break
                        except (RayError, RayServeException):  # That one had just stopped, so it is not to blame.
                            await asyncio.sleep(WATCH_SECONDS)
                async for messages in groups:
                    for message in messages:
                        has_begun, has_ended = True, "status" not in message and not message.get("more_body")
                        await send(message)
            finally:
                if groups is not None and not has_ended:
                    groups.cancel()

        relaying, watching = asyncio.create_task(relay()), asyncio.create_task(disconnection(receive))
        self._relays.add(relaying)
        try:
            await asyncio.wait([relaying, watching], return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._relays.remove(relaying)
            relaying.cancel()
            watching.cancel()
        has_left = watching.done()
        [cause] = await asyncio.gather(relaying, return_exceptions=True)
        if has_ended:
            return
        why = "no replica is running" if isinstance(cause, TimeoutError) else "the request's replica has stopped"
        error = ApiError(503, why, code="engine_stopped")
        if not has_begun:
            raise ClientDisconnect if has_left else error
        await send({"type": "http.response.body", "body": b"data: %b\n\ndata: [DONE]\n\n" % to_json(error.body())})

    async def _metrics(self) -> bytes:
        """Each sample has the label `replica`, which for this process is "front"."""
        try:
            asking = self._handle.broadcast("metrics").results_async(return_exceptions=True)
            answers = await asyncio.wait_for(asking, _TAKING_SECONDS)
        except (TimeoutError, RayServeException):
            answers = []
        texts = [("front", generate_latest(self._registry)), *(each for each in answers if isinstance(each, tuple))]
        families: dict[str, Metric] = {}
        for replica, text in texts:
            for family in text_string_to_metric_families(text.decode()):
                merged = families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                merged.samples += [each._replace(labels=each.labels | {"replica": replica}) for each in family.samples]
        return generate_latest(SimpleNamespace(collect=families.values))
