import json
import os
import resource

import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

from nibble_models.chat import Chat
from nibble_models.errors import ModelError
from nibble_models.folder import GRAPH_FILE, RECORD_FILE, WEIGHTS_FILE, Folder
from nibble_models.graph import Graph
from onnxruntime_ep_nibble.cli import main
from onnxruntime_ep_nibble.nodes.reference import worst_row_error

from . import tiny
from .running import all_logits
from .running import export_f32 as export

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


def shard(checkpoint, pattern="model-{}.safetensors", weights=None):
    (checkpoint / "model.safetensors").unlink()
    weights = weights or tiny.tensors()
    (checkpoint / pattern).parent.mkdir(exist_ok=True)
    shard_of = {name: pattern.format(index % 2) for index, name in enumerate(weights)}
    for file in set(shard_of.values()):
        save_file({name: weights[name] for name in weights if shard_of[name] == file}, checkpoint / file)
    (checkpoint / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))


def test_shards_byte_order_marks_crlf_and_odd_paths_change_nothing(exported, tmp_path):
    checkpoint = tiny.write_checkpoint(tmp_path / "mon modèle [1]")
    shard(checkpoint)
    for path in checkpoint.glob("*.json"):
        path.write_text(path.read_text(encoding="utf-8"), encoding="utf-8-sig", newline="\r\n")
    out = tmp_path / "new 'dossier'" / "été 100%"
    assert main(["export", str(checkpoint), str(out), "--float=f32"]) == 0
    assert same_export(out, exported)
    assert error_against_transformers(out) < tiny.TOLERANCE
    assert Chat(out).encode("é") == Chat(exported).encode("é")


def test_other_spellings_of_the_same_model_change_nothing(exported, tmp_path):
    weights = {name: tensor.astype(np.float32) for name, tensor in tiny.tensors().items()}
    weights["lm_head.weight"] = weights[EMBEDDING].copy()
    rope = {"rope_type": "default", "rope_theta": tiny.CONFIG["rope_theta"]}
    assert same_export(export_with(tmp_path, weights, rope_theta=None, rope_parameters=rope), exported)


HEAD = "lm_head.weight"


def as_mixtral_names_them(weights):
    renamed = {}
    for name, tensor in weights.items():
        moe, _, last = name.partition("block_sparse_moe.")
        if last in ("input_linear.weight", "output_linear.weight"):
            parts = zip(("w1", "w3"), np.split(tensor, 2, axis=1), strict=True) if "input" in last else [("w2", tensor)]
            renamed |= {
                f"{moe}block_sparse_moe.experts.{i}.{w}.weight": x.copy()
                for w, stack in parts
                for i, x in enumerate(stack)
            }
        else:
            renamed[name.replace("router.layer", "gate")] = tensor
    return renamed


RESPELLED = {
    "Mixtral's names": as_mixtral_names_them,
    "tied, under the head's name": lambda weights: {name.replace(EMBEDDING, HEAD): x for name, x in weights.items()},
    "saved without its head": lambda weights: {name.removeprefix("model."): x for name, x in weights.items()},
    "float64": lambda weights: {name: x.astype(np.float64) for name, x in weights.items()},
    "old buffers": lambda weights: weights | {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(16, np.float32)},
}


@pytest.mark.parametrize("case", RESPELLED)
def test_tensors_that_transformers_loads_change_nothing(tmp_path, case):
    assert error_against_transformers(export_with(tmp_path, RESPELLED[case](tiny.tensors()))) < tiny.TOLERANCE


def test_two_tables_that_differ_are_not_tied(tmp_path):
    weights = tiny.tensors() | {HEAD: -tiny.tensors()[EMBEDDING]}
    assert same_export(
        export_with(tmp_path / "tied", weights), export_with(tmp_path, weights, tie_word_embeddings=False)
    )


def test_a_single_file_comes_before_an_index(exported, checkpoint, tmp_path):
    shard(checkpoint, weights={name: -x for name, x in tiny.tensors().items()})
    save_file(tiny.tensors(), checkpoint / "model.safetensors")
    export(checkpoint, tmp_path / "out")
    assert same_export(tmp_path / "out", exported)


SIZES = [key for key, value in tiny.CONFIG.items() if type(value) in (int, float)]


@pytest.mark.parametrize("key", [*SIZES, "head_dim"])
@pytest.mark.parametrize("value", [2**24, 2**40, 10**400])
def test_an_absurd_size_is_named_before_anything_is_built(tmp_path, monkeypatch, key, value):
    monkeypatch.setattr(Graph, "write_deferred", None)
    if isinstance(tiny.CONFIG.get(key), float) and value < 1e38:
        value = 1e300
    assert_refused(
        tiny.write_checkpoint(tmp_path / "checkpoint", **{key: value}), rf"{key}|shape \[|num_attention_heads"
    )


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "dbrx"}, "cannot export model_type dbrx, only deepseek_v2"),
        ({"hidden_act": "gelu"}, "hidden_act must be silu or swish, and is 'gelu'"),
        ({"rope_scaling": {"type": "dynamic"}}, "rope_type must be default or linear or .*, and is 'dynamic'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "factor must be a positive number"),
        ({"rope_scaling": {"type": "yarn", "factor": 1e30}}, "factor of 1e\\+30 gives more than"),
        ({"rope_theta": 1}, "rope_theta must be between 1 and"),
        ({"head_dim": 4096, "max_position_embeddings": 2**22}, r"q_proj.weight has shape \[128, 128\]"),
        ({"transformers_weights": "../model.safetensors"}, "outside its folder"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5 is not supported"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings must be true or false"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quant_method must be .*, and is 'hqq'"),
        ({"num_experts_per_tok": 7}, "num_experts_per_tok is 7, of only 6"),
        ({"intermediate_size": 40}, "intermediate_size must be a multiple of 32"),
        ({"num_hidden_layers": "2"}, "num_hidden_layers must be a positive integer"),
        ({"logits_scaling": 0}, "logits_scaling must be a positive number"),
        ({"eos_token_id": "</s>"}, "eos_token_id must be a token id"),
        ({"num_hidden_layers": 1}, r"num_hidden_layers is 1 .* would drop model\.layers\.1\."),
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
    if name != "tokenizer_config.json":  # transformers does without it.
        (checkpoint / name).unlink()
        assert_refused(checkpoint, f"{name} is missing")


def test_a_shard_outside_the_folder_is_refused(checkpoint):
    (checkpoint / "model.safetensors").unlink()
    (checkpoint / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../other.safetensors"}}')
    assert_refused(checkpoint, "outside its folder")


def test_a_failed_write_leaves_nothing(checkpoint):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))  # Writes fail as on a full disk.
    try:
        assert_refused(checkpoint, "cannot export to .*out: .*File too large")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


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
