import json
import os
import resource
import signal

import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

from nibble_models.chat import Chat
from nibble_models.cli import main
from nibble_models.errors import ModelError
from nibble_models.export import export
from nibble_models.files import new_folder
from nibble_models.folder import GRAPH_FILE, RECORD_FILE, WEIGHTS_FILE, Folder
from nibble_models.quantize import quantize
from tests.ops.reference import worst_row_error

from . import tiny
from .running import all_logits, python

EMBEDDING = "model.embed_tokens.weight"
DOWN = "model.layers.1.block_sparse_moe.output_linear.weight"


def export_with(root, weights=None, **changes):
    export(tiny.write_checkpoint(root / "checkpoint", weights, **changes), root / "out")
    return root / "out"


def error_against_transformers(folder):
    return worst_row_error(all_logits(folder, tiny.TOKENS), np.load(tiny.ANSWER_FILE))


def same_export(one, other):
    return all((one / name).read_bytes() == (other / name).read_bytes() for name in (GRAPH_FILE, WEIGHTS_FILE))


def assert_refused(checkpoint, cause):
    with pytest.raises(ModelError, match=cause):
        export(checkpoint, checkpoint.parent / "out")
    assert os.listdir(checkpoint.parent) == [checkpoint.name]


def test_logits_match_transformers(exported):
    assert error_against_transformers(exported) < tiny.TOLERANCE


@pytest.mark.parametrize("layer", range(tiny.LAYERS))
@pytest.mark.parametrize("expert", range(0, tiny.EXPERTS, 2))
def test_the_comparison_sees_two_swapped_experts(tmp_path, layer, expert):
    weights = tiny.tensors()
    for part in ("input", "output"):
        experts = weights[f"model.layers.{layer}.block_sparse_moe.{part}_linear.weight"]
        experts[[expert, expert + 1]] = experts[[expert + 1, expert]]
    assert error_against_transformers(export_with(tmp_path, weights)) > 100 * tiny.TOLERANCE


def test_an_untied_head_is_its_own_matrix(tmp_path):
    weights = tiny.tensors()
    weights["lm_head.weight"] = weights[EMBEDDING][::-1].copy()
    logits = all_logits(export_with(tmp_path, weights, tie_word_embeddings=False), tiny.TOKENS)
    assert worst_row_error(logits[:, ::-1], np.load(tiny.ANSWER_FILE)) < tiny.TOLERANCE


def test_layout_and_format_are_recorded(exported):
    nodes = [node for node in onnx.load(exported / GRAPH_FILE).graph.node if node.op_type == "QMoE"]
    assert [onnx.helper.get_node_attr_value(node, "weights_prepacked") for node in nodes] == [0] * tiny.LAYERS
    assert json.loads((exported / RECORD_FILE).read_text())["format_version"] == 1


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / RECORD_FILE).write_text('{"format_version": 2}')
    with pytest.raises(ModelError, match="format version 2"):
        Folder.open(tmp_path)


def test_weights_round_to_the_nearest_step():
    weights = np.random.default_rng(0).normal(size=(3, 1500, 64)).astype(np.float32)
    weights[1, 5] = 0
    result = quantize(weights)
    codes = np.stack([result.codes & 15, result.codes >> 4], axis=-1).reshape(weights.shape)
    scales = result.scales.repeat(32, axis=-1)
    distances = np.abs(np.arange(-8, 8) * scales[..., None] - weights[..., None])
    assert np.all(np.abs((codes - 8.0) * scales - weights) <= distances.min(axis=-1) + 1e-6)
    assert np.array_equal(np.abs(result.scales) * 8, np.abs(weights).reshape(3, 1500, 2, 32).max(axis=-1))


def shard(checkpoint):
    (checkpoint / "model.safetensors").unlink()
    weights = tiny.tensors()
    shard_of = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(weights)}
    for file in set(shard_of.values()):
        save_file({name: weights[name] for name in weights if shard_of[name] == file}, checkpoint / file)
    (checkpoint / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))


def test_shards_byte_order_marks_crlf_and_odd_paths_change_nothing(exported, tmp_path):
    checkpoint = tiny.write_checkpoint(tmp_path / "mon modèle [1]")
    shard(checkpoint)
    for path in checkpoint.glob("*.json"):
        path.write_text(path.read_text(encoding="utf-8"), encoding="utf-8-sig", newline="\r\n")
    out = tmp_path / "new 'dossier'" / "été 100%"
    assert main(["export", str(checkpoint), str(out)]) == 0
    assert same_export(out, exported)
    assert error_against_transformers(out) < tiny.TOLERANCE
    assert Chat(out).encode("é") == Chat(exported).encode("é")


def test_other_spellings_of_the_same_model_change_nothing(exported, tmp_path):
    weights = {name: tensor.astype(np.float32) for name, tensor in tiny.tensors().items()}
    weights["lm_head.weight"] = weights[EMBEDDING].copy()
    rope = {"rope_type": "default", "rope_theta": tiny.CONFIG["rope_theta"]}
    assert same_export(export_with(tmp_path, weights, rope_theta=None, rope_parameters=rope), exported)


