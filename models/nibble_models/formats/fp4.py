"""MXFP4 and NVFP4: E2M1 codes, with a power of two for each 32, or with an E4M3 scale for each 16 and a global one.

Twice any E2M1 value is an integer, so both are carried as int8. `fp4_operands` turns experts back.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..checkpoint import Checkpoint, Tensor
from ..errors import ModelError
from ..matrix import Indices, Matrix
from ..quantized import Bytes, Floats, Form, Quantized, unpack
from .format import Format, Shape, flat
from .tiles import E8M0_TYPES, WHOLE, Tiles, read_tiles

MXFP4_BLOCK_SIZE, NVFP4_BLOCK_SIZE = 32, 16
_DOUBLED_E2M1 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12])
# For each byte of two E2M1 codes, their two int8 codes.
INT8_PAIRS = (_DOUBLED_E2M1 + 128).astype(np.uint8)[unpack(np.arange(256, dtype=np.uint8), 4)].view(np.uint16)
_LARGEST_E2M1 = 6
_NO_FACTOR = np.ones(1, np.float32)
_GLOBAL_SCALE_RANGE = 1e-30, 1e30


class Mxfp4(Format):
    """The experts of gpt-oss."""

    def holds(self, checkpoint: Checkpoint, name: str) -> bool:
        return f"{name}_blocks" in checkpoint or f"{name}_scales" in checkpoint

    def read(self, checkpoint: Checkpoint, name: str, shape: Shape) -> Matrix:
        blocks = shape[-1] // MXFP4_BLOCK_SIZE
        codes = checkpoint.integers(f"{name}_blocks", "U8", *shape[:-1], blocks, MXFP4_BLOCK_SIZE // 2)
        return read_mxfp4(checkpoint, codes, f"{name}_scales", shape)


def fp4_matrix(
    shape: tuple[int, int],
    block_size: int,
    read: Callable[[Indices], tuple[Bytes, Floats]],
    global_scale: float | None = 1.0,
) -> Matrix:
    """`read` gives pairs of codes, the first in the low nibble, and the blocks' scales times the global one.

    Without a `global_scale` that all its rows share, the matrix can only be stored as int8.
    """

    def as_int8(rows: Indices) -> Quantized:
        codes, scales = read(rows)
        return Quantized(8, INT8_PAIRS.take(codes).view(np.uint8), scales * np.float32(0.5))

    return Matrix(shape, Form(8, block_size, fp4_scale=global_scale), as_int8)


def read_mxfp4(checkpoint: Checkpoint, codes: Tensor, scales: str, shape: Shape) -> Matrix:
    return _matrix(codes, read_tiles(checkpoint, scales, shape, [(1, MXFP4_BLOCK_SIZE)], E8M0_TYPES), _NO_FACTOR)


def read_nvfp4(
    checkpoint: Checkpoint, codes: Tensor, scales: str, shape: Shape, factors: Floats = _NO_FACTOR
) -> Matrix:
    """`factors` has one global scale, or one for each matrix of a stack."""
    return _matrix(codes, read_tiles(checkpoint, scales, shape, [(1, NVFP4_BLOCK_SIZE)], ("F8_E4M3", "U8")), factors)


def read_global_scales(checkpoint: Checkpoint, name: str, shape: Shape, divides: bool = False) -> Floats:
    """As factors. A matrix of zeros may have a factor of 0."""
    values, (low, high) = read_tiles(checkpoint, name, shape, [WHOLE]).tensor.read().reshape(-1), _GLOBAL_SCALE_RANGE
    if not (((low < values) & (values < high)) | ((values == 0) & (not divides))).all():
        raise ModelError(f"tensor {name} must hold scales between {low:g} and {high:g}")
    return np.asarray(1 / values if divides else values)


def _matrix(codes: Tensor, scales: Tiles, factors: Floats) -> Matrix:
    (n, k), block_size = scales.shape[-2:], scales.tile[1]
    if k % block_size:
        raise ModelError(f"tensor {codes.name} has rows of {k}, which is not a multiple of {block_size}")
    pairs = replace(codes, type_name="U8")

    def read(rows: Indices) -> tuple[Bytes, Floats]:
        with np.errstate(over="ignore"):
            found = scales.at(rows, block_size) * factors[rows // n % len(factors), None]
            scales.require_finite(np.abs(found).max() * _LARGEST_E2M1)
        return pairs.rows(rows, k // 2), found

    return fp4_matrix(flat(scales.shape), block_size, read, float(factors[0]) if np.ptp(factors) == 0 else None)
