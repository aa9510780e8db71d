"""Adapts a decoder's graph for generation, as it loads. The files stay as they are."""

from onnx import GraphProto, NodeProto, TensorProto, helper

from nibble_models.errors import ModelError
from nibble_models.folder import GENAI_FILE, Folder

from .links import LAST_POSITIONS, TOTAL_LENGTH, Links, reads, shape_of
from .rotary import fold_rotary

# The new inputs. The first lists the step's tokens that get logits.
ROWS, LAST_POSITION, LENGTH = "nibble.rows", "nibble.last_position", "nibble.length"

_ELEMENTWISE = ("Add", "Cast", "Div", "Mul", "Tanh")


def adapt(graph: GraphProto, folder: Folder) -> None:
    """For the plain runner. It changes `graph` in place, and the result is plain ONNX."""
    require_cache_sizes(graph, folder)
    narrow_tokens(graph, folder.token_inputs["input_ids"])
    select_rows(graph, folder)
    attentions = Links(graph).attentions
    for node in attentions:  # Every cache holds all positions.
        keep(node, "attribute", [each for each in node.attribute if each.name != "sliding_window_cache"])
    if folder.shares_cache and attentions:
        _take_lengths_as_inputs(graph, attentions)
        fold_rotary(graph, folder)
    drop_unused(graph, folder)


def require_cache_sizes(graph: GraphProto, folder: Folder) -> None:
    """The folder's sizes stand in for those that the graph leaves open, so they must be those of some layer."""
    pasts = {names.past for names in folder.states if names.is_cache}
    shapes = {value.name: shape_of(value.type.tensor_type) for value in graph.input if value.name in pasts}
    for axis, (key, size) in enumerate([("num_key_value_heads", folder.kv_heads), ("head_size", folder.head_size)]):
        if shapes and all(folder.cache_sizes(shape)[axis] != size for shape in shapes.values()):
            name, shape = next(iter(shapes.items()))
            raise ModelError(f"{GENAI_FILE}: {key} is {size}, but the graph's {name} has shape {shape}")


def narrow_tokens(graph: GraphProto, name: str) -> None:
    """The sampler writes int32, which an embedding takes as well."""
    readers = [node for node in graph.node if name in reads(node)]
    if all(node.op_type in ("Gather", "GatherBlockQuantized") and node.input[0] != name for node in readers):
        for value in graph.input:
            if value.name == name:
                value.type.tensor_type.elem_type = TensorProto.INT32


def select_rows(graph: GraphProto, folder: Folder) -> None:
    """Puts a Gather before the head, so that logits are computed only where they are wanted."""
    logits = next((value for value in graph.output if value.name == folder.logits_output), None)
    makers = {output: index for index, node in enumerate(graph.node) for output in node.output}
    if logits is None or logits.name not in makers:
        raise ModelError(f"{folder.graph} has no output {folder.logits_output}")
    dims = logits.type.tensor_type.shape.dim
    tokens = next((value for value in graph.input if value.name == folder.token_inputs["input_ids"]), None)
    axis = 0 if tokens and len(tokens.type.tensor_type.shape.dim) == 1 else 1  # A paged export has no sequence axis.
    if len(dims) != axis + 2:
        raise ModelError(f"{folder.graph}: {logits.name} must have three axes: sequences, positions and tokens")
    if dims[axis].dim_value == 1:  # The graph gives only the last position's.
        return
    dims[axis].dim_param = ROWS
    graph.input.append(helper.make_tensor_value_info(ROWS, TensorProto.INT32, [ROWS]))
    constants = {tensor.name for tensor in graph.initializer}
    constants |= {node.output[0] for node in graph.node if node.op_type == "Constant"}
    chain = [makers[logits.name]]
    while (node := graph.node[chain[-1]]).op_type in _ELEMENTWISE:
        variables = [name for name in node.input if name not in constants]
        if len(variables) != 1 or variables[0] not in makers:
            break
        chain.append(makers[variables[0]])
    stale = {graph.node[index].output[0] for index in chain}
    keep(graph, "value_info", [value for value in graph.value_info if value.name not in stale])
    if node.op_type in ("MatMul", "MatMulNBits"):
        gather = helper.make_node("Gather", [node.input[0], ROWS], ["nibble.hidden"], "nibble.Gather", axis=axis)
        node.input[0] = gather.output[0]
        graph.node.insert(chain[-1], gather)
    else:
        gather = helper.make_node("Gather", ["nibble.logits", ROWS], [logits.name], "nibble.Gather", axis=axis)
        outputs = graph.node[chain[0]].output
        outputs[list(outputs).index(logits.name)] = gather.input[0]
        graph.node.append(gather)


def _take_lengths_as_inputs(graph: GraphProto, attentions: list[NodeProto]) -> None:
    """In place of a mask, which grows with every step and would be summed on the host."""
    for node in attentions:
        node.input[LAST_POSITIONS], node.input[TOTAL_LENGTH] = LAST_POSITION, LENGTH
    graph.input.append(helper.make_tensor_value_info(LAST_POSITION, TensorProto.INT32, [1]))
    graph.input.append(helper.make_tensor_value_info(LENGTH, TensorProto.INT32, []))


def drop_unused(graph: GraphProto, folder: Folder) -> None:
    """Outputs other than the logits and the states, and then all that no output needs."""
    made = {name for node in graph.node for name in node.output}
    used = {folder.logits_output, *(names.present for names in folder.states if names.present in made)}
    keep(graph, "output", [value for value in graph.output if value.name in used])
    needed, nodes = {value.name for value in graph.output}, []
    for node in reversed(graph.node):
        if not needed.isdisjoint(node.output):
            needed.update(reads(node))
            nodes.append(node)
    keep(graph, "node", nodes[::-1])
    for field in ("input", "initializer", "value_info"):
        keep(graph, field, [value for value in getattr(graph, field) if value.name in needed])


def keep(graph: GraphProto | NodeProto, field: str, entries: list[object]) -> None:
    if len(entries) < len(getattr(graph, field)):
        del getattr(graph, field)[:]
        getattr(graph, field).extend(entries)
