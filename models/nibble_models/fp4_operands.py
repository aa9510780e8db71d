"""Stores experts as FP4, in the shapes that QMoE takes."""

from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from .formats.fp4 import INT8_PAIRS, MXFP4_BLOCK_SIZE, NVFP4_BLOCK_SIZE
from .graph import Graph
from .matrix import Indices, Matrix
from .quantized import Bytes

# The reverse of INT8_PAIRS. Of E2M1's two zeros the positive one is written last.
_FP4_PAIRS = np.zeros(1 << 16, np.uint8)
_FP4_PAIRS[INT8_PAIRS[::-1]] = np.arange(256)[::-1]
_EXPONENT_BIAS = 127
_VALUES_PER_PASS = 1 << 19  # NumPy widens the indices of a lookup to 8 bytes each.


def store_fp4(
    graph: Graph, projections: dict[str, list[Matrix]], native_mxfp4: bool
) -> tuple[list[list[str]], dict[str, Any]] | None:
    """Each projection's codes, scales, zero points and global scales, and the node's attributes. None if not FP4.

    ONNX Runtime alone runs NVFP4 that is marked as prepacked, and so packed along K. Its schema and its CPU provider
    disagree on MXFP4, which is therefore stored only on request.
    """
    sizes = {_global_scale(m) > 0 and m.form and m.form.block_size for experts in projections.values() for m in experts}
    if sizes == {NVFP4_BLOCK_SIZE}:
        attributes = {"quant_type": "nvfp4", "block_size": NVFP4_BLOCK_SIZE, "weights_prepacked": 1}
    elif sizes == {MXFP4_BLOCK_SIZE} and native_mxfp4:
        attributes = {"quant_type": "fp4", "block_size": MXFP4_BLOCK_SIZE}
    else:
        return None
    stored = [_store(graph, name, experts, sizes == {MXFP4_BLOCK_SIZE}) for name, experts in projections.items()]
    return stored, attributes | {"expert_weight_bits": 4}


def _global_scale(matrix: Matrix) -> float:
    return (matrix.form and matrix.form.fp4_scale) or 0.0


def _store(graph: Graph, name: str, experts: list[Matrix], is_mx: bool) -> list[str]:
    n, k = experts[0].shape
    size, dtype = (MXFP4_BLOCK_SIZE, ml_dtypes.float8_e8m0fnu) if is_mx else (NVFP4_BLOCK_SIZE, ml_dtypes.float8_e4m3fn)
    places = [
        graph.reserve(f"{name}.qweight", [len(experts), k, n // 2], np.uint8),
        graph.reserve(f"{name}.scales", [len(experts), n, k // size], dtype),
    ]

    def compute(matrix: Matrix, _rows: Indices) -> list[NDArray[Any]]:
        pieces = [_as_fp4(matrix, rows) for rows in np.array_split(np.arange(n), min(-(-n * k // _VALUES_PER_PASS), n))]
        codes, scales = (np.concatenate(parts) for parts in zip(*pieces, strict=True))
        if not is_mx:
            return [codes[None], scales.astype(dtype)[None]]
        exponents = np.rint(np.log2(np.maximum(scales, 2.0**-_EXPONENT_BIAS))) + _EXPONENT_BIAS
        return [_packed_along_n(codes)[None], exponents.astype(np.uint8)[None]]

    for index, matrix in enumerate(experts):  # Here a row is a whole expert.
        graph.defer(places, (1, n * k), partial(compute, matrix), first_row=index)
    global_scales = graph.weight(f"{name}.global_scales", np.array([*map(_global_scale, experts)], np.float32))
    return [*(place.name for place in places), "", global_scales]


def _as_fp4(matrix: Matrix, rows: Indices) -> tuple[Bytes, NDArray[np.float64]]:
    """Dividing gives the checkpoint's scales again, but for an error far below their last bit."""
    found = matrix.codes(rows)
    codes = _FP4_PAIRS.take(np.ascontiguousarray(found.codes).view(np.uint16))
    return codes, found.scales.astype(np.float64) * (2 / _global_scale(matrix))


def _packed_along_n(codes: Bytes) -> Bytes:
    """From [N, K / 2] to [K, N / 2]."""
    even, odd = codes[0::2], codes[1::2]
    packed = np.empty((even.shape[1], 2, len(even)), np.uint8)
    packed[:, 0], packed[:, 1] = (even & 15 | odd << 4).T, (even >> 4 | odd & 0xF0).T
    return packed.reshape(-1, len(even))
