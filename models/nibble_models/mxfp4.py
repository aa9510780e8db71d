"""MXFP4, in which gpt-oss stores its experts: E2M1 codes, and a power of two for each block of 32."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .checkpoint import Tensor
from .errors import ModelError
from .quantized import Bytes, Form, Quantized, unpack

MXFP4_BLOCK_SIZE = 32
MXFP4_FORM = Form(8, MXFP4_BLOCK_SIZE)  # As integers.
_DOUBLED_E2M1 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12])
_EXPONENT_BIAS = 127
_MAX_EXPONENT = 252  # Above it a code of 6 overflows f32, and 255 is NaN.


@dataclass(frozen=True)
class Mxfp4:
    codes: Bytes  # [N, K / 2], the first in the low nibble.
    exponents: Bytes  # [N, K / 32]

    def as_int8(self) -> Quantized:
        """Exactly the same weights: twice any E2M1 value is an integer."""
        codes = (_DOUBLED_E2M1 + 128).astype(np.uint8)[unpack(self.codes, 4)]
        return Quantized(8, codes, np.ldexp(np.float32(0.5), self.exponents.astype(np.int32) - _EXPONENT_BIAS))

    def codes_packed_along_n(self) -> Bytes:
        """[K, N / 2], which is how QMoE takes them."""
        even, odd = self.codes[0::2], self.codes[1::2]
        packed = np.empty((even.shape[1], 2, len(even)), np.uint8)
        packed[:, 0], packed[:, 1] = (even & 15 | odd << 4).T, (even >> 4 | odd & 0xF0).T
        return packed.reshape(-1, len(even))


def read_mxfp4(codes: Tensor, exponents: Tensor, rows: NDArray[np.intp], k: int) -> Mxfp4:
    found = Mxfp4(codes.rows(rows, k // 2), exponents.rows(rows, k // MXFP4_BLOCK_SIZE))
    if found.exponents.max() > _MAX_EXPONENT:
        raise ModelError(f"tensor {exponents.name} holds NaN or infinite values")
    return found
