"""Element-wise nodes that become one launch, and parts of a tensor that are read where they lie."""

import numpy as np
import pytest
from onnx import TensorProto

from .net import Net, check, check_logged, each_float, launches, on_providers

WIDTH = 24


def parts(net, rows, count, x=None):
    more = [f"part{index}" for index in range(1, count)]
    return [net.op("Split", x or net.input(2, rows, count * WIDTH), more=more, axis=-1, num_outputs=count), *more]


def soft_cap(net):
    cap = net.constant(2, net.dtype)
    return [net.op("Mul", net.op("Tanh", net.op("Div", net.input(3, WIDTH), cap)), cap)]


def squared(net):
    positive = net.op("Relu", net.input(3, WIDTH))
    return [net.op("Mul", positive, positive)]


def gated_parts(net):
    x, y, z = parts(net, 3, 3)
    total = net.op("Add", y, net.op("Mul", x, net.weight(WIDTH)))
    return [net.op("Mul", total, net.op("Mul", z, net.op("Sigmoid", z)))]


def mixed_types(net):
    wide = net.op("Cast", net.input(3, WIDTH), to=TensorProto.FLOAT)
    product = net.op("Mul", wide, net.constant(np.linspace(-2, 2, WIDTH), np.float32))
    return [net.op("Cast", product, to=net.proto.input[0].type.tensor_type.elem_type)]


def read_twice(net):
    gate = net.op("Sigmoid", net.input(3, WIDTH))
    return [net.op("Neg", gate), gate]


def too_many_inputs(net):
    total = net.input(3, WIDTH)
    for _ in range(5):
        total = net.op("Sub", total, net.input(WIDTH))
    return [total]


def too_deep(net):
    x = total = net.input(3, WIDTH)
    for _ in range(5):
        total = net.op("Sub", x, net.op("Tanh", total))
    return [total]


def heads_of_a_part(net):
    heads = net.op("Reshape", parts(net, 3, 2)[1], net.constant([0, 0, 3, 8]))
    return [net.op("Mul", heads, net.weight(3, 1))]


def rows_across_a_part(net):
    """The new rows do not end where the part's do, so it is copied first."""
    return [net.op("Neg", net.op("Reshape", parts(net, 3, 2)[0], net.constant([-1, 16])))]


def part_of_a_part(net):
    whole = parts(net, 3, 2, net.input(2, 3, 4 * WIDTH))[1]
    return [net.op("Add", net.op("Split", whole, more=["second"], axis=-1, num_outputs=2), "second")]


def part_for_a_layer(net, rows):
    return [net.op("MatMul", parts(net, rows, 2, net.input(1, rows, 2 * WIDTH))[1], net.weight(WIDTH, 8))]


def part_outlives_a_later_tensor(net):
    first, second = parts(net, 3, 2, net.op("Neg", net.input(2, 3, 2 * WIDTH)))
    return [net.op("Add", net.op("Softmax", net.op("Softmax", first)), second)]


LAUNCHES = {
    soft_cap: 1,
    squared: 1,
    gated_parts: 1,
    mixed_types: 1,
    read_twice: 2,
    too_many_inputs: 2,
    too_deep: 2,
    heads_of_a_part: 1,
    rows_across_a_part: 2,
    part_of_a_part: 1,
    part_outlives_a_later_tensor: 4,
}


@on_providers
@each_float
@pytest.mark.parametrize("fill", LAUNCHES)
def test_right_in_few_launches(target, fill, dtype):
    net = Net(dtype)
    net.returning(*fill(net))
    assert [count for count, _ in launches(check_logged(target, net))] == [LAUNCHES[fill]]
    check(target, net, fusion=0)


@on_providers
@pytest.mark.parametrize(("rows", "count"), [(1, 1), (3, 2)])
def test_a_layer_gets_a_copy_of_a_part_only_with_several_rows(target, rows, count):
    net = Net()
    net.returning(*part_for_a_layer(net, rows))
    assert [found for found, _ in launches(check_logged(target, net))] == [count]


def ranked(net):
    scores = net.op("Reshape", net.input(3, WIDTH), net.constant([-1, WIDTH]))
    net.op("TopK", scores, net.constant([4]), more=["best"])
    return scores


@on_providers
def test_a_router_picks_by_the_indices_of_a_top_k(target):
    net = Net()
    scores = ranked(net)
    picked = net.op("GatherElements", net.input(3, WIDTH), "best", axis=1)
    check(target, net.returning(net.op("ScatterElements", scores, "best", picked, axis=1)))


@on_providers
def test_a_top_k_whose_indices_the_host_needs_is_left(target):
    net = Net()
    ranked(net)
    rows = net.op("Gather", net.weight(WIDTH, 32), "best")
    check(target, net.returning(net.dense(rows, 8, 32)), elsewhere=["Reshape", "TopK"])
