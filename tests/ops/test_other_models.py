"""Registering the custom ops leaves a model working that does not import their domain."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from ..targets import Target

node = helper.make_node
SILU = [node("Sigmoid", ["x"], ["s"]), node("Mul", ["x", "s"], ["y"])]


def gelu(x):
    steps = [("Div", [x, "root2"]), ("Erf", ["g0"]), ("Add", ["g1", "one"]), ("Mul", [x, "g2"])]
    nodes = [node(kind, inputs, [f"g{index}"]) for index, (kind, inputs) in enumerate(steps)]
    return [*nodes, node("Mul", ["g3", "half"], ["y"])]


# What ONNX Runtime's optimizers would fuse into a node of com.microsoft.
GRAPHS = {
    "QuickGelu": SILU,
    "SwiGlu": [node("Sigmoid", ["x"], ["s"]), node("Mul", ["x", "s"], ["g"]), node("Mul", ["g", "z"], ["y"])],
    "Gelu": gelu("x"),
    "BiasGelu": [node("Add", ["x", "bias"], ["b"]), *gelu("b")],
    "FusedMatMul, scaled": [node("MatMul", ["x", "w"], ["m"]), node("Mul", ["m", "half"], ["y"])],
    "FusedMatMul, transposed": [node("Transpose", ["z"], ["t"], perm=[0, 2, 1]), node("MatMul", ["x", "t"], ["y"])],
    "FusedGemm": [node("Flatten", ["x"], ["f"], axis=2), node("Gemm", ["f", "w"], ["g"]), node("Relu", ["g"], ["y"])],
    "FusedConv": [node("Conv", ["image", "filter"], ["c"]), node("Relu", ["c"], ["y"])],
    "FusedConv, with a sum": [
        node("Conv", ["image", "filter", "bias"], ["c"]),
        node("Add", ["c", "image"], ["a"]),
        node("Relu", ["a"], ["y"]),
    ],
    "SkipLayerNormalization": [
        node("Add", ["x", "z"], ["a"]),
        node("LayerNormalization", ["a", "bias", "bias"], ["y"]),
    ],
    "DynamicQuantizeMatMul": [
        node("DynamicQuantizeLinear", ["x"], ["q", "step", "zero"]),
        node("MatMulInteger", ["q", "codes", "zero"], ["m"]),
        node("Cast", ["m"], ["f"], to=TensorProto.FLOAT),
        node("Mul", ["step", "half"], ["both"]),
        node("Mul", ["f", "both"], ["y"]),
    ],
}


def plain_model(nodes, opset):
    rng = np.random.default_rng(0)
    shapes = {"x": (2, 3, 16), "z": (2, 3, 16), "image": (1, 16, 5, 5)}
    feeds = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    shapes = {"w": (16, 16), "bias": (16,), "filter": (16, 16, 1, 1)}
    constants = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    constants |= {name: np.array(x, np.float32) for name, x in {"root2": 2**0.5, "one": 1, "half": 0.5}.items()}
    constants["codes"] = rng.integers(0, 9, (16, 16), np.uint8)
    graph = helper.make_graph(
        nodes,
        "plain",
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, x.shape) for name, x in feeds.items()],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(x, name) for name, x in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    return model.SerializeToString(), feeds


def check_plain_model(target, case, opset):
    model, feeds = plain_model(GRAPHS[case], opset)
    (expected,) = Target("cpu", "ort").session(model, log_level=3).run(None, feeds)
    (found,) = target.session(model, log_level=3, fallback=True).run(None, feeds)
    tolerance = 2e-2 if target.on_gpu else 1e-4  # ONNX Runtime's CUDA kernels use TF32.
    np.testing.assert_allclose(found, expected, tolerance, tolerance, err_msg=case)


@pytest.mark.targets("cpu-custom_op", "cuda-custom_op")
@pytest.mark.parametrize("opset", [17, 21])
@pytest.mark.parametrize("case", GRAPHS)
def test_it_gives_what_it_gives_without_them(target, case, opset):
    check_plain_model(target, case, opset)


@pytest.mark.targets("cpu-custom_op")
def test_a_caller_s_own_list_of_optimizers_stays(target):
    key = "optimization.disable_specified_optimizers"
    session = target.session(plain_model([node("Neg", ["x"], ["y"])], 21)[0], config={key: "Own"}, log_level=3)
    kept = session.get_session_options().get_session_config_entry(key)
    assert kept == "Own", kept
