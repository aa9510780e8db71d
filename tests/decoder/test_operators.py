"""Each operator alone: right, refused with its cause, or left to ONNX Runtime's CPU provider."""

import numpy as np
import pytest
from onnx import TensorProto

from onnxruntime_ep_nibble.nodes.layers import F32

from ..ops.checks import ORT_ERRORS, assert_names
from . import cases
from .net import Bound, Net, check, check_logged, each_float, on_providers, open_net


@on_providers
@each_float
@pytest.mark.parametrize("case", cases.FLOATS)
def test_floats(target, case, dtype):
    check(target, cases.FLOATS[case](Net(dtype)))


@on_providers
@pytest.mark.parametrize("dtype", [np.dtype(np.int32), np.dtype(np.int64)], ids=str)
@pytest.mark.parametrize("case", cases.INTEGERS)
def test_integers(target, case, dtype):
    check(target, cases.INTEGERS[case](Net(dtype)))


@pytest.mark.targets("cpu-ort")
@pytest.mark.parametrize("case", cases.FLOATS | cases.INTEGERS)
def test_the_reference_agrees_with_onnx_runtime(target, case):
    net = cases.FLOATS[case](Net(F32)) if case in cases.FLOATS else cases.INTEGERS[case](Net(np.dtype(np.int64)))
    check(target, net, skews=[0])


@on_providers
@pytest.mark.parametrize("fill", [cases.norm, cases.skip_norm])
def test_a_nan_stays_in_its_row(target, fill):
    net = Net()
    outputs = fill(net, (1, 5, 37))
    net.feeds["x0"][0, 2, 7] = np.nan
    check(target, net.returning(outputs if isinstance(outputs, str) else outputs[0]))


def zeros(*shape):
    return np.zeros(shape, F32)


# A good graph, an input that spoils a run, and what the error says beside the node's name.
BAD_INPUTS = {
    "index too large": (cases.gather, [(11, 8), [1, 2]], {"x0": np.array([1, 11])}, "11"),
    "index too small": (cases.gather, [(11, 8), [1, 2]], {"x0": np.array([-12, 1])}, "-12"),
    "index past 32 bits": (cases.gather, [(11, 8), [1, 2]], {"x0": np.array([1, 1 << 32])}, str(1 << 32)),
    "too few positions": (cases.gather, [(2, 5, 4), [4], 1, np.int64, False], {"x0": zeros(2, 3, 4)}, "4"),
    "no position": (cases.gather, [(2, 5, 4), [-1], 1, np.int64, False], {"x0": zeros(2, 0, 4)}, "-1"),
    "no broadcast": (cases.binary, ["Add", (3, 37), (3, 37)], {"x1": zeros(3, 36)}, "36"),
    "norm width": (cases.norm, [(3, 37)], {"x0": zeros(3, 41)}, "41"),
    "skip width": (cases.skip_norm, [(2, 3, 40)], {"x1": zeros(2, 3, 41)}, "41"),
    "skip rows": (cases.skip_norm, [(2, 3, 40)], {"x1": zeros(2, 7, 40)}, "7"),
    "depth": (cases.matmul, [(5, 37), 7], {"x0": zeros(5, 41)}, "41"),
    "split": (cases.split, [(10, 2), [4, 6]], {"x0": zeros(11, 2)}, "11"),
    "concat": (cases.concat, [[(2, 3), (2, 5)], 1], {"x1": zeros(7, 5)}, "7"),
    "position too large": (cases.rotary, [(2, 5, 32), 16], {"x1": np.full((2, 5), 20)}, "20"),
    "offset too large": (cases.rotary, [(2, 5, 32), 16, (1,)], {"x1": np.array([16])}, "16"),
    "part of a head": (cases.rotary, [(2, 5, 32), 16], {"x0": zeros(2, 5, 41)}, "41"),
    "element index": (cases.pick, ["ScatterElements", [[1, 2]]], {"x2": np.array([[1, 38]])}, "38"),
    "negative size": (cases.filling, [[3, 4]], {"x0": np.array([3, -4])}, "-4"),
    "reshape": (cases.reshape, [(2, 3, 10), [-1, 10]], {"x0": zeros(1, 3, 7)}, "10"),
}


@on_providers
@pytest.mark.parametrize("case", BAD_INPUTS)
def test_bad_input_is_named_and_the_session_goes_on(target, case):
    fill, arguments, spoiled, cause = BAD_INPUTS[case]
    net = Net()
    outputs = fill(net, *arguments)
    name = outputs if isinstance(outputs, str) else outputs[0]
    session = open_net(target, net.returning(name))
    with pytest.raises(ORT_ERRORS) as error:
        session.run(None, net.feeds | spoiled)
    assert_names(error.value, rf"'{name}'.*(?<!\d){cause}\b")
    Bound(target, session, net).check()


DECLINED = {
    "B is not constant": lambda net: net.op("MatMul", net.input(3, 8), net.input(8, 5)),
    "B is a stack": lambda net: net.op("MatMul", net.input(2, 3, 8), net.weight(2, 8, 5)),
    "a scale that broadcasts": lambda net: net.op("SimplifiedLayerNormalization", net.input(3, 8), net.weight(1)),
    "float to integer": lambda net: net.op("Cast", net.given(net.normal(3, 8) * 9), to=TensorProto.INT32),
    "integer to float": lambda net: net.op("Cast", net.given([1, -5]), to=TensorProto.FLOAT),
    "sum of columns": lambda net: net.op("ReduceSum", net.given(abs(net.normal(3, 8))), net.constant([0])),
    "softmax of columns": lambda net: net.op("Softmax", net.input(3, 8), axis=0),
    "L1 norm": lambda net: net.op("LpNormalization", net.input(3, 8), p=1),
    "top of rows that may be long": lambda net: net.op("TopK", net.input(3, 8), net.constant([2]), more=["positions"]),
    "another equation": lambda net: net.op(
        "Einsum", net.given(abs(net.normal(3, 1))), net.weight(1, 5), equation="ab,bc->ac"
    ),
    "float64": lambda net: net.op("Add", net.given([1.5, 2.5]), net.given([0.25])),
    "bytes": lambda net: net.op("Gather", net.constant([1, 2, 3], np.uint8), net.given([2, 0])),
}


@on_providers
@pytest.mark.parametrize("case", DECLINED)
def test_other_forms_fall_back_and_the_log_says_why(target, case):
    net = Net()
    name = DECLINED[case](net)
    log = check_logged(target, net.returning(name), elsewhere=[net.proto.node[0].op_type])
    assert_names(log, rf"declines .*{name}.*: \w+")


@on_providers
def test_the_option_leaves_all_but_the_quantized_operators(target):
    net = Net()
    net.returning(net.op("Sigmoid", net.dense(net.input(3, 64), 24, 64)))
    check(target, net, elsewhere=["Sigmoid"], operators="quantized")
    check(target, net, operators="all")


@on_providers
@pytest.mark.parametrize("option", ["operators", "fusion", "replay"])
def test_a_bad_option_is_named(target, option):
    with pytest.raises(ORT_ERRORS, match=f"{option}.*maybe"):
        open_net(target, cases.FLOATS["extreme_sigmoid"](Net()), **{option: "maybe"})
