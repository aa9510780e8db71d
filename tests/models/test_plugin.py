"""The Python helpers, and the tiny decoder through the plugin."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort
import pytest

import onnxruntime_ep_nibble as nibble
from nibble_models.folder import GRAPH_FILE, Folder
from nibble_models.placement import describe_nodes
from onnxruntime_ep_nibble.nodes.reference import worst_row_error

from . import real_layer, tiny
from .running import Steps, all_logits, python

ALL_NODES = "2 of 2 QMoE, 5 of 5 MatMulNBits"
on_providers = pytest.mark.targets("cpu-ep", "cuda-ep", "mock-ep", "xpu-ep", "emulator-ep")


def device_of(target):
    target.require()
    return target.kind


def test_the_decoder_matches_transformers(exported, target):
    def open_session(model):
        return target.session(model, fallback=True)

    expected = np.load(tiny.ANSWER_FILE)
    limit = 1e-2 if target.on_gpu else tiny.TOLERANCE  # A GPU multiplies f32 with a 10-bit mantissa.
    error = worst_row_error(all_logits(exported, tiny.TOKENS, open_session), expected)
    assert error < limit, f"one run: row error {error:.1e}"
    decoder = Steps(Folder.open(exported), open_session)
    steps = [decoder.feed(tiny.TOKENS[:5]), *(decoder.feed([token]) for token in tiny.TOKENS[5:])]
    error = worst_row_error(np.array(steps), expected[4:])
    assert error < limit, f"step by step: row error {error:.1e}"


@pytest.mark.targets("cpu-custom_op", "cuda-custom_op")
def test_the_custom_ops_are_the_ones_in_use(exported, target):
    with pytest.raises(Exception, match="no_such_variant"):  # Only our kernels read this option.
        target.session(exported / GRAPH_FILE, {"variant": "no_such_variant"}, fallback=True)


@on_providers
def test_the_provider_takes_every_quantized_node(exported, target):
    session = nibble.session(exported / GRAPH_FILE, device_of(target))
    found = session.get_providers()[0], describe_nodes(session)
    assert found == (target.device().ep_name, ALL_NODES), found


@pytest.mark.targets("cuda-ep", "mock-ep", "emulator-ep")
def test_auto_prefers_a_gpu(exported, target):
    target.require()
    providers = nibble.session(exported / GRAPH_FILE).get_providers()
    assert providers[0] == target.device().ep_name, providers


def test_nodes_elsewhere_are_not_counted_as_ours(exported):
    options = ort.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    session = ort.InferenceSession(exported / GRAPH_FILE, options, ["CPUExecutionProvider"])
    assert describe_nodes(session) == "0 of 2 QMoE, 0 of 5 MatMulNBits"


@on_providers
def test_a_captured_layer_matches_the_reference(exported, target, tmp_path):
    real_layer.capture(exported, tiny.TOKENS, 1, tmp_path / "layer")
    assert real_layer.check(tmp_path / "layer", device_of(target)), "see the printed errors"


def test_options_reach_the_provider(exported):
    def logits(**options):
        return all_logits(exported, tiny.TOKENS, lambda model: nibble.session(model, "cpu", **options))

    assert not np.array_equal(logits(accuracy_level=4), logits())
    with pytest.raises(Exception, match="no_such_option"):
        logits(no_such_option=1)


def test_sessions_open_from_many_threads(exported):
    with ThreadPoolExecutor(4) as pool:
        sessions = list(pool.map(nibble.session, [exported / GRAPH_FILE] * 8))
    assert all(session.get_providers()[0] in nibble.get_ep_names() for session in sessions)


def test_a_bad_device_is_named(exported):
    with pytest.raises(ValueError, match="unknown device 'tpu': choose from auto, cuda, xpu, cpu"):
        nibble.session(exported / GRAPH_FILE, "tpu")
    with pytest.raises(RuntimeError, match=r"no device cuda:99 \(found: .*cpu:0\)"):
        nibble.session(exported / GRAPH_FILE, "cuda:99")


def test_a_registration_under_another_name_is_reused(exported):
    program = """
import sys, onnxruntime_ep_nibble as nibble
assert "onnxruntime" not in sys.modules
import onnxruntime
onnxruntime.register_execution_provider_library("mine", nibble.get_library_path())
nibble.session(sys.argv[1], "cpu")
print([device.ep_name for device in onnxruntime.get_ep_devices()].count("NibbleCpuExecutionProvider"))
"""
    process = python("-c", program, exported / GRAPH_FILE)
    assert (process.returncode, process.stdout) == (0, "1\n"), process.stderr


def test_a_missing_library_is_one_line(exported, tmp_path):
    missing = str(tmp_path / "missing.so")
    process = python("-m", "onnxruntime_ep_nibble", "run", exported, "--prompt", "Hi", NIBBLE_LIBRARY=missing)
    assert (process.returncode, process.stderr) == (1, f"error: NIBBLE_LIBRARY is {missing}, which is not a file\n")


def test_an_unbuilt_checkout_says_how_to_build(tmp_path, monkeypatch):
    monkeypatch.delenv("NIBBLE_LIBRARY", raising=False)
    monkeypatch.setenv("CARGO_TARGET_DIR", str(tmp_path))
    with pytest.raises(FileNotFoundError, match="make build"):
        nibble.get_library_path()
