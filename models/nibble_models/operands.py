"""Stores quantized matrices in a graph, in the shapes that MatMulNBits and QMoE take."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from .architecture import Experts
from .graph import Graph
from .mxfp4 import Mxfp4
from .quantized import Quantized, in_one_form, pack


@dataclass(frozen=True)
class Operands:
    """What follows a node's activations, with "" for an input left out, and the attributes that describe it."""

    inputs: list[str]
    attributes: dict[str, Any]


def store_matrix(graph: Graph, name: str, matrix: Quantized) -> Operands:
    n, k = matrix.shape
    inputs = [
        graph.weight(f"{name}.qweight", matrix.codes.reshape(*matrix.scales.shape, -1)),
        graph.floats(f"{name}.scales", matrix.scales),
        "" if matrix.zeros is None else graph.weight(f"{name}.zero_points", pack(matrix.zeros, matrix.bits)),
    ]
    return Operands(inputs, {"K": k, "N": n, "bits": matrix.bits, "block_size": matrix.block_size})


def store_experts(graph: Graph, projections: dict[str, Experts], router_weights: str, native_mxfp4: bool) -> Operands:
    """`projections` holds FC1 and FC2 by name."""
    matrices: list[Quantized | Mxfp4] = [m for experts in projections.values() for m in experts.matrices]
    mxfp4 = [m for m in matrices if isinstance(m, Mxfp4)]
    attributes: dict[str, Any]
    if native_mxfp4 and len(mxfp4) == len(matrices):
        stored = [_store_mxfp4(graph, name, part) for name, part in zip(projections, _halves(mxfp4), strict=True)]
        attributes = {"quant_type": "fp4", "expert_weight_bits": 4, "block_size": 32}
    else:
        ints = in_one_form([m.as_int8() if isinstance(m, Mxfp4) else m for m in matrices])
        stored = [_store_integers(graph, name, part) for name, part in zip(projections, _halves(ints), strict=True)]
        attributes = {"expert_weight_bits": ints[0].bits, "block_size": ints[0].block_size}
    codes, scales, zeros, global_scales = zip(*stored, strict=True)
    biases = [
        "" if e.bias is None else graph.floats(f"{name}.bias", e.bias, is_added=True) for name, e in projections.items()
    ]
    fc1, fc2 = zip(codes, scales, biases, strict=True)
    fc3, fc3_zeros = ("", "", ""), ""
    inputs = [*fc1, *fc2, *fc3, *zeros, fc3_zeros, router_weights, *global_scales]
    return Operands(inputs, attributes | {"weights_prepacked": 0})


def _halves(matrices: list[Any]) -> tuple[list[Any], list[Any]]:
    return matrices[: len(matrices) // 2], matrices[len(matrices) // 2 :]


def _store_integers(graph: Graph, name: str, experts: list[Quantized]) -> tuple[str, str, str, str]:
    zeros = [pack(m.zeros, m.bits) for m in experts if m.zeros is not None]
    return (
        graph.stack(f"{name}.qweight", [m.codes for m in experts]),
        graph.floats(f"{name}.scales", np.stack([m.scales for m in experts])),
        graph.stack(f"{name}.zero_points", zeros) if zeros else "",
        "",
    )


def _store_mxfp4(graph: Graph, name: str, experts: list[Mxfp4]) -> tuple[str, str, str, str]:
    return (
        graph.stack(f"{name}.qweight", [m.codes_packed_along_n() for m in experts]),
        graph.stack(f"{name}.scales", [m.exponents.view(ml_dtypes.float8_e8m0fnu) for m in experts]),
        "",
        graph.weight(f"{name}.global_scales", np.ones(len(experts), np.float32)),
    )
