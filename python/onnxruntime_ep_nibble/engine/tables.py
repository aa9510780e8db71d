"""Makes a graph's rotary tables and its embedding smaller, or quicker to load."""

from copy import deepcopy

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper
from onnx.shape_inference import infer_shapes

from .graph import keep
from .links import OWN_DOMAIN, Links

_PAGED_TABLES = slice(8, 10)  # Among the inputs of paged attention.


def shorten_tables(graph: GraphProto, positions: int) -> None:
    """Those of a packed graph's attention. ONNX Runtime computes the shorter ones as it loads."""
    links, bounds, nodes = Links(graph), {"nibble.first_position": 0, "nibble.positions": positions}, []
    shortened: dict[str, str] = {}
    for node in graph.node:
        if node.domain == OWN_DOMAIN and node.op_type == "NibblePagedAttention":
            for table in filter(None, node.input[_PAGED_TABLES]):
                if table not in shortened and links.is_constant(table, depth=16):
                    shortened[table] = name = f"nibble.{table}.short"
                    nodes.append(helper.make_node("Slice", [table, *bounds], [name], name))
            node.input[_PAGED_TABLES] = [shortened.get(table, table) for table in node.input[_PAGED_TABLES]]
    graph.node.extend(nodes)
    if nodes:
        graph.initializer.extend(helper.make_tensor(name, TensorProto.INT64, [1], [at]) for name, at in bounds.items())


def with_blank_tables(model: ModelProto) -> ModelProto:
    """A copy for a prediction, which needs only their sizes. ONNX Runtime would take seconds to compute an export's."""
    model = deepcopy(model)
    graph, links = model.graph, Links(model.graph)
    sources = (node for node in graph.node if node.input and links.constants.keys() >= {*node.input})
    idle: set[str] = set()
    for index, node in enumerate(sources):
        if node.op_type == "Einsum":
            idle.update(_blank_rotary(node, index, links, model))
        elif node.op_type == "Reshape" and links.constants[node.input[0]].external_data:
            idle.update(_reshape_in_place(node, links, model))
    keep(graph, "node", [node for node in graph.node if idle.isdisjoint(node.output)])
    return model


def _blank_rotary(product: NodeProto, value: int, links: Links, model: ModelProto) -> list[str]:
    """Returns the outputs of the nodes that must go. ONNX Runtime would merge two tables of the same `value`."""
    chain = [product]
    while (reader := links.only_reader(chain[-1].output[0])) and reader.op_type in ("Cast", "Reshape", "Slice"):
        chain.append(reader)
    element_type, shape = _result_of(chain, links, model)
    if not shape:
        return []
    name, filling = chain[-1].output[0], helper.make_tensor("value", element_type, [1], [value])
    model.graph.initializer.append(helper.make_tensor(f"nibble.{name}.shape", TensorProto.INT64, [len(shape)], shape))
    chain[-1].CopyFrom(helper.make_node("ConstantOfShape", [f"nibble.{name}.shape"], [name], value=filling))
    return [node.output[0] for node in chain[:-1]]


def _reshape_in_place(node: NodeProto, links: Links, model: ModelProto) -> list[str]:
    """An embedding's codes stay in their file. Returns as `_blank_rotary` does."""
    _, shape = _result_of([node], links, model)
    if not shape:
        return []
    reshaped = model.graph.initializer.add()
    reshaped.CopyFrom(links.constants[node.input[0]])
    reshaped.name, reshaped.dims[:] = node.output[0], shape
    return [reshaped.name]


def _result_of(chain: list[NodeProto], links: Links, model: ModelProto) -> tuple[int, list[int]]:
    """The shape is empty unless it is known."""
    constants = [links.constants[name] for name in {name for node in chain for name in node.input} & {*links.constants}]
    graph = helper.make_graph(chain, "table", [], [helper.make_empty_tensor_value_info(chain[-1].output[0])], constants)
    result = infer_shapes(helper.make_model(graph, opset_imports=model.opset_import)).graph.output[0].type.tensor_type
    shape = [dim.dim_value for dim in result.shape.dim]
    return result.elem_type, shape if all(shape) else []
