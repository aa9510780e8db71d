"""Evaluates any node of a decoder but attention, in float64."""

import numpy as np
from onnx import helper

from onnxruntime_ep_nibble.nodes.reference import INPUT_NAMES, Node, evaluate

from .cases import ANSWERS, is_float


def answers(node, values):
    """The type of the node's outputs, and their values before they are rounded to it."""
    inputs = [values[name] if name else None for name in node.input]
    if node.op_type in INPUT_NAMES:
        return inputs[0].dtype, [evaluate(Node.from_onnx(node, values))]
    attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    widened = [x.astype(np.float64) if x is not None and is_float(x.dtype) else x for x in inputs]
    with np.errstate(all="ignore"):
        found = ANSWERS[node.op_type](*widened, **attributes)
    if node.op_type == "Cast":
        dtype = helper.tensor_dtype_to_np_dtype(attributes["to"])
    elif node.op_type == "ConstantOfShape":
        dtype = helper.tensor_dtype_to_np_dtype(attributes["value"].data_type)
    else:
        dtype = np.int64 if node.op_type == "Shape" else inputs[2 * (node.op_type == "GatherBlockQuantized")].dtype
    return np.dtype(dtype), list(found) if isinstance(found, tuple) else [found]
