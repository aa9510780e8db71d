"""Times one peer on a whole decoder. Tokens, caches and logits are on the GPU, and past and present share a buffer."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime as ort

from nibble_models.folder import cache_names
from nibble_models.placement import nodes_elsewhere

from .._log import FATAL
from .._runtime import Buffer, Target, bind
from ..nodes.layers import F16
from ..nodes.reference import Array
from .decoder_graph import Sizes
from .driver import device_bytes
from .figures import Row
from .timing import wall_microseconds

RUNS, WARM_UP_RUNS = 40, 8


@dataclass(frozen=True)
class Step:
    batch: int
    new: int  # tokens of each sequence in a run
    context: int  # with the new ones
    capacity: int  # of the caches and the mask


@dataclass(frozen=True)
class Plan:
    model: Path
    sizes: Sizes
    weight_bytes: int
    steps: tuple[Step, ...]  # The first is a decode step.
    decode_steps: int  # over which memory is watched


@dataclass(frozen=True)
class Contender:
    name: str
    route: str
    config: Mapping[str, str]


class _Bound:
    """A step's tensors, ready to run."""

    def __init__(self, session: ort.InferenceSession, target: Target, sizes: Sizes, step: Step) -> None:
        self._session, self._sizes, self._step, self._rng = session, sizes, step, np.random.default_rng(0)
        self._tokens = {name: Buffer.holding(target, values) for name, values in self._feeds(step.context).items()}
        self._logits = Buffer(target, F16, (step.batch, step.new, sizes.vocabulary))
        shape = (step.batch, sizes.kv_heads, step.capacity, sizes.head_size)
        noise = self._rng.standard_normal(shape, np.float32).astype(F16)
        names = [pair for layer in range(sizes.layers) for pair in cache_names(layer)]
        self._caches = {past: Buffer.holding(target, noise) for past, _ in names}
        self.cache_bytes = len(names) * noise.nbytes
        presents = {present: self._caches[past] for past, present in names}
        self._binding = bind(session, self._tokens | self._caches, {"logits": self._logits} | presents)
        self._options = ort.RunOptions()
        # For ONNX Runtime's CUDA graphs: one for each batch size, and none for a prefill.
        self._options.add_run_config_entry("gpu_graph_id", str(step.batch if step.new == 1 else -1))

    def _feeds(self, context: int) -> dict[str, Array]:
        step = self._step
        return {
            "input_ids": self._rng.integers(self._sizes.vocabulary, size=(step.batch, step.new), dtype=np.int64),
            "attention_mask": np.tile(np.arange(step.capacity) < context, (step.batch, 1)).astype(np.int64),
        }

    def move_to(self, context: int) -> None:
        for name, values in self._feeds(context).items():
            self._tokens[name].write(values)
            self._tokens[name].bind(self._binding, "bind_input", name)  # A binding may hold a copy on the host.

    def run(self) -> None:
        self._session.run_with_iobinding(self._binding, self._options)
        self._binding.synchronize_outputs()

    def check(self) -> None:
        if not np.isfinite(self._logits.read()).all():
            raise ArithmeticError("part of the logits is not finite, or was not written")


def measure(plan: Plan, contender: Contender, options: Mapping[str, str]) -> Iterator[Row]:
    target, peer = Target("cuda", contender.route), {"peer": contender.name}
    target.require()
    config = {**contender.config, "session.record_ep_graph_assignment_info": "1"}
    empty = device_bytes()
    start = time.perf_counter()
    session = target.session(plan.model, options, config=config, log_level=FATAL, fallback=True, cuda_graphs=True)
    yield peer | {"load_s": round(time.perf_counter() - start, 1)}
    if contender.route == "ep":
        yield peer | {"cpu_nodes": dict(nodes_elsewhere(session))}
        yield peer | _memory(plan, session, target, empty)
    kept = []  # ONNX Runtime's CUDA graphs hold their addresses.
    for step in plan.steps:
        kept.append(bound := _Bound(session, target, plan.sizes, step))
        microseconds = statistics.median([wall_microseconds(bound.run) for _ in range(RUNS)][WARM_UP_RUNS:])
        bound.check()
        kind, rate = "decode" if step.new == 1 else "prefill", round(step.batch * step.new * 1e6 / microseconds)
        yield peer | {"step": kind, "batch": step.batch, "context": step.context, "tokens_per_s": rate}


def _memory(plan: Plan, session: ort.InferenceSession, target: Target, empty: int | None) -> Row:
    """Decodes new tokens at every position in turn, and starts again when the caches are full."""
    loaded, step = device_bytes(), plan.steps[0]
    bound = _Bound(session, target, plan.sizes, step)

    def decode(count: int) -> int | None:
        for number in range(count):
            bound.move_to(2 + number % (step.capacity - 1))
            bound.run()
        bound.check()
        return device_bytes()

    warm, late = decode(WARM_UP_RUNS), decode(plan.decode_steps)
    return {
        "weight_bytes": plan.weight_bytes,
        "loaded_bytes": _rise(empty, loaded),
        "cache_bytes": bound.cache_bytes,
        "decoding_bytes": _rise(empty, warm),
        "decode_steps": plan.decode_steps,
        "growth_bytes": _rise(warm, late),
    }


def _rise(before: int | None, after: int | None) -> int | None:
    return None if before is None or after is None else after - before
