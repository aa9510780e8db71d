"""Each recurrent operator alone: right, refused with its cause, or left to ONNX Runtime's CPU provider."""

import contextlib
from functools import partial

import numpy as np
import pytest

from onnxruntime_ep_nibble._log import VERBOSE, captured_log
from onnxruntime_ep_nibble.nodes.layers import BF16, F16, F32

from ..ops.checks import ORT_ERRORS, assert_names
from .net import Bound, each_float, on_providers, open_net
from .recurrent_net import RecurrentNet, check, convolve, decay_constants, f32_state


def convolution(net, tokens=5, channels=(40,), batch=2, last=1, activation="silu", **form):
    x = net.input(*((batch, tokens, *channels) if last else (batch, *channels, tokens)))
    return convolve(net, x, batch, channels, last=last, activation=activation, **form)


def unit_rows(net, *shape):
    x = net.rng.standard_normal(shape)
    return (x / np.linalg.norm(x, axis=-1, keepdims=True)).astype(net.dtype)


def gate_inputs(net, rule, shape, dtype, rates=None, strongest=0.3):
    """A decay and a beta that need no activation."""
    decay = net.given(-net.rng.uniform(0, strongest, shape).astype(dtype)) if "gated" in rule else ""
    return decay, net.given(net.rng.random((*shape[:-1], rates or shape[-1])).astype(dtype)) if "delta" in rule else ""


def delta_net(net, lead=(2, 3), heads=(2, 4), sizes=(32, 16), rule="gated_delta", packed=False, raw=True, **form):
    """`raw` inputs get their activations and norms from the node."""
    (key_heads, value_heads), (key_size, value_size) = heads, sizes
    gate_type, has_past, size = form.pop("gate_type", net.dtype), form.pop("past", True), form.pop("size", 1)
    if packed:
        sources = [net.input(*lead, 2 * key_heads * key_size + value_heads * value_size), "", ""]
    else:
        keys = net.normal if raw else partial(unit_rows, net)
        sources = [net.given(keys(*lead, key_heads, key_size), 2) for _ in range(2)]
        sources.append(net.given((net.normal(*lead, value_heads, value_size) * size).astype(net.dtype), 2))
    if raw:
        gates = [net.given(net.normal(*lead, value_heads).astype(gate_type)) if word in rule else "" for word in WORDS]
        form = {"qk_l2_norm": 1, "gate_activation": "softplus", "beta_activation": "sigmoid"} | form
    else:
        gates = gate_inputs(net, rule, (*lead, value_heads), gate_type, strongest=form.pop("strongest", 0.3))
    past = f32_state(net, lead[0] if len(lead) == 2 else 2, value_heads, value_size, key_size) if has_past else ""
    constants = decay_constants(net, value_heads) if raw else []
    return net.stateful("GatedDeltaNet", past, *sources, "", *gates, past, *constants, update_rule=rule, **form)


def attention(net, tokens=3, heads=(2, 2, 4), sizes=(32, 16), rule="gated_delta", past=True, rates=None, **form):
    q, k = (net.given(unit_rows(net, 2, tokens, n, sizes[0]).reshape(2, tokens, n * sizes[0])) for n in heads[:2])
    v, gates = (
        net.input(2, tokens, heads[2] * sizes[1]),
        gate_inputs(net, rule, (2, tokens, heads[2]), net.dtype, rates),
    )
    state = net.given(net.normal(2, heads[2], *sizes).astype(form.pop("state_type", net.dtype))) if past else ""
    form |= {"q_num_heads": heads[0], "kv_num_heads": heads[2], "update_rule": rule}
    return net.stateful("LinearAttention", state, q, k, v, state, *gates, **form)


def decay_gate(net, rate=True, size=1):
    a, constants = net.given((net.normal(2, 50, 5) * size).astype(net.dtype)), decay_constants(net, 5)
    more = ["beta"] if rate else []
    return net.op("LinearAttentionGate", a, *constants, *([net.input(2, 50, 5)] if rate else []), more=more), *more


def gated_norm(net, shape, width, **attributes):
    return [net.op("GatedRMSNorm", net.input(*shape), net.weight(width), net.input(*shape), **attributes)]


