"""The settings of a GGUF file, and where its tensors lie.

The `gguf` package's reader makes an array for every token, and follows a damaged count until memory runs out.
"""

import math
import os
import re
import struct
from collections.abc import Container
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from ..checkpoint import Tensor
from ..config import Config
from ..errors import ModelError
from .file_names import part_names

_NUMBERS = {0: "u1", 1: "i1", 2: "<u2", 3: "<i2", 4: "<u4", 5: "<i4", 6: "<f4", 7: "?", 10: "<u8", 11: "<i8", 12: "<f8"}
_STRING, _ARRAY = 8, 9
# Several times what any real file has, and small enough to read in seconds.
_MAX_BYTES, _MAX_ITEMS, _MAX_ENTRIES, _MAX_AXES = 1 << 27, 1 << 22, 1 << 16, 4
_NAME = re.compile(r"[ -~]{1,256}")


@dataclass(frozen=True)
class Header:
    metadata: Config
    tensors: dict[str, Tensor]  # Their shapes have the rows' length last, as NumPy does.


def row_bytes(tensor: Tensor) -> int:
    values, size = GGML_QUANT_SIZES[GGMLQuantizationType[tensor.type_name]]
    return tensor.shape[-1] // values * size


def read_header(path: Path, files: ExitStack) -> Header:
    """Of a model, with all the parts of a split one. They stay open until `files` closes."""
    paths = [path.with_name(name) for name in part_names(path.name)]
    parts = [read_part(each, files) for each in paths]
    total = parts[0].metadata.values.get("split.tensors.count")
    tensors: dict[str, Tensor] = {}
    for index, part in enumerate(parts):
        split = part.metadata.values
        number, count = split.get("split.no", 0), split.get("split.count") or 1
        if (number, count) != (index, len(paths)):
            stated = f"its split.no is {number!r} and its split.count is {count!r}"
            raise ModelError(f"{paths[index]} is named as part {index + 1} of {len(paths)}, but {stated}")
        if split.get("split.tensors.count") != total:
            raise ModelError(f"{paths[index]} is not of the model in {paths[0]}: their split.tensors.count differ")
        if twice := sorted(part.tensors.keys() & tensors.keys()):
            raise ModelError(f"tensor {twice[0]} is in both {tensors[twice[0]].shard} and {paths[index]}")
        tensors |= part.tensors
    if total not in (None, len(tensors)):
        raise ModelError(f"{paths[0]}: split.tensors.count is {total!r}, but the parts hold {len(tensors)} tensors")
    return Header(parts[0].metadata, tensors)


def read_part(path: Path, files: ExitStack) -> Header:
    if not path.is_file():
        raise ModelError(f"{path} is missing")
    try:
        return _Reader(path, files.enter_context(path.open("rb"))).header()
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error}") from error


