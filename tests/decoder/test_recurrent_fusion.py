"""Whole recurrent blocks, as exporters spell them: one launch each, and the look-alikes that must stay apart."""

from functools import partial

import numpy as np
import pytest
from onnx import TensorProto

from onnxruntime_ep_nibble._log import VERBOSE, captured_log
from onnxruntime_ep_nibble.nodes.layers import F16, F32

from .net import Bound, each_float, launches, on_providers, open_net, verbose
from .recurrent_net import BATCH, RecurrentNet, check, convolve, decay_constants, f32_state

KEY_HEADS, HEADS, KEY_SIZE, VALUE_SIZE = 2, 4, 32, 16
KEYS, VALUES = KEY_HEADS * KEY_SIZE, HEADS * VALUE_SIZE
CHANNELS = 2 * KEYS + VALUES
RAW = {"gate_activation": "softplus", "beta_activation": "sigmoid"}


def split(net, x, *sizes):
    more = [f"part{len(net.proto.node)}_{place}" for place in range(1, len(sizes))]
    return net.op("Split", x, net.constant(sizes), more=more, axis=-1), *more


def regroup(net, x, *sizes):
    return net.op("Reshape", x, net.constant([0] * len(net.lead(0)) + [*sizes]))


def delta_inputs(net, tokens):
    """The convolution's input, the gate, the decay and the rate."""
    x, gate = split(net, net.input(*net.lead(tokens), CHANNELS + VALUES), CHANNELS, VALUES)
    return x, gate, *split(net, net.input(*net.lead(tokens), 2 * HEADS), HEADS, HEADS)


def delta_net(net, q, k, v, decay, rate, **form):
    past = f32_state(net, BATCH, HEADS, VALUE_SIZE, KEY_SIZE)
    return net.stateful("GatedDeltaNet", past, q, k, v, "", decay, rate, past, *decay_constants(net, HEADS), **form)


def normalized(net, y, gate, width=VALUE_SIZE, **attributes):
    return net.op("GatedRMSNorm", y, net.weight(width), gate, **attributes)


def packed(net, tokens, taps=4, past=True, exposes=False, reads_states=False, **norm):
    x, gate, decay, rate = delta_inputs(net, tokens)
    x, history = convolve(net, x, BATCH, [CHANNELS], taps, past=past, activation="silu")
    y, state = delta_net(net, x, "", "", decay, rate, qk_l2_norm=1, **RAW)
    if reads_states:
        history, state = net.op("Sigmoid", history), net.op("Sigmoid", state)
    return normalized(net, regroup(net, y, VALUES), gate, **norm), history, state, *([x, y] if exposes else [])


def qwen(net, tokens, gains=KEY_SIZE**-0.5, epsilons=(0.05, 0.05)):
    x, gate, decay, rate = delta_inputs(net, tokens)
    x, history = convolve(net, x, BATCH, [CHANNELS], bias=False, activation="silu")
    *keys, v = split(net, x, KEYS, KEYS, VALUES)
    gain = net.constant(np.broadcast_to(gains, KEY_SIZE), net.dtype)
    q, k = (
        net.op("SimplifiedLayerNormalization", regroup(net, x, KEY_HEADS, KEY_SIZE), gain, epsilon=epsilon)
        for x, epsilon in zip(keys, epsilons, strict=True)
    )
    y, state = delta_net(net, q, k, regroup(net, v, HEADS, VALUE_SIZE), decay, rate, **RAW)
    return normalized(net, regroup(net, y, VALUES), gate), history, state


def genai_convolution(net, x):
    if len(net.lead(0)) == 1:
        x, history = convolve(net, x, BATCH, [CHANNELS], last=0, activation="silu")
        return split(net, x, KEYS, KEYS, VALUES), history
    x, history = convolve(net, net.op("Transpose", x, perm=[0, 2, 1]), BATCH, [CHANNELS], last=0, activation="silu")
    return split(net, net.op("Transpose", x, perm=[0, 2, 1]), KEYS, KEYS, VALUES), history


def genai(net, tokens, scaled=0):
    x, gate, decay, rate = delta_inputs(net, tokens)
    (*keys, v), history = genai_convolution(net, x)
    keys = [regroup(net, net.op("LpNormalization", regroup(net, x, KEY_HEADS, KEY_SIZE)), KEYS) for x in keys]
    sources = [*keys, v]
    sources[scaled] = net.op("Mul", sources[scaled], net.constant(0.25, net.dtype))
    constants = [net.constant(net.rng.uniform(-1, 0, HEADS), F32) for _ in range(2)]
    beta = f"beta{len(net.proto.node)}"
    decay = net.op("LinearAttentionGate", decay, *constants, rate, more=[beta])
    past, form = net.state(BATCH, HEADS, KEY_SIZE, VALUE_SIZE, fixed_axes=3), {"kv_num_heads": HEADS, "scale": 1.0}
    y, state = net.stateful("LinearAttention", past, *sources, past, decay, beta, q_num_heads=KEY_HEADS, **form)
    return normalized(net, y, gate), history, state