def test_stop_tokens_come_from_the_generation_config(checkpoint, tmp_path):
    (checkpoint / "generation_config.json").write_text('{"eos_token_id": [3, 4], "pad_token_id": null}')
    export(checkpoint, tmp_path / "out")
    assert Folder.open(tmp_path / "out").stop_tokens == {3, 4}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "llama"}, "cannot export model_type llama, only granitemoe"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu' is not supported"),
        ({"rope_scaling": {"type": "yarn"}}, "rope_scaling"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_type"),
        ({"num_experts_per_tok": 7}, "num_experts_per_tok is 7, of only 6"),
        ({"intermediate_size": 40}, "intermediate_size must be a multiple of 32"),
        ({"num_hidden_layers": "2"}, "num_hidden_layers must be a positive integer"),
        ({"logits_scaling": 0}, "logits_scaling must be a positive number"),
        ({"eos_token_id": None}, "eos_token_id"),
        ({"num_hidden_layers": 1}, r"would drop .* model\.layers\.1\..* and 4 more"),
        ({"num_hidden_layers": 3}, r"model\.layers\.2\..* is missing"),
        ({"vocab_size": 300}, r"embed_tokens.weight has shape \[258, 128\], but config.json implies \[300, 128\]"),
    ],
)
def test_a_bad_config_is_refused(tmp_path, changes, cause):
    assert_refused(tiny.write_checkpoint(tmp_path / "checkpoint", **changes), cause)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("model.shared_mlp.weight", lambda weights: weights[DOWN].copy(), "would drop .* model.shared_mlp.weight"),
        ("lm_head.weight", lambda weights: -weights[EMBEDDING], "lm_head.weight differs"),
        (DOWN, lambda weights: np.full_like(weights[DOWN], np.nan), f"{DOWN} holds NaN"),
        (DOWN, lambda weights: weights[DOWN].astype(np.int8), f"{DOWN} has type I8"),
    ],
)
def test_a_bad_tensor_is_named(tmp_path, name, change, cause):
    weights = tiny.tensors()
    assert_refused(tiny.write_checkpoint(tmp_path / "checkpoint", weights | {name: change(weights)}), cause)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json", "model-1.safetensors"])
def test_a_truncated_or_missing_file_is_named(checkpoint, name):
    shard(checkpoint)
    os.truncate(checkpoint / name, (checkpoint / name).stat().st_size - 10)
    assert_refused(checkpoint, f"{name} is (not|truncated)")
    (checkpoint / name).unlink()
    assert_refused(checkpoint, f"{name} is missing")


def test_a_shard_outside_the_folder_is_refused(checkpoint):
    (checkpoint / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../other.safetensors"}}')
    assert_refused(checkpoint, "outside its folder")


def test_a_failed_write_leaves_nothing(checkpoint):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))  # Writes fail as on a full disk.
    try:
        assert_refused(checkpoint, "cannot export to .*out: .*File too large")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_only_an_empty_folder_is_replaced(checkpoint, tmp_path, capsys):
    out = tmp_path / "out"
    out.mkdir()
    assert main(["export", str(checkpoint), str(out)]) == 0
    (out / GRAPH_FILE).write_text("edited")
    capsys.readouterr()
    assert main(["export", str(checkpoint), str(out)]) == 1
    assert capsys.readouterr().err == f"error: {out} already exists: remove it, or choose another folder\n"
    assert (out / GRAPH_FILE).read_text() == "edited"


def test_two_exports_do_not_share_a_destination(checkpoint, tmp_path):
    with new_folder(tmp_path / "out") as first:
        (first / "file").touch()
        with pytest.raises(ModelError, match="another process is writing"):
            export(checkpoint, tmp_path / "out")
    assert os.listdir(tmp_path / "out") == ["file"]


SIGNAL_WHILE_EXPORTING = """
import signal, sys
from nibble_models import cli, granite
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
granite.GraniteMoe.final_norm = lambda self: signal.raise_signal(int(sys.argv[1]))
sys.exit(cli.main(sys.argv[2:]))
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_export_leaves_no_folder_and_can_be_redone(exported, checkpoint, tmp_path, number):
    out = tmp_path / "out"
    process = python("-c", SIGNAL_WHILE_EXPORTING, int(number), "export", checkpoint, out)
    assert not out.exists()
    if number == signal.SIGKILL:
        assert process.returncode == -number
        assert not list(tmp_path.glob(f".*/{RECORD_FILE}"))
    else:
        assert (process.returncode, process.stderr) == (130, "error: interrupted\n")
        assert os.listdir(tmp_path) == ["checkpoint"]
    export(checkpoint, out)
    assert same_export(out, exported)
    assert sorted(os.listdir(tmp_path)) == ["checkpoint", "out"]
