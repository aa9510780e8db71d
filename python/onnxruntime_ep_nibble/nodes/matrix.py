"""One GEMM of the reference, on weights that are decoded to float64 a slab of channels at a time."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
SLAB_WEIGHTS = 1 << 19


def unpack(packed: Array, bits: int) -> Array:
    """Splits each byte of the last axis into codes, lowest bits first."""
    fields = [(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return np.stack(fields, axis=-1).reshape(*packed.shape[:-1], -1)


def packed_along_depth(stored: Array, depth: int) -> Array:
    """[K, N / 2] bytes of 4-bit codes as [N, K / 2]."""
    codes = np.pad(unpack(stored.reshape(depth, -1), 4).T, ((0, 0), (0, depth % 2)))
    return np.asarray(codes[:, 0::2] | codes[:, 1::2] << 4)


def _undo_cuda_order(codes: Array, bits: int, interleaved: int) -> Array:
    """[N, K] codes as ORT's CUDA packer stores them, back in plain order.

    Runs of 64 codes from `interleaved` neighbouring channels take turns. Within a run, every 16 bytes are indexed
    [word][half of the word][slot], and belong at [slot][word][half].
    """
    channels, depth = codes.shape
    stored = codes.reshape(channels // interleaved, depth // 64, interleaved, -1, 4, 2, 16 // bits)
    return stored.transpose(0, 2, 1, 3, 6, 4, 5).reshape(channels, depth)


@dataclass
class Matrix:
    """One GEMM's weights, a row per output channel. Without `scales` they are plain floats."""

    stored: Array
    bias: Array | None
    scales: Array | None = None
    zeros: Array | None = None
    bits: int = 0
    group_of_depth: Array | None = None
    interleaved: int = 0  # 0 for the raw order
    e2m1: bool = False  # the codes are 4-bit floats

    def _decode(self, channels: slice, depth: int) -> Array:
        if self.scales is None:
            return self.stored[channels].astype(np.float64)
        codes = unpack(self.stored[channels], self.bits)
        if self.interleaved:
            codes = _undo_cuda_order(codes, self.bits, self.interleaved)
        if self.e2m1:
            weights = codes[:, :depth].view(ml_dtypes.float4_e2m1fn).astype(np.float64)
        else:
            weights = codes[:, :depth].astype(np.float64)
            weights -= 2 ** (self.bits - 1) if self.zeros is None else self._spread(self.zeros[channels])
        weights *= self._spread(self.scales[channels])
        return np.asarray(weights)

    def _spread(self, per_group: Array) -> Array:
        assert self.group_of_depth is not None
        return per_group.astype(np.float64).take(self.group_of_depth, axis=1)

    def apply(self, x: Array) -> Array:
        depth = x.shape[1]
        step = max(4, SLAB_WEIGHTS // depth // 4 * 4)  # keeps interleaved channels together
        slabs = [slice(start, start + step) for start in range(0, len(self.stored), step)]

        def product(slab: slice) -> Array:
            return np.asarray(x @ self._decode(slab, depth).T)

        if len(slabs) == 1:
            y = product(slabs[0])
        else:
            with ThreadPoolExecutor() as pool:
                y = np.hstack(list(pool.map(product, slabs)))
        return y if self.bias is None else y + self.bias.astype(np.float64)
