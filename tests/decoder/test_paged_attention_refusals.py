"""What paged attention declines at load, and what is an error."""

from dataclasses import replace

import numpy as np
import pytest

from onnxruntime_ep_nibble._log import WARNING, captured_log
from onnxruntime_ep_nibble.nodes.layers import F16

from ..ops.checks import NODE_NAME, ORT_ERRORS, assert_names
from .net import on_providers
from .paged_node import CACHES, OWN, STANDARD, Paged, Step, judge

CASE = Paged(((8, 1), (14, 3)), head_size=16, packed=False, rotary=16, sinks=True, norm=True)


def zeros(*shape):
    return np.zeros(shape, F16)


def ints(*values):
    return np.array(values, np.int32)


def model(kind=OWN, case=CASE, more=None, inputs=None, without=(), **settings):
    inputs = {name: values for name, values in (case.inputs() | (inputs or {})).items() if name not in without}
    return replace(case, kind=kind, more=more or {}).model(inputs, **settings)


DECLINED = {
    "is_causal": {"more": {"is_causal": 0}},
    "k_quant_type": {"more": {"k_quant_type": "PER_TENSOR"}},
    "v_quant_type": {"more": {"v_quant_type": "PER_CHANNEL"}},
    "v_cache_dtype": {"more": {"v_cache_dtype": "bfloat16"}},
    "k_scale": {"inputs": {"k_scale": np.ones(1, np.float32)}},
    "input key_cache is int8": {"inputs": dict.fromkeys(CACHES, np.zeros((7, 16, 2, 16), np.int8))},
    "head size is 584": {"case": replace(CASE, head_size=584)},
    "neither query nor key_cache": {"stated": ()},
}


@on_providers
@pytest.mark.parametrize("cause", DECLINED)
def test_declined_with_its_reason(target, cause):
    """Only ORT's own operator could have a kernel in another provider."""
    for kind, fallback in [(OWN, True), (STANDARD, False)]:
        with pytest.raises(ORT_ERRORS) as error:
            target.session(model(kind, **DECLINED[cause]), fallback=fallback)
        assert_names(error.value, NODE_NAME, cause)
    with captured_log() as log, pytest.raises(ORT_ERRORS):
        target.session(model(STANDARD, **DECLINED[cause]), log_level=WARNING, fallback=True)
    assert_names(log.text, f"declines .*{NODE_NAME}.*{cause}")


LATENT = replace(CASE, latent=True, kv_heads=1)
MALFORMED = {
    "kv_cache_layout": {"more": {"kv_cache_layout": "TILED"}},
    "attribute causal is unknown": {"more": {"causal": 1}},
    "key and value": {"without": ["value"]},
    "key_cache and value_cache": {"without": ["value_cache"]},
    "past_seqlens is missing": {"without": ["past_seqlens"]},
    "block_table: expected int32": {"inputs": {"block_table": np.zeros((2, 3), np.int64)}},
    "rotary_offset: expected a multiple of 8": {"more": {"rotary_offset": 4}},
    "v_head_size: expected .* up to the head size 16": {"case": LATENT, "more": {"v_head_size": 24}},
    "v_head_size needs the kv_cache_layout LATENT": {"more": {"v_head_size": 8}},
    "needs the attribute scale": {"case": LATENT, "more": {"v_head_size": 8, "scale": 0.0}},
    "LATENT: expected a key of one head": {"case": replace(LATENT, kv_heads=2)},
    "no value, value_cache": {"case": LATENT, "inputs": {"value": zeros(4, 16)}},
}


@on_providers
@pytest.mark.parametrize("cause", MALFORMED)
def test_a_malformed_node_fails_to_load(target, cause):
    with pytest.raises(ORT_ERRORS) as error:
        target.session(model(**MALFORMED[cause]), fallback=True)
    assert_names(error.value, NODE_NAME, cause)


LENGTHS = "cumulative_sequence_length"
WRONG_INPUTS = {
    "values that start at 0": {LENGTHS: ints(1, 1, 4)},
    "never fall": {LENGTHS: ints(0, 3, 2)},
    "within the 4 tokens": {LENGTHS: ints(0, 1, 5)},
    "cumulative_sequence_length: expected shape": {LENGTHS: ints()},
    "past_seqlens: expected shape": {"past_seqlens": ints(8)},
    "no negative length, found -1": {"past_seqlens": ints(8, -1)},
    "block_table: sequence 1 has 17 positions, which is past its 16": {"block_table": ints([0], [1])},
    "block_table: sequence 0 has 2147483648 positions": {"past_seqlens": ints(2**31 - 1, 0)},
    "cos_cache: sequence 1 has 17 positions, which is past its 9": {"cos_cache": zeros(9, 8), "sin_cache": zeros(9, 8)},
    "slot_mapping: expected shape": {"slot_mapping": ints(0)},
    "slot_mapping: expected -1 or one of 112 slots, found 112": {"slot_mapping": ints(-1, 0, 112, 1)},
    "block size is a power of two from 16, found .3, 8,": dict.fromkeys(CACHES, zeros(3, 8, 2, 16)),
    "block size is a power of two from 16, found .3, 24,": dict.fromkeys(CACHES, zeros(3, 24, 2, 16)),
    "with 2 heads of size 16": dict.fromkeys(CACHES, zeros(3, 16, 1, 16)),
    "value_cache: expected shape": {"value_cache": zeros(3, 16, 2, 16)},
    "input key: expected shape": {"key": zeros(3, 32)},
    "head_sink: expected shape": {"head_sink": zeros(2)},
    "q_norm_weight: expected shape": {"q_norm_weight": zeros(8)},
    "at least one sequence": {LENGTHS: ints(0), "past_seqlens": ints(), "block_table": np.zeros((0, 2), np.int32)},
}


@on_providers
@pytest.mark.parametrize("cause", WRONG_INPUTS)
def test_a_wrong_input_fails_the_run_and_not_the_session(target, cause):
    inputs = CASE.inputs()
    table = inputs["block_table"]
    inputs["slot_mapping"] = table[[0, 1, 1, 1], [0, 0, 0, 1]] * 16 + ints(8, 14, 15, 0)
    session = target.session(CASE.model(inputs))
    judge(target, CASE, inputs, session.run(None, inputs))
    with pytest.raises(ORT_ERRORS) as error:
        session.run(None, inputs | WRONG_INPUTS[cause])
    assert_names(error.value, NODE_NAME, cause)
    judge(target, CASE, inputs, session.run(None, inputs))


@on_providers
@pytest.mark.parametrize(
    ("case", "cause"),
    [
        (Paged(((3, 2), (0, 0)), more={"packed_decode": 1}), "packed_decode promises that token 0"),
        (Paged(rotary=64, more={"rotary_offset": 8}), "less rotary_offset"),
    ],
    ids=["packed_decode", "rotary_offset"],
)
def test_inputs_that_contradict_an_attribute(target, case, cause):
    with pytest.raises(ORT_ERRORS) as error:
        target.session(case.model(case.inputs())).run(None, case.inputs())
    assert_names(error.value, NODE_NAME, cause)


@on_providers
def test_one_buffer_for_both_caches(target):
    inputs = CASE.inputs()
    step = Step(target, target.session(CASE.model(inputs, ["output"])), CASE, inputs)
    step.inputs["value_cache"] = step.inputs["key_cache"]
    with pytest.raises(ORT_ERRORS) as error:
        step.run()
    assert_names(error.value, NODE_NAME, "share memory")
