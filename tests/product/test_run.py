"""`nibble run`, `nibble export` and `nibble devices`."""

import json
import os
import shutil
import sys
from unittest import mock

import pytest

from nibble_models.chat import Chat
from nibble_models.folder import GENAI_FILE, GRAPH_FILE, RECORD_FILE, WEIGHTS_FILE
from onnxruntime_ep_nibble.cli import main
from onnxruntime_ep_nibble.engine import loading
from tests.models.running import greedy_tokens

from .command import ROOT, assert_refused, nibble, output, program


def plain_answer(exported, message, history=()):
    """From ONNX Runtime alone, and a new cache."""
    chat = Chat(exported)
    return chat.tokenizer.decode(greedy_tokens(exported, chat.encode(message, history), 20))


@pytest.fixture
def run(exported, capsys):
    def call(*flags, model=exported):
        assert main(["run", str(model), "--max-new-tokens=20", "--device=cpu", *flags]) == 0
        return capsys.readouterr()

    return call


def test_run_streams_the_answer_and_reports(exported, run):
    out, err = run("--prompt=Hi", "--option=accuracy_level=0")
    assert out.strip() and out == plain_answer(exported, "Hi") + "\n"
    nodes = "2 of 2 QMoE, 5 of 5 MatMulNBits"
    for part in ("(NibbleCpuExecutionProvider)", nodes, "Prompt: 9 tokens at", "Answer: 19 tokens at", "cut short"):
        assert part in err
    assert "CPU provider: none" in err
    assert "2 GroupQueryAttention" in run("--prompt=Hi", "--option=operators=quantized").err


@pytest.mark.parametrize(("options", "level"), [([], "4"), (["--option=accuracy_level=0"], "0")])
def test_on_a_cpu_activations_are_int8_unless_an_option_says_otherwise(run, options, level):
    with mock.patch.object(loading, "_open", wraps=loading._open) as opened:
        run("--prompt=Hi", *options)
    assert opened.call_args.args[2]["accuracy_level"] == level


def test_each_sampling_flag_takes_effect(run):
    def answer(*flags):
        return run("--prompt=Hi", *flags).out

    greedy, hot = answer(), "--temperature=5"
    assert greedy != answer(hot, "--seed=1") == answer(hot, "--seed=1") != answer(hot, "--seed=2")
    assert greedy == answer(hot, "--top-k=1") == answer(hot, "--top-p=0") != answer("--repetition-penalty=0.01")


@pytest.mark.parametrize("flag", ["--top-k=5", "--temperature=nan", "--max-new-tokens=0", "--option=fast", "--fast"])
def test_a_bad_flag_is_named(exported, capsys, flag):
    assert main(["run", str(exported), "--prompt=Hi", flag]) == 2
    assert flag.partition("=")[0] in capsys.readouterr().err


def test_odd_paths_and_byte_order_marks_work(exported, run, tmp_path):
    copy = shutil.copytree(exported, tmp_path / "mon modèle [1]")
    for path in copy.glob("*.json"):
        path.write_text(path.read_text(encoding="utf-8"), encoding="utf-8-sig", newline="\r\n")
    assert run("--prompt=é", model=copy).out == run("--prompt=é").out


@pytest.mark.parametrize("name", [WEIGHTS_FILE, GRAPH_FILE, GENAI_FILE, "tokenizer.json"])
@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, 300)], ids=["missing", "truncated"])
def test_a_damaged_folder_is_one_line_that_names_the_file(exported, tmp_path, capfd, name, damage):
    copy = shutil.copytree(exported, tmp_path / "copy")
    damage(copy / name)
    for command in (["run", "--prompt=Hi"], *[["inspect", "--device=cpu"]] * (name != "tokenizer.json")):
        assert main([*command, str(copy)]) == 1
        (line,) = capfd.readouterr().err.splitlines()
        assert line.startswith("error: ") and name in line


def test_other_mistakes_are_named(exported, checkpoint, capsys):
    for arguments, cause in [
        ([checkpoint.parent, "--prompt=Hi"], "is not an exported folder"),
        ([exported, "--prompt=Hi", "--option=speed=11"], "speed"),
        ([exported, "--prompt=Hi", "--device=tpu"], "unknown device 'tpu'"),
        ([exported, "--prompt=\udcff"], "not valid UTF-8"),
        ([exported, "--prompt=" + "x" * 800], "do not fit the model's context"),
    ]:
        assert main(["run", *map(str, arguments)]) == 1
        assert cause in capsys.readouterr().err.splitlines()[-1]


def test_output_to_a_full_disk_is_an_error(exported):
    command = ("sh", "-c", '"$@" >/dev/full', "sh", sys.executable, "-m", "onnxruntime_ep_nibble", "devices")
    assert_refused(program(*command, PYTHONPATH=ROOT / "python"), "No space left")


def test_export_takes_its_flags(checkpoint, tmp_path, capsys):
    command = ["export", str(checkpoint), str(tmp_path / "out")]
    assert [main([*command, *flags]) for flags in ([], ["--bits=8"], ["--bits=8", "--overwrite"])] == [0, 1, 0]
    assert json.loads((tmp_path / "out" / RECORD_FILE).read_text())["rounding"] == "8-bit"
    assert main([*command, "--overwrite", "--native-mxfp4"]) == 1
    assert "no MXFP4 experts" in capsys.readouterr().err


@pytest.mark.targets("cuda-ep", "mock-ep")
def test_devices_lists_a_gpu_first(target):
    listed = output(nibble("devices"))
    assert 0 < listed.index(f"cuda:0: {target.device().ep_metadata['name']}") < listed.index("cpu:0"), listed
    assert "CudaExecutionProvider is not offered" not in listed and target.variants()[0] in listed, listed


def test_devices_says_why_there_is_no_gpu():
    listed = output(nibble("devices", CUDA_VISIBLE_DEVICES=""))
    assert "cpu:0" in listed and "cuda:0" not in listed
    assert listed.partition("NibbleCudaExecutionProvider is not offered: ")[2].strip()
