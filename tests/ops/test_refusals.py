"""Malformed nodes, bad options and unknown attributes: each gets a message that names the cause."""

from dataclasses import replace

import numpy as np
import pytest

from onnxruntime_ep_nibble._log import captured_log
from onnxruntime_ep_nibble.nodes.layers import F16, MXFP4, NVFP4, Dense, Experts

from .checks import NODE_NAME, ORT_ERRORS, assert_matches, assert_names, model_of, run, with_attributes
from .edits import prepared

DENSE, EXPERTS = Dense(zeros=True, bias=True), Experts(zeros=True, bias=True)
UNQUANTIZED = Experts(bits=None, bias=True)
MX, NV = Experts(**MXFP4), Experts(**NVFP4)
NO_GLOBAL_SCALES = dict.fromkeys(("fc1_global_scale", "fc2_global_scale"), lambda _: None)


def short(axis):
    return lambda array: np.delete(array, 0, axis)


def g_idx(first):
    return lambda _: np.concatenate([[first], np.arange(1, DENSE.k) // DENSE.block]).astype(np.int32)


# A layer, changes to its inputs, and what the message must name besides the node.
MALFORMED = {
    "B-rows": (DENSE, {"B": short(0)}, r"\bB\b"),
    "B-blocks": (DENSE, {"B": short(1)}, r"\bB\b"),
    "B-bytes": (DENSE, {"B": short(2)}, r"\bB\b"),
    "scales": (DENSE, {"scales": lambda scales: scales.ravel()[1:]}, "scales"),
    "zero-points": (DENSE, {"zero_points": short(1)}, "zero_points"),
    "bias": (DENSE, {"bias": short(0)}, "bias"),
    "g_idx-too-large": (DENSE, {"g_idx": g_idx(12)}, "g_idx"),
    "g_idx-negative": (DENSE, {"g_idx": g_idx(-1)}, "g_idx"),
    "g_idx-short": (Dense(g_idx=True), {"g_idx": short(0)}, "g_idx"),
    "g_idx-matrix": (Dense(g_idx=True), {"g_idx": np.atleast_2d}, "g_idx"),
    "float-zero-points": (Dense(float_zeros=True), {"zero_points": short(1)}, "zero_points"),
    "float-zero-points-packed": (DENSE, {"zero_points": lambda zeros: zeros.astype(F16)}, "zero_points"),
    "int2-B-of-int4": (with_attributes(Dense(), bits=2), {}, r"\bB\b"),
    "int2-zero-points": (Dense(bits=2, zeros=True), {"zero_points": lambda zeros: zeros.repeat(2, 1)}, "zero_points"),
    "sm90-ragged": (Dense(k=96, attributes={"weight_prepacked": 2}), {}, r"weight_prepacked|\bB\b"),
    "N-above-B": (with_attributes(DENSE, N=640), {}, r"\b[BN]\b"),
    "N-negative": (with_attributes(DENSE, N=-80), {}, r"\bN\b"),
    "N-overflows": (with_attributes(DENSE, N=2**58 + 80), {}, r"\b[BN]\b"),
    "K-overflows": (with_attributes(DENSE, K=2**63 - 1), {}, r"\b[ABK]\b"),
    "block-zero": (with_attributes(DENSE, block_size=0), {}, "block_size"),
    "block-not-a-power-of-two": (Dense(block=48), {}, "block_size"),
    "block-overflows": (with_attributes(DENSE, block_size=2**62), {}, r"block_size|\bB\b"),
    "sm80-ragged": (Dense(k=96, attributes={"weight_prepacked": 1}), {}, r"weight_prepacked|\bB\b"),
    "k-above-experts": (with_attributes(EXPERTS, k=7), {}, r"\bk\b.*(expert|6)"),
    "k-zero": (with_attributes(EXPERTS, k=0), {}, r"\bk\b"),
    "sparse-mixer-k3": (with_attributes(EXPERTS, k=3, use_sparse_mixer=1), {}, "use_sparse_mixer"),
    "fc1-weights": (EXPERTS, {"fc1_experts_weights": short(2)}, "fc1_experts_weights"),
    "fc2-experts": (EXPERTS, {"fc2_experts_weights": short(0)}, "fc2_experts_weights"),
    "fc1-scales": (EXPERTS, {"fc1_scales": short(0)}, "fc1_scales"),
    "fc2-scales": (EXPERTS, {"fc2_scales": short(2)}, "fc2_scales"),
    "fc2-scales-missing": (EXPERTS, {"fc2_scales": lambda _: None}, "fc2_scales"),
    "fc1-bias": (EXPERTS, {"fc1_experts_bias": short(1)}, "fc1_experts_bias"),
    "fc2-zero-points": (EXPERTS, {"fc2_zero_points": short(1)}, "fc2_zero_points"),
    "fc3-scales": (Experts(activation="silu", fc3=True), {"fc3_scales": short(1)}, "fc3_scales"),
    "swiglu-without-up": (Experts(activation="relu", attributes={"activation_type": "swiglu"}), {}, "fc[123]_|swiglu"),
    "layout-ambiguous": (Experts(inter=128, activation="relu", cuda_shape=True), {}, "weights_layout"),
    "int2-fc2-zero-points": (replace(EXPERTS, bits=2), {"fc2_zero_points": short(2)}, "fc2_zero_points"),
    "int-with-fp4-scales": (with_attributes(MX, quant_type="int"), NO_GLOBAL_SCALES, "fc1_scales"),
    "fp4-with-float-scales": (with_attributes(Experts(), quant_type="fp4"), {}, "fc1_scales.*float8e8m0"),
    "nvfp4-with-mxfp4-scales": (with_attributes(MX, quant_type="nvfp4", block_size=16), {}, "fc1_scales.*e4m3"),
    "mxfp4-block": (with_attributes(MX, block_size=64), {}, "block_size.*32"),
    "nvfp4-block": (with_attributes(NV, block_size=32), {}, "block_size.*16"),
    "fp4-bits": (with_attributes(MX, expert_weight_bits=8), {}, "expert_weight_bits"),
    "mxfp4-scales": (MX, {"fc2_scales": short(2)}, "fc2_scales"),
    "nvfp4-weights": (NV, {"fc1_experts_weights": short(1)}, "fc1_experts_weights"),
    "fp4-global-scale": (NV, {"fc1_global_scale": short(0)}, "fc1_global_scale"),
    "fp4-global-scale-missing": (MX, {"fc2_global_scale": lambda _: None}, "fc2_global_scale"),
    "fp4-zero-points": (MX, {"fc1_zero_points": lambda _: np.zeros((6, 384, 2), np.uint8)}, "fc1_zero_points"),
    "mxfp4-prepacked-ambiguous": (with_attributes(MX, weights_prepacked=1), {}, "weights_layout"),
    "geglu-unfused": (Experts(activation="geglu", attributes={"swiglu_fusion": 0}), {}, "swiglu_fusion"),
    "late-limit-without-swiglu": (
        Experts(activation="geglu", attributes={"swiglu_limit_after_activation": 1}),
        {},
        "swiglu_limit_after_activation",
    ),
    "unquantized-fc2": (UNQUANTIZED, {"fc2_experts_weights": short(2)}, "fc[12]_experts_weights"),
    "unquantized-bias": (UNQUANTIZED, {"fc2_experts_bias": short(0)}, "fc2_experts_bias"),
}


@pytest.mark.parametrize("fault", MALFORMED)
def test_malformed_node_fails_at_load(target, fault):
    layer, changes, cause = MALFORMED[fault]
    with pytest.raises(ORT_ERRORS) as error:
        target.session(model_of(*prepared(layer, **changes), fixed_axes=0), fallback=True)
    assert_names(error.value, NODE_NAME, cause)


WRONG_INPUTS = {
    "A-width": (DENSE, {"A": short(1)}, r"\bA\b"),
    "input-width": (EXPERTS, {"input": short(1)}, r"\binput\b"),
    "logit-rows": (EXPERTS, {"router_probs": short(0)}, "router_probs"),
    "logit-columns": (EXPERTS, {"router_probs": short(1)}, "router_probs"),
    "router-weights": (replace(EXPERTS, router_weights=True), {"router_weights": short(0)}, "router_weights"),
    "unquantized-logit-rows": (UNQUANTIZED, {"router_probs": short(0)}, "router_probs"),
}


@pytest.mark.parametrize("fault", WRONG_INPUTS)
def test_wrong_input_fails_its_run_only(target, fault):
    layer, changes, cause = WRONG_INPUTS[fault]
    node, feeds = prepared(layer)
    session = target.session(model_of(node, feeds, fixed_axes=0))
    with pytest.raises(ORT_ERRORS) as error:
        run(target, session, *prepared(layer, **changes))
    assert_names(error.value, NODE_NAME, cause)
    assert_matches(target, session, node, feeds)


def test_a_fed_g_idx_is_checked_in_every_run(target):
    node, feeds = prepared(Dense(g_idx=True))
    feeds["g_idx"] = node.inputs.pop("g_idx")
    session = target.session(model_of(node, feeds))
    assert_matches(target, session, node, feeds)
    with pytest.raises(ORT_ERRORS) as error:
        run(target, session, node, feeds | {"g_idx": g_idx(12)(None)})
    assert_names(error.value, NODE_NAME, "g_idx")
    assert_matches(target, session, node, feeds | {"g_idx": np.sort(feeds["g_idx"])})


@pytest.mark.parametrize("fault", ["A-width", "input-width", "logit-columns"])
def test_wrong_declared_shape_fails_at_load(target, fault):
    layer, changes, cause = WRONG_INPUTS[fault]
    with pytest.raises(ORT_ERRORS) as error:
        target.session(model_of(*prepared(layer, **changes)), fallback=True)
    # ORT's shape inference may find a MatMulNBits fault before we see the node.
    assert_names(error.value, NODE_NAME, f"{cause}|ShapeInferenceError")


@pytest.mark.parametrize(
    ("key", "value", "causes"),
    [
        ("weight_layout", "raw", ["weight_layout", "weights_layout", "accuracy_level", "variant"]),
        ("weights_layout", "sm80", ["weights_layout", "sm80", "raw", "cuda"]),
        ("accuracy_level", "5", ["accuracy_level", r"\b5\b", r"\b4\b"]),
        ("accuracy_level", "high", ["accuracy_level", "high"]),
        ("variant", "fastest", ["variant", "fastest"]),
    ],
)
def test_bad_option_lists_what_is_known(target, key, value, causes):
    with pytest.raises(ORT_ERRORS) as error:
        target.session(model_of(*prepared(DENSE)), {key: value}, fallback=True)
    assert_names(error.value, *causes, *(target.variants() if key == "variant" else []))


@pytest.mark.parametrize("layer", [DENSE, EXPERTS], ids=["dense", "experts"])
@pytest.mark.parametrize("known_elsewhere", [False, True], ids=["new", "misplaced"])
def test_unknown_attribute_is_not_ignored(target, layer, known_elsewhere):
    if not known_elsewhere and target.route == "custom_op":
        pytest.skip("ONNX Runtime lets a custom op ask for attributes only by name")
    name = ("swiglu_fusion" if layer is DENSE else "bits") if known_elsewhere else "weights_transposed"
    with captured_log() as log, pytest.raises(ORT_ERRORS) as error:
        target.session(model_of(*prepared(with_attributes(layer, **{name: 1}))))
    assert_names(f"{error.value}\n{log.text}", name)
