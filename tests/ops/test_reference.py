"""Checks the reference itself: against ONNX Runtime's CPU kernels where they follow the schema, and by hand."""

import numpy as np
import pytest

from onnxruntime_ep_nibble.nodes.layers import F16, MXFP4, NVFP4, Dense, Experts, fed
from onnxruntime_ep_nibble.nodes.reference import Node, evaluate, worst_row_error

from .cases import CASES
from .checks import Trial, assert_close, model_of, run

RIGHT_IN_ORT = [
    "dense-f32-int4-bias",
    "dense-f32-int4-zeros",
    "dense-f32-int8-zeros",
    "dense-f32-n37-k77",
    "dense-flat-scales",
    "dense-f32-int2",
    "dense-f32-int2-zeros",
    "dense-f32-float-zeros",
    "dense-int4-g_idx",
    "experts-int2-block0-zeros",
    "experts-f32-gpt-oss",
    "experts-f32-unquantized",
    "experts-int4-block64-zeros",
    "experts-int4-per-channel-zeros",
    "experts-int8-per-channel",
    "experts-int4-gelu",
    "experts-int4-silu",
    "experts-int4-relu",
    "experts-normalized-router-weights",
    "experts-unnormalized-router-weights",
]


@pytest.mark.targets("cpu-ort")
@pytest.mark.parametrize("case", RIGHT_IN_ORT)
def test_agrees_with_onnxruntime(target, case):
    Trial(CASES[case]).check(target)


@pytest.mark.parametrize(
    ("bits", "first_depths"),
    [(4, [0, 8, 16, 24, 1, 9, 17, 25, 2, 10]), (8, [0, 8, 1, 9, 2, 10, 3, 11, 4, 12])],
)
def test_cuda_orders(bits, first_depths):
    def place_of(position, order):
        """The [channel, depth] that the code stored at `position` stands for."""
        node = Dense(n=4, k=128, bits=bits, attributes={"weight_prepacked": order}).node(np.random.default_rng(0))
        codes = np.zeros(node.inputs["B"].size, np.uint8)
        codes[position * bits // 8] = 1 << position * bits % 8
        feeds = {"A": np.eye(128, dtype=F16), "B": codes, "scales": np.ones_like(node.inputs["scales"])}
        return list(np.unravel_index(evaluate(fed(node, feeds)).T.argmax(), (4, 128)))

    assert [place_of(position, 1) for position in range(10)] == [[0, depth] for depth in first_depths]
    assert place_of(64, 1) == [1, 0]
    assert place_of(64 * 16 // bits, 1) == [0, 64]
    assert place_of(65, 2) == [0, 72]


@pytest.mark.parametrize(("form", "scale_byte", "scale"), [(MXFP4, 129, 4), (NVFP4, 0xBC, -1.5)])
def test_fp4_by_hand(form, scale_byte, scale):
    """FC1's first depth holds every code in turn along the channels, and FC2 is the identity."""
    layer = Experts(hidden=32, inter=32, experts=1, top_k=1, activation="identity", **form)
    node = layer.node(np.random.default_rng(0))
    node.inputs["fc1_experts_weights"][0, 0] = 2 * [0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE]
    node.inputs["fc1_scales"].view(np.uint8)[:] = scale_byte
    node.inputs["fc2_experts_weights"][0] = np.kron(np.eye(16), [[0x02], [0x20]])
    node.inputs["fc2_scales"][:] = 1
    node.inputs["fc1_global_scale"][:], node.inputs["fc2_global_scale"][:] = 3, 5
    found = evaluate(fed(node, {"input": np.eye(1, 32), "router_probs": np.zeros((1, 1))}))
    values = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    assert np.array_equal(found[0], np.tile([*values, *-values], 2) * scale * 15)


@pytest.mark.targets("cpu-ort")
@pytest.mark.parametrize("form", [MXFP4, NVFP4], ids=["mxfp4", "nvfp4"])
def test_prepacked_fp4_agrees_with_onnxruntime(target, form):
    """The one form of FP4 that its CPU provider runs."""
    rng, layer = np.random.default_rng(0), Experts(hidden=128, inter=128, attributes={"weights_prepacked": 1}, **form)
    node, feeds = layer.node(rng), layer.feeds(rng, 3)
    found = run(target, target.session(model_of(node, feeds)), node, feeds)
    assert_close(found, evaluate(fed(node, feeds), "raw"), 4e-3)


@pytest.mark.parametrize(("late", "gate"), [(0, 2 / (1 + np.exp(-2))), (1, 2)])
def test_where_the_limit_applies(late, gate):
    inputs = {
        "input": np.ones((1, 1)),
        "router_probs": np.zeros((1, 1)),
        "fc1_experts_weights": np.array([[[3.0], [-5.0]]]),
        "fc2_experts_weights": np.ones((1, 1, 1)),
    }
    attributes = {"activation_type": "swiglu", "swiglu_limit": 2.0, "swiglu_limit_after_activation": late}
    assert evaluate(Node("MoE", inputs, attributes))[0, 0] == pytest.approx(gate * -2)


def shares(logits, **attributes):
    """Each expert's weight in the output, read through experts that answer with their own unit vector."""
    count = len(logits)
    zeros = np.zeros((count, count, count))
    inputs = {
        "input": np.zeros((1, count)),
        "router_probs": np.array([logits], float),
        "fc1_experts_weights": zeros,
        "fc2_experts_weights": zeros,
        "fc2_experts_bias": np.eye(count),
    }
    return evaluate(Node("MoE", inputs, attributes))[0]


def test_routing_rules():
    assert shares(np.log([1, 2, 5, 2]), k=2) == pytest.approx([0, 0.2, 0.5, 0])
    assert shares(np.log([1, 2, 6, 2]), k=2, normalize_routing_weights=1) == pytest.approx([0, 0.25, 0.75, 0])
    assert shares([10, 9.9, 5], k=2, use_sparse_mixer=1) == pytest.approx([1 / (1 + np.exp(-0.1)), 1, 0])
    assert np.isnan(shares([1, np.nan, 0], k=1)).all()


def test_unmarked_square_weights_need_a_layout():
    rng = np.random.default_rng(0)
    layer = Experts(inter=128, activation="relu", attributes={"weights_prepacked": None})
    with pytest.raises(ValueError, match="weights_layout"):
        evaluate(fed(layer.node(rng), layer.feeds(rng, 1)))


def test_one_bad_row_fails_the_whole_output():
    expected = np.ones((1000, 4))
    found = expected.copy()
    found[7] = 1.5
    assert worst_row_error(found, expected) == 0.5
    found[7] = np.nan
    with pytest.raises(AssertionError, match="4 NaN"):
        assert_close(found, expected, 1.0)
    with pytest.raises(AssertionError, match="must be NaN"):
        assert_close(expected, found, 1.0)
