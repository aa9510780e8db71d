"""Shared MLPs and sigmoid routers that join a mixture, and the activations that join an MLP's first layer."""

import re

import numpy as np
import pytest

from onnxruntime_ep_nibble.nodes.layers import BF16, F16, Experts

from .net import Net, check, check_logged, each_float, launches, on_providers
from .test_fusion import fusions_and_launches, ids

HIDDEN, INTER = 64, 32


def mlp(net, x, width, activation="swiglu", **settings):
    first = net.dense(x, width, HIDDEN, **settings)
    if activation == "relu2":
        inner = net.op("Mul", *[net.op("Relu", first)] * 2)
    else:
        is_gelu = activation == "geglu"
        gate = net.op("Gelu", first, approximate="tanh") if is_gelu else net.op("Mul", first, net.op("Sigmoid", first))
        inner = net.op("Mul", gate, net.dense(x, width, HIDDEN, **settings))
    return net.dense(inner, HIDDEN, width, **settings)


def mixture(net, x, logits, experts, top_k=2, inter=INTER, **settings):
    return net.layer(Experts(HIDDEN, inter, experts, top_k, net.dtype, **settings), x, logits)


def times(net, x, factor):
    return x if factor == 1 else net.op("Mul", x, net.constant(factor, net.dtype))


def shared(net, rows=3, experts=6, width=INTER, gate=None, factors=(1, 1), own=(), other_input=False, **both):
    """`gate` is how the shared MLP is weighed."""
    x = net.input(1, rows, HIDDEN)
    routed = times(net, mixture(net, x, net.input(rows, experts), experts, **both), factors[0])
    second = mlp(net, net.input(1, rows, HIDDEN) if other_input else x, width, **both | dict(own))
    if gate is None:
        return [times(net, net.op("Add", second, routed), factors[1])]
    logit = net.dense(x, 1, HIDDEN)
    weight = net.op("Sigmoid", logit) if gate == "sigmoid" else logit
    return [times(net, net.op("GatedAdd", routed, second, weight), factors[1])]


def beside(net, rows=1, width=192, own=(), mlp_first=False, **both):
    """Eighty slices of experts, and an MLP of another input."""
    makers = [
        lambda: mixture(net, net.input(1, rows, HIDDEN), net.input(rows, 12), 12, 10, 512, **both),
        lambda: mlp(net, net.input(1, rows, HIDDEN), width, **both | dict(own)),
    ]
    return net.skip_norm(*(make() for make in makers[:: -1 if mlp_first else 1]), net.weight(HIDDEN))


def sigmoid_routed(net, rows=3, experts=40, top_k=5, with_nan=False, **attributes):
    logits = net.normal(1, rows, experts)
    logits[0, :with_nan, 1] = np.nan
    biases = net.constant(net.rng.standard_normal(experts) / 3, np.float32)
    routed = net.op("MoEGroupRouter", net.given(logits), biases, **{"top_k": top_k} | attributes)
    return [mixture(net, net.input(1, rows, HIDDEN), routed, experts, top_k)]


def lone_mlp(net, activation):
    return [mlp(net, net.input(1, 3, HIDDEN), 40, activation, bias=True)]


def assert_launches(target, net, expected):
    count = fusions_and_launches(target, net)[1]
    assert count == expected, f"{count} launches"


@on_providers
@each_float
@pytest.mark.parametrize(
    ("fill", "settings", "expected"),
    [
        (shared, {"rows": 1, "gate": "sigmoid"}, 2),
        (shared, {"rows": 300, "gate": "sigmoid", "factors": (2.5, 1)}, 2),
        (shared, {"rows": 9, "width": 3 * INTER, "factors": (2.5, -0.5), "activation": "geglu"}, 1),
        (shared, {"width": 2 * INTER, "activation": "relu2", "bits": 8, "zeros": True}, 1),
        (shared, {"own": {"bias": True}, "experts": 300}, 1),
        (sigmoid_routed, {"with_nan": True}, 1),
        (sigmoid_routed, {"rows": 40, "n_group": 2, "topk_group": 2}, 1),
        (lone_mlp, {"activation": "geglu"}, 2),
        (lone_mlp, {"activation": "relu2"}, 2),
    ],
    ids=lambda value: None if isinstance(value, int) else ids(value),
)
def test_the_nodes_become_few_layers(target, fill, settings, expected, dtype):
    net = Net(dtype)
    assert_launches(target, net.returning(*fill(net, **settings)), expected)


