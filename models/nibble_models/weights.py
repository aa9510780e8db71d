"""Where a decoder's weights come from: a checkpoint, whose matrices are read only when they are written."""

from dataclasses import replace
from functools import partial
from typing import Protocol

import numpy as np

from .architecture import Decoder
from .checkpoint import Checkpoint
from .conversions import Conversions, Inexact
from .errors import ModelError
from .formats.format import Format, flat, float_matrix
from .formats.fp4 import Mxfp4
from .jobs import VALUES_PER_JOB
from .matrix import Indices, Matrix
from .quantize import BLOCK_SIZE
from .quantized import Floats
from .recipes import Choice

_HEAD = "lm_head"
_QUANTIZERS_TENSORS = ("qweight", "scales", "weight_packed", "weight_scale", "weight_scale_inv")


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
    def __init__(self, checkpoint: Checkpoint, format: Format | None, choice: Choice) -> None:
        self._checkpoint = checkpoint
        self._format = format
        self.conversions = Conversions(choice)

    def has(self, name: str) -> bool:
        return name in self._checkpoint or self._is_quantized(name)

    def floats(self, name: str, *shape: int) -> Floats:
        return self._checkpoint.floats(name, *shape).read()

    def factors(self, name: str, size: int, offset: float = 0.0) -> Floats:
        return self.floats(name, size) + np.float32(offset)

    def dense(self, module: str, n: int, k: int, bias: bool) -> Floats:
        self._drop_empty_bias(module, n, bias)
        return self._values(f"{module}.weight", n, k)

    def matrix(self, module: str, n: int, k: int, bias: bool) -> Matrix:
        matrix = self._matrix(f"{module}.weight", n, k)
        self._drop_empty_bias(module, n, bias)
        return replace(matrix, bias=self.floats(f"{module}.bias", n)) if bias else matrix

    def stacked(self, name: str, count: int, n: int, k: int, transposed: bool = False) -> list[Matrix]:
        if not transposed:
            return self._matrix(name, count, n, k).parts(count)
        tensor = self._checkpoint.floats(name, count, k, n)

        def columns(index: int, rows: Indices) -> Floats:
            return tensor.rows(np.arange(index * k, (index + 1) * k), n).T[rows]

        return [Matrix((n, k), None, partial(columns, index)) for index in range(count)]

    def mxfp4(self, name: str, count: int, n: int, k: int) -> list[Matrix]:
        return Mxfp4().read(self._checkpoint, name, (count, n, k)).parts(count)

    def ends(self, model: Decoder) -> tuple[Matrix, Matrix | None]:
        """As in transformers, two tables that differ are not tied."""
        shape, names = (model.vocab_size, model.hidden_size), (model.embedding, f"{_HEAD}.weight")
        if model.tied_embedding and not all(map(self.has, names)):
            return self._matrix(next(filter(self.has, names), model.embedding), *shape), None
        table, head = self._matrix(model.embedding, *shape), self.matrix(_HEAD, *shape, False)
        is_tied = model.tied_embedding and not any(map(self._is_quantized, names)) and _are_equal(table, head)
        return (table, None) if is_tied else (head, table)

    def is_f32(self, model: Decoder) -> bool:
        """Whether it is quantized, and has the rest in f32. The last norm stands in for a quantized embedding."""
        name = f"model.{model.final_norm.module}.weight" if self._is_quantized(model.embedding) else model.embedding
        return self._format is not None and self._checkpoint.type_of(name) == "F32"

    def has_fp4_experts(self) -> bool:
        return any(".experts." in name and tensor.type_name == "U8" for name, tensor in self._checkpoint.items())

    def require_layers(self, count: int) -> None:
        if not self._checkpoint.unused(last := f"model.layers.{count - 1}."):
            raise ModelError(f"num_hidden_layers is {count} in config.json, but {last}* is missing")
        if extra := self._checkpoint.unused(f"model.layers.{count}."):
            raise ModelError(f"num_hidden_layers is {count} in config.json, so the export would drop {extra[0]}")

    def require_all_used(self) -> None:
        if names := self._checkpoint.unused():
            more = f" and {len(names) - 5} more" if len(names) > 5 else ""
            raise ModelError(f"the export would drop tensors that it does not know: {', '.join(names[:5])}{more}")

    def _is_quantized(self, name: str) -> bool:
        return self._format is not None and self._format.holds(self._checkpoint, name)

    def _source(self, name: str, *shape: int) -> Matrix | Inexact:
        if self._format and self._is_quantized(name):
            return self._format.read(self._checkpoint, name, shape)
        module = name.removesuffix(".weight")
        if self._format is None and any(f"{module}.{part}" in self._checkpoint for part in _QUANTIZERS_TENSORS):
            raise ModelError(f"{module} is quantized, but config.json has no quantization_config that says how")
        return float_matrix(self._checkpoint, name, shape)

    def _values(self, name: str, *shape: int) -> Floats:
        source, rows = self._source(name, *shape), np.arange(flat(shape)[0])
        return (source.floats(rows) if isinstance(source, Matrix) else source.read(rows)).reshape(shape)

    def _matrix(self, name: str, *shape: int) -> Matrix:
        matrix = self.conversions.converted(self._source(name, *shape))
        if matrix.form is None and shape[-1] % BLOCK_SIZE:
            spelled = self._checkpoint.header(name).name
            raise ModelError(f"tensor {spelled} has rows of {shape[-1]}, which is not a multiple of {BLOCK_SIZE}")
        return matrix

    def _drop_empty_bias(self, module: str, n: int, bias: bool) -> None:
        """AutoGPTQ saves a bias of zeros for a module that has none."""
        name = f"{module}.bias"
        if not bias and self.has(name) and self._is_quantized(f"{module}.weight") and self.floats(name, n).any():
            raise ModelError(f"tensor {name} is not zero, but the architecture has no such bias")


def _are_equal(one: Matrix, other: Matrix) -> bool:
    n, k = one.shape
    pieces = np.array_split(np.arange(n), min(-(-n * k // VALUES_PER_JOB), n))
    return all(np.array_equal(one.floats(rows), other.floats(rows)) for rows in pieces)
