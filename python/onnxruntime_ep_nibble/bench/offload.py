"""`nibble bench-offload`: a model under a cap on GPU memory, through `nibble.load`, in a process of its own."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnxruntime_ep_nibble as nibble
from nibble_models.folder import Folder

from .._runtime import usable_threads
from ..engine.model import Model
from .cpu_floor import read_bytes_per_second
from .decoder import speeds
from .decoder_floor import Work
from .driver import upload_bytes_per_second
from .figures import Row
from .gpu_watch import GpuWatch
from .llama import ANY_TOKEN, BANDWIDTH_BYTES
from .process import children, peak_bytes, resident_bytes

_SOAK_ANSWER = 250
_model: Model  # Set only in the child.


@dataclass(frozen=True)
class Trial:
    folder: Path
    contexts: Sequence[int]
    new_tokens: int
    repeats: int
    soak_steps: int


def bandwidths(tiny: bool) -> Row:
    """In bytes per second. The child's CUDA context ends with it."""
    with children(1) as child:
        ram = child.submit(_ram_bytes_per_second, 1 << 20 if tiny else BANDWIDTH_BYTES).result()
        pcie = child.submit(upload_bytes_per_second).result()
    return {"step": "bandwidths", "ram": round(ram), "pcie": pcie and round(pcie)}


def _ram_bytes_per_second(size: int) -> float:
    return read_bytes_per_second(size, usable_threads(), runs=10)


def measure(trial: Trial, settings: Mapping[str, Any], rates: Row) -> Iterator[Row]:
    """`settings` are those of `nibble.load`. Raises after the last row if the process passed its cap."""
    with GpuWatch() as watch, children(1) as child:
        loaded = child.submit(_load, trial.folder, settings).result()
        for context in trial.contexts:
            child.submit(_speeds, context, trial.new_tokens).result()  # It allocates, so it is watched closely.
            with watch.slowed():
                taken = [child.submit(_speeds, context, trial.new_tokens).result() for _ in range(trial.repeats)]
            for step, floor in _floors(trial.folder, loaded, context, rates).items():
                samples = [round(found[step], 1) for found in taken]
                yield {"step": step, "context": context, "samples": samples, "floor": floor and round(floor, 1)}
        if trial.soak_steps:
            yield _soak(child, watch, trial.soak_steps)
        memory = {
            "ram_bytes": child.submit(resident_bytes).result(),
            "peak_ram_bytes": child.submit(peak_bytes).result(),
        }
        watch.sample()
    yield {"step": "memory", **loaded, **memory, "peak_gpu_bytes": watch.peak}
    if watch.peak and loaded["cap"] and watch.peak > loaded["cap"]:
        raise RuntimeError(f"the process held {watch.peak:,} bytes of the GPU, and its cap is {loaded['cap']:,}")


def _load(folder: Path, settings: Mapping[str, Any]) -> Row:
    global _model
    start = time.perf_counter()
    _model = nibble.load(folder, "cuda", **settings)
    seconds = round(time.perf_counter() - start, 1)
    placed = {name: getattr(_model.placement, name) for name in ("cap", "gpu_expert_bytes", "host_expert_bytes")}
    return {"load_s": seconds, "batch_tokens": _model._engine._limits.tokens, **placed}


def _speeds(context: int, new_tokens: int) -> dict[str, float]:
    if context + new_tokens >= (room := _model._engine._limits.length):
        raise ValueError(f"a prompt of {context:,} and {new_tokens} new tokens do not fit the context of {room:,}")
    return speeds(_model, context, new_tokens, **ANY_TOKEN)


def _floors(path: Path, loaded: Row, context: int, rates: Row) -> dict[str, float | None]:
    """In tokens per second. A token reads its share of the host's experts from RAM, and a prompt's step uploads all."""
    if not (size := loaded["host_expert_bytes"]):
        return {"prefill": None, "decode": None}
    folder, steps = Folder.open(path), -(-context // loaded["batch_tokens"])
    return {
        "prefill": rates["pcie"] and context * rates["pcie"] / (steps * size),
        "decode": rates["ram"] / (size * Work(folder.graph, folder.head_size).chosen_share()),
    }


def _soak(child: Executor, watch: GpuWatch, steps: int) -> Row:
    """Both memories after each of many short answers, so that the caches need not grow. The first is not counted."""
    length, gpu, ram = min(steps, _SOAK_ANSWER), [], []
    answers = -(-steps // length)
    with watch.slowed():
        for _ in range(1 + answers):
            child.submit(_speeds, 1, length).result()
            gpu.append(watch.sample())
            ram.append(child.submit(resident_bytes).result())
    return {"step": "soak", "decode_steps": answers * length, "gpu_bytes": gpu, "ram_bytes": ram}
