"""Graphs of several nodes, which the provider cuts into regions."""

import copy
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import TensorProto, helper

from onnxruntime_ep_nibble._log import VERBOSE, captured_log
from onnxruntime_ep_nibble.nodes.layers import Experts

from ..ops.checks import ORT_ERRORS, assert_names
from .net import Bound, Net, check, check_logged, each_float, on_providers, open_net, verbose

WIDTH = 64


def block(net, rows=3):
    """A decoder's layer without its attention. Every expert is chosen, so that rounding cannot change the choice."""
    residual = net.op("Gather", net.weight(11, WIDTH), net.given(net.rng.integers(11, size=(1, rows))))
    x = net.op("Add", net.dense(net.input(1, rows, WIDTH), WIDTH, WIDTH), net.weight(WIDTH))
    x, residual = net.skip_norm(residual, net.op("Mul", x, net.constant(0.75, net.dtype)), net.weight(WIDTH))
    router = net.constant(net.normal(WIDTH, 3) / net.dtype.type(8))
    logits = net.op("Reshape", net.op("MatMul", x, router), net.constant([-1, 3]))
    x = net.layer(Experts(hidden=WIDTH, inter=32, experts=3, top_k=3, dtype=net.dtype), x, logits)
    return net.returning(*net.skip_norm(residual, x, net.weight(WIDTH)))


@on_providers
@each_float
@pytest.mark.parametrize("rows", [0, 1, 19])
def test_a_layer_is_ours_alone(target, dtype, rows):
    check(target, block(Net(dtype), rows))


@on_providers
def test_one_session_follows_changing_sizes(target):
    net = block(Net())
    session = open_net(target, net)
    for rows in (2, 70, 0, 1, 2, 71):
        feeds = {"x0": net.rng.integers(11, size=(1, rows)), "x1": net.normal(1, rows, WIDTH)}
        net.judge(target, feeds, dict(zip(net.outputs, session.run(None, feeds), strict=True)))


@on_providers
def test_our_nodes_and_others_alternate(target):
    net = Net()
    x = net.input(3, WIDTH)
    for _ in range(3):
        x = net.op("Add", net.dense(net.op("Atan", x), WIDTH, WIDTH), x)
    check(target, net.returning(net.op("Sigmoid", x)), elsewhere=["Atan"] * 3)


@on_providers
def test_light_nodes_between_others_are_not_worth_a_region(target):
    net = Net()
    net.returning(net.op("Abs", net.op("Sigmoid", net.op("Atan", net.input(3, WIDTH)))))
    log = check_logged(target, net, elsewhere=["Atan", "Sigmoid", "Abs"])
    assert_names(log, "declines Sigmoid node .*cost more")


@on_providers
def test_light_nodes_in_bf16_are_taken_because_the_cpu_provider_lacks_them(target):
    net = Net()
    narrow = net.op("Cast", net.op("Atan", net.input(3, WIDTH)), to=TensorProto.BFLOAT16)
    check(target, net.returning(net.op("Sigmoid", narrow)), elsewhere=["Atan"])


@on_providers
def test_a_path_leaves_a_region_and_comes_back(target):
    """One region for all of our nodes would wait for itself."""
    net = Net()

    def mixed(kind, near, far):
        return net.op(kind, near, net.dense(far, WIDTH, WIDTH))

    a, b = (net.op("Sigmoid", net.dense(net.input(3, WIDTH), WIDTH, WIDTH)) for _ in range(2))
    left, right = mixed("Mul", a, net.op("Atan", b)), mixed("Sub", b, net.op("Abs", a))
    check(target, net.returning(mixed("Add", left, net.op("Atan", right)), right), elsewhere=["Abs", "Atan", "Atan"])


@on_providers
def test_integers_cross_between_providers(target):
    net = Net()
    indices = net.op("Sub", net.op("Abs", net.given([[3, 9, 1]])), net.constant(2))
    rows = net.dense(net.op("Gather", net.weight(11, WIDTH), indices), 40, WIDTH)
    check(target, net.returning(rows, net.op("Abs", net.op("Shape", rows))), elsewhere=["Abs", "Abs"])


@on_providers
def test_the_mask_prologue(target):
    net = Net()
    mask, ones = net.given(np.tril(np.ones((3, 7), np.int64), 2)), net.constant([1])
    last = net.op("Sub", net.op("ReduceSum", mask, ones, keepdims=0), ones)
    total = net.op("Gather", net.op("Shape", mask), net.constant(1))
    check(target, net.returning(*(net.op("Cast", x, to=TensorProto.INT32) for x in (last, total))))


@on_providers
@each_float
def test_outputs_are_also_used_inside(target, dtype):
    net = Net(dtype)
    first = net.dense(net.input(3, WIDTH), 40, WIDTH)
    second = net.op("Sigmoid", first)
    check(target, net.returning(net.op("Mul", first, second), second, first))


@on_providers
@each_float
def test_a_tensor_is_used_twice(target, dtype):
    net = Net(dtype)
    x, gain = net.input(1, 3, 37), net.weight(37)
    square = net.op("Mul", x, x)
    normed, total = net.skip_norm(square, square, gain)
    check(target, net.returning(net.op("Add", net.op("Mul", normed, gain), net.op("Add", total, x))))


