"""Where a session's weights go: with no option, under a cap, and when they fit nowhere."""

import ctypes
import json
import os
import re
import resource

import numpy as np
import onnx
import pytest

import onnxruntime_ep_nibble as nibble
from onnxruntime_ep_nibble._log import INFO, captured_log
from onnxruntime_ep_nibble.engine.memory import Buffer, OutOfMemoryError, free_bytes
from onnxruntime_ep_nibble.nodes.graph import Graph
from onnxruntime_ep_nibble.nodes.layers import F16, Dense, Experts
from tests.decoder.net import Bound, Net, open_net
from tests.engine.test_sampler import place_of
from tests.memory import MIB, OUT_OF_MEMORY, held_bytes, host_bytes, mock_capacity
from tests.ops.checks import assert_matches, model_of

on_mock = pytest.mark.targets("mock-ep")
alone = pytest.mark.alone  # What other tests have left on the device would count against a cap.
EXPERTS = Experts(hidden=256, inter=256, experts=32)  # 3.7 MB on the GPU
UNITS = {"kB": 10**3, "MB": 10**6, "GB": 10**9}
PLACEMENT_SLOT = 7  # In the table of memory_calls.rs.


def latest():
    table = ctypes.cast(int(nibble._devices()["cpu:0"].ep_metadata["memory_calls"]), ctypes.POINTER(ctypes.c_size_t))
    return json.loads(ctypes.CFUNCTYPE(ctypes.c_char_p)(table[PLACEMENT_SLOT])())


def model(layers=3, tokens=3, table_rows=0):
    """A region. Each mixture has its own input, so that rounding does not pile up."""
    net, outputs = Net(F16), []
    for _ in range(layers):
        mixed = net.layer(EXPERTS, net.input(tokens, 256), net.input(tokens, 32))
        outputs.append(net.op("Neg", mixed))
    if table_rows:
        outputs.append(net.op("Gather", net.weight(table_rows, 256), net.given(np.array([table_rows - 1, 0, 7]))))
    return net.returning(*outputs)


def opened(target, net, **options):
    return open_net(target, net, **{"stream_tokens": 16, "host_threads": 1} | options)


def refusal(target, net, **options):
    with pytest.raises(Exception, match=r"Nibble|memory|placement") as error:
        opened(target, net, **options)
    return str(error.value)


def large_model(folder, layers):
    """3.2 GB a layer, in a file of holes."""
    node, graph = EXPERTS.node(np.random.default_rng(0)), Graph()
    graph.input("x", np.zeros((1, 4096), F16))
    graph.input("logits", np.zeros((1, 128), F16))
    for layer in range(layers):
        graph.add(f"n{layer}", node, {"input": "x", "router_probs": "logits"}, f"y{layer}")
        graph.output(f"y{layer}", F16)
    for tensor in graph.proto.initializer:
        tensor.dims[:] = [128, 16 * tensor.dims[1], 16 * tensor.dims[2]]
        length = len(tensor.raw_data) * 4 * 16 * 16
        onnx.external_data_helper.set_external_data(tensor, "holes", 0, length)
        tensor.ClearField("raw_data")
    with (folder / "holes").open("wb") as file:
        file.truncate(1 << 31)
    (folder / "large.onnx").write_bytes(graph.model())
    return folder / "large.onnx"


@pytest.mark.parametrize(
    ("key", "value", "advice"),
    [
        ("gpu_memory", "8", "write 8GB"),
        ("gpu_memory", "8000", "write 8000MB"),
        ("gpu_memory", "0", "leaves nothing"),
        ("gpu_memory", "ten", "such as 10GB"),
        ("gpu_reserve", "-1GB", "such as 10GB"),
        ("host_experts", "12", "from 0 to 1"),
        ("host_experts", "nan", "from 0 to 1"),
        ("host_threads", "0", "from 1 to 1024"),
        ("stream_tokens", "1.5", "whole number"),
        ("expert_cache", "yes", "0, 1"),
    ],
)
@pytest.mark.targets("cpu-ep")
def test_a_bad_value_is_named(target, key, value, advice):
    text = refusal(target, model(1), **{key: value})
    assert f"option {key}: '{value}'" in text and advice in text, text


