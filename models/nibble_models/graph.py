"""An ONNX graph under construction, whose weights go straight to disk."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import DTypeLike, NDArray
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from .errors import RangeError
from .external import PRODUCER, seal
from .folder import WEIGHTS_FILE

# What onnxruntime-genai's builder writes. The onnx package's defaults can be newer than ONNX Runtime accepts.
_IR_VERSION = 10
_OPSETS = {"": 22, "com.microsoft": 1}
_PAGE = 4096
_VALUES_PER_PIECE = 1 << 20
# Of a tensor's largest magnitude. Below the first it would keep under 7 bits, which is what bf16 has.
_SMALLEST_F16, _LARGEST_F16 = 2.0**-17, 65504


class Graph:
    def __init__(self, weights_file: BinaryIO, float_type: DTypeLike = np.float32) -> None:
        self._file = weights_file
        self.float_type = np.dtype(float_type)
        self.element_type: int = helper.np_dtype_to_tensor_dtype(self.float_type)
        self._initializers: dict[str, TensorProto] = {}
        self.nodes: list[NodeProto] = []
        self.inputs: list[ValueInfoProto] = []
        self.outputs: list[ValueInfoProto] = []

    def input(self, name: str, element_type: int, shape: Sequence[int | str]) -> str:
        self.inputs.append(helper.make_tensor_value_info(name, element_type, shape))
        return name

    def weight(self, name: str, array: NDArray[Any]) -> str:
        return self.weight_in_parts(name, array.shape, [array])

    def floats(self, name: str, array: NDArray[Any], factor: float = 1.0, is_added: bool = False) -> str:
        """`array` times `factor`, in the graph's float type. Raises unless that has the range for it.

        What `is_added` to other values may be as small as it likes.
        """
        rows, largest = array.reshape(len(array), -1), 0.0
        step = max(_VALUES_PER_PIECE // rows.shape[1], 1)

        def pieces() -> Iterator[NDArray[Any]]:
            nonlocal largest
            for start in range(0, len(rows), step):
                piece = rows[start : start + step].astype(np.float32) * np.float32(factor)
                largest = max(largest, float(np.abs(piece).max()))
                with np.errstate(over="ignore"):
                    yield piece.astype(self.float_type)

        self.weight_in_parts(name, array.shape, pieces())
        self._require_range(name, largest, is_added)
        return name

    def number(self, value: float) -> str:
        """A constant of the graph's float type."""
        self._require_range(f"the constant {value:g}", abs(value), is_added=False)
        return self.constant(value, self.float_type)

    def _require_range(self, name: str, largest: float, is_added: bool) -> None:
        is_too_small = 0 < largest < _SMALLEST_F16 and not is_added
        if self.float_type == np.float16 and (is_too_small or largest > _LARGEST_F16):
            raise RangeError(f"{name} has values of up to {largest:.3g}, which f16 cannot hold")

    def stack(self, name: str, arrays: Sequence[NDArray[Any]]) -> str:
        """The weight that `np.stack(arrays)` would be, without a second copy in memory."""
        return self.weight_in_parts(name, (len(arrays), *arrays[0].shape), arrays)

    def weight_in_parts(self, name: str, shape: Sequence[int], parts: Iterable[NDArray[Any]]) -> str:
        """Writes to the weights file, from a page boundary so that it can be mapped."""
        self._file.write(bytes(-self._file.tell() % _PAGE))
        offset = self._file.tell()
        for part in parts:
            self._file.write(np.ascontiguousarray(part).view(np.uint8).data)
        tensor = TensorProto(name=name, dims=shape, data_type=helper.np_dtype_to_tensor_dtype(part.dtype))
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in {"location": WEIGHTS_FILE, "offset": offset, "length": self._file.tell() - offset}.items():
            tensor.external_data.add(key=key, value=str(value))
        self._initializers[name] = tensor
        return name

    def constant(self, value: float | list[int], dtype: DTypeLike) -> str:
        """A small value, kept in the graph's own file where shape inference can read it."""
        name = f"/model/constants/{np.dtype(dtype).name}/{value}"
        self._initializers[name] = numpy_helper.from_array(np.array(value, dtype), name)
        return name

    def node(
        self, op: str, name: str, inputs: Sequence[str], outputs: Sequence[str] | None = None, **attributes: Any
    ) -> str:
        """Adds a node, whose `op` may start with a domain, and returns its first output."""
        domain, _, op_type = op.rpartition(".")
        outputs = outputs or [f"{name}/output_0"]
        while not inputs[-1]:  # Older schemas have fewer optional inputs.
            inputs = inputs[:-1]
        self.nodes.append(helper.make_node(op_type, inputs, outputs, name, domain=domain, **attributes))
        return outputs[0]

    def branch(self) -> "Graph":
        """A copy that can be finished in another way, on the same weights file."""
        other = Graph(self._file, self.float_type)
        other._initializers = self._initializers.copy()
        other.nodes, other.inputs, other.outputs = self.nodes.copy(), self.inputs.copy(), self.outputs.copy()
        return other

    def save(self, path: Path, weights_checksum: str | None = None) -> None:
        graph = helper.make_graph(self.nodes, "main_graph", self.inputs, self.outputs, [*self._initializers.values()])
        opsets = [helper.make_opsetid(domain, version) for domain, version in _OPSETS.items()]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name=PRODUCER)
        if weights_checksum:
            seal(model, weights_checksum)
        path.write_bytes(model.SerializeToString())
