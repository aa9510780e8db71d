"""Runs each example, and checks that the answer is right and came from our kernels."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from nibble_models.chat import Chat
from nibble_models.folder import GENAI_FILE
from onnxruntime_ep_nibble import get_library_path
from onnxruntime_ep_nibble.nodes.reference import Node, evaluate
from tests.models.running import greedy_tokens, plain_session

from .command import ROOT, output, program, python

EXAMPLES = ROOT / "examples"
X = np.sin(np.arange(128, dtype=np.float32))[None]


@pytest.fixture(scope="module")
def layer(tmp_path_factory):
    path = tmp_path_factory.mktemp("example") / "layer.onnx"
    output(python(EXAMPLES / "write_layer.py", path))
    return path


def assert_right(done, layer):
    graph = onnx.load(layer).graph
    values = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer} | {"x": X}
    for node in graph.node:
        values[node.output[0]] = evaluate(Node.from_onnx(node, values))
    expected = pytest.approx(values["y"][0, :4], abs=5e-3)  # The provider examples may run on a GPU.
    assert list(map(float, output(done).split())) == expected
    # ONNX Runtime's own CPU kernel normalizes the routing weights even when told not to, so it cannot have answered.
    assert plain_session(layer).run(None, {"x": X})[0][0, :4] != expected


@pytest.mark.parametrize("name", ["provider.py", "custom_ops.py"])
def test_python(layer, name):
    assert_right(python(EXAMPLES / name, layer), layer)


def test_rust(layer):
    example = Path(get_library_path()).parent / "examples/provider"
    if not example.is_file():
        pytest.skip("the example is not built: `make test` builds it")
    (runtime,) = Path(ort.__file__).parent.glob("capi/libonnxruntime.so.*")
    assert_right(program(example, get_library_path(), layer, ORT_DYLIB_PATH=runtime), layer)


def test_c(layer, tmp_path):
    if not (prefix := os.environ.get("ORT_PREFIX")):
        pytest.skip("ORT_PREFIX does not name a folder with ONNX Runtime's headers and library: see docs/examples.md")
    flags = [f"-I{prefix}/include/onnxruntime/core/session", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib"]
    example = tmp_path / "provider"
    output(program("cc", "-Wall", "-Werror", EXAMPLES / "provider.c", "-o", example, *flags, "-lonnxruntime", "-lm"))
    assert_right(program(example, get_library_path(), layer), layer)


def test_genai(exported, tmp_path):
    pytest.importorskip("onnxruntime_genai")
    folder = shutil.copytree(exported, tmp_path / "model")
    config = json.loads((folder / GENAI_FILE).read_text())
    config["model"]["decoder"]["session_options"]["log_severity_level"] = 0
    (folder / GENAI_FILE).write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "GPT2Tokenizer"}))
    # The two tokenizers show broken UTF-8 differently, so every token becomes ASCII.
    definition = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = definition["model"]["vocab"].items()
    definition["model"]["vocab"] = {text if text.isascii() else f"[{token}]": token for text, token in vocabulary}
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    done = python(EXAMPLES / "genai.py", folder, "Hi", cwd=tmp_path)

    tokenizer = Chat(folder).tokenizer
    prompt = tokenizer.encode("Hi").ids
    answer = greedy_tokens(folder, prompt, 16)
    assert output(done) == tokenizer.decode([*prompt, *answer]) + "\n"
    assert "QMoE node" in done.stderr and "variant=" in done.stderr
