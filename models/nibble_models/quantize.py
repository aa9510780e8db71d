"""Rounds float weights to int4 or int8, searching for each block's scale."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from .quantized import Floats, Form, Quantized, pack

BLOCK_SIZE = 32  # Every row's length must be a multiple of it.
# How far beyond the lowest step a block's largest weight is put. Plain rounding is 0, and comes first so that it wins
# ties. On Granite's experts these five remove 11% of its squared error, and thirty remove little more.
_OVERSHOOTS = (0.0, -1.0, -0.5, 0.5, 1.0)
_LEAST_IMPORTANCE = 0.01
_BLOCKS_PER_PASS = 4096  # Keeps the temporaries in the processor's cache.


def quantize(weights: NDArray[Any], form: Form, input_sizes: Floats | None = None) -> Quantized:
    """Quantizes a matrix of any float type, whose rows' length must be a multiple of the block size.

    `input_sizes` estimates how large each input is, so that the errors of the weights that multiply it count for more.
    """
    bits, size = form.bits, form.block_size
    importance = None if input_sizes is None else _importance(input_sizes, size)
    blocks = weights.reshape(-1, size)
    codes = np.empty((len(blocks), size * bits // 8), np.uint8)
    scales = np.empty(len(blocks), np.float32)
    zero = 1 << (bits - 1)
    for start in range(0, len(blocks), _BLOCKS_PER_PASS):
        part = slice(start, start + _BLOCKS_PER_PASS)
        # A block to a column: NumPy is several times faster across long rows than along short ones.
        columns = np.ascontiguousarray(blocks[part].astype(np.float32).T)
        places = np.arange(start, start + columns.shape[1]) % (weights.shape[1] // size)
        scales[part] = _best_scales(columns, zero, None if importance is None else importance.take(places, axis=1))
        steps = np.rint(columns / _nonzero(scales[part])).clip(-zero, zero - 1)
        codes[part] = pack((steps + zero).astype(np.uint8).T, bits)
    return Quantized(bits, codes.reshape(len(weights), -1), scales.reshape(len(weights), -1))


def _importance(input_sizes: Floats, size: int) -> Floats:
    """[block size, blocks in a row]. The sizes are only estimates, so no weight counts for nothing."""
    energy = np.square(input_sizes, dtype=np.float64)
    return np.asarray(energy / (energy.mean() or 1) + _LEAST_IMPORTANCE, np.float32).reshape(-1, size).T


def _best_scales(columns: Floats, zero: int, importance: Floats | None) -> Floats:
    """Rounds each column in several ways, fits a scale to each by least squares, and keeps the closest fit.

    Scales are signed, so that the largest weight gets `-zero`, the one step that has no opposite.
    """
    highest, lowest = columns.max(axis=0), columns.min(axis=0)
    unit = -np.where(highest > -lowest, highest, lowest)
    scaled = columns / _nonzero(unit)
    steps = np.empty_like(scaled)
    best_scale, best_fit = np.zeros_like(unit), np.zeros_like(unit)
    for overshoot in _OVERSHOOTS:
        np.multiply(scaled, zero + overshoot, out=steps)
        np.rint(steps, out=steps).clip(-zero, zero - 1, out=steps)
        weighted = steps if importance is None else steps * importance
        product, length = np.einsum("ij,ij->j", weighted, scaled), np.einsum("ij,ij->j", weighted, steps)
        scale = product / _nonzero(length) * unit
        if zero == 8:  # The CPU keeps such scales in 16 bits, which is a tenth less to read for each token.
            scale = scale.astype(ml_dtypes.bfloat16).astype(np.float32)
        relative = scale / _nonzero(unit)
        # The squared error is the column's squared length less this.
        fit = relative * (2 * product - relative * length)
        best_scale, best_fit = np.where(fit > best_fit, scale, best_scale), np.maximum(fit, best_fit)
    return np.asarray(best_scale, np.float32)


def _nonzero(divisors: Floats) -> Floats:
    return np.where(divisors == 0, np.float32(1), divisors)
