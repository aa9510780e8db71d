"""Times Humming 0.1.21, vLLM's quantized GEMM library.

For a MoE layer only its two GEMMs are timed, in each of its two layouts of the tokens. Routing, the activation and the
weighted sum cost it nothing here.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from humming.forward import humming_forward
from humming.kernel.humming import HummingKernel
from humming.layer import HummingLayer
from humming.testing.data import generate_moe_tensors
from humming.tune import get_heuristics_config

from ..nodes.layers import Dense, Experts
from .cublas import Launch, noise, replay_microseconds
from .figures import Row
from .workloads import Workload


class _Projection:
    """One GEMM of every layer. `fan_out` is the number of its rows that read each row of a token's input."""

    def __init__(self, workload: Workload, channels: int, depth: int, fan_out: int = 1) -> None:
        self._workload, self._depth, self._fan_out = workload, depth, fan_out
        layer = workload.layer
        self._experts = layer.experts if isinstance(layer, Experts) else None
        self._top_k = layer.top_k if isinstance(layer, Experts) else 1
        weights = noise(*([self._experts] if self._experts else []), channels, depth).mul_(depth**-0.5)
        self._layer = HummingLayer(
            shape_n=channels,
            shape_k=depth,
            weight_config={"dtype": "int4", "group_size": layer.block},
            input_config={"dtype": "int8" if workload.w4a8 else "float16"},
            pad_n_to_multiple=256,
            pad_k_to_multiple=128,
            num_experts=self._experts,
            torch_dtype=torch.float16,
        ).cuda()
        self._layer.load_from_unquantized(weights)
        self._layer.transform()
        self._copies = [self._copy() for _ in range(workload.layers)]

    def _copy(self) -> dict[str, torch.Tensor]:
        names = ("weight", "weight_scale", "weight_scale_2", "zero_point")
        return {name: tensor.clone() for name in names if (tensor := getattr(self._layer, name, None)) is not None}

    def _tuning(self, layout: str, tokens: int) -> Any:
        return get_heuristics_config(self._layer.humming_config, shape_m=tokens * self._top_k, gemm_type=layout)

    def compile(self, layout: str) -> None:
        """The kernels for all token counts at once, which Humming does in parallel."""
        tunings = [(0, 1 << 30, self._tuning(layout, tokens)) for tokens in self._workload.rows]
        HummingKernel.prepare_kernels(self._layer.humming_config.to_str(), json.dumps({"gemm_type": layout}), tunings)

    def _routing(self, layout: str, tokens: int, index: int) -> dict[str, Any]:
        if layout == "dense":
            return {}
        choices = torch.tensor(self._workload.choices(tokens, index), dtype=torch.int32, device="cuda").contiguous()
        tile_rows = self._tuning(layout, tokens)["block_shape"][0]
        tensors = generate_moe_tensors(choices, self._experts, layout, tile_rows)[1:]
        names = ("expert_layout", "sorted_ids", "expert_ids", "num_tokens_padded")
        return dict(zip(names, tensors, strict=True), top_k=self._fan_out)

    def launches(self, layout: str, tokens: int) -> list[Launch]:
        """One per layer."""
        gemm = partial(
            humming_forward,
            self._layer.humming_config,
            noise(tokens * self._top_k // (self._fan_out if layout == "indexed" else 1), self._depth),
            locks=self._layer.locks,
            compute_config=json.dumps({"gemm_type": layout}),
            tuning_config=json.dumps(self._tuning(layout, tokens)),
        )
        return [partial(gemm, **copy, **self._routing(layout, tokens, i)) for i, copy in enumerate(self._copies)]


def _projections(workload: Workload) -> list[_Projection]:
    layer = workload.layer
    if isinstance(layer, Dense):
        return [_Projection(workload, layer.n, layer.k)]
    fc1 = _Projection(workload, 2 * layer.inter, layer.hidden, layer.top_k)
    return [fc1, _Projection(workload, layer.hidden, layer.inter)]


def _layouts(workload: Workload) -> dict[str, str]:
    """By the name of the peer."""
    if isinstance(workload.layer, Dense):
        return {"humming": "dense"}
    return {f"humming-{layout}": layout for layout in ("indexed", "grouped_contiguous")}


def compile_kernels(workload: Workload) -> None:
    """Into Humming's cache on disk, where the process that times them finds them."""
    for projection in _projections(workload):
        for layout in _layouts(workload).values():
            projection.compile(layout)


def time_workload(workload: Workload) -> Iterator[Row]:
    torch.cuda.empty_cache()
    projections = _projections(workload)
    for peer, layout in _layouts(workload).items():
        for tokens in workload.rows:
            layers = zip(*(projection.launches(layout, tokens) for projection in projections), strict=True)
            yield workload.figure(peer, tokens, replay_microseconds([launch for layer in layers for launch in layer]))
