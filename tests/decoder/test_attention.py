"""GroupQueryAttention against its reference."""

import re
from dataclasses import replace

import numpy as np
import onnxruntime as ort
import pytest

from onnxruntime_ep_nibble._log import VERBOSE, captured_log
from onnxruntime_ep_nibble.nodes.layers import BF16, F16, F32
from onnxruntime_ep_nibble.nodes.reference import tolerance

from ..ops.checks import assert_close
from ..targets import Target
from .attention_node import CACHES, Case, Step, check, judge, lengths_of, model_of
from .attention_reference import attention

on_providers = pytest.mark.targets("cpu-ep", "cuda-ep", "mock-ep")
each_float = pytest.mark.parametrize("dtype", [F16, BF16, F32], ids=str)


def window(size, cache=0):
    return {"local_window_size": size, "sliding_window_cache": cache}


FEATURES = {
    "plain": {},
    "separate": {"packed": False, "rotary": 64},
    "partial rotary": {"rotary": 16},
    "interleaved": {"rotary": 48, "more": {"rotary_interleaved": 1}},
    "norm": {"norm": True, "rotary": 32, "more": {"qk_norm_epsilon": 0.5, "k_norm_epsilon": 0.125}},
    "norm interleaved": {"norm": True, "rotary": 96, "head_size": 96, "more": {"rotary_interleaved": 1}},
    "sinks": {"sinks": True, "more": {"smooth_softmax": 1}},
    "smooth": {"more": {"smooth_softmax": 1}},
    "softcap": {"more": {"softcap": 1.5, "scale": 0.2}},
    "window": {"more": window(5)},
    "window of one": {"more": window(1), "sinks": True},
    "window cache": {"more": window(8, cache=1), "capacity": 8, "rotary": 64},
    "window cache with slack": {"more": window(8, cache=1), "capacity": 11},
    "window cache of two windows": {"more": window(7, cache=1), "capacity": 14},
    "head 128": {"head_size": 128, "rotary": 128, "norm": True},
    "head 8": {"head_size": 8},
    "head 72": {"head_size": 72},
    "groups of 1": {"heads": 3, "kv_heads": 3},
    "groups of 3": {"heads": 6, "more": window(5)},
    "group of 20": {"heads": 20, "kv_heads": 1, "head_size": 16},
    "group of 70": {"heads": 70, "kv_heads": 1, "head_size": 16},
}
STEPS = {
    "prompt": Case(tokens=19, lengths=(19,)),
    "padded prompts": Case(tokens=19, lengths=(3, 19), capacity=24, shared=True),
    "continuation": Case(tokens=3, lengths=(30,), capacity=32, shared=True),
    "decode": Case(lengths=(30, 1, 12), capacity=32, shared=True),
    "growing decode": Case(lengths=(12, 30)),
}


@pytest.mark.parametrize("feature", [name for name, settings in FEATURES.items() if not settings.get("norm")])
def test_the_reference_agrees_with_onnx_runtime(feature):
    """Its CPU provider has no Q/K norm, and no padding with a window cache."""
    for name, step in STEPS.items():
        case = replace(step, **FEATURES[feature])
        if not (name == "padded prompts" and case.more.get("sliding_window_cache")):
            check(Target("cpu", "ort"), case, case.inputs(F32, unread=0))


@on_providers
@each_float
@pytest.mark.parametrize("feature", FEATURES)
def test_feature(target, feature, dtype):
    for step in STEPS.values():
        case = replace(step, **FEATURES[feature])
        check(target, case, case.inputs(dtype))


@on_providers
@each_float
@pytest.mark.parametrize("head_size", [64, 128])
def test_edges_of_tiles_and_splits(target, head_size, dtype):
    """Tiles have 16 or 64 queries and 32 to 128 keys, and a split is worth 64 to 256 keys."""
    base = Case(heads=2, kv_heads=1, head_size=head_size, rotary=16, sinks=True)
    cases = [replace(base, tokens=tokens, lengths=(tokens,)) for tokens in (8, 9, 32, 33, 65)]
    cases += [
        replace(base, lengths=(1, 32, 33, 64, 65, 128), capacity=128, shared=True),
        replace(base, lengths=(1, 64, 65, 129, 193, 384), capacity=384, shared=True),
        replace(base, lengths=(1200, 70), capacity=1200, shared=True),
        replace(base, lengths=(300, 129), more=window(129)),
        replace(base, tokens=40, lengths=(300, 41, 7)),
        replace(base, tokens=70, lengths=(200,), capacity=65, more=window(65, cache=1)),
    ]
    for case in cases:
        check(target, case, case.inputs(dtype))


