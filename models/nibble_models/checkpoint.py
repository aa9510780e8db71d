"""Reads a safetensors checkpoint some rows at a time, and keeps track of which tensors were asked for."""

import json
import math
import os
import re
from collections.abc import Collection, ItemsView, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from .errors import ModelError

_FLOAT_TYPES = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32, "F64": np.float64}
FLOAT_TYPES = tuple(_FLOAT_TYPES)
_INTEGER_TYPES = {"U8": np.uint8, "U32": np.uint32, "I8": np.int8, "I16": np.int16, "I32": np.int32, "I64": np.int64}
_FP8_TYPES = {"F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E5M2": ml_dtypes.float8_e5m2, "F8_E8M0": ml_dtypes.float8_e8m0fnu}
_TYPES = _FLOAT_TYPES | _INTEGER_TYPES | _FP8_TYPES
# Looking a byte up is several times faster than converting it.
_FP8_VALUES = {name: np.arange(256, dtype=np.uint8).view(x).astype(np.float32) for name, x in _FP8_TYPES.items()}
# Early releases of transformers saved these. It computes them now, and skips them.
_OLD_BUFFERS = ("rotary_emb.inv_freq", ".position_ids")
# A model that was saved without its head has no prefix on its names.
_HEADLESS = {r"^(?=(embed_tokens|layers|norm)\.)": "model."}


@dataclass(frozen=True)
class Tensor:
    name: str  # As the file spells it.
    type_name: str
    shape: list[int]
    shard: Path
    descriptor: int
    offset: int

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(_TYPES[self.type_name])

    def read(self) -> NDArray[Any]:
        return self._checked(self._values(0, math.prod(self.shape))).reshape(self.shape)

    def rows(self, rows: NDArray[np.intp], width: int) -> NDArray[Any]:
        """Of the tensor as a matrix of this width. The rows should lie close together."""
        first = int(rows.min())
        found = self._values(first * width, (int(rows.max()) + 1 - first) * width).reshape(-1, width)
        return self._checked(
            found if np.array_equal(rows, np.arange(first, first + len(found))) else found[rows - first]
        )

    def _values(self, start: int, count: int) -> NDArray[Any]:
        """Not mapped, so that memory follows the values in hand. The library would read a whole tensor for a slice."""
        values = np.empty(count, self.dtype)
        with _reading(self.shard):
            done = os.preadv(self.descriptor, [values.view(np.uint8).data], self.offset + start * values.itemsize)
        if done != values.nbytes:
            raise ModelError(f"{self.shard} is truncated: tensor {self.name} is cut short")
        return values

    def _checked(self, values: NDArray[Any]) -> NDArray[Any]:
        """Floats become f32."""
        if self.type_name in _INTEGER_TYPES:
            return values
        table = _FP8_VALUES.get(self.type_name)
        values = values.astype(np.float32, copy=False) if table is None else table.take(values.view(np.uint8))
        if not np.isfinite(values).all():
            raise ModelError(f"tensor {self.name} holds NaN or infinite values")
        return values


class Shard(NamedTuple):
    tensors: list[Tensor]
    writer: str | None  # Such as "pt" or "mlx".


class Checkpoint:
    def __init__(self, tensors: Iterable[Tensor], renames: Mapping[str, str] | None = None) -> None:
        """`renames` has patterns of other spellings, with replacements."""
        rules = [(re.compile(pattern), new) for pattern, new in {**(renames or {}), **_HEADLESS}.items()]
        self._tensors: dict[str, Tensor] = {}
        for tensor in tensors:
            name = tensor.name
            for pattern, new in rules:
                name = pattern.sub(new, name)
            if name in self:
                raise ModelError(f"tensor {name} is in both {self._tensors[name].shard} and {tensor.shard}")
            self._tensors[name] = tensor
        self._unused = {name for name in self._tensors if not name.endswith(_OLD_BUFFERS)}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def items(self) -> ItemsView[str, Tensor]:
        return self._tensors.items()

    def type_of(self, name: str) -> str | None:
        return self._tensors[name].type_name if name in self else None

    def header(self, name: str) -> Tensor:
        if name not in self:
            raise ModelError(f"tensor {name} is missing from the checkpoint")
        return self._tensors[name]

    def floats(self, name: str, *shape: int) -> Tensor:
        return self.take(name, FLOAT_TYPES, shape)

    def integers(self, name: str, type_name: str, *shape: int) -> Tensor:
        return self.take(name, (type_name,), shape)

    def unused(self, prefix: str = "") -> list[str]:
        return sorted(self._tensors[name].name for name in self._unused if name.startswith(prefix))

    def skip(self, *prefixes: str) -> None:
        self._unused = {name for name in self._unused if not name.startswith(prefixes)}

    def skip_endings(self, endings: tuple[str, ...]) -> bool:
        """Whether there were any."""
        found = {name for name in self._unused if name.endswith(endings)}
        self._unused -= found
        return bool(found)

    def take(self, name: str, types: Collection[str], shape: Sequence[int]) -> Tensor:
        tensor = self.header(name)
        if tensor.type_name not in types:
            raise ModelError(f"tensor {tensor.name} has type {tensor.type_name}, not {' or '.join(types)}")
        if tensor.shape != list(shape):
            raise ModelError(f"tensor {tensor.name} has shape {tensor.shape}, but config.json implies {list(shape)}")
        self._unused.discard(name)
        return tensor


def read_shard(shard: Path, files: ExitStack) -> Shard:
    """It stays open until `files` closes."""
    if not shard.is_file():
        raise ModelError(f"{shard} is missing")
    with _reading(shard), safe_open(shard, "numpy", backend="pread"):  # It checks the header, and hides the offsets.
        file = files.enter_context(shard.open("rb"))
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    metadata = header.pop("__metadata__", None) or {}
    descriptor, start = file.fileno(), file.tell()
    tensors = [
        Tensor(k, x["dtype"], x["shape"], shard, descriptor, start + x["data_offsets"][0]) for k, x in header.items()
    ]
    return Shard(tensors, metadata.get("format"))


@contextmanager
def _reading(shard: Path) -> Iterator[None]:
    try:
        yield
    except SafetensorError as error:
        with shard.open("rb") as file:
            if file.read(64).startswith(b"version https://git-lfs"):
                raise ModelError(f"{shard} is a Git LFS pointer, not the weights: run `git lfs pull`") from error
        raise ModelError(f"{shard} is truncated or damaged: {error}") from error
    except OSError as error:
        raise ModelError(f"cannot read {shard}: {error}") from error
