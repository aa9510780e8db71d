"""`nibble.session`, and the threads that it and the command start."""

import os
import tomllib

import numpy as np
import onnxruntime as ort
import pytest

import onnxruntime_ep_nibble as nibble
from nibble_models.folder import GRAPH_FILE
from onnxruntime_ep_nibble._log import WARNING, captured_log
from onnxruntime_ep_nibble.cli import main
from onnxruntime_ep_nibble.engine import loading
from tests.models import tiny
from tests.models.running import all_logits

from .command import ROOT, output, python


def test_a_good_model_loads_in_silence(exported):
    settings = ort.SessionOptions()
    settings.log_severity_level = WARNING
    with captured_log() as log:
        nibble.session(exported / GRAPH_FILE, "cpu", settings)
    assert log.text == ""


def test_a_caller_s_session_options_count_and_can_be_used_again(exported):
    settings, zeros = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(np.zeros(tiny.HIDDEN, np.float32))
    settings.intra_op_num_threads = 3
    settings.add_initializer("/model/final_norm/weight", zeros)
    for _ in range(2):
        session = nibble.session(exported / GRAPH_FILE, "cpu", sess_options=settings)
        assert session.get_providers()[0] == "NibbleCpuExecutionProvider"
        assert session.get_session_options().intra_op_num_threads == 3
        assert not all_logits(exported, tiny.TOKENS, lambda _, session=session: session).any()
    with pytest.raises(ValueError, match="already has providers"):
        nibble.session(exported / GRAPH_FILE, "cpu", settings, accuracy_level=4)


def test_a_caller_may_forbid_the_fallback(exported):
    settings = ort.SessionOptions()
    settings.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    with pytest.raises(Exception, match="contains graph nodes that are assigned to the default CPU EP"):
        nibble.session(exported / GRAPH_FILE, "cpu", settings, operators="quantized")


def test_a_session_adds_no_domain_to_the_runtime(exported, tmp_path):
    """The runtime would add it with no lock, so the first sessions of a process could not open at once."""
    program = """
import sys, onnx, onnx.parser, onnxruntime as ort
import onnxruntime_ep_nibble as nibble

def domains():
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 21]> g (float x) => (float y) {y = Neg(x)}')
    settings = ort.SessionOptions()
    settings.optimized_model_filepath = sys.argv[2]
    ort.InferenceSession(model.SerializeToString(), settings)
    return {opset.domain for opset in onnx.load(sys.argv[2]).opset_import}

before = domains()
nibble.session(sys.argv[1], "cpu")
print("com.microsoft" in before, domains() - before)
"""
    assert output(python("-c", program, exported / GRAPH_FILE, tmp_path / "saved.onnx")) == "True set()\n"


def test_threads_stay_on_the_cores_of_the_process(exported):
    program = """
import os, sys
allowed = {max(os.sched_getaffinity(0))}
os.sched_setaffinity(0, allowed)
import onnxruntime_ep_nibble as nibble
session = nibble.session(sys.argv[1], "cpu")
assert all(os.sched_getaffinity(int(task)) == allowed for task in os.listdir("/proc/self/task"))
print(session.get_session_options().intra_op_num_threads, nibble._choose("cpu")[1].ep_metadata["host_threads"])
"""
    assert output(python("-c", program, exported / GRAPH_FILE)) == "1 1\n"


def test_threads_keep_to_the_quota_and_to_one_a_core(monkeypatch):
    class Device:
        def __init__(self, threads):
            self.ep_metadata = {"host_threads": str(threads)}

    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    monkeypatch.setattr(nibble.Path, "exists", lambda _: True)
    monkeypatch.setattr(nibble.Path, "read_text", lambda path: str(int(path.parts[5][3:]) % 4))
    assert [nibble._count_threads(Device(quota)) for quota in (3, 8)] == [3, 4]


@pytest.mark.parametrize("words", [["run", "--prompt=Hi", "--max-new-tokens=1"], ["perplexity"]])
def test_the_command_takes_a_thread_count(exported, monkeypatch, words):
    sessions, original = [], loading._open
    monkeypatch.setattr(loading, "_open", lambda *all: sessions.append(original(*all)) or sessions[0])
    assert main([*words, str(exported), "--device=cpu", "--threads=3"]) == 0
    assert sessions[0].get_session_options().intra_op_num_threads == 3


@pytest.mark.parametrize("words", [["run", "--prompt=Hi"], ["perplexity"], ["inspect"]])
@pytest.mark.parametrize("option", ["speed=11", "device=xpu", "sess_options=1"])
def test_a_wrong_option_is_one_plain_line(exported, capfd, words, option):
    assert main([*words, str(exported), "--device=cpu", f"--option={option}"]) == 1
    line = capfd.readouterr().err.splitlines()[-1]
    assert line.replace("the model does not load on cpu:0: ", "").startswith("error: Nibble option"), line


def test_the_version_is_known_in_a_checkout(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out.split()[-1] == tomllib.loads((ROOT / "Cargo.toml").read_text())["package"]["version"]


def test_telemetry_is_off_before_onnx_runtime_is_imported():
    program = "import os, sys, onnxruntime_ep_nibble\n"
    program += "print(os.environ['ORT_DISABLE_TELEMETRY'], 'onnxruntime' in sys.modules)"
    assert output(python("-c", program, ORT_DISABLE_TELEMETRY=None)) == "1 False\n"


def test_telemetry_is_switched_off_in_an_onnx_runtime_that_was_imported_first(exported, monkeypatch):
    calls = []
    monkeypatch.setattr(ort, "disable_telemetry_events", lambda: calls.append("off"))
    nibble.session(exported / GRAPH_FILE, "cpu")
    assert calls


@pytest.mark.parametrize("name", ["provider.py", "custom_ops.py", "genai.py"])
def test_an_example_switches_telemetry_off_before_it_imports_onnx_runtime(name):
    program = """
import os, runpy, sys
def stop(event, arguments):
    if event == "import" and arguments[0] in ("onnxruntime", "onnxruntime_genai"):
        print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
        os._exit(0)
sys.addaudithook(stop)
runpy.run_path(sys.argv[1])
"""
    assert output(python("-c", program, ROOT / "examples" / name, ORT_DISABLE_TELEMETRY=None)) == "1\n"
