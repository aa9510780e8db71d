"""Reads the matrices of GPTQ, AWQ and AutoRound checkpoints, keeping their codes, scales and zero points."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..checkpoint import Checkpoint
from ..errors import ModelError
from ..matrix import Indices, Matrix
from ..packed import Layout, Packing
from ..quantized import Bytes, Quantized, pack
from .format import Format, Shape
from .integers import block_size_for, codes_in, integer_form

_AWQ_POSITIONS = [0, 4, 1, 5, 2, 6, 3, 7]  # Where in its word each of eight channels is.
_WORD_BITS = {"I8": 8, "I16": 16, "I32": 32, "I64": 64}


class Gptq(Format):
    def __init__(self, packing: Packing) -> None:
        self._packing = packing

    def holds(self, checkpoint: Checkpoint, name: str) -> bool:
        module = name.removesuffix(".weight")
        return module != name and (f"{module}.qweight" in checkpoint or f"{module}.scales" in checkpoint)

    def read(self, checkpoint: Checkpoint, name: str, shape: Shape) -> Matrix:
        return _read(checkpoint, self._packing, name.removesuffix(".weight"), *shape[-2:])


def _read(checkpoint: Checkpoint, packing: Packing, module: str, n: int, k: int) -> Matrix:
    """The width and the group size come from the shapes, since a config can override them module by module."""
    word = checkpoint.header(f"{module}.qweight").type_name
    if word not in _WORD_BITS or (packing.layout is Layout.AWQ and word != "I32"):
        raise ModelError(f"tensor {module}.qweight has type {word}, not I32")
    bits = _bits(checkpoint, f"{module}.qweight", packing, n, k)
    group_size = _group_size(checkpoint, module, packing, k)
    groups, words = -(-k // group_size), -(-n * bits // _WORD_BITS[word])
    is_awq = packing.layout is Layout.AWQ
    scales = checkpoint.floats(f"{module}.scales", groups, n)
    stored_zeros = checkpoint.integers(f"{module}.qzeros", word, groups, words)
    shape = (k, words) if is_awq else (k * bits // _WORD_BITS[word], n)
    stored_codes = checkpoint.integers(f"{module}.qweight", word, *shape)

    def read_zeros() -> Bytes:
        found = stored_zeros.read()
        return _awq_codes(found) if is_awq else _gptq_zeros(found, bits, packing, f"{module}.qzeros")[:, :n]

    def read_codes(rows: Indices) -> Bytes:
        if not is_awq:
            return _gptq_codes(stored_codes.read().T[rows], bits, packing)
        first = rows.min() // 8
        return np.asarray(_awq_codes(stored_codes.read()[:, first : rows.max() // 8 + 1]).T[rows - 8 * first])

    block_size = block_size_for(f"{module}.scales", group_size, k)
    zeros = read_zeros()
    offsets = {int(zeros.min()) - (1 << (bits - 1)), int(zeros.max()) - (1 << (bits - 1))}
    if packing.symmetric and offsets in ({-1}, {1}):
        raise ModelError(f"tensor {module}.qzeros is off by one for sym=true: the config confuses gptq and gptq_v2")
    if packing.symmetric and len(offsets) == 1 and offsets != {0}:
        raise ModelError(f"tensor {module}.qzeros is not the middle code, as sym=true needs: its packing is unknown")
    form, shift = integer_form(bits, block_size, has_zeros=offsets != {0})

    def read(rows: Indices) -> Quantized:
        places = np.ix_(rows, np.arange(0, k, block_size) // group_size)
        zero_points = read_zeros().T[places] + shift if form.has_zeros else None
        return Quantized(form.bits, pack(read_codes(rows) + shift, form.bits), scales.read().T[places], zero_points)

    return Matrix((n, k), form, read)


def _bits(checkpoint: Checkpoint, name: str, packing: Packing, n: int, k: int) -> int:
    is_awq, tensor = packing.layout is Layout.AWQ, checkpoint.header(name)
    bits, rest = divmod(_WORD_BITS[tensor.type_name] * math.prod(tensor.shape), n * k)
    if rest or bits not in ((4,) if is_awq else range(2, 9)):
        widths = "4" if is_awq else "2 to 8"
        raise ModelError(f"tensor {name} has shape {tensor.shape}: not {n} by {k} codes of {widths} bits")
    if 8 % bits and (tensor.type_name != "I32" or (bits in packing.planar_bits and n % 32)):
        raise ModelError(f"tensor {name} has codes of {bits} bits, which come in runs of 32, in words of type I32")
    return bits


def _group_size(checkpoint: Checkpoint, module: str, packing: Packing, k: int) -> int:
    """One that the settings give and the scales fit, else the whole row or the one power of two that they fit."""

    def fitting(sizes: Iterable[int | None]) -> list[int]:
        whole = dict.fromkeys(min(size or k, k) for size in sizes)
        return [size for size in whole if [-(-k // size)] == checkpoint.header(f"{module}.scales").shape[:1]]

    own = packing.own_group_sizes
    sizes = fitting([own[module]] if module in own else [packing.group_size, *own.values()])
    sizes = sizes or fitting([k, *(1 << power for power in range(k.bit_length()))]) or [packing.group_size or k]
    if f"{module}.g_idx" in checkpoint or packing.act_order:
        stated = checkpoint.integers(f"{module}.g_idx", "I32", k).read()
        sizes = [size for size in sizes if np.array_equal(stated, np.arange(k) // size)]
    if not sizes:  # Each expert has an order of its own, and QMoE gives all experts the same input.
        raise ModelError(
            f"tensor {module}.g_idx reorders the groups (act-order, desc_act), which QMoE cannot express: "
            "use a checkpoint made with desc_act=false or static_groups=true"
        )
    if len(sizes) > 1:
        raise ModelError(f"tensor {module}.scales fits groups of {sizes[0]} and of {sizes[1]}, and the config has both")
    return sizes[0]


def _awq_codes(words: NDArray[Any]) -> Bytes:
    return codes_in(words, 4).reshape(len(words), -1, 8)[..., _AWQ_POSITIONS].reshape(len(words), -1)


def _gptq_codes(words: NDArray[Any], bits: int, packing: Packing) -> Bytes:
    """In planes, each 32 codes take `bits` words: first those with the low bits of all 32, then those with the next."""
    if bits not in packing.planar_bits:
        return codes_in(words, bits)
    runs = words.reshape(len(words), -1, bits)
    codes, done = np.zeros((*runs.shape[:2], 32), np.uint8), 0
    for width in (width for width in (4, 2, 1) if bits & width):
        codes |= codes_in(runs[..., done : done + width], width) << done
        done += width
    return codes.reshape(len(words), -1)


def _gptq_zeros(words: NDArray[Any], bits: int, packing: Packing, name: str) -> Bytes:
    zeros, largest = _gptq_codes(words, bits, packing), (1 << bits) - 1
    if packing.layout is Layout.GPTQ_V2:
        return zeros
    if zeros.max() < largest:
        return zeros + np.uint8(1)
    # A zero point of 0 was stored as -1. What that did to the others in its word depends on who wrote it.
    if not packing.by_gptqmodel:
        raise ModelError(
            f"tensor {name} holds a zero point that the GPTQ v1 format cannot store: use a gptq_v2 checkpoint"
        )
    if 8 % bits:  # Each wraps around on its own.
        return (zeros + np.uint8(1)) & np.uint8(largest)
    unsigned = words.view(f"u{words.itemsize}")  # The ones were taken off a whole word in one subtraction.
    return codes_in(unsigned + unsigned.dtype.type(np.iinfo(unsigned.dtype).max // largest), bits)
