"""The least that a decoder's step must read and compute, from its graph."""

from __future__ import annotations

import math
from pathlib import Path

from onnx import NodeProto, TensorProto, helper

from nibble_models.external import read_unchecked_graph

from .figures import Row

_MATRICES = ("MatMulNBits", "MatMul", "Einsum", "QMoE")
_ON_THE_WAY = ("DequantizeLinear", "Cast", "Reshape", "Transpose")  # From quantized weights to a MatMul.
_PER_BYTE: dict[int, int] = {TensorProto.INT4: 2, TensorProto.UINT4: 2, TensorProto.INT2: 4, TensorProto.UINT2: 4}


class Work:
    def __init__(self, path: Path, head_size: int) -> None:
        """`head_size` counts for a cache whose own the graph leaves open."""
        graph = read_unchecked_graph(path).graph
        self._head_size = head_size
        self._tensors = {tensor.name: (list(tensor.dims), tensor.data_type) for tensor in graph.initializer}
        kinds = {value.name: value.type.tensor_type for value in graph.input}
        self._inputs = {name: ([dim.dim_value for dim in x.shape.dim], x.elem_type) for name, x in kinds.items()}
        self._makers = {node.output[0]: node for node in graph.node if node.op_type in _ON_THE_WAY}
        # A product of constants alone, such as a rotary table, is computed at load.
        products = (node for node in graph.node if node.op_type in _MATRICES and node.input[0] not in self._tensors)
        self._matrices = [node for node in products if self._weights(node)]
        self._attentions = [node for node in graph.node if node.op_type == "GroupQueryAttention"]

    def decode(self, context: int) -> Row:
        """The weights that a token uses and the caches are read, and any recurrent state is read and written."""
        weights = sum(self._weight_bytes(node) * _share(node, self._weights(node)[0][0]) for node in self._matrices)
        states = sum(
            _bytes(dims[1:], kind) for name, (dims, kind) in self._inputs.items() if name.endswith("recurrent")
        )
        caches = 0
        for node in self._attentions:
            copies = 1 if node.input[1] and node.input[1] == node.input[2] else 2
            row = [copies, _attribute(node, "kv_num_heads"), self._size(node)]
            caches += _seen(node, context) * _bytes(row, self._inputs[node.input[3]][1])
        return {"bytes": round(weights + caches + 2 * states)}

    def prefill(self, tokens: int) -> Row:
        """The products of matrices and of attention. The head, which comes last, takes one token."""
        *layers, head = map(self._products, self._matrices)
        products = tokens * sum(layers) + head
        for node in self._attentions:
            seen = _seen(node, tokens)
            products += (tokens * seen - seen * (seen - 1) / 2) * 2 * _attribute(node, "num_heads") * self._size(node)
        return {"bytes": self.decode(0)["bytes"], "ops": round(2 * products)}

    def chosen_share(self) -> float:
        """Of all routed experts' weights, the share that one token uses."""
        mixtures = [node for node in self._matrices if node.op_type == "QMoE"]
        chosen = sum(self._weight_bytes(node) * _share(node, self._weights(node)[0][0]) for node in mixtures)
        return chosen / sum(map(self._weight_bytes, mixtures))

    def _weights(self, node: NodeProto) -> list[tuple[list[int], int]]:
        if node.op_type == "MatMul" and (maker := self._makers.get(node.input[1])):
            while maker.input[0] in self._makers:
                maker = self._makers[maker.input[0]]
            node = maker if maker.op_type == "DequantizeLinear" else node
        return [self._tensors[name] for name in node.input if name in self._tensors]

    def _weight_bytes(self, node: NodeProto) -> int:
        return sum(_bytes(*tensor) for tensor in self._weights(node))

    def _products(self, node: NodeProto) -> float:
        if node.op_type == "MatMulNBits":
            return _attribute(node, "N") * _attribute(node, "K")
        first = self._weights(node)[0][0]
        if node.op_type != "QMoE":
            return math.prod(first)
        codes = math.prod(first) + math.prod(self._tensors[node.input[5]][0])
        return codes * 8 / _attribute(node, "expert_weight_bits", 4) * _share(node, first)

    def _size(self, attention: NodeProto) -> int:
        return self._inputs[attention.input[3]][0][3] or self._head_size


def tokens_per_second(work: Row, tokens: int, rates: Row) -> float:
    """A GPU multiplies floats. The CPU, whose rates name no device, multiplies int8."""
    tera_operations = rates["float_tflops" if "device" in rates else "int8_tops"]
    return float(tokens * 1e12 / max(work["bytes"] / rates["memory_tb_s"], work.get("ops", 0) / tera_operations))


def _attribute(node: NodeProto, name: str, default: int = 0) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), default)


def _bytes(dims: list[int], element_type: int) -> int:
    return math.prod(dims) * helper.tensor_dtype_to_np_dtype(element_type).itemsize // _PER_BYTE.get(element_type, 1)


def _share(node: NodeProto, first_weights: list[int]) -> float:
    return _attribute(node, "k", 1) / first_weights[0] if node.op_type == "QMoE" else 1


def _seen(attention: NodeProto, context: int) -> int:
    window = _attribute(attention, "local_window_size")
    return min(window, context) if window > 0 else context
