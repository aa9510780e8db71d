"""Makes a graph's rotary tables smaller, or quicker to load."""

from copy import deepcopy

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper
from onnx.shape_inference import infer_shapes

from .graph import keep
from .links import OWN_DOMAIN, Links, shape_of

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
    """A copy for a prediction, which needs only the tables' sizes. An export's take seconds to compute."""
    model = deepcopy(model)
    graph, links = model.graph, Links(model.graph)
    products = [node for node in graph.node if node.op_type == "Einsum" and links.constants.keys() >= {*node.input}]
    idle: set[str] = set()
    # Each has a value of its own, or ONNX Runtime would merge them.
    for value, product in enumerate(products):
        chain = [product]
        while (reader := links.only_reader(chain[-1].output[0])) and reader.op_type in ("Cast", "Reshape", "Slice"):
            chain.append(reader)
        element_type, shape = _result_of(chain, links, model)
        if shape and all(isinstance(size, int) for size in shape):
            name, filling = chain[-1].output[0], helper.make_tensor("value", element_type, [1], [value])
            graph.initializer.append(helper.make_tensor(f"nibble.{name}.shape", TensorProto.INT64, [len(shape)], shape))
            chain[-1].CopyFrom(helper.make_node("ConstantOfShape", [graph.initializer[-1].name], [name], value=filling))
            idle.update(node.output[0] for node in chain[:-1])
    keep(graph, "node", [node for node in graph.node if idle.isdisjoint(node.output)])
    return model


def _result_of(chain: list[NodeProto], links: Links, model: ModelProto) -> tuple[int, list[int | str]]:
    constants = [links.constants[name] for name in {name for node in chain for name in node.input} & {*links.constants}]
    graph = helper.make_graph(chain, "table", [], [helper.make_empty_tensor_value_info(chain[-1].output[0])], constants)
    result = infer_shapes(helper.make_model(graph, opset_imports=model.opset_import)).graph.output[0].type.tensor_type
    return result.elem_type, shape_of(result)