WORDS = "gated", "delta"
RULES = "linear", "gated", "delta", "gated_delta"
CASES = {
    **{f"convolution of {n}": partial(convolution, tokens=n) for n in (1, 2, 17, 131)},
    **{f"channels first, {n}": partial(convolution, tokens=n, channels=(37,), last=0) for n in (1, 2, 70)},
    **{f"{n} taps": partial(convolution, taps=n, tokens=19, bias=False, activation="none") for n in (2, 3)},
    "many channels": partial(convolution, channels=(1100,), activation="swish"),
    "two axes of channels": partial(convolution, channels=(3, 8)),
    "no history": partial(convolution, tokens=2, past=False),
    **{f"{rule}, {n}": partial(delta_net, lead=(2, n), rule=rule, raw=False) for rule in RULES for n in (2, 41)},
    **{f"packed, {n}": partial(delta_net, lead=(2, n), packed=True) for n in (1, 32)},
    "one axis of tokens": partial(delta_net, lead=(26,), gate_activation="qwen", gate_type=F32, chunk_size=64),
    "packed on one axis": partial(delta_net, lead=(6,), packed=True, scale=0.7),
    **{f"Qwen's heads, {n}": partial(delta_net, lead=(1, n), heads=(1, 2), sizes=(128, 128)) for n in (1, 130)},
    "Mamba's heads": partial(delta_net, lead=(1, 70), heads=(1, 6), sizes=(128, 64), rule="gated", qk_l2_norm=0),
    **{f"wide values, {n}": partial(delta_net, lead=(1, n), heads=(1, 1), sizes=(24, 136)) for n in (2, 33)},
    "odd sizes": partial(delta_net, lead=(1, 14), heads=(1, 3), sizes=(7, 5)),
    **{f"no state, {n}": partial(delta_net, lead=(2, n), past=False) for n in (1, 20)},
    "strong decays": partial(delta_net, lead=(1, 70), raw=False, strongest=3000),
    "mixed decays": partial(delta_net, lead=(1, 70), raw=False, strongest=30),
    # The state passes f16's range.
    "large values": partial(
        delta_net, lead=(1, 700), heads=(1, 1), sizes=(8, 8), rule="linear", raw=False, size=1e4, scale=0.01
    ),
    **{f"attention, {rule}": partial(attention, rule=rule) for rule in RULES},
    **{f"attention of {n}": partial(attention, tokens=n, sizes=(64, 72), scale=1.0) for n in (1, 45)},
    **{f"more keys than queries, {n}": partial(attention, tokens=n, heads=(2, 6, 6)) for n in (2, 15)},
    "fewer keys than queries": partial(attention, tokens=15, heads=(4, 1, 4), past=False),
    "one beta": partial(attention, tokens=13, rates=1),
    "attention, odd sizes": partial(attention, sizes=(6, 11)),
    "decay and beta": decay_gate,
    "decay alone": partial(decay_gate, rate=False),
    "norm of heads": partial(gated_norm, shape=(2, 9, 256), width=128, epsilon=1e-6),
    "norm of odd rows": partial(gated_norm, shape=(3, 602), width=301, activation="sigmoid"),
    "norm of rank 4": partial(gated_norm, shape=(1, 3, 4, 6), width=6, epsilon=0.5),
}
# ONNX Runtime's CPU kernels refuse these, or lose the smallest decays.
OURS_ALONE = {
    "extreme gates": partial(decay_gate, size=5),
    "one tap": partial(convolution, taps=1),
    "convolution of 0": partial(convolution, tokens=0),
    "channels first, 0": partial(convolution, tokens=0, last=0, past=False),
    "packed, 0": partial(delta_net, lead=(2, 0), packed=True),
    "no state, 0": partial(delta_net, lead=(2, 0), past=False),
    "attention of 0": partial(attention, tokens=0),
    "no sequence": partial(delta_net, lead=(0, 3)),
    **{f"f32 state, {n}": partial(attention, tokens=n, state_type=F32) for n in (1, 20)},
}


def built(fill, dtype=F32):
    net = RecurrentNet(dtype)
    return net.returning(*fill(net))


@on_providers
@each_float
@pytest.mark.parametrize("case", CASES | OURS_ALONE)
def test_floats(target, case, dtype):
    check(target, built((CASES | OURS_ALONE)[case], dtype))


