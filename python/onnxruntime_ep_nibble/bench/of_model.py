"""Workloads in the shapes of a model's own nodes, as the plugin understands them."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace

import numpy as np
import onnxruntime as ort

from .._log import FATAL
from .._runtime import Target
from ..inspection.loading import Facts, load
from ..inspection.model import Model
from ..nodes.layers import Dense, Experts
from .workloads import COLD_BYTES, Workload


def _workload(facts: Facts) -> Workload:
    bits, block = facts.get("bits"), facts.get("block") or None
    shared = {"dtype": np.dtype(facts["type"]), "zeros": facts.get("zero_points", False), "bias": facts["bias"]}
    layer: Dense | Experts
    if "n" in facts:
        shared |= {"float_zeros": facts.get("float_zero_points", False), "g_idx": facts.get("g_idx", False)}
        layer = Dense(n=facts["n"], k=facts["k"], bits=facts["bits"], block=facts["block"], **shared)
        words = [f"dense n{layer.n} k{layer.k}"]
    else:
        shared["quant_type"] = {"mxfp4": "fp4", "nvfp4": "nvfp4"}.get(facts.get("format", ""))
        sizes = {key: facts[key] for key in ("hidden", "inter", "experts", "top_k")}
        layer = Experts(**sizes, bits=bits, block=block, activation="swiglu" if facts["gated"] else "silu", **shared)
        words = [
            f"{layer.top_k} of {layer.experts} experts {layer.hidden}x{layer.inter}",
            "ungated" * (not facts["gated"]),
        ]
    words += [
        facts.get("format", f"int{bits}" * bool(bits)),
        f"b{block}" * bool(block),
        facts["type"],
        "zeros" * layer.zeros,
        "bias" * layer.bias,
    ]
    return Workload(" ".join(filter(None, words)), layer, 1, (1, 16, 256), facts["int8_activations"], extra=True)


def workloads_of(name: str, backend: str) -> list[Workload]:
    """One per kind of node, with as many layers as the model has of it, or as keep the cache cold if that is fewer."""
    ort.set_default_logger_severity(FATAL)
    # Only the shapes are used, so a model whose layout is ambiguous need not be refused.
    nodes, failure = load(Model(name), Target(backend, "ep").device(), {"weights_layout": "raw", "fusion": "0"})
    if failure:
        raise RuntimeError(f"the model does not load: {failure}")
    found = [_workload(node.weights) for node in nodes if node.weights and node.is_layer()]
    if not found:
        raise RuntimeError(f"Nibble takes no node of {name}: `nibble inspect` says why")
    counts, kinds = Counter(each.label for each in found), {each.label: each for each in found}
    return [
        replace(each, layers=min(counts[label], math.ceil(COLD_BYTES / each.weight_bytes(1))))
        for label, each in kinds.items()
    ]
