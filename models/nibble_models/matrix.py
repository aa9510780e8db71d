"""Matrices that are read only when they are written, some rows at a time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .quantize import quantize
from .quantized import Floats, Form, Quantized, common_form, concatenated

Indices = NDArray[np.intp]
# For floats that share a node with codes. Whoever quantized the rest left them out to keep them precise.
_BESIDE_CODES = Form(8, 32)


@dataclass(frozen=True)
class Matrix:
    """Of N outputs and K inputs. Without a `form` it is read as floats, which are still to be rounded."""

    shape: tuple[int, int]
    form: Form | None
    read: Callable[[Indices], Quantized | Floats]
    bias: Floats | None = None
    dtype: DTypeLike = np.float32  # A type that holds its floats exactly.

    def floats(self, rows: Indices) -> Floats:
        found = self.read(rows)
        return found.dequantize() if isinstance(found, Quantized) else found

    def codes(self, rows: Indices) -> Quantized:
        found = self.read(rows)
        assert isinstance(found, Quantized)
        return found

    def dequantize(self) -> Floats:
        return self.floats(np.arange(self.shape[0]))

    def rounded(self, form: Form, importance: Floats | None = None) -> "Matrix":
        """Codes stay as they are. Blocks get smaller if they must, to divide a row."""
        if self.form:
            return self
        form = replace(form, block_size=math.gcd(form.block_size, self.shape[1]))
        return Matrix(self.shape, form, lambda rows: quantize(self.floats(rows), form, importance), self.bias)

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
        if self.form is None:
            return Matrix(self.shape, None, lambda rows: self.floats(rows)[:, order], self.bias)
        breaks = np.flatnonzero(np.diff(order) != 1) + 1
        form = replace(self.form, block_size=int(np.gcd.reduce([self.form.block_size, *breaks, *order[breaks]])))
        blocks = order[:: form.block_size] // form.block_size
        return Matrix(self.shape, form, lambda rows: self.codes(rows).converted(form).blocks(blocks), self.bias)

    def scaled(self, factor: float) -> "Matrix":
        def read(rows: Indices) -> Quantized | Floats:
            found, by = self.read(rows), np.float32(factor)
            return replace(found, scales=found.scales * by) if isinstance(found, Quantized) else found * by

        form = self.form
        if form and form.fp4_scale:
            form = replace(form, fp4_scale=form.fp4_scale * float(factor))
        return Matrix(self.shape, form, read, None if self.bias is None else self.bias * np.float32(factor))


def form_of(matrices: Sequence[Matrix]) -> Form:
    """The least that holds the codes of all."""
    return common_form([matrix.form for matrix in matrices if matrix.form])


def joined(matrices: Sequence[Matrix]) -> Matrix:
    """One with the rows of each after the last's. All have a bias, or none."""
    starts, form = [0, *accumulate(m.shape[0] for m in matrices)], None
    if any(matrix.form for matrix in matrices):
        matrices = [matrix.rounded(_BESIDE_CODES) for matrix in matrices]
        form = form_of(matrices)

    def read(rows: Indices) -> Quantized | Floats:
        owners = np.searchsorted(starts, rows, side="right") - 1
        shares = [(matrices[i], rows[owners == i] - starts[i]) for i in np.unique(owners)]
        order = owners.argsort(kind="stable").argsort()
        if form is None:
            return np.concatenate([matrix.floats(own) for matrix, own in shares])[order]
        pieces = [matrix.codes(own).converted(form) for matrix, own in shares]
        return pieces[0] if len(pieces) == 1 else concatenated(pieces).rows(order)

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
