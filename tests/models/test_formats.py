"""compressed-tensors, ModelOpt, FP8 and MLX: files that their own tools wrote, against those tools' answers."""

import json
from contextlib import ExitStack, contextmanager

import ml_dtypes
import numpy as np
import onnx
import pytest

import onnxruntime_ep_nibble as nibble
from nibble_models.checkpoint import Checkpoint, read_shard
from nibble_models.config import Config
from nibble_models.export import export
from nibble_models.folder import GRAPH_FILE, RECORD_FILE, Folder
from nibble_models.formats import read_format
from nibble_models.recipes import DEFAULT_CHOICE, Choice
from nibble_models.weights import CheckpointWeights
from onnxruntime_ep_nibble.nodes.reference import worst_row_error

from . import tiny
from .running import Steps, all_logits
from .saved import COLUMNS
from .stored_formats import MODULE, SHAPE, names, original, read
from .test_16_bits import TOLERANCES

pytestmark = pytest.mark.usefixtures("float_activations")
INEXACT = [case for case in names("matrix/") if "fp8" in case or "affine" in case]


@contextmanager
def opened(root, stored, choice=DEFAULT_CHOICE):
    folder = stored.write_checkpoint(root / "checkpoint")
    with ExitStack() as files:
        checkpoint = Checkpoint(read_shard(folder / "model.safetensors", files).tensors)
        yield CheckpointWeights(checkpoint, read_format(Config.read(folder / "config.json")), choice)


def exported(root, stored, writer="pt", **options):
    export(stored.write_checkpoint(root / "checkpoint", writer), root / "out", **options)
    return root / "out"


def logits_of(folder, open_session=lambda model: nibble.session(model, "cpu")):
    return Steps(Folder.open(folder), open_session).feed(tiny.TOKENS, len(tiny.TOKENS))[:, COLUMNS]


def record_of(folder):
    return json.loads((folder / RECORD_FILE).read_text())


def experts_of(folder):
    node = next(x for x in onnx.load(folder / GRAPH_FILE, load_external_data=False).graph.node if x.op_type == "QMoE")
    attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    return attributes.get("quant_type", b"int").decode(), attributes["expert_weight_bits"]


def squared(difference):
    return np.square(difference, dtype=np.float64).mean()


def assert_same_values(found, expected):
    """A product of three f32 factors depends on their order in its last bits."""
    np.testing.assert_allclose(found, expected, rtol=3e-7, atol=0)


@pytest.mark.parametrize("case", names("matrix/"))
def test_a_matrix_reads_as_its_own_tool_dequantizes_it(tmp_path, case):
    stored = read(case)
    assert squared(stored.answer - original()) < 0.2 * squared(original())
    with opened(tmp_path, stored) as weights:
        assert_same_values(weights.dense(MODULE, *SHAPE, False), stored.answer)
        if case not in INEXACT:
            rows = np.array([13, 2, 9])
            assert_same_values(weights.matrix(MODULE, *SHAPE, False).floats(rows), stored.answer[rows])
            assert "conversions" not in weights.conversions.report(16)


@pytest.mark.parametrize("case", INEXACT)
def test_a_conversion_adds_under_a_tenth_of_the_error_and_says_how_much(tmp_path, case):
    stored = read(case)
    with opened(tmp_path, stored) as weights:
        matrix = weights.matrix(MODULE, *SHAPE, False)
        added = squared(matrix.dequantize() - stored.answer) / squared(stored.answer - original())
        (entry,) = weights.conversions.report(16)["conversions"]
    # With 8-bit codes and scales in bf16 there is no room for finer steps. There the error's size grows by a tenth.
    assert added < (1.1**2 - 1 if case == "matrix/mlx_affine8" else 0.1)
    assert entry["weights"] == np.prod(SHAPE)
    assert added / 2 <= entry["added_error"] <= 2 * added
    assert matrix.form.bits == (4 if any(f"affine{bits}" in case for bits in "234") else 8)


