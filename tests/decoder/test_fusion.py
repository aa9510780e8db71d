"""Each fusion on and off, and the look-alikes that must stay apart."""

import re

import numpy as np
import pytest

from onnxruntime_ep_nibble.nodes.layers import Experts

from .net import Bound, Net, check, check_logged, each_float, launches, on_providers, open_net

ROWS, K, N = 5, 64, 40


def bias(net, shape=(N,), constant=True, swap=False, matmul=False, also=None):
    x = net.input(1, ROWS, K)
    product = net.op("MatMul", x, net.weight(K, N)) if matmul else net.dense(x, N, K)
    terms = [product, (net.weight if constant else net.input)(*shape)]
    return [net.op("Add", *terms[:: -1 if swap else 1]), *_uses(net, product, also)]


def scale(net, shape=(), constant=True, swap=False, place=1, also=None):
    terms = [net.input(1, ROWS, N), net.input(1, ROWS, N)]
    factors = [terms[place], (net.weight if constant else net.input)(*shape)]
    terms[place] = net.op("Mul", *factors[:: -1 if swap else 1])
    return [*net.skip_norm(*terms, net.weight(N)), *_uses(net, terms[place], also)]


def scaled_gemm(net, factor=-0.3, shape=(), matmul=False, also=None, **settings):
    x = net.input(1, ROWS, K)
    product = net.op("MatMul", x, net.weight(K, N)) if matmul else net.dense(x, N, K, **settings)
    return [net.op("Mul", product, net.constant(np.full(shape, factor), net.dtype)), *_uses(net, product, also)]


def routed(net, rows=2, width=K, experts=6, skip=True, matmul=False, source=0, scaled=False, mixed=True, **settings):
    """Every expert is chosen, so that rounding cannot change the choice."""
    terms, gain = [net.input(1, rows, width) for _ in range(1 + skip)], net.weight(width)
    made = net.skip_norm(*terms, gain) if skip else [net.op("SimplifiedLayerNormalization", *terms, gain)]
    if matmul:
        logits = net.op("MatMul", made[source], net.constant(net.normal(width, experts) / net.dtype.type(width**0.5)))
    else:
        logits = net.dense(made[source], experts, width, **settings)
    if scaled:
        logits = net.op("Mul", logits, net.constant(0.5, net.dtype))
    logits = net.op("Reshape", logits, net.constant([-1, experts]))
    mixture = Experts(hidden=width, inter=32, experts=experts, top_k=min(experts, 6), dtype=net.dtype)
    return [net.layer(mixture, made[0], logits) if mixed else made[0], logits, *made[1:]]


def gated(net, rows=ROWS, swap=False, same_input=True, silu=True, also=None, exposed="gate", up=(), down=True, **both):
    x = net.input(1, rows, K)
    parts = {"gate": net.dense(x, N, K, **both)}
    parts["up"] = net.dense(x if same_input else net.input(1, rows, K), N, K, **both | dict(up))
    parts["sigmoid"] = net.op("Sigmoid", parts["gate"])
    order = -1 if swap else 1
    parts["silu"] = net.op("Mul", *[parts["gate"] if silu else net.input(1, rows, N), parts["sigmoid"]][::order])
    product = net.op("Mul", *[parts["silu"], parts["up"]][::order])
    return [net.dense(product, K, N) if down else product, *_uses(net, parts[exposed], also)]


def _uses(net, tensor, also):
    """A second use, for which the tensor must still exist."""
    return [] if also is None else [tensor if also == "output" else net.op("Sub", tensor, net.weight(N))]


def ids(value):
    return value.__name__ if callable(value) else ",".join(f"{key}={x}" for key, x in value.items())


def fusions_and_launches(target, net, **options):
    log = check_logged(target, net, **options)
    # Element-wise nodes join one another anywhere: test_formulas.py has those.
    return len(re.findall(r"fused \w+ node \S+ into (?!Mul |Sub )", log)), sum(n for n, _ in launches(log))


@on_providers
@each_float
@pytest.mark.parametrize(
    ("fill", "settings"),
    [
        (bias, {}),
        (bias, {"swap": True}),
        (bias, {"matmul": True}),
        (scale, {}),
        (scale, {"swap": True, "place": 0}),
        (scaled_gemm, {"bias": True}),
        (scaled_gemm, {"matmul": True}),
        (routed, {"bias": True, "scaled": True}),
        (routed, {"matmul": True, "skip": False, "rows": 1}),
        (routed, {"width": 4192, "bits": 8, "zeros": True, "experts": 3, "rows": 1}),
        (gated, {}),
        (gated, {"swap": True, "rows": 1}),
        (gated, {"bits": 8, "zeros": True, "rows": 70}),
    ],
    ids=ids,
)
def test_a_fusion_saves_launches_and_keeps_the_answer(target, fill, settings, dtype):
    net = Net(dtype)
    net.returning(*fill(net, **settings))
    (fused, few), (unfused, many) = (fusions_and_launches(target, net, fusion=on) for on in (1, 0))
    assert fused > 0 == unfused and 0 < few < many, f"{fused} fusions, {few} launches; off: {unfused}, {many}"


