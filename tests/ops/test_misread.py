"""A provider may not decline a node to which ONNX Runtime's own kernel gives a wrong answer."""

from dataclasses import replace

import numpy as np
import pytest

from onnxruntime_ep_nibble.nodes.layers import F32, Dense, Experts, fed
from onnxruntime_ep_nibble.nodes.reference import evaluate, worst_row_error

from .checks import NODE_NAME, ORT_ERRORS, assert_names, model_of, run, with_attributes
from .edits import prepared

DENSE = Dense(n=16, k=64, dtype=F32)
# Past Nibble's limit on k, and within ONNX Runtime's.
TOO_MANY = Experts(hidden=64, inter=32, experts=80, top_k=65, dtype=F32)
# Each has Nibble's reason, and then the fault of the kernel that would get it.
MISREAD = {
    "dense, SM80": (with_attributes(replace(DENSE, bits=2), weight_prepacked=1), "2-bit", "prepacked weights as raw"),
    "dense, SM90": (with_attributes(replace(DENSE, bits=2), weight_prepacked=2), "2-bit", "prepacked weights as raw"),
    "dense, unknown order": (with_attributes(DENSE, weight_prepacked=3), "weight_prepacked", "as raw"),
    "CUDA's shape": (replace(TOO_MANY, inter=64, cuda_shape=True), "k is 65", "prepacked weights as raw"),
    "2 bits in CUDA's shape": (replace(TOO_MANY, top_k=2, inter=64, bits=2, cuda_shape=True), "2-bit", "as raw"),
    "marked as prepacked": (with_attributes(replace(TOO_MANY, inter=64), weights_prepacked=1), "k is 65", "as raw"),
    "shares as they are": (with_attributes(TOO_MANY, normalize_routing_weights=0), "k is 65", "ignore normalize_"),
    "default shares": (with_attributes(TOO_MANY, normalize_routing_weights=None), "k is 65", "ignore normalize_"),
    **{
        f"sparse mixer, {bits} bits": (
            with_attributes(Experts(hidden=16, inter=16, block=16, experts=4097, bits=bits), use_sparse_mixer=1),
            "experts is 4097",
            "ignore use_sparse_mixer",
        )
        for bits in (4, None)
    },
}


@pytest.mark.targets("cpu-ep", "cuda-ep", "mock-ep")
@pytest.mark.parametrize("case", MISREAD)
def test_the_load_fails_with_both_reasons(target, case):
    layer, ours, theirs = MISREAD[case]
    with pytest.raises(ORT_ERRORS) as error:
        target.session(model_of(*prepared(layer)), fallback=True, log_level=4)
    assert_names(error.value, f"{NODE_NAME}.*{ours}.*ONNX Runtime's own kernel.*{theirs}")


@pytest.mark.targets("cpu-ep", "cuda-ep", "mock-ep")
@pytest.mark.parametrize("layer", [TOO_MANY, replace(TOO_MANY, bits=None)], ids=["QMoE", "MoE"])
def test_a_node_that_it_reads_well_is_left_to_it(target, layer):
    node, feeds = prepared(layer)
    session = target.session(model_of(node, feeds), fallback=True, log_level=4)
    (found,) = session.run(None, dict(zip(("x0", "x1"), feeds.values(), strict=True)))
    error = worst_row_error(found, evaluate(fed(node, feeds)))
    assert error < 1e-4, error


@pytest.mark.targets("cpu-ort")
@pytest.mark.parametrize(
    "layer",
    [
        with_attributes(DENSE, weight_prepacked=1),
        replace(DENSE, k=256, g_idx=True, zeros=True),
        replace(TOO_MANY, top_k=2, inter=64, cuda_shape=True),
        with_attributes(replace(TOO_MANY, top_k=2), normalize_routing_weights=0),
        with_attributes(replace(TOO_MANY, top_k=2), use_sparse_mixer=1, normalize_routing_weights=0),
    ],
    ids=["dense", "g_idx", "experts", "normalize", "sparse mixer"],
)
def test_onnx_runtime_still_misreads_them(target, layer):
    """Once this fails in every supported release, such nodes may be declined again."""
    node, feeds = prepared(layer)
    found = run(target, target.session(model_of(node, feeds)), node, feeds)
    error = worst_row_error(np.nan_to_num(found), evaluate(fed(node, feeds)))
    assert error > 0.05, error
