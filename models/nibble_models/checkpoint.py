"""Reads a safetensors checkpoint a tensor at a time, and keeps track of what was read."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401 (gives NumPy the bfloat16 that safetensors asks it for)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from .errors import ModelError

_FLOAT_TYPES = ("BF16", "F16", "F32", "F64")
_VALUES_PER_PASS = 1 << 22
# Early releases of transformers saved these. It computes them now, and skips them.
_OLD_BUFFERS = ("rotary_emb.inv_freq", ".position_ids")


class _Stored(NamedTuple):
    shard: Path
    file: Any
    key: str


class Checkpoint:
    def __init__(self, shards: Sequence[Path], files: ExitStack) -> None:
        """The shards stay open until `files` closes: a header can list tens of thousands of tensors."""
        self._tensors: dict[str, _Stored] = {}
        for shard in shards:
            with _reading(shard):
                # Not mapped, so that memory follows the tensor in hand rather than the file.
                file = files.enter_context(safe_open(shard, "numpy", backend="pread"))
            for key in file.offset_keys():
                # A model that was saved without its head has no prefix on its names.
                name = f"model.{key}" if key.startswith(("embed_tokens.", "layers.", "norm.")) else key
                if name in self:
                    raise ModelError(f"tensor {name} is in both {self._tensors[name].shard} and {shard}")
                self._tensors[name] = _Stored(shard, file, key)
        self._unused = {name for name in self._tensors if not name.endswith(_OLD_BUFFERS)}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def dtype(self, name: str) -> str:
        return str(self._header(name).get_dtype())

    def require_shape(self, name: str, *shape: int) -> None:
        if self.shape(name) != list(shape):
            raise ModelError(f"tensor {name} has shape {self.shape(name)}, but config.json implies {list(shape)}")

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
            raise ModelError(f"tensor {name} is missing from the checkpoint")
        return self._tensors[name].file.get_slice(self._tensors[name].key)

    def _read(self, name: str, dtypes: tuple[str, ...], shape: tuple[int, ...]) -> NDArray[Any]:
        if self.dtype(name) not in dtypes:
            raise ModelError(f"tensor {name} has type {self.dtype(name)}, not {' or '.join(dtypes)}")
        self.require_shape(name, *shape)
        self._unused.discard(name)
        shard, file, key = self._tensors[name]
        with _reading(shard):
            return np.asarray(file.get_tensor(key))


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
