"""FP8 weights, with a scale for the whole matrix, for each row or for each block."""

import math
from dataclasses import replace

import numpy as np

from ..checkpoint import FLOAT_TYPES, Checkpoint, Tensor
from ..config import Config
from ..conversions import Inexact
from ..matrix import Indices, Matrix
from ..quantized import Floats, Form, Quantized
from .format import Format, Shape, flat
from .integers import block_size_for
from .tiles import E8M0_TYPES, ROW, WHOLE, Tiles, read_tile, read_tiles

# The bits of each one's mantissa, and its smallest step.
FP8_TYPES = {"F8_E4M3": (3, 2.0**-9), "F8_E5M2": (2, 2.0**-16)}
SCALE_TYPES = (*E8M0_TYPES, *FLOAT_TYPES)
_BLOCK_SIZE = 32


class Fp8(Format):
    """As transformers, vLLM and DeepSeek write it. Despite its name, `weight_scale_inv` multiplies."""

    quantizes_activations = True

    def __init__(self, settings: Config) -> None:
        settings.require("expert_dtype", "fp8")
        settings.with_defaults(scale_fmt="float").choice("scale_fmt", ("float", "ue8m0"))
        self._block = read_tile(settings, "weight_block_size") if settings.has("weight_block_size") else None

    def holds(self, checkpoint: Checkpoint, name: str) -> bool:
        return checkpoint.type_of(name) in FP8_TYPES or any(name + x in checkpoint for x in ("_scale", "_scale_inv"))

    def read(self, checkpoint: Checkpoint, name: str, shape: Shape) -> Inexact:
        codes = checkpoint.take(name, FP8_TYPES, shape)
        scales = f"{name}_scale" if f"{name}_scale" in checkpoint else f"{name}_scale_inv"
        halves = [(shape[1] // 2, WHOLE[1])] if name.endswith("gate_up_proj") else []
        tiles = [self._block] if self._block else [WHOLE, ROW, *halves]
        return fp8_matrix(codes, read_tiles(checkpoint, scales, shape, tiles, SCALE_TYPES))


def fp8_matrix(codes: Tensor, scales: Tiles) -> Inexact:
    shape, k = flat(scales.shape), scales.shape[-1]
    size = math.gcd(block_size_for(scales.tensor.name, scales.tile[1], k), _BLOCK_SIZE)
    mantissa_bits, smallest_step = FP8_TYPES[codes.type_name]

    def parts(rows: Indices) -> tuple[Floats, Floats, Floats]:
        """Its blocks of values, the largest of each, and their scales."""
        values, factors = codes.rows(rows, k).reshape(len(rows), -1, size), scales.at(rows, size)[..., None]
        largest = np.abs(values).max(axis=-1, keepdims=True)
        with np.errstate(over="ignore"):
            scales.require_finite(largest * factors)
        return values, largest, factors

    def read(rows: Indices) -> Floats:
        values, _, factors = parts(rows)
        return (values * factors).reshape(len(rows), k)

    def steps(rows: Indices) -> Floats:
        values, _, factors = parts(rows)
        exponents = np.frexp(np.maximum(np.abs(values), smallest_step * 2**mantissa_bits))[1]
        return np.asarray(np.ldexp(factors, exponents - 1 - mantissa_bits))

    def as_int8(rows: Indices) -> Quantized:
        """A step that is a power of two keeps the block's largest values exactly: four octaves of E4M3."""
        values, largest, factors = parts(rows)
        step = np.ldexp(np.float32(1), np.frexp(largest)[1] - 7)
        found = (np.rint(values / step) + 128).astype(np.uint8)
        return Quantized(8, found.reshape(len(rows), k), (step * factors)[..., 0])

    bits = 8 + 8 * scales.tensor.dtype.itemsize * math.prod(scales.tensor.shape) / math.prod(shape)
    return Inexact("FP8", bits, shape, read, steps, lambda: Matrix(shape, Form(8, size), as_int8))


def read_mxfp8(checkpoint: Checkpoint, codes: Tensor, scales: str, shape: Shape) -> Inexact:
    tiles = read_tiles(checkpoint, scales, shape, [(1, _BLOCK_SIZE)], E8M0_TYPES)
    return fp8_matrix(replace(codes, type_name="F8_E4M3"), tiles)
