"""Each family's export against transformers' stored logits."""

import json
import re
from collections import Counter
from functools import partial

import numpy as np
import onnx
import pytest

from nibble_models.errors import ModelError
from nibble_models.export import export
from nibble_models.folder import GRAPH_FILE, WEIGHTS_FILE, Folder
from onnxruntime_ep_nibble._log import VERBOSE, captured_log
from onnxruntime_ep_nibble.cli import main
from onnxruntime_ep_nibble.nodes.reference import worst_row_error

from . import families, running, tiny
from .running import Steps, all_logits, plain_session, python

every_case = pytest.mark.parametrize("case", families.CONFIGS)
pytestmark = pytest.mark.usefixtures("float_activations")
export_case = partial(running.export_case, float_type="f32")


def error_of(folder, case, open_session=plain_session):
    return worst_row_error(all_logits(folder, tiny.TOKENS, open_session), np.load(families.answer_file(case)))


@every_case
def test_logits_match_transformers_at_once_and_step_by_step(tmp_path, case):
    folder = export_case(tmp_path, case)
    assert error_of(folder, case) < tiny.TOLERANCE
    decoder = Steps(Folder.open(folder))
    steps = [decoder.feed(tiny.TOKENS[:2]), decoder.feed(tiny.TOKENS[2:7])]
    steps += [decoder.feed([token]) for token in tiny.TOKENS[7:]]
    expected = np.load(families.answer_file(case))[[1, *range(6, len(tiny.TOKENS))]]
    assert worst_row_error(np.array(steps), expected) < tiny.TOLERANCE
    experts = [node for node in onnx.load(folder / GRAPH_FILE).graph.node if node.op_type == "QMoE"]
    assert [onnx.helper.get_node_attr_value(node, "weights_prepacked") for node in experts] == [0] * tiny.LAYERS


@every_case
def test_int8_matches_transformers(tmp_path, case):
    folder = export_case(tmp_path, case, bits=8)
    assert error_of(folder, case) < tiny.TOLERANCE
    attributes = [attribute for node in onnx.load(folder / GRAPH_FILE).graph.node for attribute in node.attribute]
    assert {attribute.i for attribute in attributes if attribute.name.endswith("bits")} == {8}


@pytest.mark.parametrize(
    ("case", "native"), [*((case, False) for case in ("qwen3_moe", "mixtral", "olmoe", "gpt_oss")), ("gpt_oss", True)]
)
def test_the_plugin_matches_transformers(tmp_path, case, native, target):
    folder = export_case(tmp_path, case, native_mxfp4=native)
    with captured_log() as log:
        session = target.session(folder / GRAPH_FILE, fallback=True, log_level=VERBOSE)
    ours = Counter(re.findall(r"(QMoE|MatMulNBits) node .*: loaded ", log.text))
    assert ours == {"QMoE": tiny.LAYERS, "MatMulNBits": 2 * tiny.LAYERS + 1}, f"our kernels have {ours}"
    with captured_log():
        error = error_of(folder, case, lambda _: session)
    limit = 1e-2 if target.on_gpu else tiny.TOLERANCE  # A GPU multiplies f32 with a 10-bit mantissa.
    assert error < limit, f"row error {error:.1e}"


def test_onnxruntime_alone_refuses_native_mxfp4(tmp_path):
    with pytest.raises(Exception, match=r"(?i)E8M0"):
        all_logits(export_case(tmp_path, "gpt_oss", native_mxfp4=True), tiny.TOKENS)


def test_onnxruntime_genai_runs_native_mxfp4_on_the_plugin(tmp_path):
    pytest.importorskip("onnxruntime_genai")
    program = """
import sys, numpy, onnxruntime_genai as genai, onnxruntime_ep_nibble as nibble
genai.register_execution_provider_library("nibble", nibble.get_library_path())
config = genai.Config(sys.argv[1])
config.append_provider("NibbleCpuExecutionProvider")
model = genai.Model(config)
generator = genai.Generator(model, genai.GeneratorParams(model))
generator.append_tokens([int(token) for token in sys.argv[3:]])
numpy.save(sys.argv[2], generator.get_logits()[0])
"""
    process = python(
        "-c", program, export_case(tmp_path, "gpt_oss", native_mxfp4=True), tmp_path / "y.npy", *tiny.TOKENS
    )
    assert process.returncode == 0, process.stderr
    assert worst_row_error(np.load(tmp_path / "y.npy"), np.load(families.answer_file("gpt_oss"))[-1:]) < tiny.TOLERANCE


