"""Reads the matrices of GPTQ, AWQ and AutoRound checkpoints, keeping their codes, scales and zero points."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .checkpoint import Checkpoint
from .errors import ModelError
from .packed import Layout, Packing
from .quantized import Bytes, Quantized, pack, unpack

_MIN_BLOCK_SIZE, _MAX_BLOCK_SIZE = 16, 128
_AWQ_POSITIONS = [0, 4, 1, 5, 2, 6, 3, 7]  # Where in its word each of eight channels is.
_WORD_BITS = {"I8": 8, "I16": 16, "I32": 32, "I64": 64}


def read_packed(checkpoint: Checkpoint, packing: Packing, module: str, n: int, k: int) -> Quantized:
    """The width and the group size come from the shapes, since a config can override them module by module."""
    word = checkpoint.dtype(f"{module}.qweight")
    if word not in _WORD_BITS or (packing.layout is Layout.AWQ and word != "I32"):
        raise ModelError(f"tensor {module}.qweight has type {word}, not I32")
    bits = _bits(checkpoint, f"{module}.qweight", packing, n, k)
    group_size = _group_size(checkpoint, module, packing, k)
    groups, words = -(-k // group_size), -(-n * bits // _WORD_BITS[word])
    scales = checkpoint.take(f"{module}.scales", groups, n)
    stored_zeros = checkpoint.take_integers(f"{module}.qzeros", word, groups, words)
    if packing.layout is Layout.AWQ:
        codes = _awq_codes(checkpoint.take_integers(f"{module}.qweight", word, k, words)).T
        zeros = _awq_codes(stored_zeros)
    else:
        stored_codes = checkpoint.take_integers(f"{module}.qweight", word, k * bits // _WORD_BITS[word], n)
        codes = _gptq_codes(stored_codes.T, bits, packing)
        zeros = _gptq_zeros(stored_zeros, bits, packing, f"{module}.qzeros")[:, :n]

    # The operators take powers of two that divide a row. Any other group becomes several blocks with one scale.
    block_size = math.gcd(group_size, k, _MAX_BLOCK_SIZE)
    if block_size < _MIN_BLOCK_SIZE:
        raise ModelError(f"tensor {module}.scales has groups of {group_size}, not a multiple of {_MIN_BLOCK_SIZE}")
    group_of_block = np.arange(0, k, block_size) // group_size
    width = 4 if bits <= 4 else 8
    shift = np.uint8((1 << (width - 1)) - (1 << (bits - 1)))  # Keeps symmetric codes symmetric at the wider width.
    offsets = {int(zeros.min()) - (1 << (bits - 1)), int(zeros.max()) - (1 << (bits - 1))}
    if packing.symmetric and offsets in ({-1}, {1}):
        raise ModelError(f"tensor {module}.qzeros is off by one for sym=true: the config confuses gptq and gptq_v2")
    if packing.symmetric and len(offsets) == 1 and offsets != {0}:
        raise ModelError(f"tensor {module}.qzeros is not the middle code, as sym=true needs: its packing is unknown")
    zero_points = None if offsets == {0} else zeros[group_of_block].T + shift
    return Quantized(width, pack(codes + shift, width), scales[group_of_block].T, zero_points)


def _bits(checkpoint: Checkpoint, name: str, packing: Packing, n: int, k: int) -> int:
    is_awq = packing.layout is Layout.AWQ
    bits, rest = divmod(_WORD_BITS[checkpoint.dtype(name)] * math.prod(checkpoint.shape(name)), n * k)
    if rest or bits not in ((4,) if is_awq else range(2, 9)):
        widths = "4" if is_awq else "2 to 8"
        raise ModelError(f"tensor {name} has shape {checkpoint.shape(name)}: not {n} by {k} codes of {widths} bits")
    if 8 % bits and (checkpoint.dtype(name) != "I32" or (bits in packing.planar_bits and n % 32)):
        raise ModelError(f"tensor {name} has codes of {bits} bits, which come in runs of 32, in words of type I32")
    return bits


def _group_size(checkpoint: Checkpoint, module: str, packing: Packing, k: int) -> int:
    """One that the settings give and the scales fit, else the whole row or the one power of two that they fit."""

    def fitting(sizes: Iterable[int | None]) -> list[int]:
        whole = dict.fromkeys(min(size or k, k) for size in sizes)
        return [size for size in whole if [-(-k // size)] == checkpoint.shape(f"{module}.scales")[:1]]

    own = packing.own_group_sizes
    sizes = fitting([own[module]] if module in own else [packing.group_size, *own.values()])
    sizes = sizes or fitting([k, *(1 << power for power in range(k.bit_length()))]) or [packing.group_size or k]
    if f"{module}.g_idx" in checkpoint or packing.act_order:
        stated = checkpoint.take_integers(f"{module}.g_idx", "I32", k)
        sizes = [size for size in sizes if np.array_equal(stated, np.arange(k) // size)]
    if not sizes:  # Each expert has an order of its own, and QMoE gives all experts the same input.
        raise ModelError(
            f"tensor {module}.g_idx reorders the groups (act-order, desc_act), which QMoE cannot express: "
            "use a checkpoint made with desc_act=false or static_groups=true"
        )
    if len(sizes) > 1:
        raise ModelError(f"tensor {module}.scales fits groups of {sizes[0]} and of {sizes[1]}, and the config has both")
    return sizes[0]


def _codes(words: NDArray[Any], bits: int) -> Bytes:
    return unpack(np.ascontiguousarray(words).view(np.uint8), bits)


def _awq_codes(words: NDArray[Any]) -> Bytes:
    return _codes(words, 4).reshape(len(words), -1, 8)[..., _AWQ_POSITIONS].reshape(len(words), -1)


def _gptq_codes(words: NDArray[Any], bits: int, packing: Packing) -> Bytes:
    """In planes, each 32 codes take `bits` words: first those with the low bits of all 32, then those with the next."""
    if bits not in packing.planar_bits:
        return _codes(words, bits)
    runs = words.reshape(len(words), -1, bits)
    codes, done = np.zeros((*runs.shape[:2], 32), np.uint8), 0
    for width in (width for width in (4, 2, 1) if bits & width):
        codes |= _codes(runs[..., done : done + width], width) << done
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
    return _codes(unsigned + unsigned.dtype.type(np.iinfo(unsigned.dtype).max // largest), bits)
