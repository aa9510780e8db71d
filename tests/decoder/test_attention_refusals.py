"""What GroupQueryAttention declines at load, and what is an error."""

from dataclasses import replace

import numpy as np
import pytest

from onnxruntime_ep_nibble._log import INFO, captured_log
from onnxruntime_ep_nibble._runtime import Buffer
from onnxruntime_ep_nibble.nodes.layers import F32

from ..ops.checks import NODE_NAME, ORT_ERRORS, assert_names
from .attention_node import CACHES, OUTPUTS, Case, Step, judge, lengths_of, model_of

on_providers = pytest.mark.targets("cpu-ep", "cuda-ep", "mock-ep")
CASE = Case(tokens=2, lengths=(9,), head_size=16, packed=False, rotary=16, sinks=True)
WINDOW_CACHE = {"local_window_size": 4, "sliding_window_cache": 1}


def zeros(*shape):
    return np.zeros(shape, F32)


def model(case=CASE, attributes=None, inputs=None, without=(), **settings):
    inputs = {name: values for name, values in (case.inputs(F32) | (inputs or {})).items() if name not in without}
    return model_of(case.attributes | (attributes or {}), inputs, **settings)


DECLINED = {
    "causal": {"attributes": {"causal": 0}},
    "qk_output": {"attributes": {"qk_output": 1}, "outputs": (*OUTPUTS, "output_qk")},
    "kv_cache_bit_width": {"attributes": {"kv_cache_bit_width": 8}},
    "k_quant_type": {"attributes": {"k_quant_type": "PER_TENSOR"}},
    "v_quant_type": {"attributes": {"v_quant_type": "PER_CHANNEL"}},
    "local_window_size": {"attributes": {"local_window_size": 0}},
    "rotary_interleaved": {"attributes": {"rotary_interleaved": 2}},
    "softcap": {"attributes": {"softcap": -1.0}},
    "scale": {"attributes": {"scale": np.inf}},
    "q_norm_epsilon": {"attributes": {"q_norm_epsilon": 0.0}},
    "position_ids": {"inputs": {"position_ids": np.zeros((1, 2), np.int64)}},
    "attention_bias": {"inputs": {"attention_bias": zeros(1, 1, 2, 9)}},
    "k_scale": {"inputs": {"k_scale": zeros(1)}},
    "v_scale": {"inputs": {"v_scale": zeros(1)}},
    "query_seqlens": {"inputs": {"query_seqlens": np.ones(1, np.int32)}},
    "input past_key is": {"inputs": dict.fromkeys(CACHES, np.zeros((1, 2, 7, 16), np.int8))},
    "head size is 584, above the limit of 576": {"case": replace(CASE, head_size=584)},
    "head size 20": {"case": replace(CASE, head_size=20)},
    "key without tokens": {"inputs": dict.fromkeys(["key", "value"], zeros(1, 0, 32)), "stated": ["query", "key"]},
    "states the head size": {"stated": ()},
}


@on_providers
@pytest.mark.parametrize("cause", DECLINED)
def test_declined_with_its_reason(target, cause):
    with captured_log() as log, pytest.raises(ORT_ERRORS):
        target.session(model(**DECLINED[cause]), log_level=INFO)
    assert_names(log.text, f"declines .*{NODE_NAME}.*{cause}")


@on_providers
def test_a_declined_node_stays_right_on_the_cpu_provider(target):
    case = replace(CASE, head_size=592)
    inputs = case.inputs(F32)
    session = target.session(model_of(case.attributes, inputs), fallback=True)
    judge(target, case.attributes, inputs, session.run(None, inputs))


MALFORMED = {
    "not a multiple of kv_num_heads": {"attributes": {"kv_num_heads": 3}},
    "expected 6 heads, found a width of 64": {"attributes": {"num_heads": 6}},
    "key and value": {"without": ["key"]},
    "past_key and past_value": {"without": ["past_key"]},
    "cos_cache and sin_cache: expected both": {"without": ["sin_cache"]},
    "q_norm_weight and k_norm_weight": {"inputs": {"q_norm_weight": zeros(16)}},
    "do_rotary needs": {"without": ["cos_cache", "sin_cache"]},
    "sliding_window_cache needs": {"attributes": {"sliding_window_cache": 1}},
}


