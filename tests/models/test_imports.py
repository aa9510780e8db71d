"""Quantized checkpoints: the export must hold exactly the weights that they do."""

from contextlib import ExitStack

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from nibble_models.checkpoint import Checkpoint, read_shard
from nibble_models.config import Config
from nibble_models.errors import ModelError
from nibble_models.folder import GRAPH_FILE
from nibble_models.formats import read_format
from onnxruntime_ep_nibble.nodes.reference import worst_row_error

from . import families, tiny
from .families import GROUP
from .running import all_logits
from .running import export_f32 as export

pytestmark = pytest.mark.usefixtures("float_activations")

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": False, "sym": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM", "zero_point": True}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": GROUP, "data_type": "int"}
FORMATS = {
    "gptq": ("v1", GPTQ),
    "gptq_static_groups": ("v1", GPTQ | {"desc_act": True, "static_groups": True}),
    "gptq_v2": ("v2", GPTQ | {"checkpoint_format": "gptq_v2"}),
    "awq": ("awq", AWQ),
    "auto_round": ("v2", AUTO_ROUND | {"packing_format": "auto_round"}),
    "gptq_p": ("v2", GPTQ | {"quant_method": None, "method": "gptq", "format": "gptq_p", "group_size": None}),
    "auto_round_default": (
        "v1",
        AUTO_ROUND | {"backend": "auto", "extra_config": {"x": {"bits": 16, "data_type": "fp"}}},
    ),
    "auto_round_early": ("v2", AUTO_ROUND | {"backend": "auto_round:gptqmodel"}),
    "auto_round_gptq": ("v1", AUTO_ROUND | {"packing_format": "auto_round:auto_gptq"}),
    "auto_round_awq": ("awq", AUTO_ROUND | {"packing_format": "auto_round:auto_awq"}),
}
# Written and decoded by AutoRound's own layers; write_answers.py makes it.
PACKED = dict(np.load(tiny.ANSWER_FILE.with_name("packed.npz")))
UP = "model.layers.1.mlp.experts.3.up_proj"


def words(values, bits, order=None):
    """Sums the last axis into int32 words, so that a -1 borrows from its neighbour."""
    values = values.reshape(len(values), -1, 32 // bits)
    sums = (values[..., order or slice(None)].astype(np.int64) << np.arange(0, 32, bits)).sum(axis=-1)
    return sums.astype(np.int32)


def packed(module, layout, codes, zeros, scales, bits=4, group_size=GROUP):
    if layout == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        found = {"qweight": words(codes.T, bits, order), "qzeros": words(zeros.T, bits, order)}
    else:
        found = {
            "qweight": words(codes, bits).T,
            "qzeros": words(zeros.T - (layout == "v1"), bits),
            "g_idx": np.arange(codes.shape[1], dtype=np.int32) // group_size,
            "bias": np.zeros(len(codes), np.float16),
        }
    return {f"{module}.{name}": np.ascontiguousarray(x) for name, x in (found | {"scales": scales.T}).items()}


def checkpoint_tensors(layout):
    weights, modules = families.grouped()
    for module, parts in modules.items():
        del weights[f"{module}.weight"]
        weights |= packed(module, layout, *parts)
    return weights


def export_packed(root, weights, settings):
    config = families.GROUPED_CONFIG | {"quantization_config": settings}
    export(tiny.write_checkpoint(root / "checkpoint", weights, config), root / "out")
    return root / "out"


def nibbles(packed):
    return np.stack([packed & 15, packed >> 4], axis=-1).reshape(*packed.shape[:-1], -1)


def stored_weights(folder):
    """Every quantized node's weights, decoded as the operators' schemas say, by the name of their codes."""
    graph = onnx.load(folder / GRAPH_FILE).graph
    values, found = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}, {}
    for node in graph.node:
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        bits = attributes.get("bits") or attributes.get("expert_weight_bits")
        inputs = [values.get(name) for name in node.input] + [None] * 17
        for places in {"MatMulNBits": [(1, 2, 3, 4)], "QMoE": [(2, 3, 11, 15), (5, 6, 12, 16)]}.get(node.op_type, []):
            codes, scales, zeros, global_scales = (inputs[place] for place in places)
            if attributes.get("quant_type") == b"fp4":
                assert (codes.shape[2] * 2, scales.dtype.name) == (scales.shape[1], "float8_e8m0fnu")
                weights = e2m1(nibbles(codes)).swapaxes(1, 2) * scales.astype(float).repeat(32, axis=2)
                weights *= global_scales[:, None, None]
            else:
                unpack = nibbles if bits == 4 else np.asarray
                codes = unpack(codes).reshape(*scales.shape, attributes["block_size"]).astype(float)
                zeros = 2 ** (bits - 1) if zeros is None else unpack(zeros)[..., : scales.shape[-1], None]
                weights = ((codes - zeros) * scales[..., None]).reshape(*scales.shape[:-1], -1)
            found[node.input[places[0]].removesuffix(".qweight")] = weights
    return found


