"""Reads a safetensors checkpoint a tensor at a time, and keeps track of what was read."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (gives NumPy the bfloat16 that safetensors asks it for)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from .config import Config
from .errors import ModelError

_FLOAT_TYPES = ("BF16", "F16", "F32")
_VALUES_PER_PASS = 1 << 22


class Checkpoint:
    def __init__(self, folder: Path, files: ExitStack) -> None:
        """The shards stay open until `files` closes: a header can list tens of thousands of tensors."""
        self._folder = folder
        self._shards: dict[Path, Any] = {}
        self._shard_of: dict[str, Path] = {}
        for shard in _shards(folder):
            with _reading(shard):
                # Not mapped, so that memory follows the tensor in hand rather than the file.
                self._shards[shard] = files.enter_context(safe_open(shard, "numpy", backend="pread"))
            for name in self._shards[shard].offset_keys():
                if self._shard_of.setdefault(name, shard) != shard:
                    raise ModelError(f"tensor {name} is in both {self._shard_of[name]} and {shard}")
        self._unused = set(self._shard_of)

    def __contains__(self, name: str) -> bool:
        return name in self._shard_of

    def shape(self, name: str) -> list[int]:
        return list(self._header(name).get_shape())

    def take(self, name: str, *shape: int) -> NDArray[np.float32]:
        """The tensor `name`, which must have this shape and finite values."""
        return np.asarray(self.take_as_stored(name, *shape), np.float32)

    def take_as_stored(self, name: str, *shape: int) -> NDArray[Any]:
        """As `take`, in the tensor's own float type: for those too large to hold twice."""
        tensor = self._read(name, _FLOAT_TYPES, shape)
        values = tensor.reshape(-1)
        for start in range(0, values.size, _VALUES_PER_PASS):
            if not np.isfinite(values[start : start + _VALUES_PER_PASS].astype(np.float32)).all():
                raise ModelError(f"tensor {name} holds NaN or infinite values")
        return tensor

    def take_integers(self, name: str, dtype: str, *shape: int) -> NDArray[Any]:
        return self._read(name, (dtype,), shape)

    def require_all_used(self, prefix: str = "") -> None:
        if names := sorted(name for name in self._unused if name.startswith(prefix)):
            more = f" and {len(names) - 5} more" if len(names) > 5 else ""
            raise ModelError(f"the export would drop tensors that it does not know: {', '.join(names[:5])}{more}")

    def _header(self, name: str) -> Any:
        if name not in self:
            raise ModelError(f"tensor {name} is missing from {self._folder}")
        return self._shards[self._shard_of[name]].get_slice(name)

    def _read(self, name: str, dtypes: tuple[str, ...], shape: tuple[int, ...]) -> NDArray[Any]:
        if (dtype := self._header(name).get_dtype()) not in dtypes:
            raise ModelError(f"tensor {name} has type {dtype}, not {' or '.join(dtypes)}")
        if self.shape(name) != list(shape):
            raise ModelError(f"tensor {name} has shape {self.shape(name)}, but config.json implies {list(shape)}")
        self._unused.discard(name)
        with _reading(self._shard_of[name]):
            return np.asarray(self._shards[self._shard_of[name]].get_tensor(name))


def _shards(folder: Path) -> list[Path]:
    index, single = folder / "model.safetensors.index.json", folder / "model.safetensors"
    if not index.exists():
        if not single.exists() and any(folder.glob("model-*.safetensors")):
            raise ModelError(f"{index} is missing")
        if not single.exists() and any(folder.glob("pytorch_model*.bin")):
            raise ModelError(f"{folder} has its weights as pickles, which are never loaded: save them as safetensors")
        return [single]
    names = sorted({str(name) for name in Config.read(index).section("weight_map").values.values()})
    for name in names:
        if Path(name).name != name:
            raise ModelError(f"{index} names a shard outside its folder: {name}")
    return [folder / name for name in names]


@contextmanager
def _reading(shard: Path) -> Iterator[None]:
    if not shard.is_file():
        raise ModelError(f"{shard} is missing")
    try:
        yield
    except SafetensorError as error:
        with shard.open("rb") as file:
            if file.read(64).startswith(b"version https://git-lfs"):
                raise ModelError(f"{shard} is a Git LFS pointer, not the weights: run `git lfs pull`") from error
        raise ModelError(f"{shard} is truncated or damaged: {error}") from error
    except OSError as error:
        raise ModelError(f"cannot read {shard}: {error}") from error
