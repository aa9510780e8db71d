"""`DequantizeLinear` with `MatMul` or `Gemm`, which the providers run as a dense layer."""

import re
import tarfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from nibble_models.placement import describe_nodes
from onnxruntime_ep_nibble._log import VERBOSE, captured_log
from onnxruntime_ep_nibble.nodes.layers import BF16, F16, F32
from onnxruntime_ep_nibble.nodes.reference import tolerance

from .checks import ORT_ERRORS, assert_names
from .dequantized import INT2, INT4, UINT2, UINT4, Products

on_providers = pytest.mark.targets("cpu-ep", "cuda-ep", "mock-ep", "xpu-ep", "emulator-ep")
on_decoders = pytest.mark.targets("cpu-ep", "cuda-ep", "mock-ep")
LEVELS = list(ort.GraphOptimizationLevel.__members__.values())
K, N = 96, 24

# Each gives weights of K rows. The odd sizes leave rows in the middle of a byte.
FORMS = {
    "blocks": lambda net, **how: net.weights((K, N), **how),
    "ragged": lambda net, **how: net.weights((141, 67), **how, block=64),
    "blocks of 48": lambda net, **how: net.weights((K + 7, N), **how, block=48),
    "one block": lambda net, **how: net.weights((K + 4, N), **how, block=K + 4),
    "per channel": lambda net, **how: net.weights((K + 1, N + 1), **how, axis=1, block=0),
    "per tensor": lambda net, **how: net.weights((K, N), **how, axis=None, block=0),
    "one channel": lambda net, **how: net.weights((K, 1), **how),
    "transposed": lambda net, **how: net.transposed(net.weights((67, 141), **how, axis=-1, block=16)),
    "transposed per channel": lambda net, **how: net.transposed(net.weights((N, K), **how, block=0)),
    "three axes": lambda net, **how: net.transposed(net.reshaped(net.weights((N, 3, 32), **how, axis=2), N, -1)),
    "a row per block": lambda net, **how: net.transposed(net.reshaped(net.weights((3 * N, 32), **how, block=0), N, K)),
    "blocks first": lambda net, **how: net.reshaped(net.weights((3, 32, N), **how, axis=1), K, N),
    "cast": lambda net, **how: net.cast(net.weights((K, N), **how, scale_type=F32)),
}


def plain(dtype=F32, **how):
    net = Products(dtype)
    return net.returning(net.times(net.weights((K, N), **how)))


@on_providers
@pytest.mark.parametrize("form", FORMS)
def test_every_form_is_taken(target, form):
    net = Products(F16)
    weights = [FORMS[form](net, codes=codes, zeros=zeros) for codes, zeros in [(INT4, True), (np.uint8, False)]]
    net.returning(*map(net.times, weights))
    for level in (LEVELS[0], LEVELS[-1]):
        assert not (left := net.check(target, optimization=level)), left


@on_providers
@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
@pytest.mark.parametrize("codes", [INT2, UINT2, INT4, UINT4, np.int8, np.uint8], ids=lambda kind: kind.__name__)
def test_every_type_is_taken(target, dtype, codes):
    net = Products(dtype, opset=25 if codes in (INT2, UINT2) else 21)
    net.returning(*(net.times(net.weights((K + 1, 261), codes, zeros)) for zeros in (False, True)))
    net.returning(net.times(net.transposed(net.weights((N + 1, K + 1), codes, True, axis=1))))
    assert not (left := net.check(target)), left


@on_providers
@pytest.mark.parametrize("level", LEVELS, ids=lambda level: level.name)
def test_a_bias_is_taken_whatever_the_runtime_makes_of_it(target, level):
    """Its optimizer turns a `MatMul` and an `Add` into a `Gemm`."""
    net = Products()
    x = net.input(5, K)
    added = net.op("Add", [net.times(net.weights((K, N)), x), net.row(N)], np.add)
    stated = [net.gemm(x, net.weights((N, K), axis=1), *bias, transB=1) for bias in ([], [net.row(N)], [net.row(1, N)])]
    left = net.returning(added, *stated).check(target, optimization=level)
    assert left == ["Add"] * (target.kind == "xpu" and level == LEVELS[0]), left


@on_providers
def test_any_other_term_of_a_gemm_is_added(target):
    net = Products()
    x = net.input(5, K)
    net.returning(*(net.gemm(x, net.weights((K, N)), term) for term in (net.input(5, N), net.row(5, 1), net.row())))
    left = net.check(target)
    assert left.count("Gemm") == 3 * (target.kind == "xpu"), left


@on_providers
@pytest.mark.parametrize("copies", ["0", "1"], ids=["the runtime copies the node", "it does not"])
def test_weights_may_serve_several_products(target, copies):
    net = Products()
    direct, turned = net.weights((K, K)), net.transposed(net.weights((K, K), axis=1))
    net.returning(*(net.times(weights, net.times(weights)) for weights in (direct, turned)))
    left = net.check(target, config={"session.disable_quant_qdq": copies}, optimization=LEVELS[0])
    assert not left, left


