"""`nibble bench --soak`: many requests of all sorts, a third of them cancelled or malformed."""

from __future__ import annotations

import asyncio
import json
from collections import Counter
from collections.abc import Iterator
from random import Random
from typing import Any

import uvloop

from nibble_models.folder import Folder

from . import server
from .figures import Row
from .process import MIB
from .serving import Setup

ROUNDS = 10
_MOST_GROWTH = 8 * MIB  # Of a process, over the second half of the rounds.
_REQUEST_SECONDS, _IDLE_SECONDS = 600, 30
_MEMORY = {
    "front_bytes": "process_resident_memory_bytes",
    "engine_bytes": "nibble_engine_process_resident_memory_bytes",
}
_OPEN = ("nibble_requests_running", "nibble_requests_waiting", "nibble_cache_blocks_used")
_COMPLETIONS, _CHAT, _RESPONSES = "/v1/completions", "/v1/chat/completions", "/v1/responses"

_SETTINGS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"temperature": 0.7, "top_p": 0.9},
    {"top_k": 5, "min_p": 0.01},
    {"n": 3},
    {"stop": ["e", "1"]},
    {"presence_penalty": 0.5, "frequency_penalty": 0.5},
    {"ignore_eos": True},
]
_WRONG: list[dict[str, Any]] = [
    {"model": "another"},
    {"temperature": -1},
    {"temperature": float("nan")},
    {"top_p": "high"},
    {"stream": [1]},
    {"n": 10**6},
    {"stop": [["a"]]},
    {"no_such_field": 1},
    {"prompt": [-1], "messages": [{"role": "nobody"}], "input": 7},
    {"prompt": [2**70], "messages": [], "input": [[]]},
    {"user": json.loads("[" * 200 + "]" * 200)},
]


