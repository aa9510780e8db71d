"""Integer codes of 1 to 8 bits, which the operators take at 4 or 8."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import ModelError
from ..quantized import Bytes, Form, unpack

MIN_BLOCK_SIZE, MAX_BLOCK_SIZE = 16, 128


def block_size_for(scales: str, group_size: int, k: int) -> int:
    """The operators take powers of two that divide a row. Any other group becomes several blocks with one scale."""
    group_size = min(group_size, k)
    block_size = math.gcd(group_size, k, MAX_BLOCK_SIZE)
    if block_size < MIN_BLOCK_SIZE:
        raise ModelError(f"tensor {scales} has groups of {group_size}, not a multiple of {MIN_BLOCK_SIZE}")
    return block_size


def integer_form(bits: int, block_size: int, has_zeros: bool) -> tuple[Form, np.uint8]:
    """With what to add to codes and zero points, so that symmetric ones stay symmetric at the wider width."""
    width = 4 if bits <= 4 else 8
    return Form(width, block_size, has_zeros), np.uint8((1 << (width - 1)) - (1 << (bits - 1)))


def codes_in(words: NDArray[Any], bits: int) -> Bytes:
    """The last axis is one stream of bits. Any that are left over at its end make further codes."""
    stream = np.ascontiguousarray(words).view(np.uint8)
    if 8 % bits and (missing := -stream.shape[-1] % bits):
        stream = np.pad(stream, [(0, 0)] * (stream.ndim - 1) + [(0, missing)])
    return unpack(stream, bits)
