"""What a decoder carries from one step to the next.

It is all in host memory, which is right only while attention runs on the CPU: ONNX Runtime would copy an input to
another device once, when it is bound.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnxruntime import IOBinding, NodeArg, OrtValue

from .errors import ModelError
from .folder import Folder, StateNames

_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}


def _zeros(declared: NodeArg, shape: Sequence[int]) -> NDArray[Any]:
    if declared.type not in _TYPES:
        raise ModelError(f"the model's input {declared.name} is a {declared.type}; only f32 and f16 models can be run")
    return np.zeros(shape, _TYPES[declared.type])


class SharedCache:
    """Keys or values whose past and present are one buffer, so that a step writes only its own position."""

    def __init__(self, binding: IOBinding, declared: NodeArg, names: StateNames, folder: Folder) -> None:
        self._binding, self._declared, self._names = binding, declared, names
        self._buffer = _zeros(declared, (1, folder.kv_heads, 0, folder.head_size))
        self.can_rewind = names.window is None

    def reserve(self, capacity: int) -> None:
        """Keeps the contents. A sliding window has one size."""
        _, heads, held, head_size = self._buffer.shape
        buffer = _zeros(self._declared, (1, heads, self._names.window or capacity, head_size))
        buffer[:, :, :held] = self._buffer
        value = OrtValue.ortvalue_from_numpy(buffer)  # A view: `_buffer` keeps the memory alive.
        self._binding.bind_ortvalue_input(self._names.past, value)
        self._binding.bind_ortvalue_output(self._names.present, value)
        self._buffer = buffer


class CarriedState:
    """A tensor that each step makes anew, such as a recurrent layer's state."""

    def __init__(self, binding: IOBinding, declared: NodeArg, names: StateNames, folder: Folder) -> None:
        self._binding, self.names = binding, names
        shape = (
            [1, folder.kv_heads, names.window or 0, folder.head_size] if names.is_cache else [1, *declared.shape[1:]]
        )
        if not all(isinstance(size, int) for size in shape):
            raise ModelError(f"the size of the model's input {declared.name} is unknown: {declared.shape}")
        self.value = OrtValue.ortvalue_from_numpy(_zeros(declared, shape))

    def bind(self) -> None:
        self._binding.bind_ortvalue_input(self.names.past, self.value)
        self._binding.bind_output(self.names.present)
