"""Times a whole model on the CPU beside llama.cpp. The two take turns, so that both meet the same noise."""

from __future__ import annotations

import itertools
import json
import statistics
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import onnxruntime as ort

import onnxruntime_ep_nibble as nibble

from .._log import FATAL
from .._runtime import Target
from ..engine.model import Model as LoadedModel
from ..inspection.loading import load
from ..inspection.model import Model
from .cpu_floor import read_bytes_per_second
from .decoder import speeds as speeds_of
from .figures import Row
from .process import children, peak_bytes

NEW_TOKENS = 64
# Two prompts whose times show how the cost grows.
GROWTH_TOKENS = (256, 2560)
_GROWTH_ROUNDS = 2
_WARM_UP_TOKENS = 64
# llama-bench feeds random tokens. One that repeats would keep its experts in the cache.
ANY_TOKEN = {"temperature": 1000, "top_k": 0, "top_p": 1, "min_p": 0}
# Far more than a processor's caches hold.
BANDWIDTH_BYTES = 2 << 30

# Tokens per second, by step and context.
Speeds = dict[tuple[str, int], float]


@dataclass(frozen=True)
class Contest:
    model: str
    gguf: Path
    llama_bench: Path
    contexts: Sequence[int]
    threads: int
    turns: int
    options: dict[str, str]


@cache
def _load(model: str, threads: int, options: tuple[tuple[str, Any], ...]) -> LoadedModel:
    loaded = nibble.load(model, "cpu", threads, **dict(options))
    speeds_of(loaded, min(_WARM_UP_TOKENS, loaded.context_length), 0)
    return loaded


def _prompt_seconds(contest: Contest, lengths: Sequence[int]) -> list[float]:
    """In the child. A shorter prompt is repeated, so that every length is open to noise for about as long."""
    model = _load(contest.model, contest.threads, tuple(contest.options.items()))

    def mean_seconds(length: int) -> float:
        return statistics.mean(length / speeds_of(model, length, 0)["prefill"] for _ in range(max(lengths) // length))

    return [mean_seconds(length) for length in lengths]


def _our_turn(contest: Contest) -> tuple[Speeds, int, int]:
    """In the child. Also gives its peak memory, and the size of its caches."""
    model = _load(contest.model, contest.threads, tuple(contest.options.items()))
    speeds = {
        (step, context): speed
        for context in contest.contexts
        for step, speed in speeds_of(model, context, NEW_TOKENS, **ANY_TOKEN).items()
    }
    return speeds, peak_bytes(), model._engine.cache_bytes()


def run_llama_bench(
    program: Path, arguments: Sequence[str | Path], environment: Mapping[str, str] | None = None
) -> list[Row]:
    """A row for each of its tests."""
    command = [program, "-o", "jsonl", *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode or not done.stdout:
        raise RuntimeError(f"{program} failed: {' '.join(done.stderr.splitlines()[-2:])}")
    return list(map(json.loads, done.stdout.splitlines()))


def _their_turn(contest: Contest) -> Speeds:
    contexts = ",".join(map(str, contest.contexts))
    shared = ["-m", str(contest.gguf), "-t", str(contest.threads), "-ngl", "0"]
    prefill = ["--no-warmup", "-r", "1", "-p", f"{_WARM_UP_TOKENS},{contexts}", "-n", "0"]
    decode = ["-r", "2", "-p", "0", "-n", str(NEW_TOKENS), "-d", contexts]
    speeds = {}
    for step, flags in {"prefill": prefill, "decode": decode}.items():
        for row in run_llama_bench(contest.llama_bench, [*shared, *flags]):
            speeds[step, row["n_prompt"] or row["n_depth"]] = max(row["samples_ts"])
    return speeds


def _weight_bytes_per_token(name: str) -> float:
    """Of the packed weights, as the plugin reports them."""
    ort.set_default_logger_severity(FATAL)
    nodes, failure = load(Model(name), Target("cpu", "ep").device(), {})
    if failure:
        raise RuntimeError(f"the model does not load: {failure}")
    layers = (node.weights for node in nodes if node.weights)
    return float(sum(facts["bytes"] * facts.get("top_k", 1) / facts.get("experts", 1) for facts in layers))


def _cache_bytes_per_token(model: Model, context: int) -> float:
    """What a decode step reads of the caches."""
    attentions = [node for node in model.proto.graph.node if node.op_type == "GroupQueryAttention"]
    windows = [next((a.i for a in node.attribute if a.name == "local_window_size"), -1) for node in attentions]
    positions = [min(context, window) if window > 0 else context for window in windows]
    return (model.cache_bytes_per_token() or 0) * sum(positions) / max(len(positions), 1)


def compare(contest: Contest) -> Iterator[Row]:
    """Each speed is the best of its turns."""
    model = Model(contest.model)
    if model.folder is None:
        raise ValueError(f"{contest.model} is a file: generation needs an exported folder")
    growth = [tokens for tokens in GROWTH_TOKENS if GROWTH_TOKENS[-1] <= model.folder.context_length]
    with children(1) as child:
        weight_bytes = child.submit(_weight_bytes_per_token, contest.model).result()
    ours, theirs, bandwidths, prompts = [], [], [], []
    with children(1) as child:
        for _ in range(contest.turns):
            ours.append(child.submit(_our_turn, contest).result())
            prompts += [child.submit(_prompt_seconds, contest, growth).result() for _ in range(_GROWTH_ROUNDS)]
            bandwidths.append(read_bytes_per_second(BANDWIDTH_BYTES, contest.threads, runs=5))
            theirs.append(_their_turn(contest))
    best = {key: max(speeds[key] for speeds, *_ in ours) for key in ours[0][0]}

    for step, context in itertools.product(("decode", "prefill"), contest.contexts):
        row: Row = {"step": step, "context": context, "nibble": best[step, context]}
        row["llama.cpp"] = max(speeds[step, context] for speeds in theirs)
        if step == "decode":
            row["bytes_per_token"] = weight_bytes + _cache_bytes_per_token(model, context + NEW_TOKENS // 2)
            row["bytes_per_second"] = max(bandwidths)
        yield row
    for tokens, seconds in zip(growth, zip(*prompts, strict=True), strict=True):
        yield {"step": "growth", "context": tokens, "seconds": statistics.median(seconds)}
    _, peak, cache_bytes = ours[-1]
    yield {"step": "memory", "peak_bytes": peak, "cache_bytes": cache_bytes, "weight_bytes": model.weight_bytes()}
