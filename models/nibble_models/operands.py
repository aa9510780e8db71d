"""Stores matrices in a graph, in the shapes that MatMulNBits and QMoE take."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .fp4_operands import store_fp4
from .graph import Graph
from .matrix import Indices, Matrix, form_of
from .quantized import Form, Quantized, pack

# Overwrites stored codes, from a row on. The rows of all experts count as those of one matrix.
Put = Callable[[int, Quantized], None]


@dataclass(frozen=True)
class Operands:
    """What follows a node's activations, with "" for an input left out, and the attributes that describe it."""

    inputs: list[str]
    attributes: dict[str, Any]
    puts: Sequence[Put] = ()  # For each tensor of integers.


def store_floats(graph: Graph, name: str, matrix: Matrix, dtype: DTypeLike, factor: float = 1.0) -> str:
    graph.defer([graph.reserve(name, matrix.shape, dtype)], matrix.shape, lambda rows: [matrix.floats(rows) * factor])
    return name


def store_matrix(graph: Graph, name: str, matrix: Matrix) -> Operands:
    (n, k), form = matrix.shape, form_of([matrix])
    row = [k // form.block_size, form.block_size * form.bits // 8]
    inputs, put = _store_integers(graph, name, [matrix], form, [n], row)
    return Operands(inputs, {"K": k, "N": n, "bits": form.bits, "block_size": form.block_size}, [put])


def store_experts(
    graph: Graph, projections: dict[str, list[Matrix]], router_weights: str, native_mxfp4: bool
) -> Operands:
    """`projections` holds FC1 and FC2 by name."""
    puts = []
    if native := store_fp4(graph, projections, native_mxfp4):
        stored, attributes = native
    else:
        form, stored = form_of([matrix for experts in projections.values() for matrix in experts]), []
        for name, experts in projections.items():
            n, k = experts[0].shape
            names, put = _store_integers(graph, name, experts, form, [len(experts), n], [k * form.bits // 8])
            stored.append([*names, ""])
            puts.append(put)
        attributes = {"expert_weight_bits": form.bits, "block_size": form.block_size}
    codes, scales, zeros, global_scales = zip(*stored, strict=True)
    biases = [_store_biases(graph, name, experts) for name, experts in projections.items()]
    fc1, fc2 = zip(codes, scales, biases, strict=True)
    fc3, fc3_zeros = ("", "", ""), ""
    inputs = [*fc1, *fc2, *fc3, *zeros, fc3_zeros, router_weights, *global_scales]
    return Operands(inputs, {"weights_prepacked": 0} | attributes, puts)


def _store_biases(graph: Graph, name: str, experts: list[Matrix]) -> str:
    biases = [matrix.bias for matrix in experts if matrix.bias is not None]
    return graph.floats(f"{name}.bias", np.stack(biases), is_added=True) if biases else ""


def _store_integers(
    graph: Graph, name: str, matrices: Sequence[Matrix], form: Form, rows_shape: list[int], codes_shape: list[int]
) -> tuple[list[str], Put]:
    """The codes, the scales and the zero points. `codes_shape` is that of a row."""
    n, k = matrices[0].shape
    blocks = k // form.block_size
    places = [
        graph.reserve(f"{name}.qweight", [*rows_shape, *codes_shape], np.uint8),
        graph.reserve(f"{name}.scales", [*rows_shape, blocks], graph.float_type),
    ]
    if form.has_zeros:
        places.append(graph.reserve(f"{name}.zero_points", [*rows_shape, -(-blocks * form.bits // 8)], np.uint8))

    def arrays(found: Quantized) -> list[NDArray[Any]]:
        return [found.codes, found.scales, *([] if found.zeros is None else [pack(found.zeros, form.bits)])]

    def compute(matrix: Matrix, rows: Indices) -> list[NDArray[Any]]:
        return arrays(matrix.codes(rows).converted(form))

    def put(first_row: int, found: Quantized) -> None:
        graph.fill(places, first_row, arrays(found))

    for index, matrix in enumerate(matrices):
        graph.defer(places, matrix.shape, partial(compute, matrix), first_row=index * n)
    return [place.name for place in places] + [""] * (not form.has_zeros), put
