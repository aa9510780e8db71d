"""Stores experts as FP4, in the shapes that QMoE takes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from .graph import Graph
from .matrix import Indices, Matrix
from .mxfp4 import MXFP4_BLOCK_SIZE, Mxfp4


def store_fp4(
    graph: Graph, projections: dict[str, list[Matrix]], native_mxfp4: bool
) -> tuple[list[list[str]], dict[str, Any]] | None:
    """Each projection's codes, scales, zero points and global scales, and the node's attributes. None if not FP4."""
    if not (native_mxfp4 and all(matrix.mxfp4 for experts in projections.values() for matrix in experts)):
        return None
    stored = [_store_mxfp4(graph, name, experts) for name, experts in projections.items()]
    return stored, {"quant_type": "fp4", "expert_weight_bits": 4, "block_size": MXFP4_BLOCK_SIZE}


def _store_mxfp4(graph: Graph, name: str, experts: list[Matrix]) -> list[str]:
    (n, k), readers = experts[0].shape, [matrix.mxfp4 for matrix in experts if matrix.mxfp4]
    places = [
        graph.reserve(f"{name}.qweight", [len(experts), k, n // 2], np.uint8),
        graph.reserve(f"{name}.scales", [len(experts), n, k // MXFP4_BLOCK_SIZE], ml_dtypes.float8_e8m0fnu),
    ]

    def compute(read: Callable[[], Mxfp4], _rows: Indices) -> list[NDArray[Any]]:
        found = read()
        return [found.codes_packed_along_n()[None], found.exponents[None]]

    for index, read in enumerate(readers):  # Here a row is a whole expert.
        graph.defer(places, (1, n * k), partial(compute, read), first_row=index)
    global_scales = graph.weight(f"{name}.global_scales", np.ones(len(experts), np.float32))
    return [*(place.name for place in places), "", global_scales]
