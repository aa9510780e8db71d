"""PagedAttention and NibblePagedAttention against their reference."""

import re
from dataclasses import replace

import numpy as np
import pytest
from onnx import numpy_helper

from onnxruntime_ep_nibble._log import VERBOSE, captured_log
from onnxruntime_ep_nibble.nodes.layers import BF16, F16, F32

from ..ops.checks import ORT_ERRORS
from . import attention_node
from .attention_reference import attention, paged_attention
from .net import each_float, on_providers, verbose
from .paged_node import CACHES, STANDARD, Paged, Step, check, judge, outputs_of, serialized

LATENT = {"latent": True, "kv_heads": 1}
FEATURES = {
    "plain": {},
    "separate": {"packed": False, "rotary": 64, "batch_axis": True},
    "interleaved": {"rotary": 48, "more": {"rotary_interleaved": 1}},
    "rotary offset": {"rotary": 32, "more": {"rotary_offset": 24}},
    "interleaved offset": {"rotary": 16, "norm": True, "more": {"rotary_offset": 48, "rotary_interleaved": 1}},
    "norm": {"norm": True, "rotary": 32, "head_size": 128, "more": {"qk_norm_epsilon": 0.5}},
    "sinks": {"sinks": True, "block_size": 32},
    "smooth": {"more": {"smooth_softmax": 1}},
    "softcap": {"more": {"softcap": 1.5, "scale": 0.2}},
    "window": {"more": {"local_window_size": 5}},
    "window of one": {"more": {"local_window_size": 1}, "sinks": True},
    "heads first": {"more": {"heads_first": 1, "local_window_size": 20}, "rotary": 64, "block_size": 64},
    "head 72": {"head_size": 72, "heads": 3, "kv_heads": 3},
    "group of 20": {"heads": 20, "kv_heads": 1, "head_size": 16},
    "latent": LATENT | {"rotary": 16},
    "narrow latent": LATENT | {"head_size": 96, "rotary": 32, "more": {"v_head_size": 64, "rotary_offset": 64}},
}
STEPS = {
    "prompt": Paged(((0, 19),)),
    "mixed": Paged(((40, 1), (0, 0), (15, 2), (0, 1), (23, 18), (7, 0)), padding=3),
    "decode": Paged(((31, 1), (0, 1), (16, 1), (0, 0)), padding=1, more={"packed_decode": 1}),
}


def with_feature(step, feature):
    return replace(step, **FEATURES[feature] | {"more": step.more | FEATURES[feature].get("more", {})})


def test_the_reference_agrees_with_that_of_group_query_attention():
    case = attention_node.Case(7, (23,), capacity=32, rotary=32, norm=True, sinks=True, more={"local_window_size": 9})
    inputs = case.inputs(np.float64)
    pools = [inputs[name][0].swapaxes(0, 1).reshape(2, 16, 2, 64)[::-1] for name in attention_node.CACHES]
    paged = {"block_table": [[1, 0]], "cumulative_sequence_length": [0, 7], "past_seqlens": [16]}
    paged = {name: np.array(values) for name, values in paged.items()} | dict(zip(CACHES, pools, strict=True))
    output, _ = paged_attention(case.attributes, inputs | paged)
    np.testing.assert_allclose(output.reshape(7, -1), attention(case.attributes, inputs)[0][0], atol=1e-12)


@on_providers
@each_float
@pytest.mark.parametrize("feature", FEATURES)
def test_feature(target, feature, dtype):
    for step in STEPS.values():
        case = with_feature(step, feature)
        check(target, case, case.inputs(dtype))


@on_providers
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize("feature", ["interleaved offset", "window of one", "narrow latent"])
def test_the_operator_of_onnx_runtime(target, feature, dtype):
    case = replace(with_feature(STEPS["mixed"], feature), kind=STANDARD, block_size=256)
    check(target, case, case.inputs(dtype) | {"attention_metadata": np.array([18, 41, 0], np.int32)})