def e2m1(codes):
    """A sign, two bits of exponent and one of mantissa."""
    exponent, mantissa = (codes >> 1 & 3).astype(float), (codes & 1) / 2
    return np.where(codes & 8, -1, 1) * np.where(exponent == 0, mantissa, (1 + mantissa) * 2 ** (exponent - 1))


def assert_holds(folder, floats):
    stored = stored_weights(folder)
    for layer in range(tiny.LAYERS):
        ours, theirs = f"/model/layers.{layer}", f"model.layers.{layer}"
        q, k, v, o = (floats[f"{theirs}.self_attn.{x}_proj.weight"] for x in "qkvo")
        assert np.array_equal(stored[f"{ours}/attn/qkv_proj"], np.concatenate([q, k, v]))
        assert np.array_equal(stored[f"{ours}/attn/o_proj"], o)
        gate_up, down = stored[f"{ours}/moe/gate_up_proj"], stored[f"{ours}/moe/down_proj"]
        for name, experts in {"gate": gate_up[:, 0::2], "up": gate_up[:, 1::2], "down": down}.items():
            expected = [floats[f"{theirs}.mlp.experts.{index}.{name}_proj.weight"] for index in range(tiny.EXPERTS)]
            assert np.array_equal(experts, expected)


@pytest.mark.parametrize("module", sorted({name.partition(".")[0] for name in PACKED}))
def test_a_matrix_that_autoround_packed_reads_as_autoround_reads_it(tmp_path, module):
    parts = {name.rpartition(".")[2]: tensor for name, tensor in PACKED.items() if name.startswith(f"{module}.")}
    settings = AUTO_ROUND | {"packing_format": module.partition("/")[0], "group_size": 32}
    expected = parts["dequantized"]
    assert np.array_equal(read_module(tmp_path, settings, parts, *expected.shape[::-1]), expected)


@pytest.mark.parametrize(("layout", "settings"), FORMATS.values(), ids=FORMATS)
def test_each_format_keeps_its_weights_and_matches_transformers(tmp_path, layout, settings):
    folder = export_packed(tmp_path, checkpoint_tensors(layout), settings)
    assert_holds(folder, families.grouped()[0])
    assert worst_row_error(all_logits(folder, tiny.TOKENS), np.load(families.answer_file("grouped"))) < tiny.TOLERANCE


def test_the_plugin_runs_an_import(tmp_path, target):
    folder = export_packed(tmp_path, checkpoint_tensors("awq"), AWQ)
    logits = all_logits(folder, tiny.TOKENS, lambda model: target.session(model, fallback=True))
    error = worst_row_error(logits, np.load(families.answer_file("grouped")))
    assert error < (1e-2 if target.on_gpu else tiny.TOLERANCE), f"row error {error:.1e}"