@on_providers
def test_a_constant_is_a_matrix_and_a_table(target):
    net = Net()
    shared = net.weight(40, 40)
    check(target, net.returning(net.op("MatMul", net.op("Gather", shared, net.given([3, 39, 0])), shared)))


@on_providers
def test_a_view_outlives_the_tensor_that_it_was_made_of(target):
    net = Net()
    x = net.input(4, 6)
    view = net.op("Reshape", net.op("Sigmoid", x), net.constant([2, 12]))
    later = net.op("Reshape", x, net.constant([2, 12]))
    for _ in range(4):  # Each of these could take the memory of a tensor that is thought dead.
        later = net.op("Sub", net.op("Sigmoid", later), later)
    check(target, net.returning(net.op("Mul", view, later)))


@on_providers
def test_several_outputs_are_views_of_one_tensor(target):
    net = Net()
    x = net.input(4, 6)
    y = net.op("Sigmoid", x)
    views = [net.op("Reshape", of, net.constant(shape)) for of, shape in [(y, [-1]), (y, [3, 8]), (x, [2, 12])]]
    check(target, net.returning(*views, y, net.op("Add", views[2], views[2])))


def choice(net, condition=None):
    """Regions before and after an If, whose branches read a tensor and constants of the graph around them.

    With a `condition`, the same nodes in a row: those of that branch.
    """
    bias = net.weight(WIDTH)
    outer, branches = net.op("Add", net.dense(net.input(3, WIDTH), WIDTH, WIDTH), bias), {}
    for taken, kind in {True: "Add", False: "Mul"}.items():
        branches[taken] = net.op(kind, net.dense(outer, WIDTH, WIDTH), bias)
    last = net.dense(branches[bool(condition)], WIDTH, WIDTH)
    net.returning(net.op("Sub", last, bias))
    if condition is None:
        nodes, graphs = copy.deepcopy(list(net.proto.node)), {}
        for key, body in {"then_branch": nodes[2:4], "else_branch": nodes[4:6]}.items():
            result = helper.make_tensor_value_info(body[-1].output[0], TensorProto.FLOAT, None)
            graphs[key] = helper.make_graph(body, key, [], [result])
        nodes[2:6] = [helper.make_node("If", [net.given(True)], ["chosen"], **graphs)]
        nodes[3].input[0] = "chosen"
        del net.proto.node[:]
        net.proto.node.extend(nodes)
    return net


@on_providers
def test_the_branches_of_an_if(target):
    """Within them, only the quantized operators are ours."""
    net = choice(Net())
    session = open_net(target, net, elsewhere=["If", "Add", "Mul"])
    for condition in (True, False, True, True, True, False):
        feeds = {"x0": net.normal(3, WIDTH)}
        found = session.run(None, feeds | {"x1": np.array(condition)})
        choice(Net(), condition).judge(target, feeds, dict(zip(net.outputs, found, strict=True)))


@on_providers
@pytest.mark.parametrize("replay", [1, 0])
def test_threads_on_one_session_get_the_bits_of_a_run_alone(target, replay):
    net = block(Net())
    session, jobs = open_net(target, net, replay=replay), []
    for thread in range(12):
        rows = 1 + thread % 3
        feeds = {"x0": net.rng.integers(11, size=(1, rows)), "x1": net.normal(1, rows, WIDTH)}
        bound = Bound(target, session, net, feeds)
        jobs.append((bound, bound.check(), feeds))

    def repeat(job):
        bound, alone, feeds = job
        runs = [bound.run() for _ in range(8)]
        runs += [dict(zip(net.outputs, session.run(None, feeds), strict=True)) for _ in range(8)]
        return sum(not np.array_equal(run[name], alone[name]) for run in runs for name in alone)

    with ThreadPoolExecutor(len(jobs)) as pool:
        wrong = list(pool.map(repeat, jobs))
    assert not any(wrong), f"wrong outputs, by thread: {wrong}"


@on_providers
def test_a_plan_is_kept_until_a_shape_or_an_integer_that_it_depends_on_changes(target):
    net = Net()
    table = net.op("Gather", net.input(6, 4), net.given([0, 5]))
    net.returning(net.op("Sigmoid", net.op("Reshape", table, net.given([2, 4]))))
    bound = Bound(target, open_net(target, net, log_level=VERBOSE), net)

    def plan(**changes):
        bound.write(net.like_feeds() | {name: np.array(values) for name, values in changes.items()})
        with captured_log() as log:
            bound.check(verbose())
        return re.findall(r"plan=(\w+)", log.text)

    assert plan() == ["new"]
    # A binding may bring a GPU's inputs to a new address each time, but soon runs out of those.
    assert [plan(x1=[index, 1], x2=[-1, 4]) for index in range(6)][-1] == ["kept"]
    for changes, cause in [({"x1": [6, 1]}, "index 6"), ({"x2": [3, 4]}, "cannot be reshaped")]:
        with pytest.raises(ORT_ERRORS, match=cause):
            plan(**changes)
    session = open_net(target, net)
    for shape in ([2, 4], [4, 2], [2, 4]):
        feeds = net.feeds | {"x2": np.array(shape)}
        net.judge(target, feeds, dict(zip(net.outputs, session.run(None, feeds), strict=True)))
