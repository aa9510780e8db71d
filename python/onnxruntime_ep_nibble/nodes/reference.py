"""Float64 answers for MatMulNBits, QMoE and MoE, decoded from a node's stored bytes.

Weights are decoded a slab of channels at a time, and only for the experts that a token chose, so a layer of a real
model needs little memory. Nodes are assumed to be well formed.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from .matrix import Array as Array
from .matrix import Matrix, packed_along_depth, unpack


def _expert_inputs(*parts: str) -> list[str]:
    return [f"fc{index}_{part}" for index in (1, 2, 3) for part in parts]


INPUT_NAMES = {
    "MatMulNBits": ["A", "B", "scales", "zero_points", "g_idx", "bias"],
    "MoE": ["input", "router_probs", *_expert_inputs("experts_weights", "experts_bias")],
    "QMoE": [
        "input",
        "router_probs",
        *_expert_inputs("experts_weights", "scales", "experts_bias"),
        *_expert_inputs("zero_points"),
        "router_weights",
        *(f"fc{index}_{part}" for part in ("global_scale", "act_scale", "act_block_scale") for index in (1, 2)),
    ],
}
FP4_BLOCKS = {"fp4": 32, "nvfp4": 16}


@dataclass
class Node:
    """A com.microsoft node with the values of its inputs, under their names in the schema."""

    op: str
    inputs: dict[str, Array]
    attributes: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_onnx(cls, node: onnx.NodeProto, values: Mapping[str, Array]) -> Node:
        """`values` holds the graph's tensors by name: initializers and activations alike."""
        inputs = {role: values[name] for role, name in zip(INPUT_NAMES[node.op_type], node.input, strict=False) if name}
        raw = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
        return cls(node.op_type, inputs, {key: v.decode() if isinstance(v, bytes) else v for key, v in raw.items()})

    @property
    def activations(self) -> Array:
        return self.inputs[INPUT_NAMES[self.op][0]]


def evaluate(node: Node, weights_layout: str | None = None) -> Array:
    """The node's output in float64. `weights_layout` is the plugin's option of that name."""
    *lead, depth = node.activations.shape
    x = node.activations.reshape(-1, depth).astype(np.float64)
    with np.errstate(all="ignore"):
        y = _dense_matrix(node).apply(x) if node.op == "MatMulNBits" else _mixture(node, x, weights_layout)
    return y.reshape(*lead, y.shape[1])


def worst_row_error(found: Array, expected: Array) -> float:
    """The largest relative L2 error of any row; NaN if either side holds one. A zero row must be matched exactly."""
    if found.shape != expected.shape:
        raise ValueError(f"the output has shape {found.shape}, expected {expected.shape}")
    distance = np.linalg.norm(found.astype(np.float64) - expected, axis=-1)
    size = np.maximum(np.linalg.norm(expected, axis=-1), 1e-100)
    return float(np.max(distance / size, initial=0.0))


def tolerance(dtype: np.dtype[Any], *, on_gpu: bool, int8_activations: bool = False) -> float:
    """The bound on `worst_row_error`. A GPU multiplies f32 with a 10-bit mantissa."""
    if int8_activations:
        return 4e-2
    return {"float32": 4e-3 if on_gpu else 2e-5, "float16": 4e-3, "bfloat16": 3e-2}[dtype.name]


