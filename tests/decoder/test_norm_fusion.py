"""Chains of norms, and narrow layers after a norm, in one launch."""

import numpy as np
import pytest

from .net import Bound, Net, check, each_float, on_providers, open_net
from .test_fusion import fusions_and_launches, ids

ROWS, WIDTH = 3, 272


def norm(net, x, width=WIDTH, epsilon=1e-5):
    return net.op("SimplifiedLayerNormalization", x, net.weight(width), epsilon=epsilon)


def matmul(net, x, channels, width=WIDTH):
    return net.op("MatMul", x, net.constant((net.normal(width, channels) / width**0.5).astype(net.dtype)))


def fan_out(net, rows=ROWS, width=WIDTH, twins=2, channels=(9, 5), side=0, exposed=False, **twin):
    """A norm joins the residual. Their sum has several norms, and layers read the last."""
    terms = [net.input(1, rows, width) for _ in range(2)]
    terms[side] = norm(net, terms[side], width, epsilon=0.5)
    first, total = net.skip_norm(*terms, net.weight(width))
    outputs = [first, *(norm(net, total, width, **twin) for _ in range(twins))]
    return [total, *outputs, *(matmul(net, outputs[-1], n, width) for n in channels), *[terms[side]] * exposed]


def fan_in(net, rows=ROWS, width=WIDTH, side=0, bias=False, with_sum=False, both=False, shared_skip=False):
    """The norm of the sum of two norms joins the residual, and a constant scales that."""
    lead = [(2, rows), (rows,) if shared_skip else (2, rows)]
    parts = [
        norm(net, net.input(*shape, width), width, epsilon) for shape, epsilon in zip(lead, (0.5, 2.0), strict=True)
    ]
    inner, inner_sum = net.skip_norm(*parts, *(net.weight(width) for _ in range(1 + bias)))
    if not with_sum:
        del net.proto.node[-1].output[1:]
    residual = net.input(2, rows, width)
    terms = [inner, norm(net, residual, width) if both else residual][:: -1 if side else 1]
    terms = [
        net.op("Mul", term, net.constant(factor, net.dtype)) for term, factor in zip(terms, (0.75, -2), strict=True)
    ]
    return [*net.skip_norm(*terms, net.weight(width), net.weight(width)), *[inner_sum] * with_sum]


def narrow(net, rows=1, channels=(4,), quantized=False):
    x = norm(net, net.input(1, rows, WIDTH))
    return [x, *(net.dense(x, n, WIDTH, bias=True) if quantized else matmul(net, x, n) for n in channels)]


def count_launches(target, net):
    return fusions_and_launches(target, net)[1]


@on_providers
@each_float
@pytest.mark.parametrize(
    ("fill", "settings"),
    [
        (fan_out, {}),
        (fan_out, {"side": 1, "twins": 0, "channels": (17,), "width": 275}),
        (fan_out, {"rows": 1, "width": 4200, "twins": 1}),
        (fan_in, {}),
        (fan_in, {"side": 1, "shared_skip": True, "width": 37}),
        (fan_in, {"rows": 1, "width": 4200}),
        (narrow, {"channels": (4, 3), "quantized": True}),
    ],
    ids=lambda value: None if isinstance(value, int) else ids(value),
)
def test_it_takes_one_launch(target, fill, settings, dtype):
    net = Net(dtype)
    check(target, net.returning(*fill(net, **settings)), skews=(1,))
    count = count_launches(target, net)
    assert count == 1, f"{count} launches"


@on_providers
@pytest.mark.parametrize(
    ("fill", "settings", "expected"),
    [
        (fan_out, {"exposed": True}, 2),
        (fan_out, {"twins": 3, "channels": ()}, 2),
        (fan_out, {"twins": 1, "epsilon": 0.5}, 2),
        (fan_out, {"channels": (3, 4, 5)}, 2),
        (fan_out, {"rows": 0}, 0),
        (fan_in, {"bias": True}, 2),
        (fan_in, {"with_sum": True}, 2),
        (fan_in, {"both": True}, 2),
        (fan_in, {"both": True, "side": 1}, 2),
        (narrow, {"channels": (18,)}, 2),
        (narrow, {"channels": (5,), "quantized": True}, 2),
    ],
    ids=lambda value: None if isinstance(value, int) else ids(value),
)
def test_what_the_launch_has_no_form_for_stays_apart(target, fill, settings, expected):
    net = Net()
    count = count_launches(target, net.returning(*fill(net, **settings)))
    assert count == expected, f"{count} launches"


@on_providers
@pytest.mark.parametrize(("width", "on_gpu"), [(WIDTH, 1), (WIDTH + 3, 3)])
def test_for_many_rows_that_are_not_aligned_a_gpu_runs_narrow_layers_as_gemms(target, width, on_gpu):
    net = Net()
    count = count_launches(target, net.returning(*fan_out(net, rows=90, width=width)))
    assert count == (on_gpu if target.on_gpu else 1), f"{count} launches"


@pytest.mark.targets("cpu-ep")
@each_float
@pytest.mark.parametrize("width", [WIDTH, WIDTH + 5])
def test_on_a_cpu_a_row_has_the_same_bits_among_any_number_of_rows(target, width, dtype):
    net = Net(dtype)
    net.returning(*fan_out(net, rows=91, width=width))
    for variant in target.variants():
        session = open_net(target, net, variant=variant)
        together = Bound(target, session, net).check()
        for rows in (slice(5, 6), slice(6, 8), slice(81, 90)):
            apart = Bound(target, session, net, {name: x[:, rows].copy() for name, x in net.feeds.items()}).run()
            for name, found in apart.items():
                np.testing.assert_array_equal(found, together[name][:, rows], f"{variant}: {name}")
