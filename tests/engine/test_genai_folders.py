"""Folders in the forms that onnxruntime-genai's builder writes."""

import json
import shutil
from dataclasses import replace

import numpy as np
import onnx
import onnx.parser
import pytest

import onnxruntime_ep_nibble as nibble
from nibble_models.errors import ModelError
from nibble_models.folder import GENAI_FILE, GRAPH_FILE, LAST_LOGITS_GRAPH_FILE, RECORD_FILE, Folder
from onnxruntime_ep_nibble.nodes.reference import worst_row_error
from tests.models import tiny
from tests.models.running import Steps, all_logits, greedy_tokens


def genai_folder(exported, path, search=(), **decoder):
    shutil.copytree(exported, path, ignore=shutil.ignore_patterns(RECORD_FILE, "*last_logits*"))
    config = json.loads((path / GENAI_FILE).read_text())
    config["model"]["decoder"] |= decoder
    config["search"].update(search)
    (path / GENAI_FILE).write_text(json.dumps(config))
    return Folder.open(path)


def assert_decodes(folder, expected):
    """Step by step, and then as another sequence."""
    decoder, tokens = Steps(folder), tiny.TOKENS
    steps = [decoder.feed(tokens[:5]), *(decoder.feed([token]) for token in tokens[5:])]
    decoder.length = 0
    steps += [decoder.feed(tokens[:4]), decoder.feed(tokens[4:])]
    assert worst_row_error(np.array(steps), expected[[*range(4, len(tokens)), 3, -1]]) < tiny.TOLERANCE


@pytest.mark.parametrize("shared", [True, False])
def test_a_folder_without_our_record(exported, tmp_path, shared):
    folder = genai_folder(exported, tmp_path / "genai", {"past_present_share_buffer": shared})
    assert_decodes(folder, all_logits(exported, tiny.TOKENS))


@pytest.mark.targets("cpu-ep", "cuda-ep", "mock-ep")
@pytest.mark.parametrize("form", ["separate caches", "last logits"])
def test_such_a_folder_generates_and_scores(target, exported, tmp_path, form):
    folder = genai_folder(exported, tmp_path / "genai", {"past_present_share_buffer": form != "separate caches"})
    if form == "last logits":
        shutil.copy(exported / LAST_LOGITS_GRAPH_FILE, folder.graph)
    models = [nibble.load(path, target.kind, accuracy_level=0) for path in (folder.path, exported)]
    for prompt in (tiny.TOKENS[:5], tiny.TOKENS):
        assert models[0].generate([prompt], max_tokens=5)[0].token_ids == greedy_tokens(exported, prompt, 5)
    found, expected = (model.generate([tiny.TOKENS], max_tokens=0, prompt_logprobs=0)[0] for model in models)
    assert found.prompt_logprobs[1:] == pytest.approx(expected.prompt_logprobs[1:], abs=0.05), (found, expected)


def test_a_sliding_cache(exported, tmp_path):
    window = {"window_size": 3, "layers": [0], "slide_key_value_cache": False, "slide_inputs": False}
    folder = genai_folder(exported, tmp_path / "genai", sliding_window=window)
    model = onnx.load(folder.graph, load_external_data=False)
    attention = next(node for node in model.graph.node if node.op_type == "GroupQueryAttention")
    next(each for each in attention.attribute if each.name == "local_window_size").i = 3
    onnx.save(model, folder.graph)
    expected = all_logits(folder.path, tiny.TOKENS)
    attention.attribute.append(onnx.helper.make_attribute("sliding_window_cache", 1))
    onnx.save(model, folder.graph)
    assert_decodes(folder, expected)


# Its one logit is the sum, so far, of each token times its position.
RECURRENT = """
<ir_version: 10, opset_import: ["" : 21]>
sums (int32[b, s] ids, int32[3, b, s] position_ids, float16[b, 1] state0)
=> (float[b, s, 1] logits, float16[b, 1] next0)
<int64 one = {1}, int64[1] last = {-1}, int64 two = {2}> {
    positions = Gather(position_ids, two)
    products = Mul(ids, positions)
    floats = Cast<to = 1>(products)
    before = Cast<to = 1>(state0)
    running = CumSum(floats, one)
    totals = Add(running, before)
    logits = Unsqueeze(totals, last)
    total = Gather<axis = 1>(totals, last)
    next0 = Cast<to = 10>(total)
}
"""


def test_positions_and_recurrent_state(exported, tmp_path, monkeypatch):
    names = {
        "inputs": {"input_ids": "ids", "past_recurrent_names": "state%d"},
        "outputs": {"present_recurrent_names": "next%d"},
    }
    folder = genai_folder(exported, tmp_path / "genai", **names)
    onnx.save(onnx.parser.parse_model(RECURRENT), folder.path / GRAPH_FILE)
    monkeypatch.setattr(tiny, "TOKENS", [3, 1, 4, 1, 5, 9, 2, 6])
    assert_decodes(folder, np.cumsum(np.arange(8) * tiny.TOKENS)[:, None].astype(float))
    with pytest.raises(ModelError, match="inputs that Nibble cannot fill: ids, state0"):
        Steps(replace(Folder.open(exported), graph=folder.graph))
