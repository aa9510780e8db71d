"""Files that llama.cpp wrote: their logits against transformers', and their weights against the `gguf` package's."""

import json
from contextlib import ExitStack

import numpy as np
import onnx
import pytest

import onnxruntime_ep_nibble as nibble
from nibble_models.conversions import Conversions
from nibble_models.export import export
from nibble_models.folder import GRAPH_FILE, RECORD_FILE, WEIGHTS_FILE
from nibble_models.gguf.architectures import ARCHITECTURES
from nibble_models.gguf.blocks import TYPES, read_blocks
from nibble_models.gguf.header import read_header
from nibble_models.recipes import Choice
from onnxruntime_ep_nibble.cli import main
from onnxruntime_ep_nibble.nodes.reference import worst_row_error

from . import ggufs, tiny
from .test_destination import contents

EXACT = ("Q4_0", "Q5_0", "Q8_0", "Q3_K", "Q6_K", "IQ4_NL", "IQ4_XS", "TQ1_0", "TQ2_0", "MXFP4")


def logits_of(path, **options):
    export(path, folder := path.with_suffix(".out"), **{"float_type": "f32"} | options)
    session, ids = nibble.session(folder / GRAPH_FILE, "cpu"), np.array([ggufs.TOKENS])
    pasts = {
        past.name: np.zeros(
            [1, *(x if isinstance(x, int) else 0 for x in past.shape[1:])], "f2" if "16" in past.type else "f4"
        )
        for past in session.get_inputs()[2:]
    }
    return session.run(["logits"], {"input_ids": ids, "attention_mask": np.ones_like(ids)} | pasts)[0][0]


def assert_matches(path, case, **options):
    error = worst_row_error(logits_of(path, **options)[:, ggufs.COLUMNS], np.load(ggufs.ANSWERS)[case])
    assert error < tiny.TOLERANCE, f"row error {error:.1e}"


def header_of(path):
    with ExitStack() as files:
        return read_header(path, files)


@pytest.mark.parametrize("case", ggufs.CASES)
def test_logits_match_transformers(tmp_path, case):
    assert_matches(ggufs.unpacked(tmp_path, case), case, bits=8)


def test_every_architecture_and_type_has_a_case(tmp_path):
    found = {header_of(ggufs.unpacked(tmp_path, case)).metadata.values["general.architecture"] for case in ggufs.CASES}
    assert found == set(ARCHITECTURES)
    assert set(TYPES) - set(ggufs.TYPES) == {"F16", "BF16", "F32", "F64"}


def test_gpt_oss_can_keep_its_mxfp4(tmp_path):
    assert_matches(ggufs.unpacked(tmp_path, "gpt-oss"), "gpt-oss", bits=8, native_mxfp4=True)
    assert b"quant_type" in (tmp_path / "gpt-oss.out" / GRAPH_FILE).read_bytes()


def test_layers_for_multi_token_prediction_are_skipped(tmp_path):
    keys = {"glm4moe.block_count": 3, "glm4moe.nextn_predict_layers": 1}
    tensors = {"blk.2.nextn.enorm.weight": np.ones(128, np.float32), "blk.2.attn_q.weight": np.ones((8, 8), np.float32)}
    assert_matches(
        ggufs.rewritten(ggufs.unpacked(tmp_path, "glm4moe"), tmp_path / "x.gguf", keys, tensors), "glm4moe", bits=8
    )


def test_an_early_deepseek_file_has_one_expansion(tmp_path):
    source, tensors = ggufs.unpacked(tmp_path, "deepseek_v3"), {}
    values = ggufs.dequantized(source)
    for layer in ("blk.0", "blk.1"):
        keys, rest = f"{layer}.attn_k_b.weight", f"{layer}.attn_v_b.weight"
        whole = np.concatenate([values[keys].swapaxes(1, 2), values[rest]], axis=1)
        tensors |= {keys: None, rest: None, f"{layer}.attn_kv_b.weight": whole.reshape(-1, 32)}
    sizes = {"key_length": 48, "value_length": 24, "key_length_mla": None, "value_length_mla": None, "head_count_kv": 4}
    keys = {f"deepseek2.attention.{key}": size for key, size in sizes.items()}
    assert_matches(ggufs.rewritten(source, tmp_path / "x.gguf", keys, tensors), "deepseek_v3", bits=8)


def test_an_early_qwen3_next_file_has_one_projection(tmp_path):
    source, tensors = ggufs.unpacked(tmp_path, "qwen3next"), {}
    values = ggufs.dequantized(source)
    for layer in ("blk.0", "blk.2"):
        qkv, gate = f"{layer}.attn_qkv.weight", f"{layer}.attn_gate.weight"
        parts = [part.reshape(2, -1, 128) for part in (*np.split(values[qkv], [64, 128]), values[gate])]
        tensors |= {qkv: None, gate: None, f"{layer}.ssm_in.weight": np.concatenate(parts, axis=1).reshape(-1, 128)}
    keys = {"qwen3next.attention.recurrent_layers": None}
    assert_matches(ggufs.rewritten(source, tmp_path / "x.gguf", keys, tensors), "qwen3next", bits=8)


@pytest.mark.parametrize("part", [0, 2])
def test_a_split_model_gives_the_same_export(tmp_path, part):
    export([ggufs.unpacked(tmp_path, name) for name in ggufs.SPLIT][part], tmp_path / "split")
    export(ggufs.unpacked(tmp_path, "granitemoe"), tmp_path / "whole")
    assert contents(tmp_path / "split") == contents(tmp_path / "whole")


