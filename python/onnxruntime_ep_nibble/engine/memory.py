"""Where a session wants its tensors, and memory there."""

import ctypes
import math
import weakref
from collections.abc import Sequence
from ctypes import c_size_t
from typing import Any, NamedTuple, Self

import ml_dtypes
import numpy as np
import onnxruntime as ort
from numpy.typing import DTypeLike, NDArray

from nibble_models.errors import ModelError

from .._calls import calls
from .._log import FATAL
from ..nodes.graph import onnx_type

_NVIDIA = 0x10DE
_OUT_OF_MEMORY = 1  # A status of the plugin.
_FLOATS: dict[str, type[np.generic]] = {
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
    "tensor(bfloat16)": ml_dtypes.bfloat16,
}


class OutOfMemoryError(ModelError):
    """Nothing has changed, and the device can still be used."""


class Place(NamedTuple):
    """A device, as ONNX Runtime's bindings name it."""

    kind: str = "cpu"
    number: int = 0


HOST = Place()


def places(session: ort.InferenceSession) -> dict[str, Place]:
    """For each input and output, the NVIDIA GPU whose node reads or writes it, or else the host."""
    declared = session.get_inputs() + session.get_outputs()
    memories = session.get_input_memory_infos() + session.get_output_memory_infos()
    return {
        value.name: Place("cuda", memory.device_id) if memory.device_vendor_id == _NVIDIA else HOST
        for value, memory in zip(declared, memories, strict=True)
    }


def float_type(declared: ort.NodeArg) -> np.dtype[Any]:
    if declared.type not in _FLOATS:
        raise ModelError(f"the model's {declared.name} is a {declared.type}; only f32, f16 and bf16 models can be run")
    return np.dtype(_FLOATS[declared.type])


def run_options(waits: bool) -> ort.RunOptions:
    options = ort.RunOptions()
    options.log_severity_level = FATAL  # Errors arrive as exceptions.
    # The default. Without the entry, ONNX Runtime's Python layer raises and catches an exception in every step.
    options.add_run_config_entry("gpu_graph_id", "0")
    options.add_run_config_entry("disable_synchronize_execution_providers", str(int(not waits)))
    return options


def _check(status: int) -> None:
    if status:
        raise (OutOfMemoryError if status == _OUT_OF_MEMORY else ModelError)(calls().last_error().decode())


def free_bytes(place: Place) -> int:
    """What this process can still allocate there."""
    free = c_size_t()
    _check(calls().host_free_bytes(free) if place == HOST else calls().free_bytes(place.number, free))
    return free.value


class Buffer:
    """A tensor that keeps its address. On a GPU its copies are queued in order with the runs, and only `read` waits.

    It may be dropped while queued work still uses it. Dropping a large one then waits for that work.
    """

    def __init__(self, place: Place, dtype: DTypeLike, shape: Sequence[int]) -> None:
        """On a GPU it may hold anything."""
        self.place, self.dtype, self.shape = place, np.dtype(dtype), tuple(shape)
        self.size = math.prod(shape) * self.dtype.itemsize
        self._on_host = place == HOST
        self.address = self._allocate(max(self.size, 1))

    def _allocate(self, size: int) -> int:
        if self._on_host:
            try:
                self._bytes = np.zeros(size, np.uint8)
            except MemoryError:
                raise OutOfMemoryError(f"out of memory: {size} more bytes are needed") from None
            return self._bytes.ctypes.data
        _check(calls().allocate(self.place.number, size, handle := c_size_t(), address := c_size_t()))
        weakref.finalize(self, calls().release, handle.value).atexit = False
        return address.value

    @classmethod
    def holding(cls, place: Place, values: NDArray[Any]) -> Self:
        buffer = cls(place, values.dtype, values.shape)
        buffer.send(values)
        return buffer

    def send(self, values: NDArray[Any] | bytes, offset: int = 0) -> None:
        """The offset is in bytes. `values` may change as soon as this returns."""
        source: bytes | int
        if isinstance(values, bytes):
            source, size = values, len(values)
        else:
            values = np.ascontiguousarray(values)
            source, size = values.ctypes.data, values.nbytes
        if self._on_host:
            ctypes.memmove(self._at(offset, size), source, size)
        else:
            _check(calls().send(self.place.number, self._at(offset, size), source, size))

    def copy_from(self, source: Self, source_offset: int, offset: int, size: int) -> None:
        """In bytes. `source` is in the same place, and the two ranges do not overlap."""
        if source.place != self.place:
            raise ValueError(f"cannot copy from {source.place} to {self.place}")
        if self._on_host:
            ctypes.memmove(self._at(offset, size), source._at(source_offset, size), size)
        else:
            _check(calls().copy(self.place.number, self._at(offset, size), source._at(source_offset, size), size))

    def read(self, rows: int | None = None) -> NDArray[Any]:
        """All, or the first `rows`."""
        values = np.empty(self.shape if rows is None else (rows, *self.shape[1:]), self.dtype)
        if self._on_host:
            ctypes.memmove(values.ctypes.data, self._at(0, values.nbytes), values.nbytes)
        else:
            _check(calls().read(self.place.number, values.ctypes.data, self._at(0, values.nbytes), values.nbytes))
        return values

    def copy_rows(self, source: Self, rows: int = 1) -> None:
        """Each of `rows` equal parts of `source`, which is in the same place, goes to the start of that part here."""
        size = source.size // rows
        for row in range(rows):
            self.copy_from(source, row * size, row * (self.size // rows), size)

    def _at(self, offset: int, size: int) -> int:
        if not 0 <= offset <= offset + size <= self.size:
            raise ValueError(f"{size} bytes at {offset} do not fit a buffer of {self.size}")
        return self.address + offset

    def tensor(
        self, dtype: DTypeLike | None = None, shape: Sequence[int] | None = None, offset: int = 0
    ) -> tuple[Any, ...]:
        """What a binding takes after a name, for the whole or for a part. The buffer must outlive the binding's use."""
        element = onnx_type(self.dtype if dtype is None else np.dtype(dtype))
        return *self.place, element, self.shape if shape is None else shape, self.address + offset