def test_mlx_keeps_its_4_bit_codes_and_scales(tmp_path):
    stored = read("matrix/mlx_affine4")
    with opened(tmp_path, stored, Choice(recipe="small")) as weights:
        found = weights.matrix(MODULE, *SHAPE, False).codes(np.arange(SHAPE[0]))
    assert found.codes.tobytes() == stored.tensors[f"{MODULE}.weight"].tobytes()
    assert np.array_equal(found.scales, stored.tensors[f"{MODULE}.scales"].astype(np.float32))


@pytest.mark.parametrize("rows", [slice(None), slice(7, 8)], ids=["all", "one"])
def test_mlx_offsets_that_were_tuned_get_8_bits(tmp_path, rows):
    """Some lie between two codes, some far outside the codes' range, and one group has no scale."""
    stored = read("matrix/mlx_affine4")
    scales, biases = (stored.tensors[f"{MODULE}.{part}"] for part in ("scales", "biases"))
    biases[rows] += (0.4 * scales[rows]).astype(biases.dtype)
    biases[7, 0], scales[7, 1] = 20 * scales[7, 0], 0
    with opened(tmp_path, stored) as weights:
        matrix, exact = weights.matrix(MODULE, *SHAPE, False), weights.dense(MODULE, *SHAPE, False)
        errors = matrix.dequantize() - exact
    assert matrix.form.bits == 8
    assert max(map(squared, errors)) < 0.01 * squared(stored.answer - original())


def test_fp8_with_a_scale_for_each_row(tmp_path):
    stored = read("matrix/ct_fp8_dynamic")
    stored.config["quantization_config"] = {"quant_method": "fbgemm_fp8"}
    with opened(tmp_path, stored) as weights:
        assert_same_values(weights.dense(MODULE, *SHAPE, False), stored.answer)


@pytest.mark.parametrize("bits", [3, 5, 6, 7])
def test_earlier_compressed_tensors_kept_each_code_within_a_word(tmp_path, bits):
    def padded(words, count):
        stream = np.unpackbits(np.ascontiguousarray(words).view(np.uint8), axis=1, bitorder="little")[:, : count * bits]
        used = 32 // bits * bits
        stream = np.pad(stream, [(0, 0), (0, -count * bits % used)]).reshape(len(words), -1, used)
        return np.packbits(stream, axis=2, bitorder="little").view(np.int32)[..., 0]

    stored, codes, zeros = read(f"matrix/ct_int{bits}_zeros"), f"{MODULE}.weight_packed", f"{MODULE}.weight_zero_point"
    stored.tensors[codes] = padded(stored.tensors[codes], SHAPE[1])
    stored.tensors[zeros] = padded(stored.tensors[zeros].T, SHAPE[0]).T
    stored.tensors[f"{MODULE}.weight_g_idx"] = np.arange(SHAPE[1], dtype=np.int32) // 32
    with opened(tmp_path, stored) as weights:
        assert_same_values(weights.dense(MODULE, *SHAPE, False), stored.answer)


@pytest.mark.parametrize("case", names("model/"))
def test_a_whole_model_matches_its_tool(tmp_path, case):
    stored = read(case)
    folder = exported(tmp_path, stored, float_type="f32")
    logits = logits_of(folder)
    if "conversions" not in record_of(folder):
        assert worst_row_error(logits, stored.answer) < tiny.TOLERANCE
    else:
        assert squared(logits - stored.answer) < 0.1 * squared(stored.answer - stored.unquantized)
    in_f16 = logits_of(exported(tmp_path / "f16", stored, float_type="f16"))
    assert worst_row_error(in_f16, logits) < TOLERANCES["f16"]


@pytest.mark.parametrize("case", names("layout/"))
def test_each_family_in_the_layout_of_mlx_matches_mlx(tmp_path, case):
    stored = read(case)
    assert (
        worst_row_error(logits_of(exported(tmp_path, stored, "mlx", float_type="f32")), stored.answer) < tiny.TOLERANCE
    )


