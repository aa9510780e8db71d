"""Where a session wants its tensors, and how to read part of one from there."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from onnx import helper
from onnxruntime import InferenceSession, NodeArg, OrtValue

from .errors import ModelError

_NVIDIA = 0x10DE
_FLOATS: dict[str, type[np.generic]] = {
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
    "tensor(bfloat16)": ml_dtypes.bfloat16,
}


class Place(NamedTuple):
    """A device, as ONNX Runtime's bindings name it."""

    kind: str = "cpu"
    number: int = 0


def places(session: InferenceSession) -> dict[str, Place]:
    """For each input and output, the NVIDIA GPU whose node reads or writes it, or else the host."""
    declared = session.get_inputs() + session.get_outputs()
    memories = session.get_input_memory_infos() + session.get_output_memory_infos()
    return {
        value.name: Place("cuda", memory.device_id) if memory.device_vendor_id == _NVIDIA else Place()
        for value, memory in zip(declared, memories, strict=True)
    }


def float_type(declared: NodeArg) -> np.dtype[Any]:
    if declared.type not in _FLOATS:
        raise ModelError(f"the model's {declared.name} is a {declared.type}; only f32, f16 and bf16 models can be run")
    return np.dtype(_FLOATS[declared.type])


def onnx_type(dtype: np.dtype[Any]) -> int:
    return int(helper.np_dtype_to_tensor_dtype(dtype))


class LogitsReader:
    """Brings the last rows of a run's logits to the host, and leaves the others where they are."""

    def __init__(self, session: InferenceSession, declared: NodeArg, place: Place) -> None:
        self._name, self._dtype, self._place = declared.name, float_type(declared), place
        # It never runs: a binding is the only way to make a tensor of an address.
        self._binding = session.io_binding()
        self._last_window: dict[tuple[int, int, int], OrtValue] = {}

    def _window(self, start: int, rows: int, row_bytes: int) -> OrtValue:
        """Decode steps all have the same one."""
        key = start, rows, row_bytes
        if key not in self._last_window:
            self._binding.bind_output(self._name, *self._place, np.uint8, (rows, row_bytes), start)
            self._last_window = {key: self._binding.get_outputs()[0]}
        return self._last_window[key]

    def last_rows(self, logits: OrtValue, count: int) -> NDArray[np.float32]:
        *_, rows, vocabulary = logits.shape()
        if count > rows:
            raise ModelError(f"the model gives logits for {rows} of {count} positions")
        row_bytes = vocabulary * self._dtype.itemsize
        start = logits.data_ptr() + (rows - count) * row_bytes
        found: NDArray[np.uint8] = self._window(start, count, row_bytes).numpy()
        return found.view(self._dtype).astype(np.float32)