class _Reader:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file, self._size = path, file, os.fstat(file.fileno()).st_size
        self._position = self._items = 0
        self._subject = "the header"

    def header(self) -> Header:
        self._require_gguf()
        tensor_count, key_count = self._unpack("<QQ")
        if max(tensor_count, key_count) > _MAX_ENTRIES:
            raise self._damaged(f"has {tensor_count} tensors and {key_count} keys")
        values: dict[str, Any] = {}
        for _ in range(key_count):
            key = self._name("key", values)
            values[key] = self._value(key)
        entries: dict[str, tuple[list[int], int, int]] = {}
        for _ in range(tensor_count):
            name = self._name("tensor", entries)
            shape, (kind, offset) = self._shape(), self._unpack("<IQ")
            entries[name] = shape, kind, offset
        metadata = Config(self._path, values)
        alignment = metadata.with_defaults(**{"general.alignment": 32}).count("general.alignment")
        return Header(metadata, self._placed(entries, alignment))

    def _require_gguf(self) -> None:
        if (start := self._file.read(64)).startswith(b"version https://git-lfs"):
            raise ModelError(f"{self._path} is a Git LFS pointer, not the weights: run `git lfs pull`")
        if not b"GGUF".startswith(start[:4]):
            raise ModelError(f"{self._path} is not a GGUF file: it starts with {start[:4]!r}")
        self._file.seek(0)
        if (version := self._unpack("<4xI")[0]) not in (2, 3):
            kind = "is big-endian" if version in (2 << 24, 3 << 24) else f"has GGUF version {version}"
            raise ModelError(f"{self._path} {kind}, and Nibble reads little-endian versions 2 and 3")

    def _placed(self, entries: dict[str, tuple[list[int], int, int]], alignment: int) -> dict[str, Tensor]:
        """Each must start where the last one ends, as llama.cpp requires. That shows a wrong type or shape."""
        start, expected, tensors = self._position + -self._position % alignment, 0, {}
        for name, (shape, number, offset) in entries.items():
            self._subject = f"tensor {name}"
            if number not in GGML_QUANT_SIZES:
                raise ModelError(f"{self._path}: tensor {name} has type {number}, which Nibble does not know")
            kind = GGMLQuantizationType(number)
            if 0 in shape or shape[-1] % GGML_QUANT_SIZES[kind][0]:
                raise self._damaged(f"has shape {shape}, which {kind.name} cannot hold")
            tensor = Tensor(name, kind.name, shape, self._path, self._file.fileno(), start + offset)
            if offset != expected:
                raise self._damaged(f"is at offset {offset}, but the tensors before it end at {expected}")
            size = math.prod(shape[:-1]) * row_bytes(tensor)
            if tensor.offset + size > self._size:
                raise self._damaged(f"ends at byte {tensor.offset + size}, and the file at {self._size}")
            tensors[name], expected = tensor, expected + size + -size % alignment
        return tensors

    def _name(self, kind: str, earlier: Container[str]) -> str:
        self._subject = f"the name of a {kind}"
        if not _NAME.fullmatch(name := self._text("replace")):
            raise self._damaged(f"is {name[:40]!r}")
        self._subject = f"{kind} {name}"
        if name in earlier:
            raise self._damaged("is there twice")
        return name

    def _shape(self) -> list[int]:
        if not 0 < (axes := self._unpack("<I")[0]) <= _MAX_AXES:
            raise self._damaged(f"has {axes} axes")
        return list(self._unpack(f"<{axes}Q"))[::-1]

    def _value(self, key: str) -> Any:
        (kind,), count = self._unpack("<I"), 1
        if is_array := kind == _ARRAY:
            kind, count = self._unpack("<IQ")
        self._items += count
        if self._items > _MAX_ITEMS:
            raise self._damaged(f"has {count} values")
        if kind == _STRING:
            errors = "strict" if key.startswith("tokenizer.") else "replace"  # Others have paths, cut at any byte.
            found: list[Any] = [self._text(errors) for _ in range(count)]
        elif kind in _NUMBERS:
            numbers = np.frombuffer(self._take(count * np.dtype(_NUMBERS[kind]).itemsize), _NUMBERS[kind])
            # A setting becomes the decimal number that it was rounded from.
            found = [float(str(numbers[0]))] if numbers.dtype == np.float32 and not is_array else numbers.tolist()
        else:
            raise self._damaged(f"has values of type {kind}")
        return found if is_array else found[0]

    def _text(self, errors: str) -> str:
        try:
            return self._take(int.from_bytes(self._take(8), "little")).decode(errors=errors)
        except UnicodeDecodeError:
            raise self._damaged("is not UTF-8") from None

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self._take(struct.calcsize(layout)))

    def _take(self, size: int) -> bytes:
        self._position += size
        if self._position > self._size or self._position > _MAX_BYTES:
            limit = f"the file at {self._size}" if self._position > self._size else f"a header by {_MAX_BYTES}"
            raise self._damaged(f"ends at byte {self._position}, and {limit}")
        return self._file.read(size)

    def _damaged(self, fault: str) -> ModelError:
        return ModelError(f"{self._path} is truncated or damaged: {self._subject} {fault}")
