"""Finds the node that makes a tensor, and those that read it."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from onnx import GraphProto, NodeProto, TensorProto, TypeProto, helper, numpy_helper

from nibble_models.external import all_graphs

OWN_DOMAIN = "com.microsoft.experimental"
# Among attention's inputs.
QUERY, KEY, VALUE, PAST_KEY, PAST_VALUE, LAST_POSITIONS, TOTAL_LENGTH, COSINES, SINES = range(9)
_HEAD_SINK = 11


class Links:
    """Of a graph as it is now."""

    def __init__(self, graph: GraphProto) -> None:
        self.makers = {output: node for node in graph.node for output in node.output}
        self.readers: defaultdict[str, list[NodeProto]] = defaultdict(list)
        for node in graph.node:
            for name in reads(node):
                self.readers[name].append(node)
        self.inputs = {value.name: value.type.tensor_type for value in graph.input}
        self.types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
        self.outputs = {value.name for value in graph.output}
        self.constants: dict[str, TensorProto] = {tensor.name: tensor for tensor in graph.initializer}
        self.constants |= {
            node.output[0]: node.attribute[0].t
            for node in graph.node
            if node.op_type == "Constant" and node.attribute and node.attribute[0].HasField("t")
        }
        self.attentions = [node for node in graph.node if node.op_type == "GroupQueryAttention"]

    def only_reader(self, name: str) -> NodeProto | None:
        return self.readers[name][0] if len(self.readers[name]) == 1 and name not in self.outputs else None

    def is_constant(self, name: str, depth: int = 4) -> bool:
        """Or made from constants by a few nodes, as dequantized weights are."""
        maker = self.makers.get(name) if depth else None
        return name in self.constants or bool(maker and all(self.is_constant(each, depth - 1) for each in reads(maker)))

    def integers(self, name: str) -> list[int]:
        """Empty unless they are a constant in the graph's own file."""
        tensor = self.constants.get(name)
        return [] if tensor is None or tensor.external_data else numpy_helper.to_array(tensor).ravel().tolist()

    def table_width(self, name: str) -> int:
        """0 unless it is a constant matrix, or the graph reshapes it to one and then at most drops rows."""
        maker = self.makers.get(name)
        if maker and maker.op_type == "Slice" and len(maker.input) == 3 and len(self.integers(maker.input[1])) == 1:
            maker = self.makers.get(maker.input[0])
        dims = self.integers(maker.input[1]) if maker and maker.op_type == "Reshape" else []
        dims = list(self.constants[name].dims) if name in self.constants else dims
        return max(dims[1], 0) if len(dims) == 2 else 0


def reads(node: NodeProto) -> Iterator[str]:
    yield from filter(None, node.input)
    for attribute in node.attribute:
        for graph in all_graphs(attribute.g) if attribute.HasField("g") else ():
            yield from (name for inner in graph.node for name in inner.input)
            yield from (value.name for value in graph.output)


def shape_of(tensor: TypeProto.Tensor) -> list[int | str]:
    """A name, which may be empty, stands for each size that is open."""
    return [dim.dim_value or dim.dim_param for dim in tensor.shape.dim]


def attributes(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def set_attribute(node: NodeProto, name: str, value: int) -> None:
    others = [attribute for attribute in node.attribute if attribute.name != name]
    del node.attribute[:]
    node.attribute.extend([*others, helper.make_attribute(name, value)])


def takes_keys_as_they_are(attention: NodeProto) -> bool:
    """But for its rotary. Its later inputs would give it positions, or have it normalize or quantize the keys."""
    return not any(name for place, name in enumerate(attention.input) if place > SINES and place != _HEAD_SINK)
