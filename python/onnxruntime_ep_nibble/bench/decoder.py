"""`nibble bench --decoder`: what a user of `nibble.load` gets, sampling and text included."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import onnxruntime_ep_nibble as nibble
from nibble_models.folder import Folder
from nibble_models.hub import find_export
from nibble_models.recipes import Choice

from ..engine.model import Model
from .decoder_floor import Work, tokens_per_second
from .driver import device_bytes
from .figures import Row
from .process import resident_bytes
from .random_export import write_random_export

SAMPLING = {"temperature": 0.7, "top_p": 0.9, "top_k": 0}
_CONTEXTS, _TINY_CONTEXTS = (512, 2048, 32000), (8, 40)
_NEW_TOKENS = 256
_TURNS = 3


def random_prompt(model: Model, length: int) -> list[int]:
    """It shares no start with an earlier one, but by chance."""
    return list(map(int, np.random.default_rng().integers(model.vocab_size, size=length)))


def speeds(model: Model, context: int, new_tokens: int, **sampling: Any) -> dict[str, float]:
    """In tokens per second. A prefill lasts until the first token arrives."""
    prompt = random_prompt(model, context)
    start = time.perf_counter()
    times = [time.perf_counter() for _ in model.stream(prompt, max_tokens=new_tokens + 1, ignore_eos=True, **sampling)]
    decode = {"decode": (len(times) - 1) / (times[-1] - times[0])} if times[1:] else {}
    return {"prefill": context / (times[0] - start)} | decode


@contextmanager
def exported(source: str | Mapping[str, Any], choice: Choice, repeats_experts: bool = False) -> Iterator[Path]:
    """`source` is a model, or the config of one with random weights."""
    if isinstance(source, str):
        yield find_export(source, choice)
        return
    with tempfile.TemporaryDirectory(prefix="nibble-bench-") as temporary:
        write_random_export(source, Path(temporary), choice, repeats_experts)
        yield Path(temporary)


def measure(
    source: str | Mapping[str, Any],
    choice: Choice,
    device: str,
    options: Mapping[str, Any],
    contexts: Sequence[int],
    tiny: bool,
    steps: int | None,
    rates: Row | None,
) -> Iterator[Row]:
    """With `rates`, each speed has its floor."""
    with exported(source, choice) as path:
        folder = Folder.open(path)
        work = Work(folder.graph, folder.head_size)
        empty, start = device_bytes(), time.perf_counter()
        with nibble.load(str(folder.path), device, **options) as model:
            yield {"load_s": round(time.perf_counter() - start, 1), "loaded_bytes": _rise(empty, device_bytes())}
            new_tokens = 8 if tiny else _NEW_TOKENS
            usual = [size for size in (_TINY_CONTEXTS if tiny else _CONTEXTS) if size < model.context_length]
            for context in contexts or usual:
                turns = [speeds(model, context, new_tokens, **SAMPLING) for _ in range(_TURNS)]
                for step in turns[0]:
                    row = {"step": step, "context": context, "tokens_per_s": round(max(t[step] for t in turns), 1)}
                    yield row | _floor(work, step, context, new_tokens, rates)
            yield _memory(model, steps or (40 if tiny else 10_000), new_tokens)


def _floor(work: Work, step: str, context: int, new_tokens: int, rates: Row | None) -> Row:
    least, tokens = (
        (work.prefill(context), context) if step == "prefill" else (work.decode(context + new_tokens // 2), 1)
    )
    return least | ({"floor_tokens_per_s": round(tokens_per_second(least, tokens, rates), 1)} if rates else {})


def _memory(model: Model, steps: int, new_tokens: int) -> Row:
    """Over many short answers, so that the caches do not grow."""
    speeds(model, 1, new_tokens, **SAMPLING)
    before, host_before = device_bytes(), resident_bytes()
    for _ in range(-(-steps // new_tokens)):
        speeds(model, 1, new_tokens, **SAMPLING)
    growth, host_growth = _rise(before, device_bytes()), resident_bytes() - host_before
    return {"decode_steps": steps, "growth_bytes": growth, "host_growth_bytes": host_growth}


def _rise(before: int | None, after: int | None) -> int | None:
    return None if before is None or after is None else after - before
