"""Behaviour beyond one node and one run: chains, a new thread, host tensors and inputs that are left out."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from onnx import helper

from onnxruntime_ep_nibble._log import VERBOSE, captured_log
from onnxruntime_ep_nibble._runtime import Buffer, bind
from onnxruntime_ep_nibble.nodes.graph import Graph
from onnxruntime_ep_nibble.nodes.layers import BF16, F16, F32, Dense, Experts, fed
from onnxruntime_ep_nibble.nodes.reference import evaluate, tolerance

from .checks import ORT_ERRORS, assert_close, assert_matches, model_of, run
from .edits import prepared


class Chain:
    """Blocks of a projection, a router and experts, each fed by the last.

    A twin graph exposes every tensor, so that each node is judged on the inputs that it was really given.
    """

    def __init__(self, dtype, rng):
        self.dtype, self.steps, source = dtype, [], "x"
        experts = Experts(hidden=96, inter=64, experts=8, dtype=dtype, activation="identity")
        for block, bits in enumerate((4, None, 8, 4)):
            hidden, logits, out = (f"{name}{block}" for name in ("hidden", "logits", "out"))
            self.steps += [
                (Dense(n=96, k=96, dtype=dtype).node(rng), {"A": source}, hidden),
                (Dense(n=8, k=96, dtype=dtype, bits=8).node(rng), {"A": hidden}, logits),
                (replace(experts, bits=bits).node(rng), {"input": hidden, "router_probs": logits}, out),
            ]
            source = out
        self.widths = {output: node.attributes.get("N", 96) for node, _, output in self.steps}
        self.last = source

    def run(self, target, x, outputs):
        graph = Graph()
        graph.input("x", x)
        for node, wires, output in self.steps:
            graph.add(f"make_{output}", node, wires, output)
        for name in outputs:
            graph.output(name, self.dtype)
        session = target.session(graph.model())
        inputs = {"x": Buffer.holding(target, x)}
        results = {name: Buffer(target, self.dtype, (len(x), self.widths[name])) for name in outputs}
        binding = bind(session, inputs, results)
        for _ in range(2):  # ORT reuses memory by a plan that it draws up in the first run
            session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        return {name: buffer.read() for name, buffer in results.items()}


@pytest.mark.parametrize("rows", [1, 150])
@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
def test_chained_nodes(target, dtype, rows):
    rng = np.random.default_rng(rows)
    chain, x = Chain(dtype, rng), rng.standard_normal((rows, 96)).astype(dtype)
    tensors = chain.run(target, x, list(chain.widths)) | {"x": x}
    for node, wires, output in chain.steps:
        expected = evaluate(fed(node, {role: tensors[name] for role, name in wires.items()}))
        assert np.isfinite(expected).all(), f"the inputs of {output} are not finite"
        assert_close(tensors[output], expected, tolerance(dtype, on_gpu=target.on_gpu), output)
    last = chain.run(target, x, [chain.last])[chain.last]
    assert last.tobytes() == tensors[chain.last].tobytes(), "the result changes when ORT may reuse the buffers between"


@pytest.mark.targets("cuda-ep", "mock-ep")
def test_a_new_thread_runs_on_device_tensors(target):
    """The thread's first call to the driver is then a launch, with no copy before it."""
    rng, layer = np.random.default_rng(0), Dense(n=4096, k=512)
    node, feeds = layer.node(rng), layer.feeds(rng, 600)
    session = target.session(model_of(node, feeds))
    x, y = Buffer.holding(target, feeds["A"]), Buffer(target, F16, (600, layer.n))
    binding = bind(session, {"x0": x}, {"y": y})
    with ThreadPoolExecutor(1) as pool:
        pool.submit(session.run_with_iobinding, binding).result()
    assert_close(y.read(), evaluate(fed(node, feeds)), tolerance(F16, on_gpu=True))


def test_host_arrays_around_an_operator_of_ort(target):
    """A plain `run`, on a graph in which our provider hands a tensor to another and takes it back."""
    rng = np.random.default_rng(0)
    dense, experts = Dense(n=128, dtype=F32), Experts(dtype=F32)
    first, second = dense.node(rng), experts.node(rng)
    x, logits = dense.feeds(rng, 30)["A"], experts.feeds(rng, 30)["router_probs"]
    graph = Graph()
    graph.input("x", x)
    graph.input("logits", logits)
    graph.add("first", first, {"A": "x"}, "hidden")
    graph.proto.node.append(helper.make_node("Abs", ["hidden"], ["sizes"]))
    graph.add("second", second, {"input": "sizes", "router_probs": "logits"}, "y")
    graph.output("y", F32)
    with captured_log() as log:
        session = target.session(graph.model(), fallback=True, log_level=VERBOSE)
        (found,) = session.run(None, {"x": x, "logits": logits})
    hidden = evaluate(fed(first, {"A": x}))
    expected = evaluate(fed(second, {"input": abs(hidden), "router_probs": logits}))
    assert_close(found, expected, tolerance(F32, on_gpu=target.on_gpu))
    assert log.variants(), "the log shows no kernel of ours"


@pytest.mark.parametrize("bias", [False, True])
def test_a_b_that_is_empty_in_one_run_leaves_the_bias(target, bias):
    rng, layer = np.random.default_rng(0), Dense(n=24, k=64, bias=bias)
    node, feeds = layer.node(rng), layer.feeds(rng, 5)
    feeds["B"] = node.inputs.pop("B")
    session = target.session(model_of(node, feeds, fixed_axes=0))
    found = run(target, session, node, feeds | {"B": feeds["B"][:0]})
    assert found.shape == (5, 24) and (found == node.inputs.get("bias", 0)).all(), found
    assert_matches(target, session, node, feeds)


def test_scales_that_fit_two_block_sizes_need_the_attribute(target):
    layer = Experts(hidden=96, inter=96, block=48, attributes={"block_size": None})
    with pytest.raises(ORT_ERRORS, match=r"block_size is missing.*\[48, 64\]"):
        target.session(model_of(*prepared(layer)))
