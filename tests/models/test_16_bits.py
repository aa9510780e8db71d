"""The default export is f16: it runs everywhere, and nothing passes f16's range unnoticed."""

from functools import partial

import numpy as np
import onnx
import pytest

import onnxruntime_ep_nibble as nibble
from nibble_models.errors import ModelError
from nibble_models.export import export
from nibble_models.folder import GRAPH_FILE, Folder
from onnxruntime_ep_nibble.nodes.reference import worst_row_error

from . import families, saved, tiny
from .running import Steps, all_logits, export_case, export_f32

every_case = pytest.mark.parametrize("case", families.CONFIGS)
pytestmark = pytest.mark.usefixtures("float_activations")
# Twenty roundings to the type, on the relative error of a row of logits.
TOLERANCES = {"f16": 20 * 2.0**-11, "bf16": 20 * 2.0**-8}


def logits_type(folder):
    return onnx.load(folder / GRAPH_FILE, load_external_data=False).graph.output[0].type.tensor_type.elem_type


def error(found, expected):
    return worst_row_error(found.astype(np.float32), expected)


@every_case
def test_onnx_runtime_and_genai_run_it_alone(tmp_path, case):
    folder, expected = export_case(tmp_path, case), np.load(families.answer_file(case))
    assert logits_type(folder) == onnx.TensorProto.FLOAT16
    assert error(all_logits(folder, tiny.TOKENS), expected) < TOLERANCES["f16"]

    genai = pytest.importorskip("onnxruntime_genai")
    model = genai.Model(str(folder))
    generator = genai.Generator(model, genai.GeneratorParams(model))
    for piece in (tiny.TOKENS[:-1], tiny.TOKENS[-1:]):
        generator.append_tokens(piece)
    assert error(generator.get_logits()[0], expected[-1:]) < TOLERANCES["f16"]


@every_case
def test_the_plugin_matches_transformers(target, tmp_path, case):
    steps = Steps(Folder.open(export_case(tmp_path, case)), partial(target.session, fallback=True))
    found = [*steps.feed(tiny.TOKENS[:-3], rows=len(tiny.TOKENS) - 3), *(steps.feed([t]) for t in tiny.TOKENS[-3:])]
    assert error(np.array(found), np.load(families.answer_file(case))) < TOLERANCES["f16"]


def test_bf16_can_be_asked_for(checkpoint, tmp_path):
    export(checkpoint, tmp_path / "out", float_type="bf16")
    found = Steps(Folder.open(tmp_path / "out"), lambda model: nibble.session(model, "cpu")).feed(tiny.TOKENS)
    assert logits_type(tmp_path / "out") == onnx.TensorProto.BFLOAT16
    assert error(found[None], np.load(tiny.ANSWER_FILE)[-1:]) < TOLERANCES["bf16"]


def test_a_residual_stream_past_f16_s_range_gives_the_same_logits(tmp_path):
    weights = tiny.tensors()
    weights["model.layers.0.self_attn.o_proj.weight"] *= 2**17
    checkpoint = tiny.write_checkpoint(tmp_path / "checkpoint", weights, residual_multiplier=1.0)
    export(checkpoint, tmp_path / "f16", float_type="f16")
    export_f32(checkpoint, tmp_path / "f32")
    found = all_logits(tmp_path / "f16", tiny.TOKENS, partial(nibble.session, device="cpu"))
    assert error(found, all_logits(tmp_path / "f32", tiny.TOKENS)) < TOLERANCES["f16"]
    # ONNX Runtime alone rounds a block's output before it is scaled down. That shows, and is no wrong number.
    assert np.isnan(all_logits(tmp_path / "f16", tiny.TOKENS)[0]).all()


@pytest.mark.parametrize(
    ("case", "factors"),
    [
        ("llama_tiny", {"0.mlp.up_proj.weight": 2**13, "0.mlp.down_proj.weight": 2**-6}),  # Inside an MLP.
        ("gemma4_dense_tiny", {"0.post_attention_layernorm.weight": 2**16}),  # In a norm's output, and in the stream.
    ],
)
def test_other_values_past_f16_s_range_give_the_same_logits(tmp_path, case, factors):
    weights = saved.Saved.read(case).tensors()
    for name, factor in factors.items():
        weights[f"model.layers.{name}"] *= factor
    checkpoint = saved.write_checkpoint(tmp_path / "checkpoint", case, weights)
    found = {}
    for float_type in ("f16", "f32"):
        export(checkpoint, tmp_path / float_type, float_type=float_type)
        steps = Steps(Folder.open(tmp_path / float_type), lambda model: nibble.session(model, "cpu"))
        found[float_type] = steps.feed(tiny.TOKENS, rows=len(tiny.TOKENS))
    assert error(found["f16"], found["f32"]) < TOLERANCES["f16"]


def test_a_weight_past_f16_s_range_makes_the_export_f32(tmp_path, capsys):
    weights = tiny.tensors()
    weights["model.norm.weight"] *= 2**17
    checkpoint = tiny.write_checkpoint(tmp_path / "checkpoint", weights)
    with pytest.raises(ModelError, match="f16"):
        export(checkpoint, tmp_path / "out", float_type="f16")
    export(checkpoint, tmp_path / "out")
    assert logits_type(tmp_path / "out") == onnx.TensorProto.FLOAT and "Exporting in f32" in capsys.readouterr().err
