"""`nibble bench --serving`: many requests at once, through `generate` and over HTTP."""

from __future__ import annotations

import itertools
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import onnxruntime_ep_nibble as nibble
from nibble_models.folder import Folder

from .._runtime import usable_threads
from ..engine.model import Model
from . import server
from .clients import Timing, run_clients
from .decoder import SAMPLING
from .figures import Row
from .process import children

_LEAST_REQUESTS = 3  # Of a row. Fewer clients send several each.
_LONG_FACTOR, _LONG_SHARE = 8, 4  # The long prompts are so many times as long, and so many times fewer.
_WARM_UP_PROMPTS, _WARM_UP_TOKENS = 64, 8
_CORES_PER_PROCESS = 4  # Of clients. One takes more tokens than a GPU gives, but the server needs cores too.


@dataclass(frozen=True)
class Setup:
    """How the model is opened."""

    folder: Path
    device: str
    options: Mapping[str, str]
    limits: Mapping[str, int]  # Keywords of `nibble.load`, which are also flags of `nibble serve`.

    def flags(self) -> list[str]:
        limits = [f"--{name.replace('_', '-')}={value}" for name, value in self.limits.items()]
        return [f"--device={self.device}", *limits, *(f"--option={key}={value}" for key, value in self.options.items())]


@dataclass(frozen=True)
class Load:
    prompt_tokens: int
    new_tokens: int
    clients: Sequence[int]


class _Prompts:
    """Random tokens. The first differ until the vocabulary is used up, so that nothing comes from the prefix cache."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size, self._random = vocab_size, np.random.default_rng(0)
        self._firsts = itertools.cycle(self._random.permutation(vocab_size).tolist())

    def take(self, count: int, length: int) -> list[list[int]]:
        rests = self._random.integers(self._vocab_size, size=(count, length - 1)).tolist()
        return [[next(self._firsts), *rest] for rest in rests]


def measure(setup: Setup, load: Load, parts: Sequence[str]) -> Iterator[Row]:
    folder = Folder.open(setup.folder)
    if (length := load.prompt_tokens + load.new_tokens) > folder.context_length:
        raise ValueError(f"{length} tokens do not fit the model's context of {folder.context_length}")
    if own := [part for part in parts if part != "http"]:
        with children(1) as child:  # Its end gives the device's memory back.
            child.submit(_open, setup, load).result()
            yield from filter(None, (child.submit(_in_python, load, part).result() for part in own))
    if "http" in parts:
        yield from _over_http(setup, load, _Prompts(folder.vocab_size))


_opened: tuple[Model, _Prompts]  # In the child.


def _open(setup: Setup, load: Load) -> None:
    global _opened
    keywords: dict[str, Any] = {**setup.limits, **setup.options}
    model = nibble.load(str(setup.folder), setup.device, **keywords)
    _opened = model, (prompts := _Prompts(model.vocab_size))
    few = prompts.take(min(max(load.clients), _WARM_UP_PROMPTS), load.prompt_tokens)
    model.generate(few, **_settings(min(load.new_tokens, _WARM_UP_TOKENS)))


def _settings(new_tokens: int) -> dict[str, Any]:
    return SAMPLING | {"max_tokens": new_tokens, "ignore_eos": True}


def _in_python(load: Load, part: str) -> Row | None:
    (model, prompts), settings = _opened, _settings(load.new_tokens)
    if part == "stream":

        def timing(prompt: list[int]) -> Timing:
            start = time.monotonic()
            pieces = [(time.monotonic(), piece.cached_tokens) for piece in model.stream(prompt, **settings)]
            return Timing(start, [arrival for arrival, _ in pieces], sum(cached for _, cached in pieces))

        _, *timings = map(timing, prompts.take(1 + _LEAST_REQUESTS, load.prompt_tokens))  # The first warms up.
        return _timed_row(part, 1, load, timings)
    count, length = max(load.clients), load.prompt_tokens
    if part == "long":
        count, length = -(-count // _LONG_SHARE), length * _LONG_FACTOR
        if length + load.new_tokens > model.context_length:
            return None
    chosen, start = prompts.take(count, length), time.monotonic()
    answers = model.generate(chosen, **settings)
    speed = sum(len(answer.token_ids) for answer in answers) / (time.monotonic() - start)
    return _row("generate", count, length, load.new_tokens, speed, sum(answer.cached_tokens for answer in answers))


def _over_http(setup: Setup, load: Load, prompts: _Prompts) -> Iterator[Row]:
    most, processes = max(load.clients), max(usable_threads() // _CORES_PER_PROCESS, 1)
    with children(processes) as pool, server.started(setup.folder, [*setup.flags(), f"--max-queue={most}"]) as port:

        def run(clients: int, each: int, new_tokens: int) -> list[Timing]:
            fields = _settings(new_tokens) | {"model": server.NAME, "stream": True}
            fields["stream_options"] = {"include_usage": True}
            bodies = [
                [json.dumps(fields | {"prompt": prompt}).encode() for prompt in prompts.take(each, load.prompt_tokens)]
                for _ in range(clients)
            ]
            return run_clients(pool, processes, port, bodies)

        run(min(most, _WARM_UP_PROMPTS), 1, min(load.new_tokens, _WARM_UP_TOKENS))
        run(1, 1, load.new_tokens)
        for clients in load.clients:
            yield _timed_row("http", clients, load, run(clients, -(-_LEAST_REQUESTS // clients), load.new_tokens))


def _row(step: str, clients: int, prompt_tokens: int, new_tokens: int, speed: float, cached_tokens: int) -> Row:
    sizes = {"clients": clients, "prompt_tokens": prompt_tokens, "new_tokens": new_tokens}
    return {"step": step, **sizes, "tokens_per_s": round(speed, 1), "cached_tokens": cached_tokens}


def _timed_row(step: str, clients: int, load: Load, timings: Sequence[Timing]) -> Row:
    """The speed is from the first request's start to the last token, so it pays for every prompt."""
    seconds = max(each.arrivals[-1] for each in timings) - min(each.start for each in timings)
    speed, cached = sum(len(each.arrivals) for each in timings) / seconds, sum(each.cached_tokens for each in timings)
    row = _row(step, clients, load.prompt_tokens, load.new_tokens, speed, cached)
    latencies = {
        "first": np.array([each.arrivals[0] - each.start for each in timings]),
        "between": np.concatenate([np.diff(each.arrivals) for each in timings]),
    }
    for (name, values), rank in itertools.product(latencies.items(), (50, 99)):
        row[f"{name}_p{rank}_ms"] = round(float(np.percentile(values, rank)) * 1e3, 3)
    return row
