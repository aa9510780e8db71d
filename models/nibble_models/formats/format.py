"""What a quantized checkpoint's format does."""

from functools import partial
from typing import Protocol

from ..checkpoint import Checkpoint
from ..conversions import Inexact
from ..matrix import Matrix

Shape = tuple[int, ...]  # (N, K), or (count, N, K) for a stack.


class Format(Protocol):
    """A `name` is the one that the tensor has when it is stored as floats."""

    quantizes_activations: bool = False  # Or the cache.

    def holds(self, checkpoint: Checkpoint, name: str, /) -> bool:
        """Whether the tensor is stored quantized, even if only a part of it is there."""

    def read(self, checkpoint: Checkpoint, name: str, shape: Shape, /) -> Matrix | Inexact:
        """Checks the headers, and leaves the values for later. A stack's matrices follow each other as rows."""


def flat(shape: Shape) -> tuple[int, int]:
    return shape[0] * shape[1] if len(shape) == 3 else shape[0], shape[-1]


def float_matrix(checkpoint: Checkpoint, name: str, shape: Shape) -> Matrix:
    tensor = checkpoint.floats(name, *shape)
    return Matrix(flat(shape), None, partial(tensor.rows, width=shape[-1]), dtype=tensor.dtype)