LONG = [
    Paged(((1100, 1), (2, 1), (255, 1), (256, 1)), heads=8, kv_heads=1, rotary=64, sinks=True),
    Paged(((700, 5), (64, 1)), heads=6, head_size=96, block_size=32, more={"local_window_size": 300}),
    Paged(((9, 1), (0, 75), (426, 70), (300, 2)), head_size=128, block_size=64, rotary=128, more={"heads_first": 1}),
    Paged(((269, 131), (0, 33)), heads=3, kv_heads=3, head_size=40, more={"local_window_size": 97}),
    Paged(
        ((90, 1), (37, 33)),
        heads=2,
        head_size=576,
        rotary=64,
        more={"v_head_size": 512, "rotary_offset": 512},
        **LATENT,
    ),
]


@on_providers
@each_float
@pytest.mark.parametrize("case", LONG)
def test_contexts_of_many_tiles(target, case, dtype):
    check(target, case, case.inputs(dtype))


@pytest.mark.targets("cuda-ep")
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize("block_size", [16, 64, 256])
@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_long_prompts_among_decodes(target, head_size, block_size, dtype):
    sequences = ((900, 1), (31, 1), (0, 577), (515, 385), (0, 0), (3, 2))
    base = Paged(sequences, 9, heads=16, kv_heads=4, head_size=head_size, block_size=block_size, rotary=32, sinks=True)
    for more in ({}, {"heads_first": 1, "local_window_size": 129}):
        case = replace(base, more=more)
        check(target, case, case.inputs(dtype))


@on_providers
@each_float
def test_tensors_aligned_only_to_their_element(target, dtype):
    for step in STEPS.values():
        case = replace(step, rotary=32, norm=True, sinks=True, head_size=40)
        check(target, case, case.inputs(dtype), skew=1)


@on_providers
@pytest.mark.parametrize("more", [{}, {"local_window_size": 20, "heads_first": 1}], ids=str)
def test_an_unmapped_page_is_neither_seen_nor_written(target, more):
    case = Paged(((70, 1), (20, 40), (0, 3), (47, 1), (600, 1)), rotary=32, more=more)
    inputs = case.inputs()
    table, blocks = inputs["block_table"], len(inputs["key_cache"])
    table[0, 3], table[1, 2], table[2, 0], table[3, 2], table[4, 3:30:2] = -1, blocks, -7, 2**31 - 1, -1
    check(target, case, inputs)


@on_providers
def test_slots_say_where_rows_go_and_the_table_what_is_read(target):
    case = Paged(((20, 1), (14, 5)), rotary=16)
    inputs = case.inputs()
    for name in CACHES:
        inputs[name] = np.random.default_rng(1).standard_normal(inputs[name].shape).astype(F16)
    first, second = inputs["block_table"][:, :2] * 16
    inputs["slot_mapping"] = np.array([first[1] + 4, second[0] + 14, -1, second[1], first[0], second[1] + 9], np.int32)
    check(target, case, inputs)


@on_providers
def test_sequences_share_blocks_that_the_same_step_writes_and_keep_their_nans(target):
    case = Paged(((0, 35), (32, 2), (32, 1), (5, 1), (0, 20)), rotary=16)
    inputs = case.inputs()
    inputs["block_table"][1:3, :2] = inputs["block_table"][0, :2]
    inputs["query"][38:] = np.nan
    check(target, case, inputs)


@on_providers
@pytest.mark.parametrize("feature", ["plain", "latent"])
def test_outputs_for_the_caches_may_be_omitted_unused_or_apart(target, feature):
    case = with_feature(STEPS["mixed"], feature)
    inputs = case.inputs()
    omitted = case.model(inputs, ["output"], stated=["key_cache"])
    graph = case.graph(inputs)
    del graph.proto.output[1:]
    for model in (omitted, serialized(graph)):
        judge(target, case, inputs, Step(target, target.session(model), case, inputs).run())
    judge(target, case, inputs, target.session(case.model(inputs)).run(None, inputs))
    np.testing.assert_equal(inputs, case.inputs())


@on_providers
def test_a_constant_cache_is_never_written(target):
    case = Paged()
    inputs, graph = case.inputs(), case.graph(case.inputs())
    for name in CACHES:
        graph.proto.input.remove(next(declared for declared in graph.proto.input if declared.name == name))
        graph.proto.initializer.append(numpy_helper.from_array(inputs[name], name))
    feeds = {name: values for name, values in inputs.items() if name not in CACHES}
    judge(target, case, inputs, target.session(serialized(graph)).run(None, feeds))
    del graph.proto.output[1:]
    with pytest.raises(ORT_ERRORS, match="must not be a constant"):
        target.session(serialized(graph)).run(None, feeds)