@pytest.mark.targets("cpu-ep", "cpu-custom_op")
def test_a_cpu_meets_any_cap(target):
    rng, layer = np.random.default_rng(0), Experts()
    node, feeds = layer.node(rng), layer.feeds(rng, 2)
    assert_matches(target, target.session(model_of(node, feeds), {"gpu_memory": "1 kb"}), node, feeds)


@pytest.mark.targets("cuda-custom_op", "emulator-ep", "xpu-ep")
@pytest.mark.parametrize(("key", "value"), [("gpu_memory", "1kB"), ("host_experts", "0.5")])
def test_what_cannot_split_ignores_no_option(target, key, value):
    rng, layer = np.random.default_rng(0), Experts()
    with pytest.raises(Exception, match=key):
        target.session(model_of(layer.node(rng), layer.feeds(rng, 2)), {key: value})


@on_mock
def test_a_model_that_fits_starts_nothing_on_the_host(target):
    net = model(table_rows=4096)
    with captured_log() as log:
        session = opened(target, net, log_level=INFO)
    found = latest()
    assert (found["host_experts"], found["host_needed_bytes"], found["stream_tokens"]) == (0, 0, None), found
    assert re.search(r"\[I:.*all 96 experts", log.text) and "[W:" not in log.text, log.text
    Bound(target, session, net).check()


@on_mock
@pytest.mark.parametrize(("operators", "is_capped"), [("all", False), ("quantized", True)])
@alone
def test_experts_that_do_not_fit_go_to_the_host(target, operators, is_capped):
    size, elsewhere = 9 * 10**6, ["Neg"] * 3 * (operators == "quantized")
    options = {"operators": operators, "elsewhere": elsewhere} | ({"gpu_memory": "9MB"} if is_capped else {})
    net = model()
    with mock_capacity(1 << 30 if is_capped else size):
        with captured_log() as log:
            session = opened(target, net, log_level=2, **options)
        found, held = latest(), held_bytes(target)
        assert 0 < found["host_experts"] < found["experts"] == 96 and found["stream_tokens"] == 16, found
        assert log.text.count(found["summary"]) == 1, log.text
        assert abs(size - found["spare_bytes"] - held) < MIB / 2, (held, found)
        assert found["reserve_bytes"] <= found["spare_bytes"] < found["reserve_bytes"] + 120_000, found
        for tokens in (1, 3, 20):
            feeds = {name: net.normal(tokens, x.shape[1]) for name, x in net.feeds.items()}
            Bound(target, session, net, feeds).check()
            assert held_bytes(target) <= size


@pytest.mark.targets("mock-ep", "cuda-ep")
@alone
def test_a_machine_s_first_load_measures_its_rates_under_the_least_cap(target, tmp_path):
    """A real GPU hands out pages of 2 MiB, so it takes a larger model before a split saves any."""
    os.environ["XDG_CACHE_HOME"], net = str(tmp_path), model(16 if target.backend == "cuda" else 1)
    refusal(target, net, gpu_memory="500kB")
    session = opened(target, net, gpu_memory=latest()["needed_bytes"])
    assert latest()["host_experts"] > 0, latest()
    assert len(list(tmp_path.glob("nibble/rates/*"))) == 1, list(tmp_path.rglob("*"))
    Bound(target, session, net).check()


@on_mock
@alone
def test_a_table_leaves_before_any_expert(target):
    net = model(1, table_rows=8192)
    session = opened(target, net, gpu_memory="6MB")
    found = latest()
    assert (found["host_table_bytes"], found["host_experts"]) == (4 * MIB, 0), found
    Bound(target, session, net).check()


@on_mock
@alone
def test_the_self_check_of_fp4_comes_before_the_cap_is_filled(target):
    rng, layer = np.random.default_rng(0), Experts(quant_type="fp4")
    node, feeds = layer.node(rng), layer.feeds(rng, 2)
    assert_matches(target, target.session(model_of(node, feeds), {"gpu_memory": "1MB"}), node, feeds)


@on_mock
@alone
def test_a_dry_run_loads_nothing_and_predicts_the_load(target):
    net = model(table_rows=4096)
    assert "placement_only" in refusal(target, net, gpu_memory="8MB", placement_only=1)
    predicted = latest()
    assert held_bytes(target) == 0
    opened(target, net, gpu_memory="8MB")
    varying = {"host_free_bytes": 0, "stream_tokens": 0}
    assert predicted | varying == latest() | varying, (predicted, latest())