@pytest.mark.targets("cpu-ep", "cuda-ep")
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize("head_size", [40, 64, 72, 128])
def test_long_prompts(target, head_size, dtype):
    """These suit Hopper's kernel, whose tiles have 128 or 192 queries and 128 keys."""
    base = Case(heads=16, kv_heads=8, head_size=head_size, rotary=32, sinks=True)
    cases = [
        replace(base, tokens=577, lengths=(577,), norm=True),
        replace(base, tokens=385, lengths=(900, 130), capacity=1000, shared=True),
        replace(base, tokens=65, lengths=(129, 3), more=window(1000)),
        replace(base, tokens=300, lengths=(700,), heads=3, kv_heads=3, more=window(129), sinks=False),
        replace(base, tokens=200, lengths=(333,), heads=7, kv_heads=1, capacity=80, more=window(40, cache=1)),
        replace(base, tokens=150, lengths=(150,), more=window(1) | {"smooth_softmax": 1}, sinks=False),
    ]
    for case in cases:
        check(target, case, case.inputs(dtype))


@on_providers
@each_float
def test_tensors_aligned_only_to_their_element(target, dtype):
    for step in STEPS.values():
        case = replace(step, rotary=32, norm=True, sinks=True, head_size=40)
        check(target, case, case.inputs(dtype), skew=1)


@on_providers
def test_rows_before_the_window_may_hold_anything(target):
    case = Case(tokens=2, lengths=(100,), capacity=128, shared=True, more=window(30))
    inputs = case.inputs()
    for name in CACHES:
        inputs[name][:, :, :69] = np.nan
    assert np.isfinite(attention(case.attributes, inputs)[0][0]).all(), "the case must not read those rows"
    check(target, case, inputs)


@on_providers
def test_scores_and_sinks_past_the_range_of_the_exponential(target):
    case = Case(lengths=(200, 3), spread=200, sinks=True)
    inputs = case.inputs()
    inputs["head_sink"][:] = [-np.inf, -300, 0, 0]
    inputs["query"][1, :, : case.heads * case.head_size] /= 200
    check(target, case, inputs)


@on_providers
def test_a_nan_query_spoils_only_its_own_head(target):
    for case in (Case(tokens=20, lengths=(20,)), Case(lengths=(200,))):
        inputs = case.inputs()
        inputs["query"][0, 0, 70] = np.nan
        check(target, case, inputs)


@on_providers
def test_two_buffers_are_written_whole_and_repeat_their_bits(target):
    case = Case(lengths=(300, 5))
    inputs = case.inputs()
    step = Step(target, target.session(model_of(case.attributes, inputs)), case, inputs)
    first = step.run()
    assert (first[1][1, :, 5:] == 0).all() and (first[2][1, :, 5:] == 0).all(), "rows past the context are not zero"
    for _ in range(3):
        np.testing.assert_equal(step.run(), first)


@on_providers
def test_without_a_past_or_a_present(target):
    case = Case(tokens=5, lengths=(5,), has_past=False, packed=False)
    inputs = case.inputs()
    check(target, case, inputs)
    (output,) = target.session(model_of(case.attributes, inputs, ["output"])).run(None, inputs)
    assert_close(output[0], attention(case.attributes, inputs)[0][0], tolerance(F16, on_gpu=True))


@on_providers
def test_the_head_size_may_come_from_the_past_and_tensors_from_the_host(target):
    case = Case(lengths=(9, 4))
    inputs = case.inputs()
    inputs["seqlens_k"] = inputs["seqlens_k"][:, None]
    session = target.session(model_of(case.attributes, inputs, stated=["past_key"]))
    judge(target, case.attributes, inputs, session.run(None, inputs))
    no_sequence = {name: values[:0] if values.ndim else values for name, values in inputs.items()}
    shapes = [output.shape for output in session.run(None, no_sequence)]
    assert shapes == [(0, 1, 256), (0, 2, 9, 64), (0, 2, 9, 64)], shapes


