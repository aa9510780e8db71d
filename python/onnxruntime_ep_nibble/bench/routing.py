"""Judges the GPU's cache of experts on a real model's routing. docs/expert-cache.md has the commands."""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from ..nodes.layers import MXFP4, Experts
from ..nodes.reference import Array
from .routing_model import CACHE, FIXED, LRU, MACHINES, simulate
from .routing_record import record
from .routing_replay import Layers
from .table import markdown

GPU_SHARES = {"1/8": 0.125, "1/4": 0.25, "1/2": 0.5, "3/4": 0.75}
# With the number of layers that is timed.
SHAPES = {
    "granite-1b": (Experts(hidden=1024, inter=512, experts=32, top_k=8), 24),
    "gpt-oss-20b": (Experts(hidden=2880, inter=2880, experts=32, top_k=4, bias=True, **MXFP4), 4),
}


def _traces(recorded: Mapping[str, Array]) -> dict[str, Array]:
    """Logits as [step][token][layer][expert]. The sequences of a batch are far apart in the texts."""
    texts = np.concatenate(list(recorded.values()))
    uniform = np.random.default_rng(0).standard_normal(texts.shape)
    traces = {name: logits[:, None] for name, logits in {**recorded, "uniform": uniform[: len(texts) // 3]}.items()}
    for name, logits in {"all texts": texts, "uniform": uniform}.items():
        traces[f"{name}, batch 4"] = np.stack(np.split(logits[: len(logits) // 4 * 4], 4), axis=1)
    return traces


def _simulated(traces: Mapping[str, Array], top_k: int) -> Iterator[list[str]]:
    uniform = np.random.default_rng(0).standard_normal((1500, 1, 8, 256))
    for name, logits in {**traces, "uniform, 256 experts": uniform}.items():
        for label, share in GPU_SHARES.items():
            fixed, *others = (simulate(policy, logits, top_k, share) for policy in (FIXED, LRU, CACHE))
            times = (machine.time(other) / machine.time(fixed) for other in others for machine in MACHINES.values())
            rates = (fixed.hit_rate, *(other.hit_rate for other in others), others[1].exchanges.mean())
            yield [name, label, *(f"{figure:.2f}" for figure in (*rates, *times))]


def _replayed(traces: Mapping[str, Array], shape: str, shares: list[str], steps: int) -> Iterator[list[str]]:
    """A session goes through the traces in turn, so each starts with a cache that suits another."""
    (layer, count), bits = SHAPES[shape], set()
    spread = [logits[:steps, :, :: logits.shape[2] // count][:, :, :count] for logits in traces.values()]
    with tempfile.TemporaryDirectory(prefix="nibble-bench-") as folder:
        layers = Layers(layer, count, Path(folder))

        def measure(share: str, cache: bool) -> list[tuple[float, bytes]]:
            session = layers.open(GPU_SHARES[share], cache)
            return [layers.replay(session, logits) for logits in spread]

        for share in shares:
            fixed, cached = measure(share, False), measure(share, True)
            bits.add(tuple(outputs for _, outputs in cached))
            if len(bits) > 1:
                raise ArithmeticError("the bits depend on where the experts are")
            yield [shape, share, *(f"{a:.0f} -> {b:.0f}" for (a, _), (b, _) in zip(fixed, cached, strict=True))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["record", "simulate", "replay"])
    parser.add_argument("logits", type=Path, help="an .npz file, which `record` writes")
    parser.add_argument("--model", type=Path, help="to record: an exported folder")
    parser.add_argument("--top-k", type=int, default=8, help="to simulate")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES), help="to replay")
    parser.add_argument("--shares", nargs="+", choices=GPU_SHARES, default=list(GPU_SHARES), help="to replay")
    parser.add_argument("--steps", type=int, default=300, help="to replay, of each trace")
    given = parser.parse_args()
    if given.action == "record":
        np.savez(given.logits, allow_pickle=False, **record(given.model or parser.error("record needs --model")))
        return
    traces = _traces(np.load(given.logits))
    if given.action == "simulate":
        times = [f"{policy} time, {machine}" for policy in ("LRU", "Cache") for machine in MACHINES]
        header = ["Routing", "On the GPU", "Fixed hits", "LRU hits", "Cache hits", "Exchanges", *times]
        print(markdown(header, list(_simulated(traces, given.top_k))))
    else:
        for shape in given.shapes:
            body = list(_replayed(traces, shape, given.shares, given.steps))
            print(markdown(["Microseconds a layer", "On the GPU", *traces], body), flush=True)


if __name__ == "__main__":
    main()
