"""Faults at sizes that a kernel's author did not think of."""

from dataclasses import replace

import numpy as np
import pytest

from onnxruntime_ep_nibble._log import FATAL
from onnxruntime_ep_nibble.nodes.layers import F16, F32, MXFP4, Dense, Experts, fed
from onnxruntime_ep_nibble.nodes.reference import Node, evaluate, tolerance

from ..ops.cases import Case
from ..ops.checks import NODE_NAME, ORT_ERRORS, assert_close, assert_names, model_of, run, with_attributes
from ..ops.edits import change, fill, put
from .families import DENSE, EXPERTS, ROWS, check_every_family


@pytest.mark.parametrize("block", [2**power for power in range(4, 13)])
def test_block_size_without_a_kernel_gives_zeros(target, block):
    """Every weight is (2 - 3) / 2, so every output is -256. The largest blocks are longer than K."""
    layer = Dense(n=4, k=512, dtype=F32, block=block, zeros=True)
    check_every_family(target, Case(layer, (1, 17), fill(A=1, B=0x22, zero_points=0x33, scales=0.5), exact=True))


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_partial_last_block_with_zero_points(target, bits):
    """Three blocks, the last a quarter full. Its padding and the spare half byte of zero points are all ones."""

    def edit(tensors):
        change(B=put((np.s_[:, 2, bits:], 0xFF)))(tensors)
        if "zero_points" in tensors and bits == 4:
            tensors["zero_points"][:] = [[0x65, 0xF7], [0x98, 0xFA], [0x4B, 0xFC]]

    layer = Dense(n=3, k=72, bits=bits, zeros=True)
    check_every_family(target, Case(layer, ROWS[:3], edit))


@pytest.mark.parametrize(
    ("hidden", "inter", "form"),
    [(192, 192, {"block": 64}), (96, 160, {}), (192, 192, MXFP4)],
    ids=["64", "32", "mxfp4"],
)
def test_size_that_no_tile_divides(target, hidden, inter, form):
    """gpt-oss's 2880 leaves the same 64 over a multiple of 128."""
    check_every_family(target, Case(replace(EXPERTS, hidden=hidden, inter=inter, **form), (0, 1, 63, 64, 65)))