@on_providers
@pytest.mark.parametrize(
    ("fill", "settings", "expected"),
    [
        (shared, {"other_input": True}, 4),
        (shared, {"width": INTER + 8}, 4),
        (shared, {"own": {"activation": "geglu"}}, 4),
        (shared, {"own": {"bits": 8}}, 4),
        (shared, {"own": {"zeros": True}}, 4),
        (shared, {"width": 2 * INTER, "own": {"bias": True}}, 4),
        (shared, {"width": 2 * INTER, "block": 64}, 4),
        (shared, {"width": 2 * INTER, "zeros": True}, 4),
        (shared, {"gate": "plain"}, 5),
        (sigmoid_routed, {"n_group": 4, "topk_group": 2}, 2),
        (sigmoid_routed, {"router_sentinel": -1.0}, 2),
    ],
    ids=lambda value: None if isinstance(value, int) else ids(value),
)
def test_a_look_alike_stays_apart(target, fill, settings, expected):
    net = Net()
    assert_launches(target, net.returning(*fill(net, **settings)), expected)


@on_providers
@pytest.mark.parametrize("experts", [256, 512, 1024])
def test_a_token_takes_a_norm_and_a_mixture_that_routes_itself(target, experts):
    net = Net(F16)
    x = net.op("SimplifiedLayerNormalization", net.input(1, 1, HIDDEN), net.weight(HIDDEN))
    # The biases keep the logits further apart than rounding moves them.
    logits = net.op(
        "Add",
        net.op("MatMul", x, net.constant(net.normal(HIDDEN, experts) / F16.type(4096))),
        net.constant(net.rng.permutation(experts) / 16, F16),
    )
    routed = mixture(net, x, net.op("Reshape", logits, net.constant([-1, experts])), experts, 10)
    gate = net.op("Sigmoid", net.op("MatMul", x, net.constant(net.normal(HIDDEN, 1) / F16.type(8))))
    net.returning(net.op("GatedAdd", routed, mlp(net, x, INTER), gate))
    if experts < 1024:
        assert_launches(target, net, 2)
    log = check_logged(target, net)
    assert not target.on_gpu or log.count("self-routed") == 2, log


@on_providers
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize(
    ("settings", "slices"),
    [
        ({}, "83"),
        ({"mlp_first": True, "activation": "relu2", "bits": 8, "zeros": True, "bias": True}, "83"),
        ({"own": {"bits": 8}}, "83"),
        ({"bits": 8, "own": {"bits": 4}}, "80"),
        ({"width": 200}, "80"),
        ({"width": 4096}, "80"),
        ({"block": 16}, None),
        ({"rows": 2}, None),
    ],
    ids=str,
)
def test_a_tokens_small_experts_run_in_slices_with_an_mlp_beside_them(target, settings, slices, dtype):
    net = Net(dtype)
    check(target, net.returning(*beside(net, **settings)), skews=(1,))
    found = re.findall(r"slices=(\d+)", check_logged(target, net))
    # Which shapes do depends on the GPU.
    assert target.backend != "mock" or found == [slices] * bool(slices), found


@on_providers
@pytest.mark.parametrize("experts", [40, 300])
def test_slices_take_a_sigmoid_router_and_a_gated_shared_mlp(target, experts):
    net = Net(F16)
    x = net.input(1, 1, HIDDEN)
    biases = net.constant(net.rng.standard_normal(experts) / 3, np.float32)
    logits = net.op("MoEGroupRouter", net.input(1, 1, experts), biases, top_k=18)
    routed = times(net, mixture(net, x, logits, experts, 18, 256), 2.5)
    net.returning(net.op("GatedAdd", routed, mlp(net, x, 512), net.op("Sigmoid", net.dense(x, 1, HIDDEN))))
    log = check_logged(target, net)
    assert target.backend != "mock" or "slices=80" in log, log


@on_providers
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize(
    ("rows", "gate", "slices"),
    [(1, None, "83"), (1, (1, 1, 1), "83"), (1, (1, 2, 1), "80"), (3, None, None), (3, (1, 3, 1), None)],
    ids=str,
)
def test_slices_add_a_shared_mlp_of_another_format(target, rows, gate, slices, dtype):
    net = Net(dtype)
    x = net.input(1, rows, HIDDEN)
    routed = times(net, mixture(net, x, net.input(rows, 12), 12, 10, 512, zeros=True), 2.5)
    second = mlp(net, x, 192, bits=8, block=64)
    if gate:
        net.returning(net.op("GatedAdd", routed, second, net.op("Sigmoid", net.input(*gate))))
    else:
        net.returning(net.op("Add", second, routed))
    check(target, net, skews=(1,))
    log = check_logged(target, net)
    if target.backend == "mock":
        assert re.findall(r"slices=(\d+)", log) == [slices] * bool(slices), log
        assert launches(log)[0][0] == (1 if slices == "83" else 4), log
