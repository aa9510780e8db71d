"""An ONNX graph under construction. Small weights go straight to disk, and large ones get a place to fill later."""

import math
import os
from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from .errors import RangeError
from .external import PRODUCER, seal
from .folder import WEIGHTS_FILE
from .jobs import VALUES_PER_JOB, Job, run_all

# What onnxruntime-genai's builder writes. The onnx package's defaults can be newer than ONNX Runtime accepts.
_IR_VERSION = 10
_OPSETS = {"": 22, "com.microsoft": 1}
_PAGE = 4096
# Of a tensor's largest magnitude. Below the first it would keep under 7 bits, which is what bf16 has.
_SMALLEST_F16, _LARGEST_F16 = 2.0**-17, 65504

Compute = Callable[[NDArray[np.intp]], Sequence[NDArray[Any]]]


class Place(NamedTuple):
    """Of a tensor in the weights file."""

    name: str
    dtype: np.dtype[Any]
    offset: int


class Graph:
    def __init__(self, weights_file: BinaryIO, float_type: DTypeLike = np.float32) -> None:
        self._file, self._end = weights_file, 0
        self.float_type = np.dtype(float_type)
        self.element_type: int = helper.np_dtype_to_tensor_dtype(self.float_type)
        self._initializers: dict[str, TensorProto] = {}
        self._jobs: list[Job] = []
        self._node_names: set[str] = set()
        self.nodes: list[NodeProto] = []
        self.inputs: list[ValueInfoProto] = []
        self.outputs: list[ValueInfoProto] = []

    def input(self, name: str, element_type: int, shape: Sequence[int | str]) -> str:
        self.inputs.append(helper.make_tensor_value_info(name, element_type, shape))
        return name

    def output(self, name: str, element_type: int, shape: Sequence[int | str]) -> None:
        self.outputs.append(helper.make_tensor_value_info(name, element_type, shape))

    def weight(self, name: str, array: NDArray[Any]) -> str:
        self._write(self.reserve(name, array.shape, array.dtype), 0, array)
        return name

    def floats(self, name: str, array: NDArray[np.float32], is_added: bool = False) -> str:
        """In the graph's float type. Raises unless that has the range for it.

        What `is_added` to other values may be as small as it likes.
        """
        largest = self._write(self.reserve(name, array.shape, self.float_type), 0, array)
        self._require_range(name, largest, may_be_small=is_added)
        return name

    def number(self, value: float) -> str:
        """A constant of the graph's float type."""
        self._require_range(f"the constant {value:g}", abs(value), may_be_small=False)
        return self.constant(value, self.float_type)

    def _require_range(self, name: str, largest: float, may_be_small: bool) -> None:
        is_too_small = 0 < largest < _SMALLEST_F16 and not may_be_small
        if self.float_type == np.float16 and (is_too_small or largest > _LARGEST_F16):
            raise RangeError(f"{name} has values of up to {largest:.3g}, which f16 cannot hold")

    def reserve(self, name: str, shape: Sequence[int], dtype: DTypeLike) -> Place:
        """From a page boundary, so that it can be mapped."""
        assert name not in self._initializers, name
        place = Place(name, np.dtype(dtype), self._end + -self._end % _PAGE)
        length = math.prod(shape) * place.dtype.itemsize
        self._end = place.offset + length
        tensor = TensorProto(name=name, dims=shape, data_type=helper.np_dtype_to_tensor_dtype(place.dtype))
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in {"location": WEIGHTS_FILE, "offset": place.offset, "length": length}.items():
            tensor.external_data.add(key=key, value=str(value))
        self._initializers[name] = tensor
        return place

    def alias(self, name: str, other: str) -> str:
        """A tensor that has the same bytes of the file as `other`."""
        self._initializers[name] = copy(self._initializers[other])
        self._initializers[name].name = name
        return name

    def defer(self, places: Sequence[Place], shape: tuple[int, int], compute: Compute, first_row: int = 0) -> None:
        """`compute` will be given some of the rows of a matrix of this shape, and returns them for each place."""
        (rows, width), step = shape, max(VALUES_PER_JOB // shape[1], 1)
        for start in range(0, rows, step):
            stop = min(start + step, rows)
            self._jobs.append(Job((stop - start) * width, partial(self._fill, places, compute, start, stop, first_row)))

    def write_deferred(self) -> None:
        largest: dict[str, float] = {}
        for found in run_all(self._jobs):
            largest |= {name: max(size, largest.get(name, 0)) for name, size in found.items()}
        for name, size in largest.items():
            self._require_range(name, size, may_be_small=False)

    def _fill(self, places: Sequence[Place], compute: Compute, start: int, stop: int, first: int) -> dict[str, float]:
        return self.fill(places, first + start, compute(np.arange(start, stop)))

    def fill(self, places: Sequence[Place], first_row: int, arrays: Sequence[NDArray[Any]]) -> dict[str, float]:
        return {place.name: self._write(place, first_row, array) for place, array in zip(places, arrays, strict=True)}

    def _write(self, place: Place, first_row: int, array: NDArray[Any]) -> float:
        """f32 is converted to the place's type, and its largest magnitude returned."""
        largest = 0.0
        if array.dtype == np.float32 != place.dtype:
            largest = float(np.abs(array).max())
            self._require_range(place.name, largest, may_be_small=True)
            array = array.astype(place.dtype)
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        offset = place.offset + first_row * (array.nbytes // len(array))
        while data:
            written = os.pwrite(self._file.fileno(), data, offset)
            data, offset = data[written:], offset + written
        return largest

    def constant(self, value: float | list[int], dtype: DTypeLike) -> str:
        """A small value, kept in the graph's own file where shape inference can read it."""
        name = f"/model/constants/{np.dtype(dtype).name}/{value}"
        self._initializers[name] = numpy_helper.from_array(np.array(value, dtype), name)
        return name

    def free_name(self, name: str) -> str:
        """`name`, with a number if a node has it already."""
        return next(x for x in (f"{name}_{index}" if index else name for index in count()) if x not in self._node_names)

    def node(
        self, op: str, name: str, inputs: Sequence[str], outputs: Sequence[str] | None = None, **attributes: Any
    ) -> str:
        """Adds a node, whose `op` may start with a domain, and returns its first output."""
        domain, _, op_type = op.rpartition(".")
        outputs = outputs or [f"{name}/output_0"]
        while not inputs[-1]:  # Older schemas have fewer optional inputs.
            inputs = inputs[:-1]
        self._node_names.add(name)
        self.nodes.append(helper.make_node(op_type, inputs, outputs, name, domain=domain, **attributes))
        return outputs[0]

    def branch(self) -> "Graph":
        """A copy that can be finished in another way, with no further weights."""
        other = copy(self)
        other._initializers, other._node_names = self._initializers.copy(), self._node_names.copy()
        other.nodes, other.inputs, other.outputs = self.nodes.copy(), self.inputs.copy(), self.outputs.copy()
        return other

    def save(self, path: Path, weights_checksum: str) -> None:
        graph = helper.make_graph(self.nodes, "main_graph", self.inputs, self.outputs, [*self._initializers.values()])
        opsets = [helper.make_opsetid(domain, version) for domain, version in _OPSETS.items()]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name=PRODUCER)
        seal(model, weights_checksum)
        path.write_bytes(model.SerializeToString())