@pytest.mark.parametrize("case", ["model/modelopt_nvfp4", "model/ct_nvfp4"])
def test_nvfp4_experts_stay_native(tmp_path, case, target):
    """The second is Gemma, whose scale for each expert goes into the global one."""
    stored = read(case)
    folder = exported(tmp_path, stored)
    assert experts_of(folder) == ("nvfp4", 4)
    error = worst_row_error(logits_of(folder, lambda model: target.session(model, fallback=True)), stored.answer)
    assert error < (1e-2 if target.on_gpu else tiny.TOLERANCE)


def test_onnxruntime_alone_runs_native_nvfp4(tmp_path):
    """It rounds the experts' activations."""
    stored = read("model/modelopt_nvfp4")
    assert worst_row_error(all_logits(exported(tmp_path, stored), tiny.TOKENS)[:, COLUMNS], stored.answer) < 1e-2


def test_nvfp4_experts_whose_gate_and_up_differ_are_exact_as_int8(tmp_path):
    stored, module = read("model/modelopt_nvfp4"), "model.layers.0.mlp.experts.1.up_proj"
    stored.tensors[f"{module}.weight_scale_2"] *= 2
    scales = stored.tensors[f"{module}.weight_scale"]
    scales[:] = scales.astype(np.float32) / 2
    folder = exported(tmp_path, stored)
    assert experts_of(folder) == ("int", 8)
    assert worst_row_error(logits_of(folder), stored.answer) < tiny.TOLERANCE


@pytest.mark.parametrize("case", ["model/ct_mixed", "layout/gpt_oss_mxfp4"])
def test_mxfp4_experts_stay_native_on_request(tmp_path, case):
    stored = read(case)
    folder = exported(tmp_path, stored, native_mxfp4=True, float_type="f32")
    assert experts_of(folder) == ("fp4", 4)
    assert worst_row_error(logits_of(folder), stored.answer) < tiny.TOLERANCE


@pytest.mark.parametrize("case", ["model/modelopt_nvfp4", "model/modelopt_mixed"])
def test_the_settings_of_modelopt_may_be_in_either_file(tmp_path, case):
    in_config, in_own_file = read(case), read(case)
    del in_config.files["hf_quant_config.json"], in_own_file.config["quantization_config"]
    assert record_of(exported(tmp_path / "a", in_config)) == record_of(exported(tmp_path / "b", in_own_file))


def test_an_export_says_what_it_converted(tmp_path, capsys):
    record = record_of(exported(tmp_path, read("model/modelopt_mixed"), float_type="f16"))
    (entry,), messages = record["conversions"], capsys.readouterr().err
    attention = 2 * 64 * 64 + 2 * 32 * 64
    sizes = {"from": "FP8", "weights": attention, "bits_before": 8.01, "to": "int8 in blocks of 32", "bits_after": 8.5}
    assert entry == sizes | {"added_error": pytest.approx(0.02, abs=0.01)}
    assert f"{attention:,} weights from FP8 at 8.01 bits each to int8 in blocks of 32 at 8.5, which adds 2" in messages
    assert any("quantize activations" in note for note in record["notes"])
    assert all(note in messages for note in record["notes"])


def test_fp8_goes_to_4_bits_only_by_choice(tmp_path):
    assert experts_of(exported(tmp_path / "default", read("model/fp8"))) == ("int", 8)
    assert experts_of(exported(tmp_path / "chosen", read("model/fp8"), bits=4)) == ("int", 4)


@pytest.mark.parametrize(("dtype", "expected"), [(np.float32, "f32"), (ml_dtypes.bfloat16, "f16")])
def test_a_quantized_checkpoint_in_f32_stays_in_f32(tmp_path, capsys, dtype, expected):
    stored, name = read("model/ct_int4"), "model.embed_tokens.weight"
    stored.tensors[name] = stored.tensors[name].astype(dtype)
    assert record_of(exported(tmp_path, stored))["float"] == expected
    assert ("Exporting in f32" in capsys.readouterr().err) == (expected == "f32")