@pytest.mark.parametrize(("bits", "group_size"), [(8, 64), (2, 64), (4, 32), (4, 128), (4, 1024)])
@pytest.mark.parametrize("symmetric", [False, True])
def test_a_module_with_settings_of_its_own_keeps_its_weights(tmp_path, bits, group_size, symmetric):
    """Groups of 128 leave half a group at the end of a row of 192, and 1024 is one group to a row."""
    random, (floats, _), weights = np.random.default_rng(0), families.grouped(), checkpoint_tensors("v1")
    for module in (UP, "model.layers.0.mlp.experts.2.down_proj", "model.layers.0.self_attn.k_proj"):
        n, k = floats[f"{module}.weight"].shape
        shape = (n, -(-k // group_size))
        zeros = np.full(shape, 2 ** (bits - 1)) if symmetric else random.integers(1, 2**bits, shape)
        parts = random.integers(0, 2**bits, (n, k)), zeros, random.normal(0, 0.3 / 2**bits, shape).astype(np.float16)
        weights |= packed(module, "v1", *parts, bits, group_size)
        floats[f"{module}.weight"] = families.dequantized(*parts, group_size)
    assert_holds(export_packed(tmp_path, weights, GPTQ), floats)


def test_symmetric_codes_get_no_zero_points_and_a_mislabelled_version_is_refused(tmp_path):
    (floats, modules), weights = families.grouped(), checkpoint_tensors("v1")
    for module, (codes, zeros, scales) in modules.items():
        weights |= packed(module, "v1", codes, np.full_like(zeros, 8), scales)
        floats[f"{module}.weight"] = families.dequantized(codes, np.full_like(zeros, 8), scales, GROUP)
    folder = export_packed(tmp_path, weights, GPTQ | {"sym": True})
    assert_holds(folder, floats)
    assert not [tensor for tensor in onnx.load(folder / GRAPH_FILE).graph.initializer if "zero" in tensor.name]
    with pytest.raises(ModelError, match="qzeros is off by one"):
        export_packed(tmp_path / "v2", weights, GPTQ | {"sym": True, "checkpoint_format": "gptq_v2"})


def test_a_v1_zero_point_of_zero_is_read_only_from_a_known_writer(tmp_path):
    floats, modules = families.grouped()
    codes, zeros, scales = modules[UP]
    zeros[[3, 7, 8, 9], 1] = 0
    floats[f"{UP}.weight"] = families.dequantized(codes, zeros, scales, GROUP)
    weights = checkpoint_tensors("v1") | packed(UP, "v1", codes, zeros, scales)
    assert_holds(export_packed(tmp_path, weights, GPTQ | {"meta": {"quantizer": ["gptqmodel:2.2.0"]}}), floats)
    with pytest.raises(ModelError, match=f"{UP}.qzeros holds a zero point"):
        export_packed(tmp_path / "unknown", weights, GPTQ)


GPTQMODEL = GPTQ | {"meta": {"quantizer": ["gptqmodel:7.7.0"]}}
PLANES = {3: (2, 1), 5: (4, 1), 6: (4, 2), 7: (4, 2, 1)}


def bit_stream(codes, planes, word):
    """For each 32 codes, a stream of the lowest `planes[0]` bits of each, then one of the next bits, and so on."""
    bits = np.unpackbits(codes.astype(np.uint8).reshape(len(codes), -1, 32, 1), axis=-1, bitorder="little")
    parts = np.split(bits, np.cumsum(planes), axis=-1)[:-1]
    stream = np.concatenate([part.reshape(*part.shape[:2], -1) for part in parts], axis=-1).reshape(len(codes), -1)
    return np.ascontiguousarray(np.packbits(stream, axis=-1, bitorder="little")).view(word)


def read_module(root, settings, parts, k, n=64):
    tensors = {f"m.{name}": np.ascontiguousarray(x) for name, x in parts.items()}
    folder = tiny.write_checkpoint(root / "checkpoint", tensors, quantization_config=settings)
    with ExitStack() as files:
        checkpoint = Checkpoint(read_shard(folder / "model.safetensors", files).tensors)
        return read_format(Config.read(folder / "config.json")).read(checkpoint, "m.weight", (n, k)).dequantize()


@pytest.mark.parametrize("form", ["gptq", "gptq_v2", "gptq_p"])
@pytest.mark.parametrize(("bits", "word"), [*((bits, "i4") for bits in range(2, 9)), (4, "i1"), (4, "i2"), (8, "i8")])
def test_every_width_and_word_that_gptqmodel_writes(tmp_path, form, bits, word):
    random = np.random.default_rng(bits)
    codes, zeros = random.integers(0, 2**bits, (64, 128)), random.integers(0, 2**bits, (64, 2))
    zeros[:3], scales = 0, random.normal(size=(64, 2)).astype(np.float16)
    planes = PLANES[bits] if bits in (5, 6, 7) or (bits, form) == (3, "gptq_p") else (bits,)
    stored = bit_stream(zeros.T, planes, word)
    if form == "gptq" and 8 % bits:
        stored = bit_stream((zeros.T - 1) % 2**bits, planes, word)
    elif form == "gptq":
        stored = stored - bit_stream(np.ones_like(zeros.T), planes, word)
    parts = {"qweight": bit_stream(codes, planes, word).T, "qzeros": stored, "scales": scales.T}
    found = read_module(tmp_path, GPTQMODEL | {"format": form, "bits": bits}, parts, 128)
    assert np.array_equal(found, families.dequantized(codes, zeros, scales, GROUP))


def test_a_module_s_own_group_size_is_never_guessed(tmp_path):
    """Two groups in a row of 192 may be of 96 or of 128."""
    random = np.random.default_rng(0)
    whole = random.integers(0, 16, (64, 192)), random.integers(1, 16, (64, 2)), np.float16(random.normal(size=(64, 2)))
    parts = {name[2:]: x for name, x in packed("m", "v1", *whole, group_size=96).items()}
    by_pattern = GPTQ | {"group_size": 128, "dynamic": {"+:m.*": {"group_size": 96}}}
    expected = families.dequantized(*whole, 96)
    assert np.array_equal(read_module(tmp_path / "g_idx", by_pattern, parts, 192), expected)
    del parts["g_idx"]
    by_name = AUTO_ROUND | {"group_size": 128, "extra_config": {"m": {"group_size": 96}}}
    assert np.array_equal(read_module(tmp_path / "name", by_name, parts, 192), expected)
    with pytest.raises(ModelError, match="fits groups of 128 and of 96"):
        read_module(tmp_path, by_pattern, parts, 192)


@pytest.mark.parametrize(
    ("part", "change", "cause"),
    [
        ("g_idx", lambda x: x[::-1].copy(), r"reorders the groups \(act-order"),
        ("bias", lambda x: x + 1, "is not zero"),
        ("qweight", lambda x: x[1:], "has shape"),
        ("qzeros", lambda x: x.view(np.int16), "has type I16"),
        ("scales", lambda x: x * np.float16("inf"), "holds NaN or infinite"),
    ],
)
def test_a_bad_packed_tensor_is_named(tmp_path, part, change, cause):
    weights, name = checkpoint_tensors("v1"), f"{UP}.{part}"
    with pytest.raises(ModelError, match=f"{name} {cause}"):
        export_packed(tmp_path, weights | {name: change(weights[name])}, GPTQ)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (None, "no quantization_config"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format must be .* 'marlin'"),
        (AWQ | {"version": "gemv"}, "version must be gemm"),
        (AWQ | {"desc_act": True}, "g_idx is missing"),
        (AUTO_ROUND | {"packing_format": "auto_round:mlx"}, "packing_format must be"),
        (AWQ | {"version": None, "format": "gemv"}, "format must be gemm"),
        (AWQ | {"backend": "llm-awq"}, "llm-awq"),
        (AUTO_ROUND | {"extra_config": {"lm_head": {"act_bits": 8}}}, "act_bits"),
        (AUTO_ROUND | {"extra_config": {"lm_head": {"data_type": "nv_fp", "bits": 4}}}, "data_type"),
        (GPTQ | {"activation": "w4afp8"}, "quantized activations"),
        (GPTQ | {"dynamic": {"+:.*up_proj": {"adapter": {"rank": 8}}}}, "adapters"),
        (GPTQ | {"rotation": "hadamard"}, "rotations"),
        (AUTO_ROUND | {"data_type": "mx_fp"}, "data_type"),
        (AUTO_ROUND | {"act_bits": 8}, "act_bits"),
    ],
)
def test_an_unsupported_quantization_is_named(tmp_path, settings, cause):
    with pytest.raises(ModelError, match=cause):
        export_packed(tmp_path, checkpoint_tensors("awq"), settings)


@pytest.mark.parametrize("native", [False, True])
def test_mxfp4_keeps_its_weights(tmp_path, native):
    weights = families.tensors("gpt_oss")
    weights["model.layers.0.mlp.experts.down_proj_scales"][0, 0] = [0, 1, 252]
    export(
        families.write_checkpoint(tmp_path / "checkpoint", "gpt_oss", weights), tmp_path / "out", native_mxfp4=native
    )
    stored = stored_weights(tmp_path / "out")
    for layer in range(tiny.LAYERS):
        for name in ("gate_up_proj", "down_proj"):
            blocks, scales = (weights[f"model.layers.{layer}.mlp.experts.{name}_{x}"] for x in ("blocks", "scales"))
            expected = e2m1(nibbles(blocks)) * 2 ** (scales[..., None] - 127.0)
            assert np.array_equal(stored[f"/model/layers.{layer}/moe/{name}"], expected.reshape(*scales.shape[:2], -1))
    assert (b"quant_type" in (tmp_path / "out" / GRAPH_FILE).read_bytes()) == native


def test_an_mxfp4_scale_of_nan_is_named(tmp_path):
    weights = families.tensors("gpt_oss")
    weights["model.layers.1.mlp.experts.down_proj_scales"][2, 3, 1] = 255
    with pytest.raises(ModelError, match="down_proj_scales holds NaN"):
        export(families.write_checkpoint(tmp_path / "checkpoint", "gpt_oss", weights), tmp_path / "out")