def assert_periodic_rows_match(target, layer, rows, folder):
    """Rows repeat with a period that divides no power of two, so one that is read or written 2^n away shows."""
    rng, period = np.random.default_rng(0), 7
    node, feeds = layer.node(rng), layer.feeds(rng, period)
    answers, sources = evaluate(fed(node, feeds)), np.arange(rows) % period
    session = target.session(model_of(node, feeds, folder=folder))
    (found,) = session.run(None, {f"x{index}": values[sources] for index, values in enumerate(feeds.values())})
    sampled = np.r_[0 : rows : 1 + rows // 1000, rows - 20 : rows]
    assert_close(found[sampled], answers[sources[sampled]], tolerance(F16, on_gpu=target.on_gpu))


PAST_32_BITS = {
    "activations": Experts(hidden=64, inter=16384, experts=2),
    "input": Dense(n=8, k=32768),
    "output": Dense(n=32768, k=16, block=16),
}


@pytest.mark.large
@pytest.mark.alone
@pytest.mark.targets("cpu-ep", "cpu-custom_op", "cuda-ep", "cuda-custom_op")
@pytest.mark.parametrize("tensor", PAST_32_BITS)
def test_row_offset_overflows_32_bits(target, tensor, tmp_path):
    """The tensor has more than 2^31 elements, and more than 2^32 bytes."""
    assert_periodic_rows_match(target, PAST_32_BITS[tensor], 65600, tmp_path)


@pytest.mark.large
@pytest.mark.alone
@pytest.mark.parametrize("bits", [4, 8])
def test_weight_offset_overflows_32_bits(target, bits, tmp_path):
    """More than 2^31 weights, all zero but for the last channels."""
    rng, n = np.random.default_rng(0), 65544
    layer = Dense(n=8, k=32768, bits=bits, block=128)
    last, feeds = layer.node(rng), layer.feeds(rng, 2)
    weights = {
        "B": np.full((n, *last.inputs["B"].shape[1:]), 0x88 if bits == 4 else 0x80, np.uint8),
        "scales": np.ones((n, last.inputs["scales"].shape[1]), F16),
    }
    for name, array in weights.items():
        array[-layer.n :] = last.inputs[name]
    node = Node(last.op, {}, last.attributes | {"N": n})
    model = model_of(replace(node, inputs=weights), feeds, folder=tmp_path)
    del weights, array
    found = run(target, target.session(model), node, feeds)
    assert not found[:, : -layer.n].any(), "a channel of zeros gives numbers"
    assert_close(found[:, -layer.n :], evaluate(fed(last, feeds)), tolerance(F16, on_gpu=target.on_gpu))


@pytest.mark.large
@pytest.mark.alone
@pytest.mark.parametrize("form", [{"bits": 8, "block": 128}, MXFP4], ids=["int8", "mxfp4"])
def test_expert_offset_overflows_32_bits(target, form, tmp_path):
    """FC1 has more than 2^32 weights. Only the last two experts are chosen, and only their bytes are not zero."""
    rng, experts = np.random.default_rng(0), 2050
    layer = Experts(hidden=2048, inter=512, experts=2, **form)
    last, feeds = layer.node(rng), layer.feeds(rng, 3)
    weights = {name: np.zeros((experts, *array.shape[1:]), array.dtype) for name, array in last.inputs.items()}
    for name in weights:
        weights[name][-layer.experts :] = last.inputs[name]
    logits = np.pad(feeds["router_probs"], ((0, 0), (experts - layer.experts, 0)), constant_values=-np.inf)
    among_all = feeds | {"router_probs": logits}
    model = model_of(replace(last, inputs=weights), among_all, folder=tmp_path)
    del weights
    found = run(target, target.session(model), last, among_all)
    assert_close(found, evaluate(fed(last, feeds)), tolerance(F16, on_gpu=target.on_gpu))


OVERSTATED = {
    "N": (with_attributes(replace(DENSE, n=8), N=64), r"\bB\b"),
    "K": (with_attributes(DENSE, K=4096), r"\bB\b"),
    "bits": (with_attributes(DENSE, bits=8), r"\bB\b"),
    "block_size": (with_attributes(DENSE, block_size=16), r"\bB\b"),
    "k": (with_attributes(EXPERTS, k=5), r"attribute k\b"),
    "expert_weight_bits": (with_attributes(EXPERTS, expert_weight_bits=8), r"input fc[12]_"),
    "expert-block_size": (with_attributes(EXPERTS, block_size=16), r"input fc[12]_"),
}


@pytest.mark.parametrize("attribute", OVERSTATED)
def test_attribute_larger_than_its_tensor(target, attribute):
    """A repack that trusts it reads past the weights, so the check cannot wait for a run, whenever the repack is."""
    (layer, cause), rng = OVERSTATED[attribute], np.random.default_rng(0)
    model = model_of(layer.node(rng), layer.feeds(rng, 1), fixed_axes=0)
    for prepacking_off in "01":
        with pytest.raises(ORT_ERRORS) as error:
            target.session(model, config={"session.disable_prepacking": prepacking_off}, fallback=True)
        assert_names(error.value, NODE_NAME, cause)


@pytest.mark.parametrize(
    "layer",
    [
        replace(DENSE, zeros=True, bias=True, g_idx=True),
        replace(DENSE, bits=2, float_zeros=True),
        replace(EXPERTS, zeros=True, bias=True, fc3=True),
        replace(EXPERTS, **MXFP4),
        replace(EXPERTS, bits=None, bias=True),
    ],
    ids=["dense", "float-zeros", "experts", "mxfp4", "unquantized"],
)
def test_tensor_smaller_than_the_others_say(target, layer):
    """Each weight in turn is one short along each of its axes."""
    rng = np.random.default_rng(0)
    node, feeds = layer.node(rng), layer.feeds(rng, 1)
    for name, whole in node.inputs.items():
        for axis in range(whole.ndim):
            short = replace(node, inputs=node.inputs | {name: np.delete(whole, 0, axis)})
            with pytest.raises(ORT_ERRORS) as error:
                target.session(model_of(short, feeds), log_level=FATAL)
            assert_names(error.value, NODE_NAME, rf"input {name}\b|{name} shape must")  # the second is ORT's own