@on_providers
@pytest.mark.parametrize("cause", MALFORMED)
def test_a_malformed_node_fails_to_load(target, cause):
    with pytest.raises(ORT_ERRORS) as error:
        target.session(model(**MALFORMED[cause]), fallback=True)
    assert_names(error.value, NODE_NAME, cause)


WRONG_INPUTS = {
    "context before this step has 7 positions, which is past the cache's 6": dict.fromkeys(CACHES, zeros(1, 2, 6, 16)),
    "context of 9 positions is past the rotary table's 8": {"cos_cache": zeros(8, 8), "sin_cache": zeros(8, 8)},
    "cos_cache: expected a multiple of 8.*found 4": {"cos_cache": zeros(9, 4), "sin_cache": zeros(9, 4)},
    "cos_cache: expected a multiple of 8.*found 16": {"cos_cache": zeros(9, 16), "sin_cache": zeros(9, 16)},
    "sin_cache: expected shape": {"sin_cache": zeros(8, 8)},
    "seqlens_k: expected values from 0 to 8.*found -1": lengths_of([0], total=9),
    "seqlens_k: expected values from 0 to 8.*found 9": lengths_of([10], total=9),
    "seqlens_k: expected shape": lengths_of([9, 9]),
    "total_sequence_length: expected one value of at least 2, found -3": lengths_of([9], total=-3),
    "above the limit": lengths_of([9], total=2**31 - 1),
    "input key: expected shape": {"key": zeros(1, 3, 32)},
    "input value: expected shape": {"value": zeros(1, 2, 16)},
    "past_key: expected shape": {"past_key": zeros(1, 2, 7, 8)},
    "past_value: expected shape": {"past_value": zeros(1, 2, 8, 16)},
    "head_sink: expected shape": {"head_sink": zeros(2)},
    "k_norm_weight: expected shape": {"k_norm_weight": zeros(8)},
    "at least one token": {"query": zeros(1, 0, 64), "key": zeros(1, 0, 32), "value": zeros(1, 0, 32)},
}


@on_providers
@pytest.mark.parametrize("cause", WRONG_INPUTS)
def test_a_wrong_input_fails_the_run_and_not_the_session(target, cause):
    inputs = replace(CASE, norm=True).inputs(F32)
    session = target.session(model_of(CASE.attributes, inputs))
    with pytest.raises(ORT_ERRORS) as error:
        session.run(None, inputs | WRONG_INPUTS[cause])
    assert_names(error.value, NODE_NAME, cause)
    judge(target, CASE.attributes, inputs, session.run(None, inputs))


@on_providers
def test_a_window_cache_smaller_than_its_window(target):
    inputs = replace(CASE, capacity=3).inputs(F32)
    with pytest.raises(ORT_ERRORS) as error:
        target.session(model_of(CASE.attributes | WINDOW_CACHE, inputs)).run(None, inputs)
    assert_names(error.value, NODE_NAME, "sliding window has 4 positions, which is past the cache's 3")


@on_providers
def test_a_context_past_a_shared_cache(target):
    case = replace(CASE, capacity=8, shared=True)
    inputs = case.inputs(F32)
    step = Step(target, target.session(model_of(case.attributes, inputs)), case, inputs)
    with pytest.raises(ORT_ERRORS) as error:
        step.run()
    assert_names(error.value, NODE_NAME, "context of 9 positions is past the cache's 8")
    np.testing.assert_array_equal(step.inputs["past_key"].read(), inputs["past_key"])


@on_providers
def test_caches_that_share_the_wrong_memory(target):
    case = replace(CASE, capacity=9)
    inputs = case.inputs(F32)
    step = Step(target, target.session(model_of(case.attributes, inputs)), case, inputs)
    both = Buffer(target, F32, inputs["past_key"].shape)
    for keys, cause in [(step.inputs["past_value"], "shares memory with an input"), (both, "share memory")]:
        step.outputs |= {"present_key": keys, "present_value": both}
        with pytest.raises(ORT_ERRORS) as error:
            step.run()
        assert_names(error.value, NODE_NAME, cause)
