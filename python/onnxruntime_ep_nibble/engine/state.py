"""What a sequence carries from one step to the next, each tensor in the memory of the node that reads it."""

import numpy as np
from onnxruntime import IOBinding, NodeArg, OrtValue

from nibble_models.errors import ModelError
from nibble_models.folder import Folder, StateNames

from ..nodes.graph import onnx_type
from .memory import Buffer, Place, float_type


class SharedCache:
    """Keys or values whose past and present are one buffer, so that a step writes only its own position."""

    def __init__(self, binding: IOBinding, declared: NodeArg, place: Place, names: StateNames, folder: Folder) -> None:
        self._binding, self._place, self._names, self._folder = binding, place, names, folder
        self._dtype, self.window = float_type(declared), names.window
        self.buffer: Buffer | None = None
        self._saved: Buffer | None = None

    def reserve(self, capacity: int) -> None:
        """Keeps the contents. A window cache has one size."""
        positions = self.window.rows if self.window else capacity
        if self.buffer is not None and positions <= self.buffer.shape[2]:
            return
        grown = Buffer(self._place, self._dtype, (1, self._folder.kv_heads, positions, self._folder.head_size))
        if self.buffer is not None:
            grown.copy_rows(self.buffer, self._folder.kv_heads)
        self.buffer = grown
        self._binding.bind_input(self._names.past, *grown.tensor())
        self._binding.bind_output(self._names.present, *grown.tensor())

    def remembers(self, earlier: int, length: int) -> bool:
        """Whether a sequence of `length` can go on from `earlier` instead."""
        window = self.window
        return earlier == 0 or window is None or window.first_position(earlier) == window.first_position(length)

    def save(self) -> None:
        if self.window and self.buffer is not None:
            self._saved = self._saved or Buffer(self._place, self._dtype, self.buffer.shape)
            self._saved.copy_rows(self.buffer)

    def restore(self) -> None:
        if self._saved is not None and self.buffer is not None:
            self.buffer.copy_rows(self._saved)


class CarriedState:
    """A tensor that each step makes anew, such as a recurrent layer's state."""

    def __init__(self, binding: IOBinding, declared: NodeArg, place: Place, names: StateNames, folder: Folder) -> None:
        self._binding, self._place, self._names = binding, place, names
        rows = names.window.rows if names.window else 0
        shape = [1, folder.kv_heads, rows, folder.head_size] if names.is_cache else [1, *declared.shape[1:]]
        if not all(isinstance(size, int) for size in shape):
            raise ModelError(f"the size of the model's input {declared.name} is unknown: {declared.shape}")
        dtype = float_type(declared)
        zeros = np.zeros(shape, f"u{dtype.itemsize}")
        self._first = self._saved = OrtValue.ortvalue_from_numpy_with_onnx_type(zeros, onnx_type(dtype))
        self.carry(self._first)

    def carry(self, value: OrtValue) -> None:
        self._value = value
        self._binding.bind_ortvalue_input(self._names.past, value)
        self._binding.bind_output(self._names.present, *self._place)

    def start_over(self) -> None:
        self.carry(self._first)

    def remembers(self, earlier: int, length: int) -> bool:
        return earlier == length

    def save(self) -> None:
        self._saved = self._value

    def restore(self) -> None:
        self.carry(self._saved)