@pytest.mark.targets("cpu-ep")
def test_a_placement_is_predicted_without_a_gpu(target, tmp_path):
    path, before = large_model(tmp_path, 2), host_bytes("VmRSS")
    with pytest.raises(Exception, match="needs a GPU, or the option gpu_memory"):
        target.session(path, {"placement_only": "1"})
    with pytest.raises(Exception, match=r"placement_only|out of memory"):
        target.session(path, {"placement_only": "1", "gpu_memory": "6GB"})
    found = latest()
    assert found["gpu_expert_bytes"] + found["host_expert_bytes"] == 256 * 3 * 4096 * (2048 + 256 + 4), found
    assert 4e9 < found["gpu_expert_bytes"] < 6e9 - found["overhead_bytes"] - found["reserve_bytes"], found
    assert host_bytes("VmRSS") < before + 100 * MIB


@pytest.mark.targets("mock-ep", "cuda-ep")
@alone
def test_too_small_a_cap_is_told_what_would_do(target):
    net = model(1)
    text = refusal(target, net, gpu_memory="500kB")
    needed = re.search(r"needs ([\d.]+ .B) on the GPU .* gpu_memory allows 500 kB.* host's memory, where .* free", text)
    assert needed, text
    Bound(target, opened(target, net, gpu_memory=needed[1]), net).check()


@on_mock
@alone
def test_a_model_that_fits_in_neither_memory_is_refused_before_it_loads(target, tmp_path):
    path = large_model(tmp_path, 1)
    resource.setrlimit(resource.RLIMIT_AS, (host_bytes("VmSize") + (5 << 30), resource.RLIM_INFINITY))
    with pytest.raises(Exception, match="fits in neither memory") as error:
        target.session(path, {"gpu_memory": "1GB"})
    needed, free = (float(n) * UNITS[unit] for n, unit in re.findall(r"([\d.]+) (.B)", str(error.value))[-2:])
    assert free < needed and 2.7e9 < needed < 3.3e9, error.value
    assert held_bytes(target) == 0 and host_bytes("VmHWM") < 500 * MIB


@on_mock
def test_weights_that_come_with_a_run_count_too(target):
    rng, layer = np.random.default_rng(0), Dense(n=2048, k=2048)
    node = layer.node(rng)
    with pytest.raises(Exception, match=r"needs [\d.]+ MB on the GPU \(2.\d+ MB of weights"):
        target.session(model_of(node, layer.feeds(rng, 1) | {"B": node.inputs["B"]}), {"gpu_memory": "2MB"})


@on_mock
@alone
def test_the_smallest_live_cap_holds_for_all(target):
    net, place = model(1), place_of(target)
    first = opened(target, net, gpu_memory="7MB")
    assert latest()["host_experts"] == 0
    second = opened(target, net)
    assert latest()["host_experts"] > 0 and "the process holds" in latest()["summary"], latest()
    assert "allows 7 MB and the process holds" in refusal(target, net, gpu_memory="1GB")
    for session in (first, second):
        Bound(target, session, net).check()
    del session
    with pytest.raises(OutOfMemoryError, match="gpu_memory is 7000000 bytes"):
        Buffer(place, np.uint8, [2 * MIB])
    assert held_bytes(target) + free_bytes(place) == 7 * 10**6
    del first
    Buffer(place, np.uint8, [20 * MIB])


@on_mock
@alone
def test_a_run_past_the_cap_fails_and_growing_runs_strand_nothing(target):
    net = model(1)
    session = opened(target, net, gpu_memory="6MB")

    def run(tokens):
        return session.run(None, {name: net.normal(tokens, x.shape[1]) for name, x in net.feeds.items()})

    for tokens in (1000, 5000):  # Scratch is too large, and then an input.
        with pytest.raises(Exception, match=f"{OUT_OF_MEMORY}.*gpu_memory is 6000000 bytes"):
            run(tokens)
    for tokens in (70, 140, 280, 300):
        run(tokens)
    Bound(target, session, net).check()


@on_mock
@alone
def test_memory_that_another_program_takes_costs_an_error_and_no_more(target):
    net = model(2)
    with mock_capacity(7 * 10**6):
        session = opened(target, net)
        bound = Bound(target, session, net)
        with mock_capacity(held_bytes(target)):
            with pytest.raises(Exception, match=OUT_OF_MEMORY):
                bound.check()
            assert "is free" in refusal(target, net)
        bound.check()
