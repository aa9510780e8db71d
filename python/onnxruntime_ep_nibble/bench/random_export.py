"""An export with random weights, written by the exporter's own builder."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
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
from nibble_models.matrix import Indices, Matrix
from nibble_models.quantize import BLOCK_SIZE
from nibble_models.quantized import Bytes, Floats, Form, Quantized
from nibble_models.recipes import Choice
from nibble_models.rounding import Rounder
from nibble_models.tokenizer import describe_choice

_POOL = 1 << 20
_STARTS = 1_000_003  # A prime, so that no two rows of a matrix are the same.


def write_random_export(settings: Mapping[str, Any], folder: Path) -> None:
    """`settings` are those of a config.json."""
    config = Config(folder / "config.json", dict(settings))
    model = family_of(config).decoder(config)
    has_mxfp4 = settings["model_type"] == "gpt_oss"
    write_decoder(model, _RandomWeights(), folder, Rounder(Choice(bits=4).resolve()), has_mxfp4, np.float16)
    Tokenizer(models.WordLevel({f"w{id}": id for id in range(model.vocab_size)}, "w0")).save(f"{folder}/tokenizer.json")
    record = describe_choice(folder, "TokenizersBackend")
    write_descriptions(folder, model, {"eos_token_id": [0]}, {"temperature": 0.0}, record)


def _rows(pool: NDArray[Any], first: int, rows: Indices, width: int) -> NDArray[Any]:
    return sliding_window_view(pool, width)[(first + rows * 7919) % _STARTS]


class _RandomWeights:
    """The embedding outweighs the layers, so routing follows the token and is close to uniform."""

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)
        self._bytes = self._random.integers(256, size=_POOL, dtype=np.uint8)
        self._normal = self._random.standard_normal(_POOL, np.float32)
        # Scales have both signs, or the codes' mean would give every token the same experts.
        self._signed = np.sign(self._normal) + self._normal / 4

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
        return replace(self._int4(n, k, spread=0.5), bias=self.floats(f"{module}.bias", n) if bias else None)

    def stacked(self, _name: str, count: int, n: int, k: int, transposed: bool = False) -> list[Matrix]:
        return self._int4(count * n, k, spread=0.5).parts(count)

    def mxfp4(self, _name: str, count: int, n: int, k: int) -> list[Matrix]:
        def matrix(first: int) -> Matrix:
            def read(rows: Indices) -> tuple[Bytes, Floats]:
                steps = _rows(self._bytes, first, rows, k // MXFP4_BLOCK_SIZE) % 2 + 1
                return _rows(self._bytes, first, rows, k // 2), steps * np.float32(2**-9)

            return fp4_matrix((n, k), MXFP4_BLOCK_SIZE, read)

        return [matrix(self._first()) for _ in range(count)]

    def ends(self, model: Decoder) -> tuple[Matrix, Matrix | None]:
        shape, first = (model.vocab_size, model.hidden_size), self._first()
        table = Matrix(
            shape, None, lambda rows: 4 * _rows(self._normal, first, rows, shape[1]), dtype=ml_dtypes.bfloat16
        )
        return self._int4(*shape, spread=3), None if model.tied_embedding else table

    def require_layers(self, _count: int) -> None:
        """It has as many as are asked for."""

    def require_all_used(self) -> None:
        """It has only what is asked for."""

    def _first(self) -> int:
        return int(self._random.integers(_STARTS))

    def _int4(self, n: int, k: int, spread: float) -> Matrix:
        """`spread` is that of the outputs, for inputs of 1."""
        first, unit = self._first(), np.float32(spread / 5 / k**0.5)

        def read(rows: Indices) -> Quantized:
            scales = _rows(self._signed, first, rows, k // BLOCK_SIZE) * unit
            return Quantized(4, _rows(self._bytes, first, rows, k // 2), scales)

        return Matrix((n, k), Form(4, BLOCK_SIZE), read)
