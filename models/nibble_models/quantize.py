"""Rounds float weights to int4 or int8, searching for each block's scale."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from .quantized import Floats, Form, Quantized, pack

BLOCK_SIZE = 32  # Every row's length must be a multiple of it.
# The steps on which a block's largest weight is tried, by width. Plain rounding comes first, so that it wins ties.
# Past the lowest step that weight is clipped, and the others gain. On Granite's experts, more tries gain under 1%.
_TRIES = {4: (-8, -7, -7.5, -8.5, -9, -9.6, 7, 7.5), 8: (-128, -127, -127.5, -128.5, -129)}
_LEAST_IMPORTANCE = 0.01
_WEIGHTS_PER_PASS = 1 << 17  # Keeps the temporaries in the processor's cache.


def quantize(weights: NDArray[Any], form: Form, importance: Floats | None = None) -> Quantized:
    """Quantizes a matrix of any float type, whose rows' length must be a multiple of the block size.

    `importance` estimates each input's mean square. The errors of the weights that multiply it count by that.
    """
    bits, size = form.bits, form.block_size
    by_block = None if importance is None else _by_block(importance, size)
    blocks = weights.reshape(-1, size)
    codes, scales = np.empty((len(blocks), size * bits // 8), np.uint8), np.empty(len(blocks), np.float32)
    for start in range(0, len(blocks), _WEIGHTS_PER_PASS // size):
        part = slice(start, start + _WEIGHTS_PER_PASS // size)
        # A block to a column: NumPy is several times faster across long rows than along short ones.
        columns = np.ascontiguousarray(blocks[part].astype(np.float32).T)
        places = np.arange(start, start + columns.shape[1]) % (weights.shape[1] // size)
        scales[part] = best_scales(columns, bits, None if by_block is None else by_block.take(places, axis=1))
        codes[part] = as_codes(nearest_steps(columns / nonzero(scales[part]), bits).T, bits)
    return Quantized(bits, codes.reshape(len(weights), -1), scales.reshape(len(weights), -1))


def nearest_steps(values: Floats, bits: int) -> Floats:
    """In place."""
    np.rint(values, out=values).clip(-(1 << (bits - 1)), (1 << (bits - 1)) - 1, out=values)
    return values


def as_codes(steps: Floats, bits: int) -> NDArray[np.uint8]:
    return pack((steps + (1 << (bits - 1))).astype(np.uint8), bits)


def _by_block(importance: Floats, size: int) -> Floats:
    """[block size, blocks in a row]. It is only an estimate, so no weight counts for nothing."""
    relative = importance / (importance.mean(dtype=np.float64) or 1)
    return np.asarray(relative + _LEAST_IMPORTANCE, np.float32).reshape(-1, size).T


def best_scales(columns: Floats, bits: int, importance: Floats | None) -> Floats:
    """Rounds each column in several ways, fits a scale to each by least squares, and keeps the closest fit.

    Scales are signed, so that the largest weight can have the lowest step, the one that has no opposite.
    """
    highest, lowest = columns.max(axis=0), columns.min(axis=0)
    unit = np.where(highest > -lowest, highest, lowest)
    scaled = columns / nonzero(unit)
    steps = np.empty_like(scaled)
    best_scale, best_fit = np.zeros_like(unit), np.zeros_like(unit)
    for place in _TRIES[bits]:
        nearest_steps(np.multiply(scaled, place, out=steps), bits)
        weighted = steps if importance is None else steps * importance
        product, length = np.einsum("ij,ij->j", weighted, scaled), np.einsum("ij,ij->j", weighted, steps)
        scale = product / nonzero(length) * unit
        if bits == 4:  # Every float type holds such a scale, and the CPU keeps it in 16 bits even in an f32 model.
            scale = scale.astype(ml_dtypes.bfloat16).astype(np.float32)
        relative = scale / nonzero(unit)
        # The squared error is the column's squared length less this.
        fit = relative * (2 * product - relative * length)
        best_scale, best_fit = np.where(fit > best_fit, scale, best_scale), np.maximum(fit, best_fit)
    return np.asarray(best_scale, np.float32)


def nonzero(divisors: Floats) -> Floats:
    return np.where(divisors == 0, np.float32(1), divisors)
