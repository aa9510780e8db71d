"""Writes the small model that the other examples run: a router and eight experts, with random int4 weights.

python examples/write_layer.py layer.onnx
"""

import sys

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

HIDDEN, INTER, EXPERTS, BLOCK = 128, 96, 8, 32

random = np.random.default_rng(0)
weights: dict[str, NDArray[np.generic]] = {
    "router": random.integers(256, size=(EXPERTS, HIDDEN // BLOCK, BLOCK // 2), dtype=np.uint8),
    "router_scales": np.full((EXPERTS, HIDDEN // BLOCK), 0.02, np.float32),
}
for name, (channels, depth) in {"fc1": (2 * INTER, HIDDEN), "fc2": (HIDDEN, INTER)}.items():
    weights[name] = random.integers(256, size=(EXPERTS, channels, depth // 2), dtype=np.uint8)
    weights[f"{name}_scales"] = np.full((EXPERTS, channels, depth // BLOCK), 0.03, np.float32)

router = helper.make_node(
    "MatMulNBits",
    ["x", "router", "router_scales"],
    ["logits"],
    domain="com.microsoft",
    K=HIDDEN,
    N=EXPERTS,
    bits=4,
    block_size=BLOCK,
)
experts = helper.make_node(
    "QMoE",
    ["x", "logits", "fc1", "fc1_scales", "", "fc2", "fc2_scales"],
    ["y"],
    domain="com.microsoft",
    k=2,
    activation_type="swiglu",
    swiglu_fusion=1,
    normalize_routing_weights=0,
    expert_weight_bits=4,
    block_size=BLOCK,
)
x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["tokens", HIDDEN]) for name in "xy")
constants = [numpy_helper.from_array(array, name) for name, array in weights.items()]
graph = helper.make_graph([router, experts], "layer", [x], [y], constants)
opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), sys.argv[1])