def _dense_matrix(node: Node) -> Matrix:
    n, k, bits = node.attributes["N"], node.attributes["K"], node.attributes.get("bits", 4)
    zeros = node.inputs.get("zero_points")
    if zeros is not None:
        zeros = unpack(zeros.reshape(n, -1), bits) if zeros.dtype == np.uint8 else zeros.reshape(n, -1)
    return Matrix(
        stored=node.inputs["B"].reshape(n, -1),
        bias=node.inputs.get("bias"),
        scales=node.inputs["scales"].reshape(n, -1),
        zeros=zeros,
        bits=bits,
        group_of_depth=node.inputs.get("g_idx", np.arange(k) // node.attributes["block_size"])[:k],
        interleaved=(0, 16 // bits, 1)[node.attributes.get("weight_prepacked", 0)],
    )


def _declared_layouts(node: Node) -> tuple[bool, bool]:
    """Whether the codes' shapes fit [E, N, K / pack], and whether they fit [E, K, N / pack]."""
    hidden, fc1_channels = node.activations.shape[-1], node.inputs["fc1_scales"].shape[1]
    fc1, fc2 = (node.inputs[f"fc{index}_experts_weights"] for index in (1, 2))
    inter = fc2[0].size * 8 // _expert_bits(node) // hidden
    middle_axes = (fc1.shape[1], fc2.shape[1])
    return middle_axes == (fc1_channels, hidden), middle_axes == (hidden, inter)


def _expert_bits(node: Node) -> int:
    return int(node.attributes.get("fc1_expert_weight_bits", node.attributes.get("expert_weight_bits", 4)))


def _in_cuda_order(node: Node, weights_layout: str | None) -> bool:
    marked = node.attributes.get("weights_prepacked", -1)
    if marked != -1:
        return bool(marked)
    if weights_layout is not None:
        return weights_layout == "cuda"
    fits_raw, fits_cuda = _declared_layouts(node)
    if fits_raw and fits_cuda and node.activations.dtype != np.float32:
        raise ValueError("the weights' shapes fit both layouts: give weights_layout")
    return not fits_raw


def _fp4_is_along_channels(node: Node, weights_layout: str | None) -> bool:
    marked = node.attributes.get("weights_prepacked", -1)
    if marked == 1 and node.attributes["quant_type"] == "nvfp4":
        return False
    if marked != 0 and weights_layout is not None:
        return weights_layout == "cuda"
    _, fits_cuda = _declared_layouts(node)
    if marked == 1 and fits_cuda:
        raise ValueError("prepacked MXFP4 has two readings: give weights_layout")
    return fits_cuda


def _expert_matrix(node: Node, name: str, expert: int, depth: int, weights_layout: str | None) -> Matrix:
    stored, bias, scales, zeros = (
        node.inputs[key][expert] if (key := f"{name}_{part}") in node.inputs else None
        for part in ("experts_weights", "experts_bias", "scales", "zero_points")
    )
    assert stored is not None
    if scales is None:
        return Matrix(stored, bias)
    channels, bits, kind = len(scales), _expert_bits(node), node.attributes.get("quant_type", "int")
    if kind in FP4_BLOCKS:
        codes = packed_along_depth(stored, depth) if _fp4_is_along_channels(node, weights_layout) else stored
        global_scale = node.inputs["fc2_global_scale" if name == "fc2" else "fc1_global_scale"][expert]
        return Matrix(
            stored=codes.reshape(channels, -1),
            bias=bias,
            scales=scales.reshape(channels, -1).astype(np.float64) * global_scale,
            bits=4,
            group_of_depth=np.arange(depth) // FP4_BLOCKS[kind],
            e2m1=True,
        )
    if kind != "int":
        raise NotImplementedError(f"quant_type {kind}")
    # Without `block_size`, the scales say it: only one power of two gives their number of blocks.
    least = -(-depth // (scales.size // channels))
    block = max(node.attributes.get("block_size", 0), 0) or 1 << (least - 1).bit_length()
    if zeros is not None:
        # Per-channel zero points are packed along the channels, not along the blocks.
        zeros = unpack(zeros, bits)[:channels].reshape(channels, -1)
    return Matrix(
        stored=stored.reshape(channels, -1),
        bias=bias,
        scales=scales.reshape(channels, -1),
        zeros=zeros,
        bits=bits,
        group_of_depth=np.arange(depth) // block,
        interleaved=16 // bits if _in_cuda_order(node, weights_layout) else 0,
    )


def _sparse_mixer_shares(logits: Array, chosen: Array) -> Array:
    picked = np.take_along_axis(logits, chosen, axis=1)[:, :, None]
    others = logits[:, None, :]
    rivals = picked - others <= 0.02 * np.maximum(np.abs(others), picked)
    rivals[np.arange(len(logits)), 1, chosen[:, 0]] = False
    return np.asarray(1 / np.where(rivals, np.exp(others - picked), 0).sum(axis=2))


def _route(node: Node) -> tuple[Array, Array]:
    """Each token's experts and their shares, both [tokens, k]."""
    logits = node.inputs["router_probs"].astype(np.float64)
    chosen = np.argsort(-logits, axis=1, kind="stable")[:, : node.attributes.get("k", 1)]
    if node.attributes.get("use_sparse_mixer"):
        shares = _sparse_mixer_shares(logits, chosen)
    else:
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        mix = node.inputs.get("router_weights", odds / odds.sum(axis=1, keepdims=True))
        shares = np.take_along_axis(mix.astype(np.float64), chosen, axis=1)
        if node.attributes.get("normalize_routing_weights"):
            shares /= shares.sum(axis=1, keepdims=True)
    shares[np.isnan(logits).any(axis=1)] = np.nan
    return chosen, shares


def _times_sigmoid(x: Array, of: Array) -> Array:
    return np.asarray(x / (1 + np.exp(-of)))


def _swiglu(gate: Array, up: Array, attributes: Mapping[str, Any]) -> Array:
    limit, late = attributes.get("swiglu_limit", np.inf), attributes.get("swiglu_limit_after_activation")
    gate = gate if late else np.minimum(gate, limit)
    gate = _times_sigmoid(gate, attributes.get("activation_alpha", 1.0) * gate)
    gate = np.minimum(gate, limit) if late else gate
    return np.asarray(gate * (np.clip(up, -limit, limit) + attributes.get("activation_beta", 0.0)))


def _activate(gate: Array, up: Array | None, attributes: Mapping[str, Any]) -> Array:
    match attributes.get("activation_type", "relu"):
        case "swiglu" if up is not None:
            return _swiglu(gate, up, attributes)
        case "gelu" | "geglu":  # the tanh form, as (1 + tanh(t)) / 2 is sigmoid(2t)
            gate = _times_sigmoid(gate, np.sqrt(8 / np.pi) * gate * (1 + 0.044715 * gate * gate))
        case "silu":
            gate = _times_sigmoid(gate, gate)
        case "relu":
            gate = np.maximum(gate, 0)
        case "relu2":
            gate = np.square(np.maximum(gate, 0))
        case "identity":
            pass
        case unknown:
            raise NotImplementedError(f"activation_type {unknown}")
    return gate if up is None else gate * up


def _is_fused(node: Node, fc1_channels: int) -> bool:
    """Whether FC1 holds both gate and up, being twice as wide as FC2 is deep."""
    weights_per_byte = 8 // _expert_bits(node) if node.op == "QMoE" else 1
    fc2_depth = node.inputs["fc2_experts_weights"][0].size * weights_per_byte // node.activations.shape[-1]
    is_gated = node.attributes.get("activation_type") in ("swiglu", "geglu")
    return bool(is_gated or (node.attributes.get("swiglu_fusion") and fc1_channels > fc2_depth))


def _expert(node: Node, expert: int, x: Array, weights_layout: str | None) -> Array:
    def project(name: str, rows: Array) -> Array:
        return _expert_matrix(node, name, expert, rows.shape[1], weights_layout).apply(rows)

    gate, up = project("fc1", x), None
    if "fc3_experts_weights" in node.inputs:
        up = project("fc3", x)
    elif _is_fused(node, gate.shape[1]):
        half = gate.shape[1] // 2
        stacked = node.attributes.get("swiglu_fusion") == 2
        gate, up = (gate[:, :half], gate[:, half:]) if stacked else (gate[:, 0::2], gate[:, 1::2])
    return project("fc2", _activate(gate, up, node.attributes))


def _mixture(node: Node, x: Array, weights_layout: str | None) -> Array:
    chosen, shares = _route(node)
    y = np.zeros_like(x)
    for expert in np.unique(chosen):
        tokens, ranks = np.nonzero(chosen == expert)
        y[tokens] += shares[tokens, ranks][:, None] * _expert(node, expert, x[tokens], weights_layout)
    return y
