"""What is timed: layers in the shapes of well-known models, with symmetric int4 weights unless the name says more."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..nodes.layers import BF16, F16, F32, MXFP4, NVFP4, Dense, Experts
from ..nodes.reference import Array
from .figures import W4A8, Row

# Ten times an H100's L2 cache: a run that reads this much finds none of its weights there.
COLD_BYTES = 512 << 20


@dataclass(frozen=True)
class Workload:
    """`layers` nodes of one shape in one graph. Each has its own weights in memory, and its own routing."""

    name: str
    layer: Dense | Experts
    layers: int
    rows: tuple[int, ...]
    w4a8: bool = False  # at accuracy_level=4
    skewed: bool = False
    extra: bool = False  # timed through ONNX Runtime only

    @property
    def label(self) -> str:
        return f"{self.name} w4a8" if self.w4a8 else self.name

    @property
    def group(self) -> str:
        return "extra" if self.extra else "w4a8" if self.w4a8 else "main"

    @property
    def widths(self) -> tuple[int, int]:
        """Of the input and the output."""
        return (self.layer.k, self.layer.n) if isinstance(self.layer, Dense) else (self.layer.hidden,) * 2

    def logits(self, rows: int, index: int) -> Array:
        """Skewed, an expert's odds fall as one over its rank in popularity (Zipf's law)."""
        assert isinstance(self.layer, Experts)
        logits = np.random.default_rng([rows, index]).standard_normal((rows, self.layer.experts))
        if self.skewed:
            logits -= np.log1p(np.random.default_rng(index).permutation(self.layer.experts))
        return logits.astype(self.layer.dtype)

    def choices(self, rows: int, index: int) -> Array:
        """Each token's experts."""
        assert isinstance(self.layer, Experts)
        return np.argsort(-self.logits(rows, index).astype(F32), kind="stable")[:, : self.layer.top_k]

    def weight_bytes(self, rows: int) -> float:
        """The codes, scales and zero points that one node reads, on average."""
        layer = self.layer
        per_weight = float(layer.dtype.itemsize)
        if layer.bits:
            scale = 1 if isinstance(layer, Experts) and layer.quant_type else layer.dtype.itemsize
            per_block = scale + layer.zeros * layer.bits / 8
            per_weight = layer.bits / 8 + (per_block / layer.block if layer.block else 0)
        if isinstance(layer, Dense):
            return layer.n * layer.k * per_weight
        chosen = sum(np.unique(self.choices(rows, index)).size for index in range(self.layers))
        return chosen / self.layers * layer.weights_per_expert * per_weight

    def figure(self, peer: str, rows: int, microseconds: float) -> Row:
        """For one layer, from the time of all. `bytes` and `ops` are the least that any kernel must move and do."""
        layer = self.layer
        weights = layer.n * layer.k if isinstance(layer, Dense) else layer.top_k * layer.weights_per_expert
        return {
            "case": self.name,
            "rows": rows,
            "peer": peer + W4A8 * self.w4a8,
            "us": round(microseconds / self.layers, 2),
            "bytes": self.weight_bytes(rows) + rows * sum(self.widths) * layer.dtype.itemsize,
            "ops": 2.0 * rows * weights,
        }


def _dense(n: int, k: int, block: int) -> Workload:
    one = Workload(f"dense n{n} k{k} b{block}", Dense(n=n, k=k, block=block), 1, (1, 16, 64, 256, 4096))
    return replace(one, layers=int(COLD_BYTES / one.weight_bytes(1)))


def _experts(model: str, layers: int, layer: Experts) -> Workload:
    return Workload(f"{model} b{layer.block}", layer, layers, (1, 16, 128, 1024, 4096))


def _altered(workload: Workload, suffix: str, **changes: Any) -> Workload:
    return replace(workload, name=f"{workload.name} {suffix}", layer=replace(workload.layer, **changes), extra=True)


def _unquantized(workload: Workload, layers: int) -> Workload:
    name = f"{workload.name.split()[0]} f16 weights"
    return replace(_altered(workload, "", bits=None), name=name, layers=layers)


