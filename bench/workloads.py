"""What is timed: symmetric int4 weights in the shapes of well-known models."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from tests.ops.layers import F32, Dense, Experts
from tests.ops.reference import Array

MIB = 1 << 20
# Three times an H100's L2 cache: a run that reads this much finds none of its weights there.
COLD_BYTES = 150 * MIB


@dataclass(frozen=True)
class Workload:
    """`layers` nodes of one shape in one graph. Each has its own weights in memory, and its own routing."""

    name: str
    layer: Dense | Experts
    layers: int
    rows: tuple[int, ...]
    accuracy_level: int = 0

    @property
    def widths(self) -> tuple[int, int]:
        """Of the input and the output."""
        return (self.layer.k, self.layer.n) if isinstance(self.layer, Dense) else (self.layer.hidden,) * 2

    def logits(self, rows: int, index: int) -> Array:
        assert isinstance(self.layer, Experts)
        return np.random.default_rng([rows, index]).standard_normal((rows, self.layer.experts)).astype(self.layer.dtype)

    def weight_bytes(self, rows: int) -> float:
        """The codes and scales that one node reads, on average."""
        layer = self.layer
        assert layer.bits and layer.block
        per_weight = layer.bits / 8 + layer.dtype.itemsize / layer.block
        if isinstance(layer, Dense):
            return layer.n * layer.k * per_weight
        rankings = (np.argsort(-self.logits(rows, index), kind="stable") for index in range(self.layers))
        chosen = sum(np.unique(ranking[:, : layer.top_k]).size for ranking in rankings)
        return chosen / self.layers * 3 * layer.hidden * layer.inter * per_weight

    def least_bytes(self, rows: int) -> float:
        return self.weight_bytes(rows) + rows * sum(self.widths) * self.layer.dtype.itemsize

    def operations(self, rows: int) -> float:
        layer = self.layer
        weights = layer.n * layer.k if isinstance(layer, Dense) else layer.top_k * 3 * layer.hidden * layer.inter
        return 2.0 * rows * weights

    def shortened(self) -> Workload:
        """With the fewest layers that keep the cache cold, since a sweep loads them once per variant."""
        needed = math.ceil(COLD_BYTES / self.weight_bytes(min(self.rows)))
        return replace(self, layers=min(self.layers, max(2, needed)))


def _dense(n: int, k: int, block: int) -> Workload:
    one = Workload(f"dense n{n} k{k} b{block}", Dense(n=n, k=k, block=block), 1, (1, 16, 64, 256, 4096))
    return replace(one, layers=int(512 * MIB / one.weight_bytes(1)))


def _experts(model: str, layers: int, layer: Experts) -> Workload:
    return Workload(f"{model} b{layer.block}", layer, layers, (1, 16, 128, 1024, 4096))


GPU = [
    _experts("gpt-oss-20b", 8, Experts(hidden=2880, inter=2880, experts=32, top_k=4, block=32, bias=True)),
    _experts("qwen3-30b-a3b", 12, Experts(hidden=2048, inter=768, experts=128, top_k=8, block=128)),
    _experts("mixtral-8x7b", 3, Experts(hidden=4096, inter=14336, experts=8, top_k=2, block=128)),
    *(_dense(n, k, block) for n, k in [(4096, 4096), (14336, 4096), (4096, 14336)] for block in (32, 128)),
]

_CPU_LAYERS: dict[str, Dense | Experts] = {
    "dense n14336 k4096": Dense(n=14336, k=4096, dtype=F32),
    "granite-1b-a400m": Experts(hidden=1024, inter=512, experts=32, top_k=8, dtype=F32),
}
CPU = [
    Workload(f"{name} f32 level{level}", layer, 4, (1, 16, 256), level)
    for name, layer in _CPU_LAYERS.items()
    for level in (0, 4)
]


def tiny(workload: Workload) -> Workload:
    """The same kind of work at a size that only shows whether the benchmark runs."""
    layer = workload.layer
    small = (
        replace(layer, n=64, k=256) if isinstance(layer, Dense) else replace(layer, hidden=256, inter=128, experts=8)
    )
    return replace(workload, name=f"tiny {workload.name}", layer=small, layers=3, rows=(1, 16))
