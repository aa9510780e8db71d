"""One engine with its application, as a replica of Ray Serve."""

import asyncio
import os
from collections.abc import AsyncIterator, Sequence

from ray import serve
from starlette.types import Message, Scope

from nibble_models.folder import Folder

from .app import App
from .cluster import keep_replica_on_loopback
from .policy import Policy
from .process import Opener

# Of all replicas together. Ray takes far longer over a message than an engine over a token, so tokens go in groups.
_MESSAGES_PER_SECOND = 1000
WATCH_SECONDS = 0.1


class Replica:
    async def __init__(self, folder: Folder, open_engine: Opener, policy: Policy, replicas: int) -> None:  # type: ignore[misc]
        keep_replica_on_loopback()
        self._app = await asyncio.to_thread(App, folder, open_engine, policy)
        self._replicas, self._open = replicas, 0
        self._watcher = asyncio.create_task(self._end_with_engine())

    async def _end_with_engine(self) -> None:
        """Ray then starts another. A failing health check would leave this one in use for several more."""
        while not self._app.has_failed():
            await asyncio.sleep(WATCH_SECONDS)
        os._exit(1)

    async def capacity(self) -> int:
        return self._app.capacity

    async def metrics(self) -> tuple[str, bytes]:
        return serve.get_replica_context().replica_id.unique_id, self._app.metrics.text()

    async def respond(self, scope: Scope, body: bytes, starts: Sequence[int]) -> AsyncIterator[list[Message]]:
        """Yields the ASGI messages in groups. The first is empty, and says that the request has been taken."""
        self._app.check()
        yield []
        incoming: asyncio.Queue[Message] = asyncio.Queue()
        outgoing: asyncio.Queue[Message] = asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": body})
        running = asyncio.create_task(self._app(scope, incoming.get, outgoing.put))
        self._open += 1
        try:
            while True:
                messages = [await outgoing.get(), *(outgoing.get_nowait() for _ in range(outgoing.qsize()))]
                yield _joined(messages)
                if messages[-1]["type"] == "http.response.body" and not messages[-1].get("more_body"):
                    return
                await asyncio.sleep(self._open * self._replicas / _MESSAGES_PER_SECOND)
        finally:
            self._open -= 1
            incoming.put_nowait({"type": "http.disconnect"})
            await asyncio.shield(running)


def _joined(messages: list[Message]) -> list[Message]:
    """With all parts of the body in one."""
    starts = [message for message in messages if message["type"] == "http.response.start"]
    parts = messages[len(starts) :]
    return [*starts, *({**last, "body": b"".join(part.get("body", b"") for part in parts)} for last in parts[-1:])]
