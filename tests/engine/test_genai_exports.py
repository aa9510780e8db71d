"""Exports of today's families by onnxruntime-genai's own builder, against transformers."""

import shutil

import numpy as np
import onnx
import pytest

import onnxruntime_ep_nibble as nibble
from nibble_models.errors import ModelError
from nibble_models.folder import Folder
from nibble_models.placement import nodes_elsewhere
from onnxruntime_ep_nibble.engine.graph import adapt
from onnxruntime_ep_nibble.engine.links import Links, set_attribute
from tests.decoder.net import on_providers
from tests.models.running import Steps

from .mixing import Mixer, row_errors
from .test_runners import alone, open_runner

NAMES = [f"{family}-{form}" for family in ("qwen3_5_moe", "gemma4", "lfm2_moe") for form in ("cpu", "cuda")]
NAMES += ["qwen3_5_moe-options", "qwen3_5_moe-bf16"]
EXACT = {"accuracy_level": "0"}
PAGED = [f"{family}-{form}" for family in ("qwen3", "gpt_oss", "qwen3_5_moe") for form in ("paged", "paged_pruned")]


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
@pytest.mark.parametrize("name", NAMES + PAGED)
def test_an_export_is_packed_and_mixes(target, name, genai_exports):
    family, form = name.split("-")
    answers, runner = np.load(genai_exports / f"{family}.npz"), open_runner(genai_exports / name, target.kind, **EXACT)
    assert runner.layout.is_packed and runner.layout.scores_every_row, runner.layout
    assert not nodes_elsewhere(runner.session), nodes_elsewhere(runner.session)
    assert runner.runs_ahead == target.on_gpu and "position_ids" not in runner.inputs, runner.places
    sequences = Mixer(runner, [answers["tokens"].tolist()] * 3).run(chunks=[1, 2, 3, 7])
    errors = np.concatenate([row_errors(each, answers["logits"]) for each in sequences if each.logits])
    if form == "cpu" and not target.on_gpu:
        assert errors.max() < 1e-4, errors
    else:  # Rounding can change one token's choice of experts.
        assert np.median(errors) < (5e-2 if form == "bf16" else 1e-2), errors


@pytest.mark.parametrize("name", PAGED)
def test_a_paged_export_answers_as_its_unpaged_twin(name, genai_exports):
    prompts = np.random.default_rng(0).integers(256, size=70).tolist(), [5, 6, 7]
    found, expected = (
        nibble.load(genai_exports / each, "cpu", 1, **EXACT).generate(prompts, max_tokens=5, temperature=0, logprobs=0)
        for each in (name, f"{name.split('-')[0]}-cuda")
    )
    for one, other in zip(found, expected, strict=True):
        assert one.token_ids == other.token_ids and one.logprobs == pytest.approx(other.logprobs, abs=0.02)


def test_a_paged_export_that_cannot_be_packed_is_refused_with_the_reason(genai_exports):
    with pytest.raises(ModelError, match=r"cannot run the paged export .*: the option operators=quantized"):
        open_runner(genai_exports / "qwen3-paged", operators="quantized")


@on_providers
@pytest.mark.parametrize("name", ["gemma4-cpu", "qwen3_5_moe-cpu"])
def test_a_rotary_that_stays_outside_attention_gets_its_positions(target, name, genai_exports, tmp_path):
    shutil.copytree(genai_exports / name, path := tmp_path / "copy")
    model = onnx.load(path / "model.onnx")
    set_attribute(next(node for node in model.graph.node if node.op_type.endswith("RotaryEmbedding")), "interleaved", 1)
    onnx.save(model, path / "model.onnx")
    tokens = np.load(genai_exports / f"{name.split('-')[0]}.npz")["tokens"].tolist()
    runner = open_runner(path, target.kind, **EXACT)
    assert runner.layout.is_packed and "position_ids" in runner.inputs, runner.inputs
    expected = alone(open_runner(path, operators="quantized", **EXACT), tokens)
    sequences = Mixer(runner, [tokens] * 3).run(chunks=[1, 2, 3, 7])
    errors = np.concatenate([row_errors(each, expected) for each in sequences if each.logits])
    assert np.median(errors) < 1e-2 if target.on_gpu else errors.max() < 1e-4, errors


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
