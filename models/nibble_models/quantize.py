"""Rounds weights to the blocked int4 form that MatMulNBits and QMoE share."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

BITS = 4
BLOCK_SIZE = 32
_ZERO = 1 << (BITS - 1)
_BLOCKS_PER_PASS = 4096  # Keeps the temporaries in the processor's cache.


@dataclass(frozen=True)
class Quantized:
    """A weight is `(code - 8) * scale`. Two codes share a byte, the first in the low nibble."""

    codes: NDArray[np.uint8]  # [..., K / 2]
    scales: NDArray[np.float32]  # [..., K / BLOCK_SIZE]


def quantize(weights: NDArray[np.float32]) -> Quantized:
    """Quantizes along the last axis, whose length must be a multiple of the block size."""
    blocks = weights.reshape(-1, BLOCK_SIZE)
    codes = np.empty((len(blocks), BLOCK_SIZE // 2), np.uint8)
    scales = np.empty(len(blocks), np.float32)
    for start in range(0, len(blocks), _BLOCKS_PER_PASS):
        part = slice(start, start + _BLOCKS_PER_PASS)
        scales[part] = _scales(blocks[part])
        codes[part] = _packed_codes(blocks[part], scales[part])
    rows = weights.shape[:-1]
    return Quantized(codes.reshape(*rows, -1), scales.reshape(*rows, -1))


def _scales(blocks: NDArray[np.float32]) -> NDArray[np.float32]:
    """Signed, so that a block's largest weight gets -8, the one step that has no opposite."""
    largest: NDArray[np.float32] = blocks[np.arange(len(blocks)), np.abs(blocks).argmax(axis=1)]
    return largest / np.float32(-_ZERO)


def _packed_codes(blocks: NDArray[np.float32], scales: NDArray[np.float32]) -> NDArray[np.uint8]:
    steps = np.rint(blocks / np.where(scales == 0, 1, scales)[:, None])
    codes = (steps.clip(-_ZERO, _ZERO - 1) + _ZERO).astype(np.uint8)
    return np.asarray(codes[:, 0::2] | (codes[:, 1::2] << BITS), np.uint8)
