"""An ONNX file, read without its external weights."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path

import onnx
from onnx.shape_inference import infer_shapes

from nibble_models.external import all_graphs, follow_links, read_unchecked_graph, require_own_weights
from nibble_models.folder import Folder
from nibble_models.gguf.file_names import is_gguf
from nibble_models.hub import find_export
from nibble_models.recipes import DEFAULT_CHOICE, Choice

from ..engine.latent import is_latent
from ..engine.links import PAST_KEY, PAST_VALUE, Links, attributes, shape_of
from ..nodes.reference import INPUT_NAMES

PRODUCTS = ("MatMul", "Gemm")


def stored_bytes(tensor: onnx.TensorProto) -> int:
    lengths = [int(entry.value) for entry in tensor.external_data if entry.key == "length"]
    itemsize: int = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    return sum(lengths) or len(tensor.raw_data) or math.prod(tensor.dims) * itemsize


def _bytes(tensor: onnx.TypeProto.Tensor) -> int:
    """0 unless its shape is known."""
    count = math.prod(dim.dim_value for dim in tensor.shape.dim) if tensor.HasField("shape") else 0
    return count and count * onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).itemsize


class Model:
    def __init__(self, name: str, choice: Choice = DEFAULT_CHOICE, reads_weights: bool = True) -> None:
        """`name` is an ONNX file, or anything that `find_export` takes."""
        is_file = (Path(name).is_file() and not is_gguf(name)) or (name.endswith(".onnx") and not Path(name).is_dir())
        self.folder = None if is_file else Folder.open(find_export(name, choice))
        self.path = self.folder.graph if self.folder else Path(name)
        self.proto = read_unchecked_graph(self.path)
        if reads_weights:
            self.require_own_weights()
        self.weights_folder = follow_links(self.proto, self.path)
        graphs = list(all_graphs(self.proto.graph))
        self.constants = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
        # The log tells nodes apart by name alone, so each gets its own.
        self._all_nodes: dict[str, onnx.NodeProto] = {}
        for node in (node for graph in graphs for node in graph.node):
            if not node.name or node.name in self._all_nodes:
                node.name = f"{node.name or node.op_type}#{len(self._all_nodes)}"
            self._all_nodes[node.name] = node
        self._makers = {output: node for node in self._all_nodes.values() for output in node.output}
        # Those that every provider of the plugin runs.
        self.nodes = {
            name: node
            for name, node in self._all_nodes.items()
            if (node.domain == "com.microsoft" and node.op_type in INPUT_NAMES) or self.dequantizing(node)
        }

    def require_own_weights(self) -> None:
        """This reads all of them."""
        require_own_weights(read_unchecked_graph(self.path), self.path)

    def dequantizing(self, product: onnx.NodeProto) -> list[onnx.NodeProto]:
        """The nodes that make a MatMul's or a Gemm's weights, if the first of them is a DequantizeLinear."""
        chain: list[onnx.NodeProto] = []
        names = product.input[1:2] if product.op_type in PRODUCTS else []
        while names and (maker := self._makers.get(names[0])) and maker not in chain:
            chain.insert(0, maker)
            if maker.op_type == "DequantizeLinear":
                return chain
            names = maker.input[:1] if maker.op_type in ("Cast", "Reshape", "Transpose") else []
        return []

    def original(self, name: str) -> onnx.NodeProto | None:
        """Of `nodes`. ONNX Runtime gives a new name to a MatMul that it merges with an Add."""
        return self.nodes.get(name, self.nodes.get(name.rpartition("/MatMulAddFusion")[0]))

    def weight_bytes(self) -> int:
        return sum(map(stored_bytes, self.constants.values()))

    def bytes_read_outside(self, names: set[str], ours: Mapping[str, bool]) -> tuple[int, int]:
        """The size of the constants that nodes other than those named read: on the plugin, and elsewhere.

        `ours` places each node that ONNX Runtime kept. One that it folded away counts where its result is read.
        """
        sizes = {name: stored_bytes(tensor) for name, tensor in self.constants.items()}
        inferred = {value.name: value.type.tensor_type for value in infer_shapes(self.proto).graph.value_info}
        for name, node in self._all_nodes.items():
            if name not in names and name not in ours and all(each in sizes for each in node.input):
                sizes |= {each: size for each in node.output if each in inferred and (size := _bytes(inferred[each]))}
        read: dict[bool, set[str]] = {True: set(), False: set()}
        for name, node in reversed(self._all_nodes.items()):
            if name not in names and sizes.keys().isdisjoint(node.output):
                read[ours.get(name, not read[True].isdisjoint(node.output))].update(node.input)
        on_plugin, elsewhere = (sum(sizes.get(name, 0) for name in read[side]) for side in (True, False))
        return on_plugin, elsewhere

    def cache_bytes_per_token(self) -> int | None:
        if self.folder is None:
            return None
        links, total = Links(self.proto.graph), 0
        windows = (node for node in links.attentions if attributes(node).get("sliding_window_cache"))
        left_out = {name for node in windows for name in node.input[PAST_KEY : PAST_VALUE + 1]}
        left_out |= {node.input[PAST_VALUE] for node in links.attentions if is_latent(node, links)}
        for names in self.folder.states:
            if names.is_cache and names.past not in left_out and (cache := links.inputs.get(names.past)):
                count = math.prod(self.folder.cache_sizes(shape_of(cache)))
                total += count * onnx.helper.tensor_dtype_to_np_dtype(cache.elem_type).itemsize
        return total
