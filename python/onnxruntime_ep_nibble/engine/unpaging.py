"""Brings onnxruntime-genai's paged and pruned exports to the form that `packing` starts from."""

from onnx import GraphProto, NodeProto, helper

from nibble_models.folder import Folder

from .graph import keep
from .independence import UnpackableError
from .links import Links, attributes, reads, shape_of

# Each input of GroupQueryAttention, by its place in PagedAttention. The lengths and the table get new ones anyway.
_PLACES = (0, 1, 2, 3, 4, None, None, 8, 9, None, None, 11, 14, 15, 12, 13)
_HOST_INPUTS = (5, 6, 7, 16)  # The two lengths, the table, and the bounds of those.
_VARYING_CONVOLUTION = "VarlenCausalConvWithState"


def is_paged(graph: GraphProto) -> bool:
    return any(node.op_type in ("PagedAttention", _VARYING_CONVOLUTION) for node in graph.node)


def unpage(graph: GraphProto, folder: Folder) -> None:
    """The result does not run: its nodes have their unpaged operators' inputs, and keep their packed ranks."""
    if not is_paged(graph):
        return
    inputs = Links(graph).inputs
    dropped: tuple[int, ...]
    places: tuple[int | None, ...]
    for node in graph.node:
        given = {place: name for place, name in enumerate(node.input) if name}
        if node.op_type == "PagedAttention":
            dropped, places, node.op_type = _HOST_INPUTS, _PLACES, "GroupQueryAttention"
        elif node.op_type == _VARYING_CONVOLUTION:
            dropped, places, node.op_type = (2,), (0, 1, 3, 4), "CausalConvWithState"
        elif node.op_type == "GatedDeltaNet":
            dropped, places = (3,), (0, 1, 2, None, *range(4, len(node.input)))
        else:
            continue
        for place, name in given.items():
            if place not in places and not (place in dropped and name in inputs):
                raise UnpackableError(f"the node {node.name!r} has the input {name}")
        node.input[:] = ["" if place is None else given.get(place, "") for place in places]
    for names in folder.states:
        if names.is_cache and (cache := inputs.get(names.past)) and len(shape := shape_of(cache)) == 4:
            heads_first = [shape[axis] for axis in (0, 2, 1, 3)]
            cache.CopyFrom(helper.make_tensor_type_proto(cache.elem_type, heads_first).tensor_type)


def keep_every_row(graph: GraphProto, folder: Folder) -> None:
    """Takes out the nodes that drop rows before the head."""
    links = Links(graph)
    chosen = links.readers[folder.token_inputs["logits_indices"]]
    sources = {
        node.output[0]: node.input[0]
        for node in chosen
        if node.op_type == "Gather" and not attributes(node).get("axis")
    }
    sources |= _last_row(links, folder.logits_output)
    changed: set[str] = set()
    for node in graph.node:
        if not sources.keys().isdisjoint(node.input) or not changed.isdisjoint(reads(node)):
            changed.update(filter(None, node.output))
            node.input[:] = [sources.get(name, name) for name in node.input]
    keep(graph, "value_info", [value for value in graph.value_info if value.name not in changed])
    for value in graph.output:
        if value.name == folder.logits_output in changed and len(value.type.tensor_type.shape.dim) > 1:
            value.type.tensor_type.shape.dim[-2].Clear()


def _last_row(links: Links, logits: str) -> dict[str, str]:
    """The last position's hidden state, with the tensor of all positions, if the logits follow from it alone."""
    name = logits
    while node := links.makers.get(name):
        gather = links.makers.get(node.input[0], NodeProto()) if node.op_type == "Unsqueeze" else node
        if gather.op_type == "Gather" and attributes(gather).get("axis") == 1:
            index = links.constants.get(gather.input[1])
            if index is None or links.integers(gather.input[1]) != [-1]:
                return {}
            keeps_axis = bool(index.dims) if gather is node else links.integers(node.input[-1]) == [1]
            return {name: gather.input[0]} if keeps_axis else {}
        varying = [each for each in reads(node) if not links.is_constant(each)]
        if len(varying) != 1:
            break
        [name] = varying
    return {}