def genai_delta_net(net, tokens):
    x, gate, *gates = delta_inputs(net, tokens)
    (*keys, v), history = genai_convolution(net, x)
    sources = *(regroup(net, x, KEY_HEADS, KEY_SIZE) for x in keys), regroup(net, v, HEADS, VALUE_SIZE)
    gates = (x if net.dtype == F32 else net.op("Cast", x, to=TensorProto.FLOAT) for x in gates)
    y, state = delta_net(net, *sources, *gates, qk_l2_norm=1, **RAW)
    return normalized(net, y, regroup(net, gate, HEADS, VALUE_SIZE), activation="sigmoid"), history, state


def mamba(net, tokens, offset=0, skips=1):
    gate, x, step = split(net, net.input(*net.lead(tokens), VALUES + CHANNELS + HEADS), VALUES, CHANNELS, HEADS)
    x, history = convolve(net, x, BATCH, [CHANNELS], activation="silu")
    x, *keys = split(net, x, VALUES, KEYS, KEYS)
    x, (k, q) = regroup(net, x, HEADS, VALUE_SIZE), (regroup(net, x, KEY_HEADS, KEY_SIZE) for x in keys)
    bias = net.normal(HEADS)
    steps = net.op("Softplus", net.op("Add", step, net.constant(bias + offset, net.dtype)))
    v, past = net.op("Mul", x, regroup(net, steps, HEADS, 1)), f32_state(net, BATCH, HEADS, VALUE_SIZE, KEY_SIZE)
    inputs = q, k, v, "", step, "", past, decay_constants(net, HEADS)[0], net.constant(bias, F32)
    y, state = net.stateful("GatedDeltaNet", past, *inputs, update_rule="gated", gate_activation="softplus", scale=1.0)
    y = regroup(net, net.op("Add", y, net.op("Mul", x, net.weight(HEADS, skips))), VALUES)
    return net.op("Mul", y, net.op("Mul", gate, net.op("Sigmoid", gate))), history, state


def lfm2(net, tokens, gates=VALUES):
    b, c, x = split(net, net.input(*net.lead(tokens), 2 * VALUES + gates), VALUES, gates, VALUES)
    y, history = convolve(net, net.op("Mul", b, x), BATCH, [VALUES], taps=3)
    return net.op("Mul", c, y), history


BLOCKS = {fill.__name__: fill for fill in (packed, qwen, genai, genai_delta_net, mamba, lfm2)}
# Each with its number of launches.
VARIATIONS = {
    "two taps and no history": (partial(packed, taps=2, past=False), 1),
    "a norm over two heads": (partial(packed, width=2 * VALUE_SIZE), 1),
    "a scaled key": (partial(genai, scaled=1), 1),
    "a scaled value": (partial(genai, scaled=2), None),
    "results between the nodes": (partial(packed, exposes=True), None),
    "states that are read": (partial(packed, reads_states=True), None),
    "uneven gains": (partial(qwen, gains=np.linspace(0.1, 0.2, KEY_SIZE)), None),
    "two epsilons": (partial(qwen, epsilons=(0.05, 0.5)), None),
    "a time step with another bias": (partial(mamba, offset=1), None),
    "a skip for each channel": (partial(mamba, skips=VALUE_SIZE), None),
    "one gate for all channels": (partial(lfm2, gates=1), None),
}


def built(fill, tokens, dtype):
    net = RecurrentNet(dtype)
    return net.returning(*fill(net, tokens))


def logged_runs(target, net, runs=1):
    with captured_log() as log:
        bound = Bound(target, open_net(target, net, log_level=VERBOSE), net)
        for _ in range(runs):
            bound.check(verbose())
    return launches(log.text)


@on_providers
@each_float
@pytest.mark.parametrize("tokens", [0, 1, 3, 37])
@pytest.mark.parametrize("block", BLOCKS)
def test_blocks(target, block, tokens, dtype):
    check(target, built(BLOCKS[block], tokens, dtype), runs=3 if tokens == 1 else 1)


@on_providers
@pytest.mark.parametrize("tokens", [1, 37])
@pytest.mark.parametrize("block", BLOCKS)
def test_blocks_without_fusion(target, block, tokens):
    check(target, built(BLOCKS[block], tokens, F16), fusion=0)


@on_providers
@pytest.mark.parametrize("block", BLOCKS)
def test_a_step_is_one_launch_that_a_gpu_replays(target, block):
    found = logged_runs(target, built(BLOCKS[block], 1, F16), 3)
    expected = ["direct", "recorded", "replayed"] if target.on_gpu else ["direct"] * 3
    assert found == [(1, how) for how in expected], found


@on_providers
@pytest.mark.parametrize("tokens", [1, 14])
@pytest.mark.parametrize("case", VARIATIONS)
def test_variations(target, case, tokens):
    fill, expected = VARIATIONS[case]
    [(found, _)] = logged_runs(target, built(fill, tokens, F32))
    assert found == expected if expected else found > 1, f"{found} launches"


@on_providers
def test_blocks_in_a_row_keep_their_own_states(target):
    """The later ones read their states while the launch before them runs."""
    net = RecurrentNet(F16)
    check(target, net.returning(*qwen(net, 1), *mamba(net, 1), *packed(net, 1)), runs=3)


@pytest.mark.targets("cpu-ort")
@pytest.mark.parametrize("block", BLOCKS)
def test_the_reference_agrees_with_onnx_runtime(target, block):
    net = built(BLOCKS[block], 5, F32)
    Bound(target, open_net(target, net), net).check()