_GPT_OSS = _experts("gpt-oss-20b", 8, Experts(hidden=2880, inter=2880, experts=32, top_k=4, block=32, bias=True))
_QWEN = _experts("qwen3-30b-a3b", 12, Experts(hidden=2048, inter=768, experts=128, top_k=8, block=128))
_GRANITE = Experts(hidden=1024, inter=512, experts=32, top_k=8)
_CPU_ROWS = (1, 16, 256)
_CPU = [
    Workload("dense n14336 k4096 b32 f32", Dense(n=14336, k=4096, dtype=F32), 4, _CPU_ROWS),
    Workload("qwen3-30b-a3b b32 f32", Experts(hidden=2048, inter=768, experts=128, top_k=8, dtype=F32), 4, _CPU_ROWS),
    Workload("granite-1b-a400m b32 f32", replace(_GRANITE, dtype=F32), 12, _CPU_ROWS),
    *(
        Workload(f"granite-1b-a400m {name}", replace(_GRANITE, **changes), layers, _CPU_ROWS, extra=True)
        for name, changes, layers in [
            ("b32 f16", {"dtype": F16}, 14),
            ("b32 bf16", {"dtype": BF16}, 14),
            ("mxfp4 f16", MXFP4, 14),
            ("nvfp4 f16", NVFP4, 14),
            ("int2 b32 f16", {"bits": 2}, 24),
        ]
    ),
]
WORKLOADS = {
    "cuda": [
        _GPT_OSS,
        _QWEN,
        _experts("mixtral-8x7b", 3, Experts(hidden=4096, inter=14336, experts=8, top_k=2, block=128)),
        *(_dense(n, k, block) for n, k in [(4096, 4096), (14336, 4096), (4096, 14336)] for block in (32, 128)),
        *(replace(_dense(4096, 4096, block), w4a8=True) for block in (32, 64, 128)),
        replace(_QWEN, w4a8=True, extra=True),
        replace(_altered(_QWEN, "skewed"), skewed=True),
        *(_altered(workload, "zero points", zeros=True) for workload in (_QWEN, _dense(4096, 4096, 128))),
        *(_altered(workload, "bf16", dtype=BF16) for workload in (_QWEN, _dense(4096, 4096, 128))),
        *(_altered(_GPT_OSS, name, **form) for name, form in (("as mxfp4", MXFP4), ("as nvfp4", NVFP4))),
        _unquantized(_QWEN, 4),
        _unquantized(_experts("granite-1b-a400m", 0, _GRANITE), 12),
    ],
    # The tiles of 16-bit experts follow N, which for FC1 is twice `inter`.
    "xpu": [
        _GPT_OSS,
        _QWEN,
        *(_dense(4096, 4096, block) for block in (32, 128)),
        *(replace(_dense(4096, 4096, block), w4a8=True) for block in (32, 64, 128)),
        *(
            Workload(f"moe n{n} f16 weights", Experts(2048, n // 2, 64, 8, bits=None), 3, (1, 16, 1024, 4096))
            for n in (1536, 3072)
        ),
    ],
    "cpu": [replace(workload, w4a8=w4a8) for workload in _CPU for w4a8 in (False, True)],
}


def _tiny(workload: Workload) -> Workload:
    layer = workload.layer
    small = (
        replace(layer, n=64, k=256) if isinstance(layer, Dense) else replace(layer, hidden=128, inter=128, experts=8)
    )
    return replace(workload, name=f"tiny {workload.name}", layer=small, layers=2, rows=(1, 16))


def of_groups(backend: str, groups: Sequence[str]) -> list[Workload]:
    return [workload for workload in WORKLOADS[backend] if workload.group in groups]


def select(listed: Sequence[Workload], only: str, rows: Sequence[int], tiny: bool) -> list[Workload]:
    chosen = [_tiny(workload) if tiny else workload for workload in listed if re.search(only, workload.label)]
    if not chosen:
        names = ", ".join(workload.label for workload in listed) or "none"
        raise ValueError(f"no workload is selected; there are: {names}")
    return [replace(workload, rows=tuple(dict.fromkeys(rows or workload.rows))) for workload in chosen]
