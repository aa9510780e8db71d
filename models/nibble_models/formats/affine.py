"""Weights that are `scale * code + offset`. The operators have whole zero points in place of the offset."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..conversions import Inexact
from ..matrix import Indices, Matrix
from ..quantized import Bytes, Floats, Form, Quantized, pack
from .integers import MAX_BLOCK_SIZE, MIN_BLOCK_SIZE

# The most that may be added, as a share of the source's own squared error. To stay in 4 bits it is a tenth in size.
_LIMITS = {4: 0.01, 8: 0.1}
_MAX_PARTS = 16
_NEGLIGIBLE = 1e-6  # Of a step's square.
_VALUES_PER_CHECK = 1 << 23


class _Grid(NamedTuple):
    scales: Floats
    zeros: Floats
    errors: Floats  # Squared.


def affine_matrix(
    kind: str,
    bits: float,
    shape: tuple[int, int],
    code_bits: int,
    group_size: int,
    read_codes: Callable[[Indices], Bytes],
    read_groups: Callable[[Indices], tuple[Floats, Floats]],
) -> Inexact:
    """`read_codes` gives a byte for each weight, and `read_groups` the groups' scales and offsets."""
    n, k = shape

    def parts(rows: Indices, block_size: int) -> tuple[Bytes, Floats, Floats]:
        scales, offsets = (x.repeat(group_size // block_size, axis=1)[..., None] for x in read_groups(rows))
        return read_codes(rows).reshape(len(rows), -1, block_size), scales, offsets

    def read(rows: Indices) -> Floats:
        codes, scales, offsets = parts(rows, group_size)
        return np.asarray(codes * scales + offsets).reshape(len(rows), k)

    def is_close(width: int) -> bool:
        """By every group's scale and offset, since a sample could miss the part of a matrix that differs."""
        step = max(_VALUES_PER_CHECK // k, 1)
        pieces = (read_groups(np.arange(start, min(start + step, n))) for start in range(0, n, step))
        return all(
            _closest_grid(scales, offsets, 0, 2**code_bits - 1, width).errors.sum()
            <= _LIMITS[width] * np.square(scales, dtype=np.float64).sum() / 12
            for scales, offsets in pieces
        )

    def converted(rows: Indices, form: Form) -> Quantized:
        codes, scales, offsets = parts(rows, form.block_size)
        grid = _closest_grid(scales, offsets, codes.min(-1, keepdims=True), codes.max(-1, keepdims=True), form.bits)
        steps = np.rint((codes * scales + offsets) / np.where(grid.scales == 0, 1, grid.scales))
        found = (steps + grid.zeros).clip(0, 2**form.bits - 1).astype(np.uint8).reshape(len(rows), k)
        return Quantized(form.bits, pack(found, form.bits), grid.scales[..., 0], grid.zeros[..., 0].astype(np.uint8))

    def closest() -> Matrix:
        width = 4 if code_bits <= 4 and is_close(4) else 8
        # A smaller block spans fewer steps, which leaves room to divide them.
        size = MIN_BLOCK_SIZE if code_bits > 6 and not is_close(8) else math.gcd(group_size, MAX_BLOCK_SIZE)
        form = Form(width, size, has_zeros=True)
        return Matrix(shape, form, lambda rows: converted(rows, form))

    return Inexact(kind, bits, shape, read, lambda rows: read_groups(rows)[0], closest)


def _closest_grid(scales: Floats, offsets: Floats, lowest: Bytes | int, highest: Bytes | int, width: int) -> _Grid:
    """Divides each block's step into as many equal parts as bring its zero nearest to a whole code.

    All its weights are then off by the same small amount. One part keeps the codes. If no whole number does better
    than plain rounding would, the block's range is spread over all the codes.
    """
    top, is_flat = 2**width - 1, scales == 0
    scales = np.where(is_flat, offsets, scales)  # Such a block's weights are all one step from zero.
    zero = np.where(is_flat, 0, -offsets / np.where(scales == 0, 1, scales).astype(np.float64))
    below, above = np.maximum(zero - lowest, 0), np.where(is_flat, 1, np.maximum(highest - zero, 0))
    parts = top / np.maximum(below + above, 1)
    errors = 1 / (12 * parts**2)
    least = errors
    for count in range(1, min(round(parts.max()), _MAX_PARTS) + 1):
        error = np.square(zero - np.rint(count * zero) / count)
        is_better = (np.rint(count * below) + np.rint(count * above) <= top) & (error < least)
        parts, errors = np.where(is_better, count, parts), np.where(is_better, error, errors)
        least = np.where(is_better, error - _NEGLIGIBLE, least)
    zeros = np.rint(parts * below).astype(np.float32)
    return _Grid((scales / parts).astype(np.float32), zeros, errors * scales * scales)