@pytest.mark.targets("cpu-ep")
@pytest.mark.parametrize("variant", ["portable", "avx2"])
@pytest.mark.parametrize("case", ["convolution of 17", "packed, 1", "wide values, 33", "attention, odd sizes"])
def test_narrower_vectors(target, case, variant):
    if variant not in target.variants():
        pytest.skip(f"this CPU does not run {variant}")
    check(target, built(CASES[case], F16), variant=variant)


@pytest.mark.targets("cpu-ort")
@pytest.mark.parametrize("case", CASES)
def test_the_reference_agrees_with_onnx_runtime(target, case):
    net = built(CASES[case])
    Bound(target, open_net(target, net), net).check()


@on_providers
@pytest.mark.parametrize("tokens", [1, 20])
def test_the_state_may_be_left_out(target, tokens):
    net = RecurrentNet(BF16)
    x, _ = convolution(net, tokens)
    check(target, net.returning(x, delta_net(net, (2, tokens))[0]))


def zeros(*shape):
    return np.zeros(shape, F32)


# A good graph, inputs that spoil a run, and what the error says beside the node's name.
BAD_INPUTS = {
    "history of another batch": (convolution, {"x1": zeros(3, 3, 40)}, r"past_state.*\[3, 3, 40\]"),
    "history of other taps": (convolution, {"x1": zeros(2, 2, 40)}, r"past_state.*\[2, 2, 40\]"),
    "other channels": (partial(convolution, last=0), {"x0": zeros(2, 41, 5)}, "41"),
    "a shorter key": (delta_net, {"x1": zeros(2, 2, 2, 32)}, r"key.*\[2, 2, 2, 32\]"),
    "a shorter decay": (delta_net, {"x3": zeros(2, 1, 4)}, r"decay.*\[2, 1, 4\]"),
    "state of another batch": (delta_net, {"x5": zeros(1, 4, 16, 32)}, r"initial_state.*\[1, 4, 16, 32\]"),
    "uneven sequences": (partial(delta_net, lead=(6,)), {"x5": zeros(4, 4, 16, 32)}, "6 tokens.*4 sequences"),
    "state of other heads": (attention, {"x5": zeros(2, 3, 32, 16)}, r"past_state.*\[2, 3, 32, 16\]"),
    "a shorter gate": (partial(gated_norm, shape=(2, 3, 8), width=8), {"x1": zeros(2, 1, 8)}, r"gate.*\[2, 1, 8\]"),
}


@on_providers
@pytest.mark.parametrize("case", BAD_INPUTS)
def test_bad_input_is_named_and_the_session_goes_on(target, case):
    fill, spoiled, cause = BAD_INPUTS[case]
    net = built(fill)
    session = open_net(target, net)
    with pytest.raises(ORT_ERRORS) as error:
        session.run(None, net.feeds | spoiled)
    assert_names(error.value, rf"'{net.outputs[0]}'.*{cause}")
    Bound(target, session, net).check()


DECLINED = {
    "dilation": (partial(convolution, past=False, dilation=2), None, None),
    "state_window": (partial(attention, past=False, state_window=2), None, None),
    "taps": (partial(convolution, taps=5), None, None),
    "weight is not constant": (convolution, 1, zeros(40, 1, 4)),
    "key size": (partial(delta_net, sizes=(136, 8)), None, None),
    "gate_activation": (partial(delta_net, gate_activation="kda"), None, None),
    "each key channel": (partial(delta_net, raw=False), 4, zeros(2, 3, 4, 32)),
    "for each key": (attention, 4, zeros(2, 3, 128)),
    "no use for input beta": (partial(attention, rule="gated"), 5, zeros(2, 3, 4)),
}


@on_providers
@pytest.mark.parametrize("cause", DECLINED)
def test_other_forms_fall_back_and_the_log_says_why(target, cause):
    fill, place, values = DECLINED[cause]
    net = built(lambda net: fill(net)[:1])
    if place:
        net.proto.node[0].input[place] = net.given(values, values.ndim)
    # ONNX Runtime may refuse the node too.
    with captured_log() as log, contextlib.suppress(*ORT_ERRORS):
        open_net(target, net, [net.proto.node[0].op_type], VERBOSE)
    assert_names(log.text, rf"declines .*{net.outputs[0]}.*{cause}")
