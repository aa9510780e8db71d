"""A quantized checkpoint that is cut short, inconsistent or unsupported is refused by name, in little memory."""

import re
import resource
from pathlib import Path

import numpy as np
import pytest

from nibble_models.errors import ModelError
from nibble_models.export import export

from .stored_formats import names, read

SPARE_MEMORY = 1 << 30
HUGE = 1 << 40
Q = "model.layers.0.self_attn.q_proj"
_PARTS = r"\.(q_proj|experts\.1\.(w3|up_proj)|switch_mlp\.up_proj|input_linear)\.(weight|scales|biases)|proj_scale_inv"


@pytest.fixture(autouse=True)
def memory_cap():
    limits = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + SPARE_MEMORY, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, limits)


def assert_refused(root, stored, cause):
    with pytest.raises(ModelError, match=cause):
        export(stored.write_checkpoint(root / "checkpoint"), root / "out", float_type="f32")
    assert not (root / "out").exists()


def with_nan(tensor):
    """None for integer codes, of which any is valid."""
    if tensor.dtype.kind in "iu":
        return None
    tensor.reshape(-1)[-1] = np.nan
    return tensor


DAMAGE = {
    "missing": lambda _tensor: ...,
    "longer": lambda tensor: np.concatenate([np.atleast_1d(tensor)] * 5, axis=-1),
    "with_an_axis_more": lambda tensor: np.stack([tensor] * 5),
    "of_another_type": lambda tensor: np.zeros(tensor.shape, np.int16),
    "nan": with_nan,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("case", names("model/"))
def test_each_part_of_a_module_is_checked(tmp_path, case, damage):
    parts = [name for name in read(case).tensors if re.search(_PARTS, name)]
    assert len(parts) >= 4
    for index, name in enumerate(parts):
        stored = read(case)
        if (changed := DAMAGE[damage](stored.tensors.pop(name))) is not None:
            stored.tensors |= {} if changed is ... else {name: changed}
            # A missing tensor is named as transformers spells it.
            assert_refused(tmp_path / str(index), stored, r"tensor model\S+ is missing" if changed is ... else name)


@pytest.mark.parametrize("case", names("model/"))
def test_a_truncated_file_is_named(tmp_path, case):
    file = read(case).write_checkpoint(tmp_path / "checkpoint") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ModelError, match=r"model\.safetensors is truncated"):
        export(file.parent, tmp_path / "out")


@pytest.mark.parametrize("case", names("model/"))
def test_settings_that_are_missing_or_sizes_that_are_absurd(tmp_path, case):
    stored = read(case)
    stored.config["hidden_size"] = stored.config["vocab_size"] = 1 << 13
    assert_refused(tmp_path / "sizes", stored, "embed_tokens.* has shape")
    stored = read(case)
    stored.files = {"config.json": {key: x for key, x in stored.config.items() if not key.startswith("quantization")}}
    assert_refused(tmp_path / "settings", stored, "is quantized, but config.json has no quantization_config")


@pytest.mark.parametrize(
    ("case", "name", "values", "cause"),
    [
        ("ct_int4", f"{Q}.weight_shape", np.array([HUGE, HUGE]), f"holds .{HUGE}"),
        ("ct_int4", f"{Q}.weight_g_idx", np.arange(64, dtype=np.int32) % 2, "reorders the groups"),
        ("ct_int4", f"{Q}.weight_scale", np.full((64, 2), 3e38, np.float32), "holds .* makes a weight infinite"),
        ("ct_nvfp4", f"{Q}.weight_global_scale", np.zeros(1, np.float32), "must hold scales between"),
        (
            "ct_mixed",
            "model.layers.0.block_sparse_moe.experts.0.up_proj.weight_scale",
            np.full((32, 2), 255, "u1"),
            "holds NaN",
        ),
        ("modelopt_nvfp4", f"{Q}.weight_scale_2", np.float32(-1), "must hold scales between"),
        ("modelopt_nvfp4", f"{Q}.pre_quant_scale", np.full(64, 2, np.float32), "scales the inputs"),
    ],
)
def test_a_bad_value_is_named(tmp_path, case, name, values, cause):
    stored = read(f"model/{case}")
    stored.tensors[name] = values
    assert_refused(tmp_path, stored, f"{name} {cause}")


WEIGHTS = "config_groups.group_0.weights"
ROTATION = {"config_groups": {"R4": {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": "input"}]}}}


@pytest.mark.parametrize(
    ("case", "path", "value", "cause"),
    [
        ("ct_int4", "format", "marlin-24", "format must be .* 'marlin-24'"),
        ("ct_int4", "sparsity_config", {"format": "sparse-24-bitmask"}, "sparsity compression"),
        ("ct_int4", "transform_config", ROTATION, "rotation, R4, that is not fused"),
        ("ct_int4", "config_groups", [], "config_groups must be an object"),
        ("ct_int4", "config_groups", {}, "none of config_groups has weights"),
        ("ct_int4", "config_groups.group_0.targets", ["re:("], "targets must be"),
        ("ct_int4", f"{WEIGHTS}.group_size", HUGE, "group_size must be at most"),
        ("ct_int4", f"{WEIGHTS}.group_size", 0, "group_size must be a positive"),
        ("ct_int4", f"{WEIGHTS}.group_size", 64, "weight_scale has shape"),
        ("ct_int4", f"{WEIGHTS}.num_bits", 8, "weight_packed has shape"),
        ("ct_int4", f"{WEIGHTS}.num_bits", HUGE, "num_bits must be at most 8"),
        ("ct_int4", f"{WEIGHTS}.type", "codebook", "type must be int or float"),
        ("ct_int4", f"{WEIGHTS}.actorder", "group", "weight_g_idx is missing"),
        ("ct_nvfp4", f"{WEIGHTS}.num_bits", 6, "floats must have num_bits"),
        ("modelopt_nvfp4", "quant_algo", "NVFP4_SVD", "quant_algo must be .* 'NVFP4_SVD'"),
        ("modelopt_nvfp4", "quant_algo", "FP8", "has type U8, not F8_E4M3"),
        ("modelopt_nvfp4", "group_size", HUGE, f"group_size = {HUGE} is not supported"),
        ("modelopt_mixed", "quantized_layers", None, "quantized_layers must be an object"),
        ("fp8", "weight_block_size", [HUGE, HUGE], "weight_block_size must be at most"),
        ("fp8", "weight_block_size", [0, 32], "weight_block_size must be a positive"),
        ("fp8", "weight_block_size", 128, "weight_block_size must be a list"),
        ("fp8", "weight_block_size", [128, 128], "weight_scale_inv has shape"),
        ("fp8", "expert_dtype", "fp4", "expert_dtype"),
        ("mlx", "group_size", HUGE, "group_size must be at most"),
        ("mlx", "group_size", 64, "scales has shape"),
        ("mlx", "bits", 7, "bits = 7 is not one"),
        ("mlx", "bits", 8, "weight has shape"),
        ("mlx", "mode", "nf4", "mode must be"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, case, path, value, cause):
    stored, (*parents, key) = read(f"model/{case}"), path.split(".")
    settings = stored.config["quantization" if case == "mlx" else "quantization_config"]
    for parent in parents:
        settings = settings[parent]
    settings[key] = value
    assert_refused(tmp_path, stored, cause)


def test_a_family_whose_mlx_layout_is_unknown_is_named(tmp_path):
    stored = read("layout/qwen3_5_moe")
    stored.config.update(stored.config.pop("text_config"))
    assert_refused(tmp_path, stored, "MLX's layout of qwen3_5_moe_text is not known")
