"""Where a decoder's weights come from: a checkpoint, whose matrices are read only when they are written."""

from dataclasses import replace
from functools import partial
from typing import Protocol

import numpy as np

from .architecture import Decoder
from .checkpoint import Checkpoint, Tensor
from .errors import ModelError
from .jobs import VALUES_PER_JOB
from .matrix import Indices, Matrix
from .mxfp4 import MXFP4_BLOCK_SIZE, MXFP4_FORM, Mxfp4, read_mxfp4
from .packed import Packing
from .packed_matrix import read_packed
from .quantize import BLOCK_SIZE
from .quantized import Floats

_HEAD = "lm_head"


class Weights(Protocol):
    """A `name` is a tensor's. A `module` has a weight, or the tensors of a quantizer in its place."""

    def has(self, name: str, /) -> bool: ...

    def floats(self, name: str, /, *shape: int) -> Floats: ...

    def factors(self, name: str, size: int, offset: float = 0.0, /) -> Floats:
        """Numbers that multiply, such as a norm's gain. They are stored less `offset`."""

    def dense(self, module: str, n: int, k: int, bias: bool, /) -> Floats: ...

    def matrix(self, module: str, n: int, k: int, bias: bool, /) -> Matrix: ...

    def stacked(self, name: str, count: int, n: int, k: int, /, transposed: bool = False) -> list[Matrix]: ...

    def mxfp4(self, name: str, count: int, n: int, k: int, /) -> list[Matrix]: ...

    def ends(self, model: Decoder, /) -> tuple[Matrix, Matrix | None]:
        """The head, and the embedding unless that is the same matrix."""

    def require_layers(self, count: int, /) -> None: ...

    def require_all_used(self) -> None: ...


class CheckpointWeights:
    def __init__(self, checkpoint: Checkpoint, packing: Packing | None) -> None:
        self._checkpoint = checkpoint
        self._packing = packing

    def has(self, name: str) -> bool:
        return name in self._checkpoint

    def floats(self, name: str, *shape: int) -> Floats:
        return self._checkpoint.floats(name, *shape).read()

    def factors(self, name: str, size: int, offset: float = 0.0) -> Floats:
        return self.floats(name, size) + np.float32(offset)

    def dense(self, module: str, n: int, k: int, bias: bool) -> Floats:
        if self._is_packed(module):
            return self.matrix(module, n, k, bias).dequantize()
        return self.floats(f"{module}.weight", n, k)

    def matrix(self, module: str, n: int, k: int, bias: bool) -> Matrix:
        if not self._is_packed(module):
            matrix = self._table(f"{module}.weight", n, k)
        elif self._packing is None:
            raise ModelError(f"{module} is quantized, but config.json has no quantization_config that says how")
        else:
            matrix = read_packed(self._checkpoint, self._packing, module, n, k)
            # AutoGPTQ saves a bias of zeros for a module that has none.
            if not bias and self.has(f"{module}.bias") and self.floats(f"{module}.bias", n).any():
                raise ModelError(f"tensor {module}.bias is not zero, but the architecture has no such bias")
        return replace(matrix, bias=self.floats(f"{module}.bias", n)) if bias else matrix

    def stacked(self, name: str, count: int, n: int, k: int, transposed: bool = False) -> list[Matrix]:
        if not transposed:
            tensor = self._checkpoint.floats(name, count, n, k)
            return Matrix((count * n, k), None, partial(tensor.rows, width=k)).parts(count)
        tensor = self._checkpoint.floats(name, count, k, n)

        def columns(index: int, rows: Indices) -> Floats:
            return tensor.rows(np.arange(index * k, (index + 1) * k), n).T[rows]

        return [Matrix((n, k), None, partial(columns, index)) for index in range(count)]

    def mxfp4(self, name: str, count: int, n: int, k: int) -> list[Matrix]:
        blocks = count, n, k // MXFP4_BLOCK_SIZE
        codes = self._checkpoint.integers(f"{name}_blocks", "U8", *blocks, MXFP4_BLOCK_SIZE // 2)
        exponents = self._checkpoint.integers(f"{name}_scales", "U8", *blocks)
        return [_mxfp4_matrix(codes, exponents, index * n, n, k) for index in range(count)]

    def ends(self, model: Decoder) -> tuple[Matrix, Matrix | None]:
        """As in transformers, two tables that differ are not tied."""
        shape = model.vocab_size, model.hidden_size
        names = [name for name in (model.embedding, f"{_HEAD}.weight") if self.has(name)] or [model.embedding]
        tables = [self._table(name, *shape) for name in names]
        if model.tied_embedding and not self._is_packed(_HEAD) and (len(tables) == 1 or _are_equal(*tables)):
            return tables[0], None
        return self.matrix(_HEAD, *shape, False), self._table(model.embedding, *shape)

    def require_layers(self, count: int) -> None:
        if not self._checkpoint.unused(last := f"model.layers.{count - 1}."):
            raise ModelError(f"num_hidden_layers is {count} in config.json, but {last}* is missing")
        if extra := self._checkpoint.unused(f"model.layers.{count}."):
            raise ModelError(f"num_hidden_layers is {count} in config.json, so the export would drop {extra[0]}")

    def require_all_used(self) -> None:
        if names := self._checkpoint.unused():
            more = f" and {len(names) - 5} more" if len(names) > 5 else ""
            raise ModelError(f"the export would drop tensors that it does not know: {', '.join(names[:5])}{more}")

    def _is_packed(self, module: str) -> bool:
        return self.has(f"{module}.qweight") or self.has(f"{module}.scales")

    def _table(self, name: str, n: int, k: int) -> Matrix:
        tensor = self._checkpoint.floats(name, n, k)
        if k % BLOCK_SIZE:
            raise ModelError(f"tensor {tensor.name} has rows of {k}, which is not a multiple of {BLOCK_SIZE}")
        return Matrix((n, k), None, partial(tensor.rows, width=k), dtype=tensor.dtype)


def _mxfp4_matrix(codes: Tensor, exponents: Tensor, start: int, n: int, k: int) -> Matrix:
    def read(rows: Indices) -> Mxfp4:
        return read_mxfp4(codes, exponents, rows + start, k)

    return Matrix((n, k), MXFP4_FORM, lambda rows: read(rows).as_int8(), mxfp4=lambda: read(np.arange(n)))


def _are_equal(one: Matrix, other: Matrix) -> bool:
    n, k = one.shape
    pieces = np.array_split(np.arange(n), min(-(-n * k // VALUES_PER_JOB), n))
    return all(np.array_equal(one.floats(rows), other.floats(rows)) for rows in pieces)