@on_providers
@pytest.mark.parametrize("replay", [0, 1])
@pytest.mark.parametrize(
    ("capacity", "more"),
    [(200, {}), (200, window(6)), (6, window(6, cache=1)), (9, window(6, cache=1)), (12, window(6, cache=1))],
    ids=str,
)
def test_a_prompt_and_decode_steps_equal_one_long_prompt(target, capacity, more, replay):
    """Every decode step has the same launches, so they share a plan, and on a GPU a recording."""
    prompt, length = 4, 24
    case = Case(length, (length,), capacity=capacity, shared=True, rotary=64, sinks=True, more=more)
    whole = case.inputs()
    session = target.session(model_of(case.attributes, whole), {"replay": str(replay)}, log_level=VERBOSE)
    at_once = Step(target, session, case, whole).run()
    judge(target, case.attributes, whole, at_once)

    def part(first, end):
        return {"query": whole["query"][:, first:end].copy()} | lengths_of([end])

    output, keys, values = Step(target, session, case, whole | part(0, prompt)).run()
    step = Step(target, session, case, whole | part(prompt, prompt + 1) | {"past_key": keys, "past_value": values})
    options = ort.RunOptions()
    options.log_severity_level = VERBOSE
    with captured_log() as log:
        for position in range(prompt, length):
            for name, new in part(position, position + 1).items():
                step.inputs[name].write(new)
            row, keys, values = step.run(options)
            output = np.concatenate([output, row], axis=1)
    judge(target, case.attributes, whole, [output, keys, values])
    assert_close(output[0], at_once[0][0].astype(np.float64), tolerance(F16, on_gpu=True))
    assert re.findall(r"plan=(\w+)", log.text) == ["new"] + ["kept"] * (length - prompt - 1), log.text
    ways = re.findall(r"launches=\d+ (\w+)", log.text)
    assert ways[4:] == ["replayed" if replay and target.on_gpu else "direct"] * (length - prompt - 4), ways


CPU_SHAPES = [
    Case(lengths=(1100, 3, 260), heads=8, kv_heads=1, rotary=64, sinks=True),
    Case(tokens=5, lengths=(700,), heads=6, head_size=96, more=window(300)),
    Case(tokens=17, lengths=(600, 9), heads=1, kv_heads=1, head_size=24, more={"softcap": 30.0}),
    Case(tokens=75, lengths=(75, 501, 40), head_size=128, norm=True, rotary=128, sinks=True),
    Case(tokens=131, lengths=(400,), heads=3, kv_heads=3, head_size=40, capacity=99, more=window(97, cache=1)),
    Case(tokens=35, lengths=(90,), heads=2, kv_heads=1, head_size=256, norm=True, rotary=128),
    Case(lengths=(90,), heads=2, kv_heads=1, head_size=512),
    Case(tokens=33, lengths=(70,), heads=2, kv_heads=1, head_size=576, rotary=64),
]


@pytest.mark.targets("cpu-ep")
@each_float
@pytest.mark.parametrize("case", CPU_SHAPES)
def test_every_cpu_variant_is_right_with_the_same_bits_on_any_threads(target, case, dtype):
    inputs = case.inputs(dtype)
    model = model_of(case.attributes, inputs)
    for variant in target.variants():
        sessions = (target.session(model, {"variant": variant}, threads=threads) for threads in (1, 5))
        alone, shared = (Step(target, session, case, inputs).run() for session in sessions)
        judge(target, case.attributes, inputs, alone)
        np.testing.assert_equal(shared[0], alone[0])


def level_4_output(target, case, inputs, variant):
    session = target.session(model_of(case.attributes, inputs), {"variant": variant, "accuracy_level": "4"})
    return Step(target, session, case, inputs).run()[0]


@pytest.mark.targets("cpu-ep")
@pytest.mark.parametrize("case", [case for case in CPU_SHAPES if case.tokens > 32])
def test_level_4_is_as_close_as_f16(target, case):
    inputs = case.inputs(F32)
    for variant in target.variants():
        for found, (expected, *_) in zip(
            level_4_output(target, case, inputs, variant), attention(case.attributes, inputs), strict=True
        ):
            rows = (-1, case.head_size)
            assert_close(found[: len(expected)].reshape(rows), expected.reshape(rows), 2e-3, variant)


@pytest.mark.targets("cpu-ep")
@pytest.mark.parametrize("outlier", ["key", "value"])
def test_at_level_4_a_huge_element_spoils_only_the_queries_that_see_it(target, outlier):
    case = Case(tokens=80, lengths=(80,), packed=False, more=window(4))
    inputs = case.inputs(F32)
    inputs[outlier][0, 20, 3] = 1e6
    unseeing = np.r_[:20, 24:80]
    ((expected, *_),) = attention(case.attributes, inputs)
    for variant in target.variants():
        assert_close(level_4_output(target, case, inputs, variant)[0, unseeing], expected[unseeing], 2e-3, variant)


@pytest.mark.targets("cpu-ep")
def test_at_level_4_codes_at_their_limit_do_not_overflow_and_a_nan_shows(target):
    case = Case(tokens=100, lengths=(100,), packed=False, head_size=128)
    inputs = case.inputs(F32)
    for name in ("query", "key", "value"):
        inputs[name][:] = -1
    inputs["value"][0, 99, 0] = np.nan
    for variant in target.variants():
        (output,) = level_4_output(target, case, inputs, variant)
        np.testing.assert_allclose(output[:, 256:], -1, 1e-5)
        assert np.isnan(output[99, 0]), variant
