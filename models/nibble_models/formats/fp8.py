"""FP8 weights, with a scale for the whole matrix, for each row or for each block."""

import math
import re
from dataclasses import replace

import numpy as np

from ..checkpoint import FLOAT_TYPES, Checkpoint, Tensor
from ..config import Config
from ..conversions import Inexact
from ..errors import ModelError
from ..matrix import Indices, Matrix
from ..quantized import Floats, Form, Quantized
from .format import Format, Shape, flat, float_matrix
from .integers import block_size_for
from .tiles import E8M0_TYPES, ROW, WHOLE, Tiles, read_tile, read_tiles

# The bits of each one's mantissa, and its smallest step.
FP8_TYPES = {"F8_E4M3": (3, 2.0**-9), "F8_E5M2": (2, 2.0**-16)}
SCALE_TYPES = (*E8M0_TYPES, *FLOAT_TYPES)
_BLOCK_SIZE = 32
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(?:(down_proj|w2)|(up_proj|w3)|gate_proj|w1)\.weight")


class Fp8(Format):
    """As transformers, vLLM and DeepSeek write it. Despite its name, `weight_scale_inv` multiplies."""

    quantizes_activations = True

    def __init__(self, settings: Config) -> None:
        settings.require("expert_dtype", "fp8")
        settings.with_defaults(scale_fmt="float").choice("scale_fmt", ("float", "ue8m0"))
        self._block = read_tile(settings, "weight_block_size") if settings.has("weight_block_size") else None

    def holds(self, checkpoint: Checkpoint, name: str) -> bool:
        """The scales of a stack that is stored expert by expert do not count."""
        has_scales = name in checkpoint and _own_scales(checkpoint, name) in checkpoint
        return has_scales or checkpoint.type_of(name) in FP8_TYPES

    def read(self, checkpoint: Checkpoint, name: str, shape: Shape) -> Matrix | Inexact:
        scales = _own_scales(checkpoint, name)
        if self._block and checkpoint.type_of(name) in FLOAT_TYPES and np.remainder(shape[-2:], self._block).any():
            checkpoint.skip(scales)  # transformers leaves such a matrix as it is, and saves scales that it never set.
            return float_matrix(checkpoint, name, shape)
        codes = checkpoint.take(name, FP8_TYPES, shape)
        tiles = None if scales in checkpoint else self._stacked_scales(checkpoint, name, *shape[-2:])
        return fp8_matrix(codes, tiles or self._scales(checkpoint, scales, shape), shape)

    def _scales(self, checkpoint: Checkpoint, name: str, shape: Shape) -> Tiles:
        halves = [(shape[1] // 2, WHOLE[1])] if "gate_up_proj" in name else []
        return read_tiles(checkpoint, name, shape, [self._block] if self._block else [WHOLE, ROW, *halves], SCALE_TYPES)

    def _stacked_scales(self, checkpoint: Checkpoint, name: str, n: int, k: int) -> Tiles | None:
        """When transformers has quantized a model itself, it saves each expert's codes apart, but not their scales."""
        if not (match := _EXPERT.fullmatch(name)):
            return None
        experts, index, is_down, is_up = match.groups()
        stack, rows = (f"{experts}.down_proj_scale_inv", n) if is_down else (f"{experts}.gate_up_proj_scale_inv", 2 * n)
        if stack not in checkpoint:
            return None
        if int(index) >= (count := [*checkpoint.header(stack).shape, 0][0]):
            raise ModelError(f"tensor {stack} has no scales for expert {index}")
        scales = self._scales(checkpoint, stack, (count, rows, k))
        return replace(scales, first_row=int(index) * rows + n * bool(is_up))


def _own_scales(checkpoint: Checkpoint, name: str) -> str:
    spellings = f"{name}_scale_inv", f"{name}_scale", f"{name.removesuffix('.weight')}.scale"
    return next(filter(checkpoint.__contains__, spellings), spellings[0])


def fp8_matrix(codes: Tensor, scales: Tiles, stacked_shape: Shape) -> Inexact:
    shape, k = flat(stacked_shape), stacked_shape[-1]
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

    bits = 8 + 8 * scales.tensor.dtype.itemsize * math.prod(scales.tensor.shape) / math.prod(scales.shape)
    return Inexact("FP8", bits, shape, read, steps, lambda: Matrix(shape, Form(8, size), as_int8))


def read_mxfp8(checkpoint: Checkpoint, codes: Tensor, scales: str, shape: Shape) -> Inexact:
    tiles = read_tiles(checkpoint, scales, shape, [(1, _BLOCK_SIZE)], E8M0_TYPES)
    return fp8_matrix(replace(codes, type_name="F8_E4M3"), tiles, shape)
