"""ggml's quantized types. A block of bytes holds the codes of 32 or 256 weights, and their groups' scales."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants

from ..checkpoint import FLOAT_TYPES, Checkpoint, Tensor
from ..conversions import Inexact
from ..errors import ModelError
from ..formats.affine import affine_matrix
from ..formats.format import Format, Shape, flat
from ..formats.fp4 import fp4_matrix
from ..matrix import Indices, Matrix
from ..quantized import Bytes, Floats, Form, Quantized, pack, unpack
from .header import row_bytes


class _Layout(NamedTuple):
    bits: int  # That hold its codes.
    group_size: int
    # By offset, the bytes that make all scales 1 and all offsets 0. With them the `gguf` package gives the codes.
    unit: dict[int, bytes]
    scales: Callable[[Bytes], Floats]  # Of blocks, [blocks, groups].
    offsets: Callable[[Bytes], Floats] | None = None


def _half(blocks: Bytes, at: int = 0) -> Floats:
    return np.ascontiguousarray(blocks[:, at : at + 2]).view("<f2").astype(np.float32)


def _planes(packed: Bytes, bits: int) -> Bytes:
    """The lowest `bits` of every byte, then the next."""
    return np.hstack([packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)])


def _six_bits(low: Bytes, high: Bytes) -> Floats:
    return (low | high << 4).astype(np.float32) - 32


def _k_scales(blocks: Bytes) -> Floats:
    return np.asarray(_half(blocks) * quants.Q4_K.get_scale_min(blocks[:, 4:16])[0])


def _k_offsets(blocks: Bytes) -> Floats:
    return np.asarray(-_half(blocks, 2) * quants.Q4_K.get_scale_min(blocks[:, 4:16])[1])


_ONE, _ZERO = np.float16(1).tobytes(), bytes(2)
_K_UNIT = {0: _ONE + _ZERO + b"\1" * 12}
# fmt: off
_LAYOUTS = {
    "Q4_0": _Layout(4, 32, {0: _ONE}, _half),
    **dict.fromkeys(("Q5_0", "Q8_0", "IQ4_NL"), _Layout(8, 32, {0: _ONE}, _half)),
    "IQ4_XS": _Layout(
        8, 32, {0: _ONE + b"\xaa" * 2 + b"\x11" * 4},
        lambda x: _half(x) * _six_bits(unpack(x[:, 4:8], 4), unpack(x[:, 2:4], 2)),
    ),
    "Q3_K": _Layout(
        4, 16, {96: b"\x11" * 8 + b"\xaa" * 4 + _ONE},
        lambda x: _half(x, 108) * _six_bits(_planes(x[:, 96:104], 4), _planes(x[:, 104:108], 2)),
    ),
    "Q6_K": _Layout(8, 16, {192: b"\1" * 16 + _ONE}, lambda x: _half(x, 208) * x[:, 192:208].view(np.int8)),
    "TQ1_0": _Layout(4, 128, {52: _ONE}, lambda x: _half(x, 52).repeat(2, axis=1)),
    "TQ2_0": _Layout(4, 128, {64: _ONE}, lambda x: _half(x, 64).repeat(2, axis=1)),
    "Q4_1": _Layout(4, 32, {0: _ONE + _ZERO}, _half, lambda x: _half(x, 2)),
    "Q5_1": _Layout(5, 32, {0: _ONE + _ZERO}, _half, lambda x: _half(x, 2)),
    "Q2_K": _Layout(
        2, 16, {0: b"\1" * 16, 80: _ONE + _ZERO},
        lambda x: _half(x, 80) * (x[:, :16] & 15), lambda x: -_half(x, 82) * (x[:, :16] >> 4),
    ),
    "Q4_K": _Layout(4, 32, _K_UNIT, _k_scales, _k_offsets),
    "Q5_K": _Layout(5, 32, _K_UNIT, _k_scales, _k_offsets),
}
# fmt: on
_CODEBOOKS = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")
TYPES = (*FLOAT_TYPES, *_LAYOUTS, "MXFP4", *_CODEBOOKS)
_MAX_EXPONENT = 252  # Above it MXFP4's largest code overflows f32.


class Ggml(Format):
    def holds(self, checkpoint: Checkpoint, name: str) -> bool:
        return checkpoint.type_of(name) not in (None, *FLOAT_TYPES)

    def read(self, checkpoint: Checkpoint, name: str, shape: Shape) -> Matrix | Inexact:
        return read_blocks(checkpoint.take(name, TYPES, shape))


def read_blocks(tensor: Tensor) -> Matrix | Inexact:
    blocks, kind, shape = _Blocks(tensor), tensor.type_name, flat(tuple(tensor.shape))
    bits = 8 * row_bytes(tensor) / shape[1]
    if kind == "MXFP4":
        return fp4_matrix(shape, 32, blocks.fp4)
    if kind in _CODEBOOKS:
        # They have no steps. These give the least error that any code of that many bits leaves in normal weights.
        return Inexact(kind, bits, shape, blocks.floats, lambda rows: blocks.floats(rows) * (12**0.5 * 2**-bits))
    layout = _LAYOUTS[kind]
    if layout.offsets:
        return affine_matrix(kind, bits, shape, layout.bits, layout.group_size, blocks.codes, blocks.groups)
    return Matrix(shape, Form(layout.bits, layout.group_size), blocks.quantized)


class _Blocks:
    """Reads some rows of a tensor."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._type = tensor, GGMLQuantizationType[tensor.type_name]

    def floats(self, rows: Indices) -> Floats:
        return self._finite(lambda blocks: self._dequantized(blocks, len(rows)), self._read(rows), len(rows))

    def quantized(self, rows: Indices) -> Quantized:
        layout, blocks = _LAYOUTS[self._type.name], self._read(rows)
        scales = self._finite(layout.scales, blocks, len(rows))
        codes = self._codes(blocks, len(rows), zero=1 << layout.bits - 1)
        return Quantized(layout.bits, pack(codes, layout.bits), scales)

    def codes(self, rows: Indices) -> Bytes:
        return self._codes(self._read(rows), len(rows), zero=0)

    def groups(self, rows: Indices) -> tuple[Floats, Floats]:
        layout, blocks = _LAYOUTS[self._type.name], self._read(rows)
        assert layout.offsets
        return self._finite(layout.scales, blocks, len(rows)), self._finite(layout.offsets, blocks, len(rows))

    def fp4(self, rows: Indices) -> tuple[Bytes, Floats]:
        blocks = self._read(rows)
        if blocks[:, 0].max() > _MAX_EXPONENT:
            raise self._not_finite()
        scales = np.ldexp(np.float32(1), blocks[:, 0].astype(np.int32) - 127)
        return pack(_planes(blocks[:, 1:], 4).reshape(len(rows), -1), 4), scales.reshape(len(rows), -1)

    def _read(self, rows: Indices) -> Bytes:
        found = replace(self._tensor, type_name="U8").rows(rows, row_bytes(self._tensor))
        return found.reshape(-1, GGML_QUANT_SIZES[self._type][1])

    def _codes(self, blocks: Bytes, rows: int, zero: int) -> Bytes:
        """This overwrites the blocks' scales."""
        if self._type.name in ("Q4_0", "Q8_0"):  # The most common, for which this is several times faster.
            return (_planes(blocks[:, 2:], 4) if zero == 8 else blocks[:, 2:] ^ np.uint8(128)).reshape(rows, -1)
        for at, unit in _LAYOUTS[self._type.name].unit.items():
            blocks[:, at : at + len(unit)] = np.frombuffer(unit, np.uint8)
        return (self._dequantized(blocks, rows) + zero).astype(np.uint8)

    def _dequantized(self, blocks: Bytes, rows: int) -> Floats:
        return np.asarray(quants.dequantize(blocks.reshape(rows, -1), self._type))

    def _finite(self, compute: Callable[[Bytes], Floats], blocks: Bytes, rows: int) -> Floats:
        with np.errstate(invalid="ignore"):
            values = compute(blocks)
        if not np.isfinite(values).all():
            raise self._not_finite()
        return values.reshape(rows, -1)

    def _not_finite(self) -> ModelError:
        return ModelError(f"{self._tensor.shard}: tensor {self._tensor.name} holds NaN or infinite values")
