"""Checks the reference itself: against ONNX Runtime's CPU kernels where they follow the schema, and by hand."""

import numpy as np
import pytest

from onnxruntime_ep_nibble.harness.layers import F16, Dense, Experts, fed
from onnxruntime_ep_nibble.harness.reference import Node, evaluate, worst_row_error

from .cases import CASES
from .checks import Trial, assert_close

RIGHT_IN_ORT = [
    "dense-f32-int4-bias",
    "dense-f32-int4-zeros",
    "dense-f32-int8-zeros",
    "dense-f32-n37-k77",
    "dense-flat-scales",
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
