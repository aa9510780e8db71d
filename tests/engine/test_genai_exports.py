"""Exports of today's families by onnxruntime-genai's own builder, against transformers."""

import numpy as np
import onnx
import pytest

import onnxruntime_ep_nibble as nibble
from nibble_models.folder import Folder
from nibble_models.placement import nodes_elsewhere
from onnxruntime_ep_nibble.engine.graph import adapt
from onnxruntime_ep_nibble.engine.links import Links, set_attribute
from tests.decoder.net import on_providers
from tests.models.running import Steps

NAMES = [f"{family}-{form}" for family in ("qwen3_5_moe", "gemma4", "lfm2_moe") for form in ("cpu", "cuda")]
NAMES += ["qwen3_5_moe-options", "qwen3_5_moe-bf16"]


def without_int8(model):
    for node in model.graph.node:
        if any(attribute.name == "accuracy_level" for attribute in node.attribute):
            set_attribute(node, "accuracy_level", 0)
    return model.SerializeToString()


@on_providers
@pytest.mark.parametrize("name", NAMES)
def test_an_export_runs_whole_and_gives_the_logits_of_transformers(target, name, genai_exports):
    def open_session(graph):
        return nibble.session(without_int8(onnx.load_from_string(graph)), target.kind, integers="device")

    family, form = name.split("-")
    answers, steps = np.load(genai_exports / f"{family}.npz"), Steps(Folder.open(genai_exports / name), open_session)
    tokens, ends = answers["tokens"].tolist(), [9, 10, 11, 14, *range(15, 21)]
    found = np.array([steps.feed(tokens[steps.length : end]) for end in ends])
    expected = answers["logits"][np.array(ends) - 1]
    errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
    if form == "cpu" and not target.on_gpu:
        assert errors.max() < 1e-4, errors
    else:  # Rounding can change one token's choice of experts.
        assert np.median(errors) < (5e-2 if form == "bf16" else 1e-2), errors
    assert not nodes_elsewhere(steps.runner.session), nodes_elsewhere(steps.runner.session)


@on_providers
@pytest.mark.parametrize("name", NAMES)
def test_the_graph_as_it_is_stored_leaves_no_node_to_onnx_runtime(target, name, genai_exports):
    left = nodes_elsewhere(nibble.session(Folder.open(genai_exports / name).graph, target.kind))
    assert not left, left


@pytest.mark.parametrize("change", [None, "interleaved", "scale", "positions"])
def test_only_a_rotary_that_attention_can_do_is_moved_there(genai_exports, change):
    folder = Folder.open(genai_exports / "gemma4-cpu")
    graph = onnx.load(folder.graph).graph
    rotary = next(node for node in graph.node if node.op_type == "RotaryEmbedding")
    if change == "positions":
        rotary.input[1] = "input_ids"
    elif change:
        set_attribute(rotary, change, 1)
    adapt(graph, folder)
    assert [node.op_type for node in graph.node].count("RotaryEmbedding") == (2 if change else 0)
    assert ("position_ids" in Links(graph).inputs) == bool(change)


def test_an_extra_output_is_left_out(genai_exports):
    folder = Folder.open(genai_exports / "qwen3_5_moe-cpu")
    graph = onnx.load(folder.graph).graph
    graph.output.add(name=(hidden := Links(graph).makers["logits"].input[0]))
    adapt(graph, folder)
    assert hidden not in Links(graph).outputs
