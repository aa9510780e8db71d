"""The blocked integer form that MatMulNBits and QMoE share, and the changes to it that lose nothing."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Quantized:
    """A matrix of N outputs and K inputs, whose weights are `(code - zero point) * scale`."""

    bits: int  # 4 or 8
    codes: Bytes  # [N, K * bits / 8], as `pack` leaves them.
    scales: Floats  # [N, blocks]
    zeros: Bytes | None = None  # [N, blocks], not packed. None means 2^(bits - 1) throughout.

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.codes.shape[1] * 8 // self.bits

    @property
    def block_size(self) -> int:
        return self.shape[1] // int(self.scales.shape[1])

    def zero_points(self) -> Bytes:
        return np.full(self.scales.shape, 1 << (self.bits - 1), np.uint8) if self.zeros is None else self.zeros

    def dequantize(self) -> Floats:
        codes = unpack(self.codes, self.bits).reshape(*self.scales.shape, -1).astype(np.float32)
        return np.asarray((codes - self.zero_points()[..., None]) * self.scales[..., None]).reshape(self.shape)


def pack(codes: Bytes, bits: int) -> Bytes:
    """Along the last axis. Two 4-bit codes share a byte, the first in the low nibble, and an odd row is padded."""
    if bits == 8:
        return codes
    packed = codes[..., 0::2].copy()
    packed[..., : codes.shape[-1] // 2] |= codes[..., 1::2] << 4
    return packed


def unpack(packed: Bytes, bits: int) -> Bytes:
    """Splits the last axis, a stream of bits that starts at the lowest, into codes of up to 8 bits."""
    if 8 % bits == 0:
        codes = np.stack([packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], axis=-1)
    else:
        stream = np.unpackbits(packed, axis=-1, bitorder="little")
        codes = np.packbits(stream.reshape(*packed.shape[:-1], -1, bits), axis=-1, bitorder="little")
    return codes.reshape(*packed.shape[:-1], -1)


def in_one_form(matrices: Sequence[Quantized]) -> list[Quantized]:
    """The same weights at one width and block size, all with zero points or none, as one node needs them."""
    bits, block_size = max(m.bits for m in matrices), min(m.block_size for m in matrices)
    with_zeros = any(m.zeros is not None for m in matrices)
    return [_converted(m, bits, block_size, with_zeros) for m in matrices]


def _converted(matrix: Quantized, bits: int, block_size: int, with_zeros: bool) -> Quantized:
    codes, scales, zeros = matrix.codes, matrix.scales, matrix.zero_points() if with_zeros else None
    if bits != matrix.bits:
        shift = np.uint8(128 - 8)  # From one width's default zero point to the other's.
        codes, zeros = unpack(codes, matrix.bits) + shift, None if zeros is None else zeros + shift
    if (parts := matrix.block_size // block_size) > 1:
        scales, zeros = scales.repeat(parts, axis=1), None if zeros is None else zeros.repeat(parts, axis=1)
    return Quantized(bits, codes, scales, zeros)


def joined(matrices: Sequence[Quantized], *, alternate: bool = False) -> Quantized:
    """One matrix with the rows of all: each one's after the last's, or one row of each in turn."""

    def join(arrays: list[NDArray[np.generic]]) -> NDArray[np.generic]:
        return np.stack(arrays, axis=1).reshape(-1, arrays[0].shape[1]) if alternate else np.concatenate(arrays)

    parts = in_one_form(matrices)
    zeros = None if parts[0].zeros is None else np.asarray(join([m.zero_points() for m in parts]), np.uint8)
    codes, scales = join([m.codes for m in parts]), join([m.scales for m in parts])
    return Quantized(parts[0].bits, np.asarray(codes, np.uint8), np.asarray(scales, np.float32), zeros)
