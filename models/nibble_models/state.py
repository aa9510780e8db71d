"""What a decoder carries from one step to the next, each tensor in the memory of the node that reads it."""

from collections.abc import Sequence

import numpy as np
from onnxruntime import IOBinding, NodeArg, OrtValue

from .errors import ModelError
from .folder import Folder, StateNames
from .memory import Place, float_type, onnx_type


class SharedCache:
    """Keys or values whose past and present are one buffer, so that a step writes only its own position."""

    def __init__(self, binding: IOBinding, declared: NodeArg, place: Place, names: StateNames, folder: Folder) -> None:
        self._binding, self._place, self._names, self._folder = binding, place, names, folder
        self._dtype = float_type(declared)
        self._bytes: OrtValue | None = None
        self._positions = 0
        self.can_rewind = names.window is None

    def reserve(self, capacity: int) -> None:
        """Keeps the contents, which pass through the host. A sliding window has one size."""
        positions = self._names.window or capacity
        if positions <= self._positions:
            return
        heads, head_size = self._folder.kv_heads, self._folder.head_size
        # Bytes, because ONNX Runtime's Python layer does not convert bfloat16.
        grown = np.zeros((heads, positions, head_size * self._dtype.itemsize), np.uint8)
        if self._bytes is not None:
            grown[:, : self._positions] = self._bytes.numpy()
        self._bytes, self._positions = OrtValue.ortvalue_from_numpy(grown, *self._place), positions
        tensor = onnx_type(self._dtype), (1, heads, positions, head_size), self._bytes.data_ptr()
        self._binding.bind_input(self._names.past, *self._place, *tensor)
        self._binding.bind_output(self._names.present, *self._place, *tensor)


class CarriedState:
    """A tensor that each step makes anew, such as a recurrent layer's state."""

    def __init__(self, binding: IOBinding, declared: NodeArg, place: Place, names: StateNames, folder: Folder) -> None:
        self._binding, self._place, self.names = binding, place, names
        shape: Sequence[int] = (
            [1, folder.kv_heads, names.window or 0, folder.head_size] if names.is_cache else [1, *declared.shape[1:]]
        )
        if not all(isinstance(size, int) for size in shape):
            raise ModelError(f"the size of the model's input {declared.name} is unknown: {declared.shape}")
        dtype = float_type(declared)
        zeros = np.zeros(shape, f"u{dtype.itemsize}")
        self.value = OrtValue.ortvalue_from_numpy_with_onnx_type(zeros, onnx_type(dtype))

    def bind(self) -> None:
        self._binding.bind_ortvalue_input(self.names.past, self.value)
        self._binding.bind_output(self.names.present, *self._place)
