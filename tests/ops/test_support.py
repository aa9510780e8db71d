"""Keeps the support table of docs/operators.md true: every cell is compared with what a back end does."""

import contextlib
import re
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from onnxruntime_ep_nibble._log import VERBOSE, captured_log
from onnxruntime_ep_nibble.nodes.layers import F32, MXFP4, NVFP4, Dense, Experts

from ..targets import Target
from .checks import NODE_NAME, ORT_ERRORS, assert_matches, assert_names, model_of, run, with_attributes
from .edits import prepared

PAGE = Path(__file__).resolve().parents[2] / "docs" / "operators.md"
# Deep enough that what is stored once per channel hardly counts.
DENSE, EXPERTS = Dense(n=64, k=2048), Experts(hidden=1024, inter=1024, experts=1, top_k=1)
SMALL_DENSE, SMALL = Dense(n=16, k=64), Experts(hidden=64, inter=32, experts=3)


def both(**changes):
    return [(replace(layer, **changes), {}) for layer in (DENSE, EXPERTS)]


def given(*shape):
    return lambda _: np.ones(shape, F32)


def as_fp8(codes):
    return (codes & 0x3F).view(ml_dtypes.float8_e4m3fn)


# The table's rows by their first cells, each with layers and changes to their inputs.
FORMATS = {
    "4 bits": both(),
    "8 bits": both(bits=8),
    "4 bits with packed zero points": both(zeros=True),
    "4 bits in blocks of 512": both(block=512),
    "4 bits in the SM80 or SM90 order": [
        *((with_attributes(DENSE, weight_prepacked=order), {}) for order in (1, 2)),
        (replace(EXPERTS, cuda_shape=True), {}),
    ],
    "Unquantized experts (`MoE`)": [(replace(EXPERTS, bits=None), {})],
    "2 bits": both(bits=2),
    "MXFP4 experts": [(replace(EXPERTS, **MXFP4), {})],
    "NVFP4 experts, in blocks of 16": [(replace(EXPERTS, **NVFP4), {})],
    "Float zero points, whole and within the codes' range": [
        (replace(DENSE, float_zeros=True), {"zero_points": np.round})
    ],
    "Any other float zero points": [(replace(DENSE, float_zeros=True), {})],
    "`g_idx` that leaves the groups in order": [(replace(DENSE, g_idx=True), {"g_idx": np.sort})],
    "`g_idx` that shuffles full groups, as act-order does": [(replace(DENSE, g_idx=True), {})],
    "Any other `g_idx`": [(replace(DENSE, g_idx=True), {"g_idx": lambda groups: groups // 2})],
}
FED = "[Weights that are not constant](#weights-that-are-not-constant)"
FEATURES = {
    FED: [SMALL_DENSE, SMALL],
    "`router_weights`, the sparse mixer": [
        replace(SMALL, router_weights=True),
        with_attributes(SMALL, use_sparse_mixer=1),
    ],
    "`geglu`, `relu2`, the limit after the activation": [
        replace(SMALL, activation="geglu"),
        replace(SMALL, activation="relu2"),
        with_attributes(SMALL, swiglu_limit=0.5, swiglu_limit_after_activation=1),
    ],
}
FP8 = {"fc1_experts_weights": as_fp8, "fc2_experts_weights": as_fp8}
INT3 = replace(SMALL, bits=3), {"fc1_scales": np.abs, "fc2_scales": np.abs}
# These also have the reason that must be given.
DECLINED = {
    "3 bits": [(*INT3, "3-bit"), (replace(SMALL_DENSE, bits=3), {}, "bits: 3")],
    "FP8 weights (`quant_type=fp8`)": [
        (with_attributes(replace(SMALL, bits=8), quant_type="fp8", block_size=block), FP8, "quant_type fp8")
        for block in (128, 96)
    ],
    "FP8 activations (`quant_type=wfp4afp8`, activation scales)": [
        (with_attributes(replace(SMALL, **MXFP4), quant_type="wfp4afp8"), {}, "quant_type wfp4afp8"),
        (replace(SMALL, **NVFP4), {"fc2_act_scale": given(1)}, "fc2_act_scale"),
    ],
    "Different widths for FC1, FC2 and FC3": [
        (with_attributes(SMALL, fc2_expert_weight_bits=8), {"fc2_experts_weights": lambda w: w.repeat(2, 2)}, "mixed"),
        (with_attributes(replace(SMALL, fc3=True), fc3_expert_weight_bits=2), {}, "mixed"),
    ],
    "2 bits in a CUDA order": [
        (with_attributes(replace(SMALL_DENSE, bits=2), weight_prepacked=1), {}, "2-bit.*prepacked"),
        (replace(SMALL, bits=2, inter=64, cuda_shape=True), {}, "2-bit.*prepacked"),
    ],
    "Global scales with integer weights": [(SMALL, {"fc1_global_scale": given(3)}, "fc1_global_scale")],
    "An empty `B`": [(SMALL_DENSE, {"B": lambda codes: codes[:0]}, "empty input B")],
    "A size past the [limits](#limits)": [
        (Experts(hidden=16, inter=16, block=16, experts=4097), {}, "experts is 4097.*4096"),
        (replace(SMALL, experts=65, top_k=65), {}, "k is 65.*64"),
        (replace(SMALL, block=2**25), {}, f"block_size.*{2**24}"),
    ],
    "A value that ORT 1.32's schema does not have": [
        (with_attributes(SMALL, activation_type="mish"), {}, "activation_type.*mish"),
        (with_attributes(SMALL, swiglu_fusion=3), {}, "swiglu_fusion"),
        (with_attributes(SMALL, quant_type="int1"), {}, "quant_type.*int1"),
        (with_attributes(SMALL_DENSE, weight_prepacked=3), {}, "weight_prepacked"),
    ],
}


def table():
    """Each row's cells by their headings, under its first cell."""
    section = PAGE.read_text().partition("\n## Support\n")[2].partition("\n## ")[0]
    lines = [line for line in section.splitlines() if line.startswith("|")]
    headings, _, *rows = ([cell.strip() for cell in line[1:-1].split("|")] for line in lines)
    return {row[0]: dict(zip(headings, row, strict=True)) for row in rows}


def cell(row, target):
    return table()[row][{"cpu": "CPU", "cuda": "CUDA", "mock": "CUDA"}.get(target.backend, "XPU")]


def test_every_row_is_tested():
    assert list(table()) == [*FORMATS, *FEATURES, *DECLINED]


@pytest.mark.parametrize("row", FORMATS)
def test_a_format_takes_the_memory_that_is_stated(target, row):
    in_file, (how, _, resident) = float(table()[row]["In the file"]), cell(row, target).partition(", ")
    assert re.fullmatch(r"native|widened to \w+", how), how
    for layer, changes in FORMATS[row]:
        node, feeds = prepared(layer, **changes)
        with captured_log() as log:
            target.session(model_of(node, feeds), log_level=VERBOSE)
        count = layer.n * layer.k if isinstance(layer, Dense) else layer.weights_per_expert
        stored = sum(values.nbytes for name, values in node.inputs.items() if name != "g_idx") * 8 / count
        held = int(re.search(r"loaded .* bytes=(\d+)", log.text)[1]) * 8 / count
        assert abs(stored - in_file) < 0.1 and abs(held - float(resident)) < 0.1, f"{layer}: {stored}, {held} bits"
        width = (layer.bits or 16) if how == "native" else int(re.search(r"\d+", how)[0])
        assert width <= held <= width + 2.1, f"{layer}: {held} bits a weight is not {how}"


@pytest.mark.parametrize("row", FEATURES)
def test_a_feature_runs(target, row):
    assert cell(row, target) == "native", cell(row, target)
    for layer in FEATURES[row]:
        node, feeds = prepared(layer)
        if row == FED:
            node, feeds = replace(node, inputs={}), feeds | node.inputs
        assert_matches(target, target.session(model_of(node, feeds)), node, feeds)


@pytest.mark.parametrize("row", DECLINED)
def test_the_rest_is_declined_with_its_reason(target, row):
    assert cell(row, target) == "declined", cell(row, target)
    for layer, changes, reason in DECLINED[row]:
        model = model_of(*prepared(layer, **changes))
        with pytest.raises(ORT_ERRORS) as error:
            target.session(model, fallback=target.route == "custom_op")
        if target.route == "custom_op":
            assert_names(error.value, NODE_NAME, reason)
            continue
        with captured_log() as log, contextlib.suppress(*ORT_ERRORS):
            target.session(model, fallback=True)
        assert_names(log.text, f"declines .*{NODE_NAME}.*{reason}")


@pytest.mark.targets("cpu-ep", "cuda-ep", "mock-ep")
@pytest.mark.parametrize("normalize", [0, 1])
def test_onnxruntime_runs_what_a_provider_declines(target, normalize):
    layer, changes = INT3
    node, feeds = prepared(with_attributes(layer, normalize_routing_weights=normalize), **changes)
    model, plain = model_of(node, feeds), Target("cpu", "ort")
    found = run(plain, target.session(model, fallback=True), node, feeds)
    assert found.any() and np.array_equal(found, run(plain, plain.session(model, threads=1), node, feeds)), found
