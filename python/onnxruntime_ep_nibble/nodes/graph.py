"""Builds ONNX models out of reference nodes."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .reference import INPUT_NAMES, Array, Node


def onnx_type(dtype: np.dtype[Any]) -> int:
    return int(helper.np_dtype_to_tensor_dtype(dtype))


class Graph:
    """With a `folder`, weights go to a file in it, once however many nodes hold the same array."""

    def __init__(self, folder: Path | None = None) -> None:
        self.proto = onnx.GraphProto(name="graph")
        self._folder = folder
        self._written: dict[int, tuple[Array, int]] = {}  # holds each array, so that its id is not reused

    def input(self, name: str, like: Array, *, fixed_axes: int = 1) -> None:
        """Declares an input of the type and rank of `like`, and with its sizes on the last `fixed_axes` axes."""
        free = like.ndim - fixed_axes
        shape = [None] * free + list(like.shape[free:])
        self.proto.input.append(helper.make_tensor_value_info(name, onnx_type(like.dtype), shape))

    def output(self, name: str, dtype: np.dtype[Any]) -> None:
        self.proto.output.append(helper.make_tensor_value_info(name, onnx_type(dtype), None))

    def add(self, name: str, node: Node, wires: Mapping[str, str], output: str) -> None:
        """`wires` names the tensors that feed some inputs; the node's other values become initializers."""
        tensors = {role: self._constant(array) for role, array in node.inputs.items() if role not in wires}
        tensors |= wires
        roles = INPUT_NAMES[node.op]
        inputs = [tensors.get(role, "") for role in roles[: max(map(roles.index, tensors)) + 1]]
        self.proto.node.append(
            helper.make_node(node.op, inputs, [output], name, domain="com.microsoft", **node.attributes)
        )

    def _constant(self, array: Array) -> str:
        # The name says nothing of the role, so that an error cannot name an input by accident.
        name = f"t{len(self.proto.initializer)}"
        if self._folder is None:
            self.proto.initializer.append(numpy_helper.from_array(array, name))
            return name
        path = self._folder / "weights.data"
        if id(array) not in self._written:
            with path.open("ab") as file:
                file.write(bytes(-file.tell() % 4096))
                self._written[id(array)] = (array, file.tell())
                file.write(array.reshape(-1).view(np.uint8).data)
        tensor = self.proto.initializer.add(name=name, dims=array.shape, data_type=onnx_type(array.dtype))
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, value in {
            "location": path.name,
            "offset": self._written[id(array)][1],
            "length": array.nbytes,
        }.items():
            tensor.external_data.add(key=key, value=str(value))
        return name

    def model(self) -> bytes | Path:
        """What a session opens: the serialized model, or its file in the folder."""
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        serialized: bytes = helper.make_model(self.proto, opset_imports=opsets, ir_version=10).SerializeToString()
        if self._folder is None:
            return serialized
        path = self._folder / "model.onnx"
        path.write_bytes(serialized)
        return path
