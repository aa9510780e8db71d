"""The blocks of a packed graph's caches, and the slots of its states."""

import contextlib
import ctypes
import math
import mmap
from collections.abc import Sequence
from itertools import accumulate

from onnxruntime import IOBinding

from nibble_models.folder import StateNames

from ..nodes.graph import onnx_type
from .memory import HOST, Buffer, OutOfMemoryError, Place, float_type
from .runner import SessionRunner

_ALIGNMENT = 256


def aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


class _OnHost:
    """The system gives it a page when that is first written, and moves its pages without copying them."""

    def __init__(self) -> None:
        self._pages = mmap.mmap(-1, 1, mmap.MAP_PRIVATE)

    @property
    def address(self) -> int:
        return ctypes.addressof(ctypes.c_char.from_buffer(self._pages))

    def resize(self, size: int) -> None:
        try:
            self._pages.resize(max(size, 1))
        except (OSError, OverflowError) as error:
            raise OutOfMemoryError(str(error)) from None

    def copy(self, source: int, target: int, size: int) -> None:
        self._pages.move(target, source, size)


class _OnDevice:
    def __init__(self, empty: Buffer) -> None:
        self.take(empty, 0, 0)

    def take(self, buffer: Buffer, start: int, size: int) -> None:
        self._buffer, self._start, self._size = buffer, start, size

    @property
    def address(self) -> int:
        return self._buffer.address + self._start

    def resize(self, size: int) -> None:
        new = Buffer(self._buffer.place, "u1", [size])
        new.copy_from(self._buffer, self._start, 0, min(size, self._size))
        self.take(new, 0, size)

    def copy(self, source: int, target: int, size: int) -> None:
        self._buffer.copy_from(self._buffer, self._start + source, self._start + target, size)


class _Tensor:
    """One layer's keys, values or states. Its past and its present are one buffer."""

    def __init__(self, runner: SessionRunner, binding: IOBinding, names: StateNames) -> None:
        self._binding, self._names, self._place = binding, names, runner.places[names.past]
        dtype, self._shape = float_type(runner.inputs[names.past]), runner.inputs[names.past].shape[1:]
        self._type, self.entry_bytes = onnx_type(dtype), math.prod(self._shape) * dtype.itemsize
        self.memory = _OnHost() if self._place == HOST else _OnDevice(Buffer(self._place, "u1", [0]))
        self.bind(0)

    def bind(self, capacity: int) -> None:
        tensor = *self._place, self._type, [capacity, *self._shape], self.memory.address
        self._binding.bind_input(self._names.past, *tensor)
        self._binding.bind_output(self._names.present, *tensor)


class Storage:
    """Of one pool. An entry is a block or a slot, and has a part in each tensor."""

    def __init__(self, runner: SessionRunner, binding: IOBinding, states: Sequence[StateNames]) -> None:
        self._tensors, self._capacity = [_Tensor(runner, binding, names) for names in states], 0
        self.entry_bytes = sum(tensor.entry_bytes for tensor in self._tensors)

    def grow(self, capacity: int) -> bool:
        """Tensor by tensor, so that only one of them is ever held twice."""
        if capacity <= self._capacity:
            return True
        grown: list[_Tensor] = []
        try:
            for tensor in self._tensors:
                tensor.memory.resize(capacity * tensor.entry_bytes)
                grown.append(tensor)
            self._capacity = capacity
        except OutOfMemoryError:
            for tensor in grown:  # A step may need what they took.
                with contextlib.suppress(OutOfMemoryError):
                    tensor.memory.resize(self._capacity * tensor.entry_bytes)
        finally:
            for tensor in self._tensors:
                tensor.bind(self._capacity)
        return self._capacity == capacity

    def allocate_once(self, capacity: int, place: Place) -> bool:
        """For an empty pool that is not meant to grow. One buffer on `place` wastes less of the driver's pages."""
        on_device = [(each.memory, capacity * each.entry_bytes) for each in self._tensors]
        parts = [(memory, size) for memory, size in on_device if isinstance(memory, _OnDevice)]
        if self._capacity or not parts or len(parts) < len(self._tensors):
            return self.grow(capacity)
        *starts, end = accumulate((aligned(size) for _, size in parts), initial=0)
        try:
            buffer = Buffer(place, "u1", [end])
        except OutOfMemoryError:
            return False
        for (memory, size), start in zip(parts, starts, strict=True):
            memory.take(buffer, start, size)
        for tensor in self._tensors:
            tensor.bind(capacity)
        self._capacity = capacity
        return True

    def copy(self, source: int, target: int) -> None:
        assert 0 <= source < self._capacity > target >= 0
        for tensor in self._tensors:
            size = tensor.entry_bytes
            tensor.memory.copy(source * size, target * size, size)
