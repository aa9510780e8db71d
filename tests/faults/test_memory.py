"""Fault: the weights are held two or three times over."""

import numpy as np
import pytest

from onnxruntime_ep_nibble.nodes.graph import Graph
from onnxruntime_ep_nibble.nodes.layers import F16, Experts

from ..memory import MIB, OUT_OF_MEMORY, Driver, host_bytes, large_model, mock_capacity, resident_bytes, small_session
from ..ops.checks import ORT_ERRORS

MOST_MEMORY_PER_WEIGHT_BYTE = 1.15


@pytest.mark.alone
@pytest.mark.targets("cuda-ep")
def test_copies_of_the_weights_on_the_gpu(target, tmp_path):
    model, size = large_model(tmp_path)
    small_session(target, Experts())  # the context and the kernels' code are not the weights' cost
    driver = Driver()
    before = driver.free_bytes()
    session = target.session(model)
    ratio = (before - driver.free_bytes()) / size
    print(f"device memory after load: {ratio:.3f} times the weights' {size / MIB:.0f} MiB", flush=True)
    assert 0.95 <= ratio <= MOST_MEMORY_PER_WEIGHT_BYTE, f"{ratio:.3f} times the weights"
    del session
    assert before - driver.free_bytes() <= 0.05 * size, "the weights outlive their session"


@pytest.mark.alone
@pytest.mark.targets("mock-ep")
def test_copies_of_the_weights_while_loading(target, tmp_path):
    (model, size), all_on_gpu = large_model(tmp_path), {"host_experts": "0"}
    with mock_capacity(MOST_MEMORY_PER_WEIGHT_BYTE * size):
        for _ in range(2):  # the second fits only if the first gave everything back
            target.session(model, all_on_gpu)
    with mock_capacity(0.9 * size), pytest.raises(ORT_ERRORS, match=OUT_OF_MEMORY):
        target.session(model, all_on_gpu)


def zero_feeds(session, rows):
    return {given.name: np.zeros((rows, given.shape[1]), F16) for given in session.get_inputs()}


@pytest.mark.alone
@pytest.mark.targets("cpu-ep", "cpu-custom_op")
def test_copies_of_the_weights_on_the_host(target, tmp_path):
    """Neither a load nor the runs of a decode and a prefill may leave a second copy."""
    model, size = large_model(tmp_path)
    small_session(target, Experts())
    before = resident_bytes()
    session = target.session(model)
    for rows in (1, 40):
        session.run(None, zero_feeds(session, rows))
    ratio = (resident_bytes() - before) / size
    assert 0.95 <= ratio <= MOST_MEMORY_PER_WEIGHT_BYTE, f"{ratio:.3f} times the weights"
    del session
    assert resident_bytes() - before <= 0.05 * size, "the weights outlive their session"


@pytest.mark.large
@pytest.mark.alone
@pytest.mark.targets("cpu-ep", "cpu-custom_op", "cuda-ep", "cuda-custom_op")
def test_copies_of_the_weights_of_a_large_model(target, tmp_path):
    """816 MiB of experts, after a decode and a prefill. `pytest -s` shows the figures."""
    layer, rng = Experts(hidden=2048, inter=2048, experts=32, block=64), np.random.default_rng(0)
    graph, node, wires = Graph(tmp_path), layer.node(rng), {}
    for role, like in layer.feeds(rng, 1).items():
        graph.input(wires.setdefault(role, role), like)
    for index in range(4):
        graph.add(f"node{index}", node, wires, f"y{index}")
        graph.output(f"y{index}", F16)
    model, size = graph.model(), 4 * sum(array.nbytes for array in node.inputs.values())
    del graph, node
    small_session(target, Experts())
    driver = Driver() if target.on_gpu else None
    used = (lambda: -driver.free_bytes()) if driver else resident_bytes
    before, host_before = used(), host_bytes("VmRSS")
    session = target.session(model)
    peak = (host_bytes("VmHWM") - host_before) / size
    for rows in (1, 512):
        session.run(None, layer.feeds(rng, rows))
    ratio = (used() - before) / size
    print(f"\n{target}: {ratio:.3f} times the weights; the host's peak, with mapped files, {peak:.3f}", flush=True)
    assert 0.95 <= ratio <= MOST_MEMORY_PER_WEIGHT_BYTE, f"{ratio:.3f} times the weights"
