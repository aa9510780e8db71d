"""What a sequence carries from one step to the next, each tensor in the memory of the node that reads it."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from onnxruntime import IOBinding, NodeArg, OrtValue

from nibble_models.errors import ModelError
from nibble_models.folder import Folder, StateNames

from ..nodes.graph import onnx_type
from .memory import Buffer, Place, float_type

_ALIGNMENT = 256


class SharedCache:
    """Keys or values whose past and present are one buffer, so that a step writes only its own position."""

    def __init__(
        self, binding: IOBinding, declared: NodeArg, place: Place, names: Sequence[StateNames], folder: Folder
    ) -> None:
        """Latent attention has two `names`, since its keys serve as its values."""
        self._binding, self._place, self._names = binding, place, names
        self._dtype, self._window = float_type(declared), names[0].window
        self._heads, self._head_size = folder.cache_sizes(declared.shape)
        self.buffer: Buffer | None = None
        self._saved: dict[int, Buffer] = {}

    def reserve(self, capacity: int) -> None:
        """Keeps the contents. A window cache has one size."""
        positions = self._window.rows if self._window else capacity
        if self.buffer is not None and positions <= self.buffer.shape[2]:
            return
        grown = Buffer(self._place, self._dtype, (1, self._heads, positions, self._head_size))
        if self.buffer is not None:
            grown.copy_rows(self.buffer, self._heads)
        self.buffer = grown
        for names in self._names:
            self._binding.bind_input(names.past, *grown.tensor())
            self._binding.bind_output(names.present, *grown.tensor())

    def start_over(self) -> None:
        """No row past the sequence's length is read."""

    def save(self, copy: int) -> None:
        if self._window and self.buffer is not None:
            self._saved[copy] = self.buffer.copied(self._saved.get(copy))

    def restore(self, copy: int) -> None:
        if self._window and self.buffer is not None:
            self.buffer.copy_rows(self._saved[copy])


class RecurrentStates:
    """Those that a step updates in place. They lie in one buffer, so that a single copy saves them all."""

    def __init__(
        self, binding: IOBinding, inputs: Mapping[str, NodeArg], place: Place, states: Sequence[StateNames]
    ) -> None:
        parts, size = [], 0
        for names in states:
            dtype, shape = float_type(inputs[names.past]), _fixed_shape(inputs[names.past])
            parts.append((dtype, shape, size))
            size += -(-math.prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
        self.buffer = Buffer(place, np.uint8, [size])
        self._saved: dict[int, Buffer] = {}
        for names, part in zip(states, parts, strict=True):
            binding.bind_input(names.past, *self.buffer.tensor(*part))
            binding.bind_output(names.present, *self.buffer.tensor(*part))
        self.start_over()

    def start_over(self) -> None:
        self.buffer.clear()

    def save(self, copy: int) -> None:
        self._saved[copy] = self.buffer.copied(self._saved.get(copy))

    def restore(self, copy: int) -> None:
        self.buffer.copy_rows(self._saved[copy])


class CarriedState:
    """A tensor that each step makes anew, such as the state of a recurrent node that ONNX Runtime's own kernel runs."""

    def __init__(self, binding: IOBinding, declared: NodeArg, place: Place, names: StateNames, folder: Folder) -> None:
        self._binding, self._place, self._names = binding, place, names
        heads, head_size = folder.cache_sizes(declared.shape)
        rows = names.window.rows if names.window else 0
        shape = [1, heads, rows, head_size] if names.is_cache else _fixed_shape(declared)
        dtype = float_type(declared)
        zeros = np.zeros(shape, f"u{dtype.itemsize}")
        self._saved: dict[int, OrtValue] = {}
        self._first = OrtValue.ortvalue_from_numpy_with_onnx_type(zeros, onnx_type(dtype))
        self.carry(self._first)

    def carry(self, value: OrtValue) -> None:
        self._value = value
        self._binding.bind_ortvalue_input(self._names.past, value)
        self._binding.bind_output(self._names.present, *self._place)

    def start_over(self) -> None:
        self.carry(self._first)

    def save(self, copy: int) -> None:
        self._saved[copy] = self._value

    def restore(self, copy: int) -> None:
        self.carry(self._saved[copy])


State = SharedCache | RecurrentStates | CarriedState


def _fixed_shape(declared: NodeArg) -> list[int]:
    """For one sequence."""
    shape = [1, *declared.shape[1:]]
    if not all(isinstance(size, int) for size in shape):
        raise ModelError(f"the size of the model's input {declared.name} is unknown: {declared.shape}")
    return shape
