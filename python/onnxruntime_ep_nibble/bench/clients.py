"""Streaming clients, in several processes, which note when each token arrives."""

from __future__ import annotations

import asyncio
import gc
import json
import time
from collections.abc import Sequence
from concurrent.futures import Executor
from typing import NamedTuple

import uvloop

from .server import message, sent

_START_SECONDS = 0.1  # For every process to get its share.


class Timing(NamedTuple):
    """Of one request, by `time.monotonic`, which all processes share."""

    start: float
    arrivals: list[float]
    cached_tokens: int


def run_clients(pool: Executor, processes: int, port: int, bodies: Sequence[Sequence[bytes]]) -> list[Timing]:
    """Each client has a list of bodies, which it sends one after another. All start at once."""
    start = time.monotonic() + _START_SECONDS
    shares = [pool.submit(_share, port, bodies[first::processes], start) for first in range(processes)]
    return [timing for share in shares for timing in share.result()]


def _share(port: int, bodies: Sequence[Sequence[bytes]], start: float) -> list[Timing]:
    async def client(own: Sequence[bytes]) -> list[Timing]:
        await asyncio.sleep(start - time.monotonic())
        return [await _stream(port, body) for body in own]

    async def clients() -> list[Timing]:
        return [timing for timings in await asyncio.gather(*map(client, bodies)) for timing in timings]

    gc.freeze()
    return uvloop.run(clients())


async def _stream(port: int, body: bytes) -> Timing:
    """Every token has an event, even one with no text. The usage and [DONE] follow, and the usage must agree."""
    start, arrivals, counted = time.monotonic(), list[float](), 0
    async with sent(port, message("/v1/completions", body)) as response:
        while not response.is_complete:
            await response.read_more()
            if events := response.body.count(b"\n\n", counted):
                arrivals += [time.monotonic()] * events
                counted = response.body.rindex(b"\n\n") + 2
    last = response.body.removesuffix(b"\n\ndata: [DONE]\n\n").rpartition(b"\n\n")[2].removeprefix(b"data: ")
    if response.status != 200 or not (usage := json.loads(last).get("usage")):
        raise RuntimeError(f"a request failed: {last.decode(errors='replace')}")
    if usage["completion_tokens"] != len(arrivals) - 2:
        raise RuntimeError(f"{usage['completion_tokens']} tokens came in {len(arrivals) - 2} events")
    return Timing(start, arrivals[:-2], usage["prompt_tokens_details"]["cached_tokens"])