@on_providers
@pytest.mark.parametrize(
    ("fill", "settings"),
    [
        (bias, {"constant": False}),
        (bias, {"shape": (ROWS, N)}),
        (bias, {"shape": (ROWS, 1)}),
        (bias, {"also": "output"}),
        (bias, {"also": "input"}),
        (scale, {"constant": False}),
        (scale, {"shape": (N,)}),
        (scale, {"also": "output"}),
        (scale, {"also": "input"}),
        (scaled_gemm, {"shape": (N,)}),
        (scaled_gemm, {"factor": 1e30}),
        (scaled_gemm, {"also": "output"}),
        (routed, {"source": 1}),
        (routed, {"mixed": False}),
        (gated, {"same_input": False}),
        (gated, {"silu": False}),
        (gated, {"up": {"bits": 8}}),
        (gated, {"up": {"block": 64}}),
        *((gated, {"also": "output", "exposed": part}) for part in ("gate", "up", "sigmoid", "silu")),
        *((gated, {"also": "input", "exposed": part}) for part in ("gate", "silu")),
    ],
    ids=ids,
)
def test_a_look_alike_is_not_fused(target, fill, settings):
    net = Net()
    fused, count = fusions_and_launches(target, net.returning(*fill(net, **settings)))
    assert fused == 0 < count, f"{fused} fusions, {count} launches"


@on_providers
@pytest.mark.parametrize(
    ("fill", "settings"),
    [
        (bias, {"shape": (1, 1, 1, N)}),  # It adds an axis.
        (bias, {"shape": ()}),
        (scale, {"shape": (1, 1, 1)}),
        (scaled_gemm, {"factor": 0}),
        (routed, {"rows": 0}),
        (routed, {"bits": 2}),
        (routed, {"experts": 300, "rows": 1}),
        (gated, {"bias": True}),
        (gated, {"up": {"bias": True}}),
        (gated, {"up": {"zeros": True}}),
        (gated, {"rows": 0}),
        (gated, {"down": False}),
    ],
    ids=ids,
)
def test_a_borderline_case_is_right_whether_fused_or_not(target, fill, settings):
    net = Net()
    check(target, net.returning(*fill(net, **settings)))


@on_providers
def test_on_a_gpu_a_router_leaves_the_norms_launch_for_many_rows(target):
    net = Net()
    session = open_net(target, net.returning(*routed(net, bias=True)))
    for rows in (1, 200, 2):
        Bound(target, session, net, {name: net.normal(1, rows, K) for name in net.feeds}).check()
    many = Net()
    many.returning(*routed(many, rows=200, width=100, matmul=True, mixed=False))  # Its rows are not aligned.
    assert len({fusions_and_launches(target, many, fusion=on)[1] for on in (1, 0)}) == (1 if target.on_gpu else 2)


@pytest.mark.targets("cuda-ep", "mock-ep")
@each_float
@pytest.mark.parametrize(
    "settings",
    [
        {"rows": 177, "bias": True, "width": 384},
        {"rows": 33, "experts": 35, "width": 1608, "matmul": True},
        {"rows": 200, "experts": 16, "width": 1024, "bits": 8, "skip": False},
    ],
    ids=ids,
)
def test_a_gpu_runs_the_router_of_a_batch_without_a_gemm(target, dtype, settings):
    net = Net(dtype)
    net.returning(*routed(net, mixed=False, **settings))
    assert fusions_and_launches(target, net)[1] == 2  # The other copies the reshaped logits.


@on_providers
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("first", [0, 2], ids=["scaled first", "biased first"])
def test_fusions_in_a_row_keep_every_term(target, has_bias, first):
    net = Net()
    x = net.dense(net.input(1, ROWS, K), N, K, bias=has_bias)
    for kind, shape in [("Mul", ()), ("Mul", ()), ("Add", (N,)), ("Add", (N,)), ("Mul", ()), ("Mul", ())][first:]:
        x = net.op(kind, x, net.weight(*shape))
    check(target, net.returning(*net.skip_norm(x, x, net.weight(N), net.weight(N))))
