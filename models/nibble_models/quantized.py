"""The blocked integer form that MatMulNBits and QMoE share, and the changes to it that lose nothing."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Form:
    bits: int
    block_size: int
    has_zeros: bool = False
    fp4_scale: float | None = None  # Where the codes are twice FP4 values: the factor that all blocks' scales share.


def common_form(forms: Sequence[Form]) -> Form:
    """The least that holds the weights of all, as one node needs them."""
    if len(set(forms)) == 1:
        return forms[0]
    return Form(max(f.bits for f in forms), min(f.block_size for f in forms), any(f.has_zeros for f in forms))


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

    def converted(self, form: Form) -> "Quantized":
        codes, scales, zeros = self.codes, self.scales, self.zero_points() if form.has_zeros else None
        if form.bits != self.bits:
            shift = np.uint8(128 - 8)  # From one width's default zero point to the other's.
            codes, zeros = unpack(codes, self.bits) + shift, None if zeros is None else zeros + shift
        if (parts := self.block_size // form.block_size) > 1:
            scales, zeros = scales.repeat(parts, axis=1), None if zeros is None else zeros.repeat(parts, axis=1)
        return Quantized(form.bits, codes, scales, zeros)

    def rows(self, order: NDArray[np.intp]) -> "Quantized":
        zeros = None if self.zeros is None else self.zeros[order]
        return Quantized(self.bits, self.codes[order], self.scales[order], zeros)

    def blocks(self, order: NDArray[np.intp]) -> "Quantized":
        """With each row's blocks in this order."""
        codes = self.codes.reshape(*self.scales.shape, -1)[:, order].reshape(self.codes.shape)
        return Quantized(self.bits, codes, self.scales[:, order], None if self.zeros is None else self.zeros[:, order])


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


def concatenated(parts: Sequence[Quantized]) -> Quantized:
    """They must have one form."""
    zeros = None if parts[0].zeros is None else np.concatenate([part.zero_points() for part in parts])
    codes, scales = np.concatenate([part.codes for part in parts]), np.concatenate([part.scales for part in parts])
    return Quantized(parts[0].bits, codes, scales, zeros)
