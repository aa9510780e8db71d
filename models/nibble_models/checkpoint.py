"""Reads a safetensors checkpoint a tensor at a time, and keeps track of what was read."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (gives NumPy the bfloat16 that safetensors asks it for)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from .config import Config
from .errors import ModelError

_FLOAT_TYPES = ("BF16", "F16", "F32")


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._shard_of: dict[str, Path] = {}
        for shard in _shards(folder):
            with _open(shard) as tensors:
                for name in tensors.offset_keys():
                    if self._shard_of.setdefault(name, shard) != shard:
                        raise ModelError(f"tensor {name} is in both {self._shard_of[name]} and {shard}")
        self._unused = set(self._shard_of)

    def __contains__(self, name: str) -> bool:
        return name in self._shard_of

    def take(self, name: str, *shape: int) -> NDArray[np.float32]:
        """The tensor `name`, which must have this shape and finite values."""
        if name not in self:
            raise ModelError(f"tensor {name} is missing from {self._folder}")
        with _open(self._shard_of[name]) as tensors:
            header = tensors.get_slice(name)
            if header.get_dtype() not in _FLOAT_TYPES:
                raise ModelError(f"tensor {name} has type {header.get_dtype()}, not one of {', '.join(_FLOAT_TYPES)}")
            if tuple(header.get_shape()) != shape:
                raise ModelError(f"tensor {name} has shape {header.get_shape()}, but config.json implies {list(shape)}")
            tensor = np.asarray(tensors.get_tensor(name), np.float32)
        if not np.isfinite(tensor).all():
            raise ModelError(f"tensor {name} holds NaN or infinite values")
        self._unused.discard(name)
        return tensor

    def require_all_used(self) -> None:
        if names := sorted(self._unused):
            more = f" and {len(names) - 5} more" if len(names) > 5 else ""
            raise ModelError(f"the export would drop tensors that it does not know: {', '.join(names[:5])}{more}")


def _shards(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        return [folder / "model.safetensors"]
    names = sorted({str(name) for name in Config.read(index).section("weight_map").values.values()})
    for name in names:
        if Path(name).name != name:
            raise ModelError(f"{index} names a shard outside its folder: {name}")
    return [folder / name for name in names]


@contextmanager
def _open(shard: Path) -> Iterator[Any]:
    if not shard.is_file():
        raise ModelError(f"{shard} is missing")
    try:
        # Not mapped, so that memory follows the tensor in hand rather than the file.
        with safe_open(shard, "numpy", backend="pread") as tensors:
            yield tensors
    except SafetensorError as error:
        raise ModelError(f"{shard} is truncated or damaged: {error}") from error