@on_providers
def test_a_step_without_tokens(target):
    for case in (Paged(((4, 0),)), Paged(((4, 0), (0, 0)), padding=2)):
        inputs = case.inputs()
        output, *pools = target.session(case.model(inputs)).run(None, inputs)
        np.testing.assert_array_equal(output, np.zeros((case.padding, 256)))
        np.testing.assert_equal(pools, [inputs[name] for name in CACHES])


@on_providers
def test_the_runtime_learns_the_shapes_of_the_outputs(target):
    for feature in ("plain", "separate", "narrow latent"):
        case = with_feature(Paged(), feature)
        inputs = case.inputs(F32)
        for stated in ("query", "key_cache"):
            output, *pools = target.session(case.model(inputs, stated=[stated])).get_outputs()
            assert (len(output.shape), output.shape[-1]) == (inputs["query"].ndim, 256), output
            assert [len(pool.shape) for pool in pools] == [4] * (len(outputs_of(inputs)) - 1), pools


@on_providers
@pytest.mark.parametrize("integers", ["checked", "device"])
def test_steps_of_one_shape_share_a_plan_whatever_their_lengths(target, integers):
    lengths = [((40, 1), (3, 7), (0, 0)), ((0, 2), (20, 2), (37, 4)), ((33, 8), (0, 0), (0, 0))] * 2
    cases = [Paged(sequences, rotary=16, more={"local_window_size": 30}) for sequences in lengths]
    session = target.session(cases[0].model(cases[0].inputs()), {"integers": integers}, log_level=VERBOSE)
    step = Step(target, session, cases[0], cases[0].inputs())
    with captured_log() as log:
        for seed, case in enumerate(cases):
            inputs = case.inputs(seed=seed)
            for name, values in inputs.items():
                step.inputs[name].write(values)
            judge(target, case, inputs, step.run(verbose()))
    assert re.findall(r"plan=(\w+)", log.text) == ["new"] + ["kept"] * 5, log.text
    assert re.findall(r"launches=\d+ (\w+)", log.text)[-1] == ("replayed" if target.on_gpu else "direct"), log.text


@pytest.mark.targets("cuda-ep", "mock-ep")
def test_on_the_device_a_bad_length_makes_its_sequence_padding(target):
    case = Paged(((8, 1), (3, 2), (5, 1), (20, 3)))
    inputs = case.inputs()
    session = target.session(case.model(inputs), {"integers": "device"})
    found = Step(target, session, case, inputs | {"past_seqlens": np.array([8, -1, 2**31 - 1, 20], np.int32)}).run()
    inputs["block_table"][1:3] = -1
    judge(target, case, inputs, found)


def alone(case, inputs, index):
    """The inputs of one sequence, in other blocks of twice the size."""
    start, end = inputs["cumulative_sequence_length"][index : index + 2]
    pages = np.resize(inputs["block_table"][index], (inputs["block_table"].shape[1] + 1) // 2 * 2).reshape(-1, 2)[::-1]
    axis = 1 + case.more.get("heads_first", 0)
    pools = {name: np.concatenate(inputs[name][pages.T], axis=axis) for name in CACHES if name in inputs}
    integers = {
        "cumulative_sequence_length": np.array([0, end - start], np.int32),
        "past_seqlens": inputs["past_seqlens"][[index]],
        "block_table": np.arange(len(pages), dtype=np.int32)[None, ::-1].copy(),
    }
    return inputs | pools | integers | {name: inputs[name][start:end] for name in ("query", "key") if name in inputs}


@pytest.mark.targets("cpu-ep")
@pytest.mark.parametrize("level", ["0", "4"])
@pytest.mark.parametrize("case", LONG)
def test_on_a_cpu_a_sequence_has_the_same_bits_alone_in_other_blocks_and_on_any_threads(target, case, level):
    inputs = case.inputs(F32)
    for variant in target.variants():
        options = {"variant": variant, "accuracy_level": level}
        one, several = (target.session(case.model(inputs), options, threads=threads) for threads in (1, 5))
        together = several.run(None, inputs)
        judge(target, case, inputs, together, 2e-3 if level == "4" else None)
        outputs = [one.run(None, alone(case, inputs, index))[0] for index in range(len(case.sequences))]
        np.testing.assert_array_equal(np.concatenate(outputs), together[0], variant)
