"""Nodes with random weights and inputs, described by their sizes. Outputs come out near unit size."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np
from numpy.random import Generator

from .reference import Array, Node

F32, F16, BF16 = (np.dtype(kind) for kind in (np.float32, np.float16, ml_dtypes.bfloat16))
Tensors = dict[str, Array]
# Arguments of `Experts` for the two kinds of FP4, in the shapes that exports give them.
MXFP4: dict[str, Any] = {"quant_type": "fp4", "block": 32, "cuda_shape": True}
NVFP4: dict[str, Any] = {"quant_type": "nvfp4", "block": 16, "cuda_shape": True}


def random_bytes(rng: Generator, *shape: int) -> Array:
    count = math.prod(shape)
    return rng.bit_generator.random_raw(count // 8 + 1).view(np.uint8)[:count].reshape(shape)


def _normal(rng: Generator, dtype: np.dtype[Any], *shape: int, spread: float = 1.0) -> Array:
    return (rng.standard_normal(shape, np.float32) * np.float32(spread)).astype(dtype)


def _scales(rng: Generator, dtype: np.dtype[Any], shape: tuple[int, ...], bits: int, depth: int) -> Array:
    """Of either sign, and never near zero, so that every block counts in the result."""
    sizes = np.linspace(2, 5, 128) / (2**bits * math.sqrt(depth))
    return np.asarray(np.concatenate([sizes, -sizes]).astype(dtype)[random_bytes(rng, *shape)])


def _fp4_scales(rng: Generator, quant_type: str, shape: tuple[int, ...], depth: int) -> Tensors:
    if quant_type == "fp4":
        sizes = (2.0 ** np.arange(4, 8)).repeat(64).astype(ml_dtypes.float8_e8m0fnu)
    else:
        sizes = np.outer([1, -1], np.linspace(16, 128, 128)).ravel().astype(ml_dtypes.float8_e4m3fn)
    global_scales = rng.uniform(0.5, 1.5, shape[0]) / (200 * math.sqrt(depth))
    return {"scales": sizes[random_bytes(rng, *shape)], "global_scale": global_scales.astype(F32)}


def _packed_length(count: int, bits: int) -> int:
    return math.ceil(count * bits / 8)


def _given(attributes: dict[str, Any]) -> dict[str, Any]:
    """An attribute set to None is left out."""
    return {name: value for name, value in attributes.items() if value is not None}


@dataclass(frozen=True)
class Dense:
    """MatMulNBits. Padding codes and spare zero-point bits are random too."""

    n: int = 80
    k: int = 384
    dtype: np.dtype[Any] = F16
    bits: int = 4
    block: int = 32
    zeros: bool = False
    bias: bool = False
    attributes: dict[str, Any] = field(default_factory=dict)
    float_zeros: bool = False  # fractions, in place of the packed `zeros`
    g_idx: bool = False  # a shuffle of the usual groups

    def node(self, rng: Generator) -> Node:
        """The node with its weights alone."""
        blocks = math.ceil(self.k / self.block)
        weights = {
            "B": random_bytes(rng, self.n, blocks, self.block * self.bits // 8),
            "scales": _scales(rng, self.dtype, (self.n, blocks), self.bits, self.k),
        }
        if self.float_zeros:
            weights["zero_points"] = rng.uniform(0, 2**self.bits - 1, (self.n, blocks)).astype(self.dtype)
        elif self.zeros:
            weights["zero_points"] = random_bytes(rng, self.n, _packed_length(blocks, self.bits))
        if self.g_idx:
            weights["g_idx"] = rng.permutation(np.arange(self.k, dtype=np.int32) // self.block)
        if self.bias:
            weights["bias"] = _normal(rng, self.dtype, self.n)
        sizes = {"N": self.n, "K": self.k, "bits": self.bits, "block_size": self.block}
        return Node("MatMulNBits", weights, _given(sizes | self.attributes))

    def feeds(self, rng: Generator, *lead: int) -> Tensors:
        return {"A": _normal(rng, self.dtype, *lead, self.k)}


@dataclass(frozen=True)
class Experts:
    """QMoE, or MoE where `bits` is None."""

    hidden: int = 128
    inter: int = 192
    experts: int = 6
    top_k: int = 2
    dtype: np.dtype[Any] = F16
    bits: int | None = 4
    block: int | None = 32  # None is per channel
    scale_type: np.dtype[Any] | None = None
    zeros: bool = False
    bias: bool = False
    activation: str = "swiglu"
    fc3: bool = False
    cuda_shape: bool = False
    router_weights: bool = False
    attributes: dict[str, Any] = field(default_factory=dict)
    quant_type: str | None = None  # fp4 or nvfp4; None is integers

    @property
    def weights_per_expert(self) -> int:
        return (3 if self.fc3 or self.activation in ("swiglu", "geglu") else 2) * self.hidden * self.inter

    def node(self, rng: Generator) -> Node:
        """The node with its weights alone."""
        fused = self.activation in ("swiglu", "geglu") and not self.fc3
        sizes = {"fc1": (self.inter * (1 + fused), self.hidden), "fc2": (self.hidden, self.inter)}
        if self.fc3:
            sizes["fc3"] = sizes["fc1"]
        weights = {
            f"{name}_{part}": array for name, size in sizes.items() for part, array in self._matrix(rng, *size).items()
        }
        weights.pop("fc3_global_scale", None)  # FC3 shares FC1's
        attributes: dict[str, Any] = {
            "quant_type": self.quant_type,
            "k": self.top_k,
            "activation_type": self.activation,
            "swiglu_fusion": int(fused),
            "normalize_routing_weights": 1,
        }
        if self.bits:
            marked = None if self.cuda_shape else 0
            attributes |= {"expert_weight_bits": self.bits, "block_size": self.block, "weights_prepacked": marked}
        return Node("QMoE" if self.bits else "MoE", weights, _given(attributes | self.attributes))

    def _matrix(self, rng: Generator, n: int, k: int) -> Tensors:
        parts = {"experts_bias": _normal(rng, self.dtype, self.experts, n, spread=0.5)} if self.bias else {}
        if self.bits is None:
            return parts | {"experts_weights": _normal(rng, self.dtype, self.experts, n, k, spread=k**-0.5)}
        rows, length = (k, n) if self.cuda_shape else (n, k)
        parts["experts_weights"] = random_bytes(rng, self.experts, rows, length * self.bits // 8)
        groups = (self.experts, n, math.ceil(k / self.block)) if self.block else (self.experts, n)
        if self.quant_type:
            return parts | _fp4_scales(rng, self.quant_type, groups, k)
        parts["scales"] = _scales(rng, self.dtype if self.scale_type is None else self.scale_type, groups, self.bits, k)
        if self.zeros:
            parts["zero_points"] = random_bytes(rng, *groups[:-1], _packed_length(groups[-1], self.bits))
        return parts

    def feeds(self, rng: Generator, *lead: int) -> Tensors:
        routes = (math.prod(lead), self.experts)
        feeds = {
            "input": _normal(rng, self.dtype, *lead, self.hidden),
            "router_probs": _normal(rng, self.dtype, *routes),
        }
        if self.router_weights:
            feeds["router_weights"] = rng.uniform(0.2, 1.5, routes).astype(self.dtype)
        return feeds


def fed(node: Node, feeds: Tensors) -> Node:
    """`node` with the values of one run."""
    return Node(node.op, node.inputs | feeds, node.attributes)