@pytest.mark.parametrize("kind", ggufs.TYPES)
def test_a_type_is_exact_or_adds_under_a_tenth_of_its_own_error(tmp_path, kind):
    path, rows = ggufs.unpacked(tmp_path, "types"), np.array([5, 0, 7, 1, 2, 3, 6, 4])
    values, conversions = ggufs.dequantized(path), Conversions(Choice())
    with ExitStack() as files:
        matrix = conversions.converted(read_blocks(read_header(path, files).tensors[kind]))
        found, report = matrix.codes(rows).dequantize(), conversions.report(16)
    own, added = (np.linalg.norm(x - values[kind][rows]) for x in (values["F32"][rows], found))
    if kind in EXACT:
        assert added == 0 and not report
        assert matrix.form.bits == (4 if kind in ("Q4_0", "Q3_K", "TQ1_0", "TQ2_0") else 8)
    else:
        assert matrix.form.bits == 8 and added < 0.1 * own
        assert (added / own) ** 2 / 2 < report["conversions"][0]["added_error"] < 0.01


@pytest.mark.parametrize("mixture", ggufs.MIXTURES)
def test_a_quantized_model_computes_with_the_package_s_values(tmp_path, mixture):
    path = ggufs.unpacked(tmp_path, mixture)
    # Plain NumPy, with the rows of queries and keys as the file has them.
    expected = granite_logits(ggufs.dequantized(path))
    found = logits_of(path, native_mxfp4=mixture == "MXFP4_MOE")
    assert (b"quant_type" in (path.with_suffix(".out") / GRAPH_FILE).read_bytes()) == (mixture == "MXFP4_MOE")
    assert worst_row_error(found, expected) < (0.02 if mixture == "Q4_K_M" else tiny.TOLERANCE)


def granite_logits(tensors):
    w = {name.removeprefix("blk.0.").removesuffix(".weight"): x.astype(float) for name, x in tensors.items()}
    config, count = tiny.CONFIG, len(ggufs.TOKENS)

    def norm(x, name):
        return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + config["rms_norm_eps"]) * w[name]

    def softmax(x):
        return np.exp(x - np.logaddexp.reduce(x, axis=-1, keepdims=True))

    x = w["token_embd"][ggufs.TOKENS] * config["embedding_multiplier"]
    q, k, v = ((norm(x, "attn_norm") @ w[f"attn_{part}"].T).reshape(count, -1, 64) for part in "qkv")
    turns = np.exp(1j * np.arange(count)[:, None, None] * config["rope_theta"] ** -(np.arange(32) / 32))
    q, k = ((part.view(complex) * turns).view(float) for part in (q, k))
    scores = np.einsum("thc,shc->hts", q, k.repeat(2, 1)) * config["attention_multiplier"]
    mixed = np.einsum("hts,shc->thc", softmax(np.where(np.tri(count), scores, -np.inf)), v.repeat(2, 1))
    x = x + config["residual_multiplier"] * mixed.reshape(count, -1) @ w["attn_output"].T
    y = norm(x, "ffn_norm")
    routes = y @ w["ffn_gate_inp"].T
    routes = softmax(np.where(routes > routes.min(-1, keepdims=True), routes, -np.inf))  # Two of three.
    gate, up = (np.einsum("tk,enk->ten", y, w[f"ffn_{part}_exps"]) for part in ("gate", "up"))
    inner = gate / (1 + np.exp(-gate)) * up * routes[..., None]
    x = x + config["residual_multiplier"] * np.einsum("tek,enk->tn", inner, w["ffn_down_exps"])
    return norm(x, "output_norm") @ w["token_embd"].T / config["logits_scaling"]


def widths(folder):
    nodes = onnx.load(folder / GRAPH_FILE, load_external_data=False).graph.node
    return {x.i for node in nodes if node.op_type == "QMoE" for x in node.attribute if x.name == "expert_weight_bits"}


def test_the_export_says_what_it_converted(tmp_path, capsys):
    path = ggufs.unpacked(tmp_path, "Q4_K_M")
    assert main(["export", str(path), str(tmp_path / "out")]) == 0
    assert "from Q4_K at 4.5 bits each to int8" in capsys.readouterr().err
    record = json.loads((tmp_path / "out" / RECORD_FILE).read_text())
    assert [entry["from"] for entry in record["conversions"]] == ["Q4_K"] and record["float"] == "f16"
    assert widths(tmp_path / "out") == {8}


def test_a_choice_leaves_exact_codes_alone(tmp_path):
    path = ggufs.unpacked(tmp_path, "Q4_0")
    export(path, tmp_path / "default")
    export(path, tmp_path / "chosen", bits=8)
    assert (tmp_path / "default" / WEIGHTS_FILE).read_bytes() == (tmp_path / "chosen" / WEIGHTS_FILE).read_bytes()
    assert widths(tmp_path / "chosen") == {4}


@pytest.mark.parametrize(("scale", "float_type"), [(60000, "f32"), (2**-24, "f32"), (2**-12, "f16")])
def test_products_of_scales_that_f16_cannot_hold_give_an_f32_export(tmp_path, scale, float_type):
    path = ggufs.unpacked(tmp_path, "Q4_0")
    tensor, data = header_of(path).tensors["token_embd.weight"], bytearray(path.read_bytes())
    assert tensor.type_name == "Q6_K"
    blocks = np.frombuffer(data, np.uint8, tiny.VOCAB * 210, tensor.offset).reshape(-1, 210)
    blocks[:, 192:208], blocks[:, 208:] = 3, np.array([scale], np.float16).view(np.uint8)
    path.write_bytes(data)
    export(path, tmp_path / "out")
    assert json.loads((tmp_path / "out" / RECORD_FILE).read_text())["float"] == float_type
