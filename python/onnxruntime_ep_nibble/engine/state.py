"""What one sequence of the plain runner carries from step to step, each tensor in the memory of its node."""

import math
from typing import Self

import numpy as np
from onnxruntime import OrtValue

from nibble_models.errors import ModelError
from nibble_models.folder import StateNames

from ..nodes.graph import onnx_type
from .memory import Buffer, float_type
from .runner import SessionRunner

_LEAST_POSITIONS = 16


class State:
    """It starts as that of no tokens."""

    def __init__(self, runner: SessionRunner) -> None:
        self._runner, self.binding, self._capacity = runner, runner.session.io_binding(), 0
        # Those whose past and present are one buffer, so that a step writes only its own positions.
        self._caches: dict[StateNames, Buffer | None] = {}
        # Those that each step makes anew. They are bound first, and the binding lists its outputs in that order.
        self._carried: dict[StateNames, OrtValue] = {}
        for names in _states_of(runner):
            if names.is_cache and runner.folder.shares_cache:
                self._caches[names] = None
            else:
                dtype = float_type(runner.inputs[names.past])
                zeros = np.zeros(_shape(runner, names, 0), f"u{dtype.itemsize}")
                self._carry(names, OrtValue.ortvalue_from_numpy_with_onnx_type(zeros, onnx_type(dtype)))

    def copy(self) -> Self:
        other = type(self)(self._runner)
        for names, value in self._carried.items():
            other._carry(names, value)  # No step changes it.
        other._caches = dict(self._caches)
        other._move(self._capacity)
        return other

    def reserve(self, length: int) -> None:
        if length > self._capacity:
            doubled = max(2 * self._capacity, _LEAST_POSITIONS)
            self._move(max(length, min(doubled, self._runner.folder.context_length)))

    def run(self) -> None:
        self._runner.session.run_with_iobinding(self.binding, self._runner.options)
        outputs = self.binding.get_outputs_as_ortvaluevector()  # `get_outputs` would wrap every cache too.
        values = [OrtValue(outputs[index]) for index in range(len(self._carried))]
        for names, value in zip(list(self._carried), values, strict=True):
            self._carry(names, value)

    def _move(self, capacity: int) -> None:
        """The caches, to new buffers."""
        runner, self._capacity = self._runner, capacity
        for names, old in self._caches.items():
            shape = _shape(runner, names, capacity)
            self._caches[names] = new = Buffer(runner.places[names.past], float_type(runner.inputs[names.past]), shape)
            if old:
                new.copy_rows(old, shape[1])
            self.binding.bind_input(names.past, *new.tensor())
            self.binding.bind_output(names.present, *new.tensor())

    def _carry(self, names: StateNames, value: OrtValue) -> None:
        self._carried[names] = value
        self.binding.bind_ortvalue_input(names.past, value)
        self.binding.bind_output(names.present, *self._runner.places[names.past])


def state_bytes(runner: SessionRunner, length: int) -> int:
    """Of a sequence of that length."""
    return sum(
        math.prod(_shape(runner, names, length)) * float_type(runner.inputs[names.past]).itemsize
        for names in _states_of(runner)
    )


def _states_of(runner: SessionRunner) -> list[StateNames]:
    return [names for names in runner.folder.states if names.past in runner.inputs]


def _shape(runner: SessionRunner, names: StateNames, positions: int) -> list[int]:
    declared = runner.inputs[names.past]
    if names.is_cache:
        heads, head_size = runner.folder.cache_sizes(declared.shape)
        return [1, heads, positions, head_size]
    if not all(isinstance(size, int) for size in declared.shape[1:]):
        raise ModelError(f"the size of the model's input {declared.name} is unknown: {declared.shape}")
    return [1, *declared.shape[1:]]