class _Mix:
    """Its prompts often begin alike, so that the prefix cache is used too."""

    def __init__(self, folder: Folder, can_chat: bool) -> None:
        self._vocab_size, self._longest = folder.vocab_size, min(folder.context_length // 2, 200)
        self._paths = [_COMPLETIONS, _COMPLETIONS, *([_CHAT, _RESPONSES] if can_chat else [])]

    def request(self, random: Random, most_new: int) -> tuple[str, dict[str, Any]]:
        path, new = random.choice(self._paths), random.randint(1, min(most_new, self._longest // 2))
        fields: dict[str, Any] = {"model": server.NAME, "stream": random.random() < 0.6}
        text = " ".join(random.choices(["a", "the", "é", "42", "<|end|>"], k=random.randint(1, 4)))
        if path == _RESPONSES:
            return path, fields | {"input": text, "max_output_tokens": new}
        fields |= {"max_tokens": new} | random.choice(_SETTINGS) | random.choice(_SETTINGS)
        if path == _CHAT:
            return path, fields | {"messages": [{"role": "user", "content": text}]}
        tokens, length = range(self._vocab_size), random.randrange(self._longest)
        prompt = Random(random.randrange(8)).choices(tokens, k=length) + random.choices(tokens, k=random.randint(1, 8))
        return path, fields | {"prompt": prompt} | random.choice(
            [{}, {}, {"logprobs": 2}, {"logprobs": 1, "echo": True}]
        )


async def _sound(port: int, mix: _Mix, random: Random) -> str | None:
    """This and the next two say what went wrong."""
    path, fields = mix.request(random, random.choice([8, 8, 16, 100]))
    async with server.sent(port, server.message(path, json.dumps(fields).encode())) as response:
        body = await response.read_all()
    is_whole = b"data: [DONE]" in body or b"response.completed" in body or b"response.incomplete" in body
    if response.status == 200 and b'"error":{' not in body and (is_whole or not fields["stream"]):
        return None
    return f"a sound request for {path} got {response.status}: {body[-300:]!r}"


async def _malformed(port: int, mix: _Mix, random: Random) -> str | None:
    path, fields = mix.request(random, 16)
    data = json.dumps(fields).encode()
    broken = [data[: random.randrange(len(data))], b"\xff" + data, b"[%b]" % data]
    data = random.choice([*broken, *(json.dumps(fields | wrong).encode() for wrong in _WRONG)])
    async with server.sent(port, server.message(path, data)) as response:
        body = await response.read_all()
    if 400 <= response.status < 500 and body.startswith(b'{"error":{'):
        return None
    return f"a malformed request for {path}, which ends in {data[-60:]!r}, got {response.status}: {body[:300]!r}"


async def _cancelled(port: int, mix: _Mix, random: Random) -> str | None:
    """The client leaves within its request, while it waits, or within the response."""
    path, fields = mix.request(random, 100)
    data, moment = server.message(path, json.dumps(fields).encode()), random.randrange(4)
    async with server.sent(port, data if moment else data[: random.randrange(len(data))]) as response:
        if moment < 2 or not fields["stream"]:
            await asyncio.sleep(random.random() / 10)
            return None
        for _ in range(random.randint(1, 8)):
            if not response.is_complete:
                await response.read_more()
    return None if response.status == 200 else f"a sound request for {path} got {response.status}"


async def _round(port: int, mix: _Mix, seeds: range, clients: int) -> Row:
    waiting, kinds, faults = iter(seeds), Counter[str](), list[str]()

    async def client() -> None:
        for seed in waiting:
            kind = (_sound, _sound, _cancelled, _sound, _sound, _malformed)[seed % 6]
            kinds[kind.__name__.lstrip("_")] += 1
            try:
                fault = await asyncio.wait_for(kind(port, mix, Random(seed)), _REQUEST_SECONDS)
            except OSError as error:
                fault = repr(error)
            faults.extend([f"request {seed}: {fault}"] if fault else [])

    await asyncio.gather(*(client() for _ in range(clients)))
    for _ in range(_IDLE_SECONDS * 10):
        await asyncio.sleep(0.1)
        found = await server.metrics(port)
        if not any(found[name] for name in _OPEN):
            break
    else:
        faults.append(f"with no client left, {', '.join(f'{name} is {found[name]:.0f}' for name in _OPEN)}")
    if errors := sum(count for name, count in found.items() if name.startswith("nibble_responses_total 5")):
        faults.append(f"the server has counted {errors:.0f} errors of its own")
    totals = {"preemptions": "nibble_preemptions_total", "cached_tokens": "nibble_prefix_cache_hit_tokens_total"}
    figures = {key: int(found[name]) for key, name in ({"blocks_used": _OPEN[-1]} | totals | _MEMORY).items()}
    return {"requests": seeds.stop, **kinds, **figures, "faults": faults}


async def _can_chat(port: int) -> bool:
    fields = {"model": server.NAME, "messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
    async with server.sent(port, server.message(_CHAT, json.dumps(fields).encode())) as response:
        await response.read_all()
    return response.status == 200


def soak(setup: Setup, requests: int, clients: int) -> Iterator[Row]:
    """A row for each round, once the server is idle. Raises after the last if anything went wrong."""
    rows = []
    with server.started(setup.folder, [*setup.flags(), f"--max-queue={8 * clients}"]) as port:
        mix = _Mix(Folder.open(setup.folder), uvloop.run(_can_chat(port)))
        for index in range(ROUNDS):
            seeds = range(requests * index // ROUNDS, requests * (index + 1) // ROUNDS)
            rows.append(uvloop.run(_round(port, mix, seeds, clients)))
            yield rows[-1]
    faults = [fault for row in rows for fault in row["faults"]]
    for key in _MEMORY:
        if (growth := rows[-1][key] - rows[ROUNDS // 2 - 1][key]) > _MOST_GROWTH:
            faults.append(f"{key} grew by {growth / MIB:.0f} MiB in the second half")
    if faults:
        raise RuntimeError(f"the soak found {len(faults)} faults, and first: {faults[0]}")
