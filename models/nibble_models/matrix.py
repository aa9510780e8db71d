"""Matrices that are read only when they are written, some rows at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .mxfp4 import Mxfp4
from .quantized import Floats, Form, Quantized, common_form, concatenated

Indices = NDArray[np.intp]


@dataclass(frozen=True)
class Table:
    """A matrix of floats."""

    shape: tuple[int, int]
    dtype: np.dtype[Any]  # A type that holds them exactly.
    read: Callable[[Indices], Floats]


@dataclass(frozen=True)
class Matrix:
    """A quantized one of N outputs and K inputs."""

    shape: tuple[int, int]
    form: Form
    read: Callable[[Indices], Quantized]
    bias: Floats | None = None
    mxfp4: Callable[[], Mxfp4] | None = None  # Reads all of it as the checkpoint has it, if that is MXFP4.

    def dequantize(self) -> Floats:
        return self.read(np.arange(self.shape[0])).dequantize()

    def rows(self, order: Indices) -> "Matrix":
        bias = None if self.bias is None else self.bias[order]
        return Matrix((len(order), self.shape[1]), self.form, lambda rows: self.read(order[rows]), bias)

    def part(self, start: int, stop: int) -> "Matrix":
        bias = None if self.bias is None else self.bias[start:stop]
        return Matrix((stop - start, self.shape[1]), self.form, lambda rows: self.read(rows + start), bias)

    def parts(self, count: int) -> list["Matrix"]:
        size = self.shape[0] // count
        return [self.part(start, start + size) for start in range(0, self.shape[0], size)]

    def columns(self, order: Indices) -> "Matrix":
        """`order` must keep runs of 16 columns together."""
        breaks = np.flatnonzero(np.diff(order) != 1) + 1
        form = replace(self.form, block_size=int(np.gcd.reduce([self.form.block_size, *breaks, *order[breaks]])))
        blocks = order[:: form.block_size] // form.block_size
        return Matrix(self.shape, form, lambda rows: self.read(rows).converted(form).blocks(blocks), self.bias)

    def scaled(self, factor: float) -> "Matrix":
        def read(rows: Indices) -> Quantized:
            found = self.read(rows)
            return replace(found, scales=found.scales * np.float32(factor))

        return Matrix(self.shape, self.form, read, None if self.bias is None else self.bias * np.float32(factor))


def joined(matrices: Sequence[Matrix]) -> Matrix:
    """One with the rows of each after the last's. All have a bias, or none."""
    starts, form = [0, *accumulate(m.shape[0] for m in matrices)], common_form([m.form for m in matrices])

    def read(rows: Indices) -> Quantized:
        owners = np.searchsorted(starts, rows, side="right") - 1
        pieces = [matrices[i].read(rows[owners == i] - starts[i]).converted(form) for i in np.unique(owners)]
        return pieces[0] if len(pieces) == 1 else concatenated(pieces).rows(owners.argsort(kind="stable").argsort())

    biases = [m.bias for m in matrices if m.bias is not None]
    return Matrix((starts[-1], matrices[0].shape[1]), form, read, np.concatenate(biases) if biases else None)


def alternated(halves: Matrix) -> Matrix:
    """With a row of the first half and one of the second in turn."""
    return halves.rows(_alternation(halves.shape[0]))


@cache
def _alternation(size: int) -> Indices:
    return np.arange(size).reshape(2, -1).T.reshape(-1)


def by_group(groups: int, sizes: Sequence[int]) -> list[Indices]:
    """Of rows that come in `groups` groups, each with parts of these sizes: all the first parts, all the second..."""
    rows = np.arange(groups * sum(sizes)).reshape(groups, -1)
    return [part.reshape(-1) for part in np.split(rows, np.cumsum(sizes)[:-1], axis=1)]


def in_each_head(order: Indices, heads: int) -> Indices:
    """One head's order of channels, for all heads."""
    return np.arange(heads * len(order)).reshape(heads, -1)[:, order].reshape(-1)
