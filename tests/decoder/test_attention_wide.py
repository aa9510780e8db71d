"""GroupQueryAttention with heads over 128, and with one buffer as both caches."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

from onnxruntime_ep_nibble._runtime import Buffer
from onnxruntime_ep_nibble.nodes.layers import BF16, F16, F32
from onnxruntime_ep_nibble.nodes.reference import tolerance

from ..ops.checks import NODE_NAME, ORT_ERRORS, assert_close, assert_names
from .attention_node import Case, Step, check, judge, model_of
from .attention_reference import attention
from .test_attention import each_float, on_providers, window

STEPS = [
    Case(lengths=(1, 33, 130), capacity=140, shared=True),
    Case(lengths=(40,), capacity=34, shared=True, more=window(17, cache=1)),
    Case(lengths=(70,), capacity=68, shared=True, more=window(34, cache=1)),
    Case(lengths=(65,)),
    Case(tokens=3, lengths=(67,), capacity=70, shared=True, more={"softcap": 1.5, "rotary_interleaved": 1}),
    Case(tokens=35, lengths=(35, 2)),
    Case(tokens=9, lengths=(50,), capacity=20, more=window(18, cache=1)),
]
# These suit Hopper's kernel, whose tiles have 128 queries and 80 keys, or 64 queries and 64 or 32 keys.
LONG_PROMPTS = [
    Case(tokens=161, lengths=(161,), heads=56, kv_heads=1),
    Case(tokens=97, lengths=(400, 30), capacity=420, shared=True, more=window(1000)),
    Case(tokens=130, lengths=(333,), heads=3, kv_heads=1, capacity=100, more=window(81, cache=1)),
]
on_hardware = pytest.mark.targets("cpu-ep", "cuda-ep")


@on_providers
@each_float
@pytest.mark.parametrize("head_size", [136, 256, 512, 576])
def test_wide_heads(target, head_size, dtype):
    for index, step in enumerate(STEPS):
        rotary = [64, head_size // 16 * 16][index % 2]
        case = replace(step, heads=2, kv_heads=1, head_size=head_size, rotary=rotary, norm=True, sinks=True)
        check(target, case, case.inputs(dtype), skew=int(head_size == 136))


@on_providers
def test_a_context_has_the_same_bits_in_any_cache(target):
    small = Case(lengths=(600,), heads=2, kv_heads=1, head_size=264, capacity=600, shared=True)
    inputs = small.inputs()
    grown = {name: np.pad(inputs[name], [(0, 0), (0, 0), (0, 3000), (0, 0)]) for name in ("past_key", "past_value")}
    session = target.session(model_of(small.attributes, inputs))
    np.testing.assert_equal(*(Step(target, session, small, each).run()[0] for each in (inputs, inputs | grown)))


@on_providers
def test_the_most_splits_with_several_tiles_each(target):
    for head_size, length in [(64, 16500), (256, 8300), (512, 4200)]:
        case = Case(lengths=(length,), heads=2, kv_heads=1, head_size=head_size, capacity=length, shared=True)
        check(target, case, case.inputs())


@on_hardware
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize("head_size", [136, 256, 512, 576])
def test_long_prompts(target, head_size, dtype):
    for prompt in LONG_PROMPTS[head_size not in (256, 576) or dtype != F16 :]:
        case = replace(prompt, head_size=head_size, rotary=64, norm=True, sinks=True)
        check(target, case, case.inputs(dtype))


def latent_step(target, case, dtype):
    """The key is also the value, and each pair of caches is one buffer. Gives the step, and the schema's inputs."""
    inputs = case.inputs(dtype)
    inputs |= {"value": inputs["key"], "past_value": inputs["past_key"]}
    fed = {name: values for name, values in inputs.items() if name != "value"}
    model = onnx.load_from_string(model_of(case.attributes, fed))
    model.graph.node[0].input[2] = "key"
    step = Step(target, target.session(model.SerializeToString()), case, fed)
    step.inputs["past_value"], step.outputs["present_value"] = step.inputs["past_key"], step.outputs["present_key"]
    return step, inputs


def check_latent(target, case, dtype):
    """Past the rotated channels, the output is the schema's."""
    step, inputs = latent_step(target, case, dtype)
    found_output, found_keys, _ = step.run()
    bound, size = tolerance(dtype, on_gpu=target.on_gpu), case.head_size
    for index, (output, keys, _) in enumerate(attention(case.attributes, inputs)):
        heads = (rows.reshape(-1, size)[:, case.rotary :] for rows in (found_output[index, : len(output)], output))
        assert_close(*heads, bound, "output")
        assert_close(found_keys[index, :, : keys.shape[1]].reshape(-1, size), keys.reshape(-1, size), bound, "keys")


@on_providers
@each_float
@pytest.mark.parametrize(("heads", "head_size"), [(2, 48), (20, 160), (20, 576)])
def test_one_buffer_as_both_caches(target, heads, head_size, dtype):
    for step in STEPS:
        own_heads = heads if step.tokens == 1 else 2
        case = replace(step, heads=own_heads, kv_heads=1, head_size=head_size, rotary=32, packed=False)
        check_latent(target, case, dtype)


@on_hardware
@pytest.mark.parametrize("head_size", [64, 256, 576])
def test_one_buffer_in_long_contexts(target, head_size):
    for step in [*LONG_PROMPTS[1:], Case(lengths=(1500,), heads=128, kv_heads=1, capacity=1600, shared=True)]:
        check_latent(target, replace(step, head_size=head_size, rotary=32, packed=False), F16)


@on_providers
def test_with_two_buffers_a_key_that_is_the_value_means_what_the_schema_says(target):
    case = Case(tokens=2, capacity=9, shared=True, rotary=32, packed=False)
    step, inputs = latent_step(target, case, F32)
    values = Buffer(target, F32, inputs["past_value"].shape, inputs["past_value"])
    step.inputs["past_value"] = step.outputs["present_value"] = values
    judge(target, case.attributes, inputs, step.run())


@on_providers
def test_one_buffer_is_an_error_where_it_would_change_the_values(target):
    case = Case(capacity=9, packed=False)
    normalized, _ = latent_step(target, replace(case, norm=True, shared=True), F32)
    two_pasts, inputs = latent_step(target, case, F32)
    two_pasts.inputs["past_value"] = Buffer(target, F32, inputs["past_value"].shape)
    two_presents, _ = latent_step(target, replace(case, shared=True), F32)
    two_presents.outputs["present_value"] = Buffer(target, F32, inputs["past_value"].shape)
    causes = {"the key and the value differ": normalized, "past_value do not": two_pasts, "own past": two_presents}
    for cause, step in causes.items():
        with pytest.raises(ORT_ERRORS) as error:
            step.run()
        assert_names(error.value, NODE_NAME, cause)