@on_decoders
@pytest.mark.parametrize("level", [LEVELS[0], LEVELS[-1]], ids=lambda level: level.name)
def test_weights_may_also_be_an_embedding_and_an_output(target, level):
    net = Products()
    table = net.weights((N, K), axis=1)
    rows = net.op("Gather", [table, net.constant(np.array([3, 0, 7]))], lambda x, at: x[at.astype(int)])
    left = net.returning(net.times(net.transposed(table), rows), table).check(target, optimization=level)
    assert set(left) == {"DequantizeLinear"}, left


def read_by_another(net):
    weights = net.transposed(net.weights((N, K), axis=1))
    return net.times(weights), net.op("Abs", [weights], np.abs)


def read_in_two_regions(net):
    weights = net.transposed(net.weights((K, K), axis=1))
    return [net.times(weights, net.op("Abs", [net.times(weights)], np.abs))]


def replaceable(net):
    product = net.times(net.weights((K, N)))
    net.graph.input.append(helper.make_tensor_value_info("c1", onnx.TensorProto.FLOAT, [K // 32, N]))
    return [product]


DECLINED = {
    "a scale covers 8 of": lambda net: [net.times(net.weights((K, N), block=8))],
    "a scale covers 1 of": lambda net: [
        net.times(net.weights((K, N), block=0)),
        net.times(net.weights((K, K), axis=1)),
    ],
    "its codes are int32": lambda net: [net.times(net.weights((K, N), np.int32, axis=1, block=0))],
    "not a matrix": lambda net: [net.times(net.weights((2, K, N), axis=1), net.input(2, 3, K))],
    "moves them in a way": lambda net: [net.times(net.reshaped(net.transposed(net.weights((K, N))), K, N))],
    "an alpha": lambda net: [net.gemm(net.input(5, K), net.weights((K, N)), alpha=0.5)],
    "Transpose1' is also needed elsewhere": read_by_another,
    "is also needed elsewhere": read_in_two_regions,
    "also needed": lambda net: [net.times(weights := net.transposed(net.weights((N, K), axis=1))), weights],
    "c1 is not constant": replaceable,
}


@on_providers
@pytest.mark.parametrize("reason", DECLINED)
def test_the_rest_is_left_to_the_runtime_with_a_reason(target, reason):
    net = Products()
    with captured_log() as log:
        left = net.returning(*DECLINED[reason](net)).check(target, optimization=LEVELS[0])
    assert "DequantizeLinear" in left and {"MatMul", "Gemm"} & {*left}, left
    assert_names(log.text, rf"\[W:.*declines (MatMul|Gemm) node '\w+': dequantized weights: .*{reason}")


@on_decoders
def test_a_session_without_regions_says_so(target):
    with captured_log() as log:
        left = plain().check(target, {"operators": "quantized"})
    assert left == ["DequantizeLinear", "MatMul"] and "operators is quantized" in log.text, log.text


@on_providers
@pytest.mark.parametrize(("place", "name"), [(1, "x_scale"), (2, "x_zero_point")])
def test_a_wrong_shape_is_an_error_at_load(target, place, name):
    net = plain(zeros=True)
    tensor = net.graph.initializer[place]
    tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor)[:2], tensor.name))
    with pytest.raises(ORT_ERRORS, match=rf"'MatMul1'.*input {name}: expected shape \[3, 24\], found \[2, 24\]"):
        net.open(target, log_level=4)


@on_providers
def test_the_accuracy_level_is_that_of_the_option(target):
    net = plain(codes=UINT4, zeros=8)
    for level, bound in [
        (0, None),
        (1, tolerance(F32, on_gpu=False)),
        (4, tolerance(F32, int8_activations=True, on_gpu=target.on_gpu)),
    ]:
        with captured_log() as log:
            left = net.check(target, {"accuracy_level": str(level)}, bound=bound, log_level=VERBOSE)
        facts = f"block=32 zero_points=false .* int8_activations={str(level == 4).lower()}"
        assert not left and re.search(facts, log.text), log.text


@on_providers
@pytest.mark.parametrize(("tool", "count"), [("ort", 4), ("olive", 16)])
def test_the_files_of_the_tools(target, tmp_path, tool, count):
    """`write_dequantized_files.py` has written them. ONNX's own evaluator gives their weights."""
    with tarfile.open(Path(__file__).with_name("dequantized_files.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    paths = sorted(tmp_path.glob(f"{tool}-*.onnx"))
    assert len(paths) == count, paths
    for path in paths:
        model, net = onnx.load(path), Products()
        x = net.values[net.input(2, 3, 64)]
        nodes = [node for node in model.graph.node if node.op_type in ("MatMul", "Add")]
        first, bias, second = ReferenceEvaluator(model).run([node.input[1] for node in nodes], net.feeds)
        net.graph, net.values[model.graph.output[0].name] = model.graph, (x @ first + bias) @ second
        assert set(left := net.check(target)) <= ({"Reshape"} if target.kind == "xpu" else set()), (path.name, left)
        assert describe_nodes(net.open(target)) == "2 of 2 DequantizeLinear", path.name
