import json
import os
import resource
import signal
from pathlib import Path

import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

from nibble_models import hub
from nibble_models.chat import Chat
from nibble_models.errors import ModelError
from nibble_models.export import export
from nibble_models.files import new_folder
from nibble_models.folder import GRAPH_FILE, RECORD_FILE, WEIGHTS_FILE, Folder
from onnxruntime_ep_nibble.cli import main
from onnxruntime_ep_nibble.harness.reference import worst_row_error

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
        ({"rope_scaling": {"type": "dynamic"}}, "rope_type must be default or linear or yarn, and is 'dynamic'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "factor must be a positive number"),
        ({"rope_scaling": {"factor": 2.0}}, "rope_type must be"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5 is not supported"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings must be true or false"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quant_method must be .*, and is 'fp8'"),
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


def test_overwriting_replaces_an_export_only_on_success(exported, checkpoint, tmp_path):
    out = tmp_path / "out"
    export(checkpoint, out, bits=8, overwrite=True)
    assert not same_export(out, exported)
    export(checkpoint, out, overwrite=True)
    assert same_export(out, exported)
    with pytest.raises(ModelError, match="would drop"):
        export(tiny.write_checkpoint(tmp_path / "bad", num_hidden_layers=1), out, overwrite=True)
    assert same_export(out, exported)
    assert sorted(os.listdir(tmp_path)) == ["bad", "checkpoint", "out"]


def test_an_interrupt_between_the_renames_keeps_the_old_export(exported, checkpoint, tmp_path, monkeypatch):
    def rename(path, target):
        if path.suffix == ".partial":
            raise KeyboardInterrupt
        os.rename(path, target)

    export(checkpoint, tmp_path / "out")
    monkeypatch.setattr(Path, "rename", rename)
    with pytest.raises(KeyboardInterrupt):
        export(checkpoint, tmp_path / "out", bits=8, overwrite=True)
    assert same_export(tmp_path / "out", exported)
    assert sorted(os.listdir(tmp_path)) == ["checkpoint", "out"]


def test_overwriting_spares_other_folders_and_the_checkpoint(checkpoint, tmp_path):
    for destination in (checkpoint, tmp_path, checkpoint / "config.json"):
        with pytest.raises(ModelError, match="not an exported model"):
            export(checkpoint, destination, overwrite=True)
    (tmp_path / RECORD_FILE).write_text("{}")
    with pytest.raises(ModelError, match="holds the checkpoint"):
        export(checkpoint, tmp_path, overwrite=True)
    assert (checkpoint / "model.safetensors").exists()


@pytest.mark.parametrize("change", [{"recipe": None}, {"recipe": 1}, {"bits": 8}])
def test_a_stale_cached_export_is_made_again(exported, checkpoint, tmp_path, monkeypatch, capsys, change):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(hub, "snapshot_download", lambda name, allow_patterns: checkpoint)
    folder = hub.find_export("owner/tiny")
    (folder / RECORD_FILE).write_text(json.dumps(json.loads((folder / RECORD_FILE).read_text()) | change))
    (folder / WEIGHTS_FILE).write_text("stale")
    assert same_export(hub.find_export("owner/tiny"), exported)
    assert "will be replaced" in capsys.readouterr().err


def test_weights_that_are_not_safetensors_are_explained(checkpoint):
    weights = checkpoint / "model.safetensors"
    weights.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert_refused(checkpoint, "is a Git LFS pointer")
    weights.rename(checkpoint / "pytorch_model.bin")
    assert_refused(checkpoint, "pickles, which are never loaded")
    (checkpoint / "model-00001-of-00002.safetensors").touch()
    assert_refused(checkpoint, "index.json is missing")


@pytest.mark.parametrize(("options", "cause"), [({"bits": 3}, "only 4 or 8"), ({"native_mxfp4": True}, "no MXFP4")])
def test_a_bad_option_is_refused(checkpoint, tmp_path, options, cause):
    with pytest.raises(ModelError, match=cause):
        export(checkpoint, tmp_path / "out", **options)


def test_two_exports_do_not_share_a_destination(checkpoint, tmp_path):
    with new_folder(tmp_path / "out") as first:
        (first / "file").touch()
        with pytest.raises(ModelError, match="another process is writing"):
            export(checkpoint, tmp_path / "out")
    assert os.listdir(tmp_path / "out") == ["file"]


SIGNAL_WHILE_EXPORTING = """
import signal, sys
from nibble_models import weights
from onnxruntime_ep_nibble import cli
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
weights.Weights.final_norm = lambda self: signal.raise_signal(int(sys.argv[1]))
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
