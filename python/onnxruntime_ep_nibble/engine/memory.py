"""Where a session wants its tensors, and memory there."""

import ctypes
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple, Self

import ml_dtypes
import numpy as np
import onnxruntime as ort
from numpy.typing import DTypeLike, NDArray

from nibble_models.errors import ModelError

from .. import _choose, get_ep_names
from ..nodes.graph import onnx_type

_NVIDIA = 0x10DE
_FIRST_ZEROS = 1 << 18
_FLOATS: dict[str, type[np.generic]] = {
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
    "tensor(bfloat16)": ml_dtypes.bfloat16,
}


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


def inputs_of_nibble(session: ort.InferenceSession) -> set[str]:
    """Those whose reader runs on one of the plugin's providers."""
    devices = zip(session.get_inputs(), session.get_input_epdevices(), strict=True)
    return {value.name for value, device in devices if device and device.ep_name in get_ep_names()}


def float_type(declared: ort.NodeArg) -> np.dtype[Any]:
    if declared.type not in _FLOATS:
        raise ModelError(f"the model's {declared.name} is a {declared.type}; only f32, f16 and bf16 models can be run")
    return np.dtype(_FLOATS[declared.type])


@cache
def _ordered_copy() -> Callable[[int, int, int, int, bool], bytes | None]:
    """The plugin's. With onnxruntime-gpu, an OrtValue's own copies would not wait for the plugin's runs."""
    signature = ctypes.CFUNCTYPE(ctypes.c_char_p, *[ctypes.c_size_t] * 4, ctypes.c_bool)
    return signature(int(_choose("cuda")[1].ep_metadata["ordered_copy"]))


class Buffer:
    """A tensor that keeps its address. It is held as bytes, since ONNX Runtime's Python layer knows few types."""

    def __init__(self, place: Place, dtype: DTypeLike, shape: Sequence[int]) -> None:
        """On a GPU it may hold anything."""
        self.place, self.dtype, self.shape = place, np.dtype(dtype), tuple(shape)
        self.size = math.prod(shape) * self.dtype.itemsize
        room = max(self.size, 1)
        if place == HOST:
            self._bytes = ort.OrtValue.ortvalue_from_numpy(np.zeros(room, np.uint8))
        else:
            self._bytes = ort.OrtValue.ortvalue_from_shape_and_type([room], np.uint8, *place)
        self.address: int = self._bytes.data_ptr()
        if not self.address:
            raise ModelError(f"out of memory on the GPU: {self.size} more bytes are needed for this sequence")

    @classmethod
    def holding(cls, place: Place, values: NDArray[Any]) -> Self:
        buffer = cls(place, values.dtype, values.shape)
        buffer.write(values)
        return buffer

    def write(self, values: NDArray[Any]) -> None:
        """On a GPU, this waits for all earlier runs."""
        values = np.ascontiguousarray(values)
        assert values.nbytes == self.size
        self._copy(self.address, values.ctypes.data, self.size)

    def read(self) -> NDArray[Any]:
        values = np.empty(self.shape, self.dtype)
        self._copy(values.ctypes.data, self.address, self.size, to_host=True)
        return values

    def clear(self) -> None:
        """Only the first zeros come from the host. Each copy on the device then doubles them."""
        zeros = np.zeros(min(self.size, _FIRST_ZEROS), np.uint8)
        self._copy(self.address, zeros.ctypes.data, done := zeros.size)
        while done < self.size:
            self._copy(self.address + done, self.address, min(done, self.size - done))
            done *= 2

    def copied(self, into: Self | None) -> Self:
        """Into a new buffer, unless one is given."""
        into = into or type(self)(self.place, self.dtype, self.shape)
        into.copy_rows(self)
        return into

    def copy_rows(self, source: Self, rows: int = 1) -> None:
        """Each of `rows` equal parts of `source`, which is in the same place, goes to the start of that part here."""
        size = source.size // rows
        for row in range(rows):
            self._copy(self.address + row * (self.size // rows), source.address + row * size, size)

    def _copy(self, target: int, source: int, size: int, to_host: bool = False) -> None:
        if self.place == HOST:
            ctypes.memmove(target, source, size)
        elif message := _ordered_copy()(self.place.number, target, source, size, to_host):
            raise ModelError(message.decode())

    def tensor(
        self, dtype: DTypeLike | None = None, shape: Sequence[int] | None = None, offset: int = 0
    ) -> tuple[Any, ...]:
        """What a binding takes after a name, for the whole or for a part. The buffer must outlive the binding's use."""
        element = onnx_type(self.dtype if dtype is None else np.dtype(dtype))
        return *self.place, element, self.shape if shape is None else shape, self.address + offset
