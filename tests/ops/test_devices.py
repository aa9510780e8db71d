"""Scratch memory, contexts and CUDA graphs, on a real GPU."""

import ctypes

import numpy as np
import pytest

from onnxruntime_ep_nibble._runtime import Buffer, bind
from onnxruntime_ep_nibble.nodes.layers import F16, Dense, Experts, fed
from onnxruntime_ep_nibble.nodes.reference import evaluate, tolerance

from ..memory import MIB, Driver, small_session
from .checks import assert_close, model_of


@pytest.mark.alone
@pytest.mark.targets("cuda-ep")
def test_scratch_is_bounded(target, tmp_path):
    """Qwen3-30B-A3B's experts. Unchunked, their outputs alone would take 2 GiB or more."""
    layer, tokens, period = Experts(hidden=2048, inter=768, experts=128, top_k=8, block=128), 65536, 13
    rng = np.random.default_rng(0)
    node, feeds = layer.node(rng), layer.feeds(rng, period)
    model, answers = model_of(node, feeds, folder=tmp_path), evaluate(fed(node, feeds))
    sources, sampled = np.arange(tokens) % period, np.r_[0:tokens:61, tokens - 1]
    inputs = {f"x{index}": Buffer.holding(target, values[sources]) for index, values in enumerate(feeds.values())}
    output, driver = Buffer(target, F16, (tokens, layer.hidden)), Driver()
    for level in (0, 4):
        session = target.session(model, {"accuracy_level": str(level)})
        binding = bind(session, inputs, {"y": output})
        output.write(None)
        with driver.leaving(1024 * MIB):
            before = driver.free_bytes()
            session.run_with_iobinding(binding)
            binding.synchronize_outputs()
            print(f"{tokens} tokens at level {level} took {(before - driver.free_bytes()) / MIB:.0f} MiB", flush=True)
        found = output.read()
        assert np.isfinite(found).all(), "part of the output was not written"
        assert_close(
            found[sampled], answers[sources[sampled]], tolerance(F16, on_gpu=True, int8_activations=level == 4)
        )
        del binding, session


@pytest.mark.targets("cuda-custom_op")
@pytest.mark.parametrize("layer", [Dense(), Experts(), Experts(bits=None)], ids=["dense", "experts", "unquantized"])
def test_cuda_graph_replays_on_new_inputs(target, layer):
    rng = np.random.default_rng(0)
    node, feeds = layer.node(rng), layer.feeds(rng, 20)
    session = target.session(model_of(node, feeds), cuda_graphs=True)
    inputs = {f"x{index}": Buffer.holding(target, values) for index, values in enumerate(feeds.values())}
    output = Buffer(target, F16, evaluate(fed(node, feeds)).shape)
    binding = bind(session, inputs, {"y": output})
    for replay in range(5):
        feeds = layer.feeds(rng, 20)
        for buffer, values in zip(inputs.values(), feeds.values(), strict=True):
            buffer.write(values)
        output.write(None)
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        assert_close(output.read(), evaluate(fed(node, feeds)), tolerance(F16, on_gpu=True), f"run {replay}")
        small_session(target, layer)  # takes any scratch memory that the graph did not keep


@pytest.mark.alone
@pytest.mark.targets("cuda-ep")
def test_an_application_s_own_context_is_never_used(target):
    """It stays current, and the session outlives it."""
    rng, layer, driver = np.random.default_rng(0), Experts(), Driver()
    node, feeds = layer.node(rng), layer.feeds(rng, 20)
    own, current = ctypes.c_void_p(), ctypes.c_void_p()
    driver.call("cuCtxCreate_v2", ctypes.byref(own), 0, 0)
    session = target.session(model_of(node, feeds))

    def check(label):
        # From the host: onnxruntime-gpu would take a `Buffer` from its own pool, which dies with the context.
        [found] = session.run(None, {f"x{index}": values for index, values in enumerate(feeds.values())})
        assert_close(found, evaluate(fed(node, feeds)), tolerance(found.dtype, on_gpu=True), label)

    check("in the application's context")
    driver.call("cuCtxGetCurrent", ctypes.byref(current))
    assert current.value == own.value, "the application's context is no longer current"
    driver.call("cuCtxDestroy_v2", own)
    check("after its end")
