"""Asks the provider whether it takes a packed graph's own nodes, before any large weight loads."""

from collections.abc import Mapping

from onnx import ModelProto, NodeProto, helper
from onnxruntime import SessionOptions

from .. import _open
from .._messages import cause_of
from .independence import UnpackableError
from .links import OWN_DOMAIN, Links


def require_support(model: ModelProto, device: str, options: Mapping[str, str], settings: SessionOptions) -> None:
    """Opens a session of one node of each form."""
    links, forms = Links(model.graph), {}
    for node in model.graph.node:
        if node.domain == OWN_DOMAIN:
            forms[_form(node, links)] = node
    if not forms:
        raise UnpackableError("the graph has no attention and no recurrent layer that Nibble knows")
    declared = {value.name: value for value in [*model.graph.value_info, *model.graph.input]}
    # The first pool is a cache or a convolution's, and so has the type of the activations.
    pools = (name for node in model.graph.node if node.domain == OWN_DOMAIN for name in node.input[2:])
    float_type = next(links.inputs[name].elem_type for name in pools if name in links.inputs)
    made = {name for node in forms.values() for name in node.output}
    read = sorted({name for node in forms.values() for name in node.input} - made - {""})
    inputs = [
        declared.get(name) or helper.make_tensor_value_info(name, float_type, None)
        for name in read
        if name not in links.constants
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in sorted(made)]
    graph = helper.make_graph(list(forms.values()), "probe", inputs, outputs)
    for name in links.constants.keys() & read:
        graph.initializer.append(links.constants[name])
        graph.initializer[-1].name = name
    probe = helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
    try:
        _open(probe.SerializeToString(), device, dict(options), settings)
    except Exception as error:  # ONNX Runtime's exceptions have no base class of their own.
        raise UnpackableError(cause_of(error)) from None


def _form(node: NodeProto, links: Links) -> str:
    stated = [(name in links.constants, bool(name), str(links.inputs.get(name))) for name in node.input]
    return f"{node.op_type} {node.attribute} {stated}"