@pytest.mark.parametrize("flags", [[], ["--native-mxfp4"]])
def test_mxfp4_stays_native_only_on_request(tmp_path, flags):
    checkpoint, folder = families.write_checkpoint(tmp_path / "checkpoint", "gpt_oss"), tmp_path / "out"
    assert main(["export", str(checkpoint), str(folder), *flags]) == 0
    assert (b"quant_type" in (folder / GRAPH_FILE).read_bytes()) == bool(flags)


@every_case
def test_onnxruntime_genai_matches_transformers(tmp_path, case):
    genai = pytest.importorskip("onnxruntime_genai")
    model = genai.Model(str(export_case(tmp_path, case)))
    generator = genai.Generator(model, genai.GeneratorParams(model))
    for piece in (tiny.TOKENS[:-1], tiny.TOKENS[-1:]):
        generator.append_tokens(piece)
    assert worst_row_error(generator.get_logits()[0], np.load(families.answer_file(case))[-1:]) < tiny.TOLERANCE


def swap_experts(weights, layer, one):
    """Swaps expert `one` with the next, and leaves the router."""
    for name, tensor in list(weights.items()):
        if f"layers.{layer}." not in name:
            continue
        if f".experts.{one}." in name:
            other = name.replace(f".experts.{one}.", f".experts.{one + 1}.")
            weights[name], weights[other] = weights[other], tensor
        elif tensor.ndim > 2:
            tensor[[one, one + 1]] = tensor[[one + 1, one]]
    return weights


@pytest.mark.parametrize("case", ["granitemoe", "qwen3_moe", "mixtral", "olmoe", "gpt_oss"])
@pytest.mark.parametrize("layer", range(tiny.LAYERS))
@pytest.mark.parametrize("expert", range(0, tiny.EXPERTS, 2))
def test_the_comparison_sees_two_swapped_experts(tmp_path, case, layer, expert):
    weights = swap_experts(families.tensors(case), layer, expert)
    assert error_of(export_case(tmp_path, case, weights), case) > 100 * tiny.TOLERANCE


def test_experts_stacked_as_transformers_holds_them_change_nothing(tmp_path):
    weights = families.tensors("olmoe")
    for experts in (f"model.layers.{layer}.mlp.experts" for layer in range(tiny.LAYERS)):
        gate, up, down = (
            np.stack([weights.pop(f"{experts}.{index}.{name}_proj.weight") for index in range(tiny.EXPERTS)])
            for name in ("gate", "up", "down")
        )
        weights |= {f"{experts}.gate_up_proj": np.concatenate([gate, up], axis=1), f"{experts}.down_proj": down}
    stacked, separate = export_case(tmp_path / "stacked", "olmoe", weights), export_case(tmp_path / "separate", "olmoe")
    assert (stacked / WEIGHTS_FILE).read_bytes() == (separate / WEIGHTS_FILE).read_bytes()


@every_case
def test_every_tensor_is_needed(tmp_path, case):
    weights = families.tensors(case)
    for index, name in enumerate(name for name in weights if not re.search(r"(layers|experts)\.[1-9]", name)):
        with pytest.raises(ModelError, match="is missing"):
            export_case(tmp_path / str(index), case, {key: x for key, x in weights.items() if key != name})


@pytest.mark.parametrize(
    ("case", "changes", "cause"),
    [
        ("qwen3_moe", {"mlp_only_layers": 3}, "mlp_only_layers must be a list"),
        ("qwen3_moe", {"decoder_sparse_step": 2}, "layers.0.mlp.gate_proj.weight is missing"),
        ("qwen3_moe_options", {"attention_bias": False}, "would drop .*k_proj.bias"),
        ("gpt_oss", {"layer_types": ["full_attention"]}, "layer_types must give"),
        ("gpt_oss", {"sliding_window": None}, "sliding_window must be"),
    ],
)
def test_an_unsupported_setting_is_named(tmp_path, case, changes, cause):
    with pytest.raises(ModelError, match=cause):
        export(families.write_checkpoint(tmp_path / "checkpoint", case, **changes), tmp_path / "out")


def test_yarn_extends_the_context(tmp_path):
    checkpoint = families.write_checkpoint(tmp_path / "checkpoint", "qwen3_moe_options", max_position_embeddings=20)
    export(checkpoint, tmp_path / "out")
    assert json.loads((tmp_path / "out/genai_config.json").read_text())["model"]["context_length"] == 64
