"""Device memory, CUDA graphs, and machines that have no GPU."""

import contextlib
import ctypes
import os
import shutil
from unittest import mock

import numpy as np
import onnxruntime as ort
import pytest

import onnxruntime_ep_nibble as nibble
from onnxruntime_ep_nibble.harness.graph import Graph
from onnxruntime_ep_nibble.harness.layers import F16, Dense, Experts, fed
from onnxruntime_ep_nibble.harness.reference import evaluate, tolerance
from onnxruntime_ep_nibble.harness.runtime import Buffer, bind

from .checks import NODE_NAME, ORT_ERRORS, assert_close, assert_matches, assert_names, model_of

MIB = 1 << 20
MOST_MEMORY_PER_WEIGHT_BYTE = 1.15
OUT_OF_MEMORY = "out of (device )?memory"


class Driver:
    """The CUDA driver's own account of device 0."""

    def __init__(self):
        self._library = ctypes.CDLL("libcuda.so.1")
        context = ctypes.c_void_p()
        self._call("cuInit", 0)
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self._call("cuCtxSetCurrent", context)

    def _call(self, name, *arguments):
        status = getattr(self._library, name)(*arguments)
        assert status == 0, f"{name} returned {status}"

    def free_bytes(self):
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        self._call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        return free.value

    @contextlib.contextmanager
    def leaving(self, spare_bytes):
        pointer = ctypes.c_uint64()
        self._call("cuMemAlloc_v2", ctypes.byref(pointer), ctypes.c_size_t(self.free_bytes() - spare_bytes))
        try:
            yield
        finally:
            self._call("cuMemFree_v2", pointer)


def mock_capacity(size):
    return mock.patch.dict(os.environ, NIBBLE_MOCK_MEMORY_BYTES=str(int(size)))


def nearly_full(target):
    return Driver().leaving(96 * MIB) if target.backend == "cuda" else mock_capacity(96 * MIB)


def small_session(target, layer):
    """A session that has run once, with its node and those inputs."""
    rng = np.random.default_rng(0)
    node, feeds = layer.node(rng), layer.feeds(rng, 3)
    session = target.session(model_of(node, feeds))
    assert_matches(target, session, node, feeds)
    return session, node, feeds


def large_model(folder):
    """About 300 MiB of weights with the widths of gpt-oss and Granite, in several formats, and their size."""
    layers = [
        Experts(hidden=2880, inter=2880, experts=4, bias=True),
        Experts(hidden=1024, inter=512, experts=32, zeros=True, cuda_shape=True),
        Experts(hidden=1024, inter=512, experts=8, bits=None),
        Dense(n=1024, k=1024),
    ]
    rng, graph, size = np.random.default_rng(0), Graph(folder), 0
    for kind, layer in enumerate(layers):
        node, wires = layer.node(rng), {}
        for role, like in layer.feeds(rng, 1).items():
            wires[role] = f"{role}{kind}"
            graph.input(wires[role], like)
        for copy in range(3):
            graph.add(f"node{kind}.{copy}", node, wires, f"y{kind}.{copy}")
            graph.output(f"y{kind}.{copy}", F16)
            size += sum(array.nbytes for array in node.inputs.values())
    return graph.model(), size


@pytest.mark.alone
@pytest.mark.targets("cuda-ep")
def test_device_memory_after_load(target, tmp_path):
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
def test_load_never_holds_a_second_copy(target, tmp_path):
    model, size = large_model(tmp_path)
    with mock_capacity(MOST_MEMORY_PER_WEIGHT_BYTE * size):
        for _ in range(2):  # the second fits only if the first gave everything back
            target.session(model)
    with mock_capacity(0.9 * size), pytest.raises(ORT_ERRORS, match=OUT_OF_MEMORY):
        target.session(model)


@pytest.mark.alone
@pytest.mark.targets("cuda-ep", "mock-ep")
def test_out_of_memory_is_an_error_and_sessions_go_on(target, tmp_path):
    model, _ = large_model(tmp_path)
    # At 8192 rows, the first needs 256 MiB of scratch and the second as much for its output.
    layers = [Experts(hidden=32, inter=4096, experts=4, top_k=4), Dense(n=16384, k=16, block=16)]
    opened = [small_session(target, layer) for layer in layers]
    with nearly_full(target):
        with pytest.raises(ORT_ERRORS, match=OUT_OF_MEMORY):
            target.session(model)
        for layer, (session, node, feeds) in zip(layers, opened, strict=True):
            large = layer.feeds(np.random.default_rng(1), 8192)
            with pytest.raises(ORT_ERRORS) as error:
                session.run(None, {f"x{index}": values for index, values in enumerate(large.values())})
            assert_names(error.value, OUT_OF_MEMORY, NODE_NAME)
            assert_matches(target, session, node, feeds)
    target.session(model)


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


def runs_on_the_cpu_alone(target):
    small_session(target, Experts())
    providers = {device.ep_name for device in ort.get_ep_devices()} & set(nibble.get_ep_names())
    assert providers == {"NibbleCpuExecutionProvider"}, f"offered: {providers}"


@pytest.mark.alone(CUDA_VISIBLE_DEVICES="")
@pytest.mark.targets("cpu-ep", "cpu-custom_op")
def test_loads_with_no_driver_or_device(target):
    runs_on_the_cpu_alone(target)


@pytest.mark.alone
@pytest.mark.targets("cpu-ep", "cpu-custom_op")
@pytest.mark.parametrize("kernel_library", ["missing", "damaged"])
def test_loads_without_its_kernel_library(target, kernel_library, tmp_path):
    if kernel_library == "damaged":
        (tmp_path / "libnibble_cuda.so").write_text("not a library")
    with mock.patch.dict(os.environ, NIBBLE_LIBRARY=str(shutil.copy(nibble.get_library_path(), tmp_path))):
        runs_on_the_cpu_alone(target)
