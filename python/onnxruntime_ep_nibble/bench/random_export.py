"""An export with random weights, written by the exporter's own builder."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from tokenizers import Tokenizer, models

from nibble_models.architecture import Decoder
from nibble_models.builder import write_decoder
from nibble_models.config import Config
from nibble_models.descriptions import write_descriptions
from nibble_models.families import family_of
from nibble_models.formats.fp4 import MXFP4_BLOCK_SIZE, fp4_matrix
from nibble_models.graph import Graph
from nibble_models.matrix import Indices, Matrix, form_of
from nibble_models.operands import Operands
from nibble_models.quantized import Bytes, Floats, Form, Quantized
from nibble_models.recipes import Choice
from nibble_models.rounding import Rounder
from nibble_models.tokenizer import describe_choice

_POOL = 1 << 20
_STARTS = 1_000_003  # A prime, so that no two rows of a matrix are the same.


def write_random_export(
    settings: Mapping[str, Any], folder: Path, choice: Choice, repeats_experts: bool = False
) -> None:
    """`settings` are those of a config.json. With `repeats_experts`, the file holds only one layer's routed experts."""
    config = Config(folder / "config.json", dict(settings))
    model = family_of(config).decoder(config)
    has_mxfp4 = settings["model_type"] == "gpt_oss"
    rounder = (_RepeatingRounder if repeats_experts else _RandomRounder)(choice.resolve(model.has_experts), has_mxfp4)
    write_decoder(model, _RandomWeights(), folder, rounder, np.float16)
    Tokenizer(models.WordLevel({f"w{id}": id for id in range(model.vocab_size)}, "w0")).save(f"{folder}/tokenizer.json")
    record = describe_choice(folder, "TokenizersBackend")
    write_descriptions(folder, model, {"eos_token_id": [0]}, {"temperature": 0.0}, record)


def _rows(pool: NDArray[Any], first: int, rows: Indices, width: int) -> NDArray[Any]:
    return sliding_window_view(pool, width)[(first + rows * 7919) % _STARTS]


@cache
def _pools() -> tuple[Bytes, Floats]:
    """Codes, and scales of both signs: otherwise the codes' mean would give every token the same experts."""
    random = np.random.default_rng(1)
    normal = random.standard_normal(_POOL, np.float32)
    return random.integers(256, size=_POOL, dtype=np.uint8), np.sign(normal) + normal / np.float32(4)


class _RandomRounder(Rounder):
    """Rounding billions of weights would take long. So a matrix gets the recipe's form, with random codes."""

    def rounded(self, matrix: Matrix, form: Form, importance: Floats | None = None) -> Matrix:
        if matrix.form:
            return matrix
        found, k = matrix.rounded(form), matrix.shape[1]
        form = form_of([found])

        def read(rows: Indices) -> Quantized:
            (codes, scales), blocks, sample = _pools(), k // form.block_size, matrix.floats(np.arange(1))
            first, midpoint = zlib.crc32(sample.tobytes()), 1 << (form.bits - 1)
            unit = np.float32(sample.std() * 1.6 / midpoint)  # It keeps the weights' size.
            zeros = midpoint - _rows(codes, first, rows, blocks) % 2 if form.has_zeros else None
            packed = _rows(codes, first, rows, k * form.bits // 8)
            return Quantized(form.bits, packed, _rows(scales, first, rows, blocks) * unit, zeros)

        return replace(found, read=read)


@dataclass(frozen=True)
class _RepeatingRounder(_RandomRounder):
    """Each layer's experts are tensors of their own, but lie where those of the first layer of that shape do."""

    _first: dict[object, tuple[Operands, str]] = field(default_factory=dict)

    def store_experts(
        self, graph: Graph, layers: dict[str, list[Matrix]], x: str, routing: tuple[str, str], node: Mapping[str, Any]
    ) -> Operands:
        shapes = tuple((len(experts), experts[0].shape) for experts in layers.values())
        if shapes not in self._first:
            self._first[shapes] = super().store_experts(graph, layers, x, routing, node), routing[1]
            return self._first[shapes][0]
        stored, router_weights = self._first[shapes]
        own, layer = {router_weights: routing[1], "": ""}, next(iter(layers))
        inputs = [own[name] if name in own else graph.alias(f"{layer}{name}", name) for name in stored.inputs]
        return Operands(inputs, stored.attributes)


class _RandomWeights:
    """The embedding outweighs the layers, so routing follows the token and is close to uniform."""

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)
        self._bytes = self._random.integers(256, size=_POOL, dtype=np.uint8)
        self._normal = self._random.standard_normal(_POOL, np.float32)

    def has(self, _name: str) -> bool:
        """So experts are stacked, and in MXFP4 where the family has that."""
        return True

    def floats(self, name: str, *shape: int) -> Floats:
        return self._random.standard_normal(shape, np.float32) * np.float32(0.002 if "bias" in name else 0.5)

    def factors(self, _name: str, size: int, _offset: float = 0.0) -> Floats:
        """With both signs, or a head that is the embedding too would repeat its input."""
        return np.asarray(self._random.choice([-0.98, 0.98], size), np.float32)

    def dense(self, _module: str, n: int, k: int, _bias: bool) -> Floats:
        return np.asarray(_rows(self._normal, self._first(), np.arange(n), k) * k**-0.5, np.float32)

    def matrix(self, module: str, n: int, k: int, bias: bool) -> Matrix:
        return replace(self._matrix(n, k, 0.5 / k**0.5), bias=self.floats(f"{module}.bias", n) if bias else None)

    def stacked(self, _name: str, count: int, n: int, k: int, transposed: bool = False) -> list[Matrix]:
        return self._matrix(count * n, k, 0.5 / k**0.5).parts(count)

    def mxfp4(self, _name: str, count: int, n: int, k: int) -> list[Matrix]:
        def matrix(first: int) -> Matrix:
            def read(rows: Indices) -> tuple[Bytes, Floats]:
                steps = _rows(self._bytes, first, rows, k // MXFP4_BLOCK_SIZE) % 2 + 1
                return _rows(self._bytes, first, rows, k // 2), (steps * 2**-9).astype(np.float32)

            return fp4_matrix((n, k), MXFP4_BLOCK_SIZE, read)

        return [matrix(self._first()) for _ in range(count)]

    def ends(self, model: Decoder) -> tuple[Matrix, Matrix | None]:
        shape = model.vocab_size, model.hidden_size
        head = self._matrix(*shape, 3 / shape[1] ** 0.5)
        table = replace(self._matrix(*shape, 4), dtype=ml_dtypes.bfloat16)
        return head, None if model.tied_embedding else table

    def require_layers(self, _count: int) -> None:
        """It has as many as are asked for."""

    def require_all_used(self) -> None:
        """It has only what is asked for."""

    def _first(self) -> int:
        return int(self._random.integers(_STARTS))

    def _matrix(self, n: int, k: int, spread: float) -> Matrix:
        first = self._first()
        return Matrix((n, k), None, lambda rows: _rows(self._normal, first, rows, k) * np.float32(spread))
