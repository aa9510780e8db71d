"""Rewrites answers/format_mlx.npz with MLX and mlx-lm. Opt-in: docs/formats.md has the commands."""

import copy
import importlib
import tempfile
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx_lm import utils

from nibble_models.families import FAMILIES

from . import cases, families, tiny
from .saved import COLUMNS
from .stored_formats import MODULE, Stored, original, random_tensor, read_folder, store

MATRICES = {
    **{f"affine{bits}": dict(bits=bits, group_size=64) for bits in (2, 3, 4, 5, 6, 8)},
    "affine4_f16": dict(bits=4, group_size=32),
    "affine8_f16": dict(bits=8, group_size=128),
    "mxfp4": dict(bits=4, group_size=32, mode="mxfp4"),
    "nvfp4": dict(bits=4, group_size=16, mode="nvfp4"),
    "nvfp4_global": dict(bits=4, group_size=16, mode="nvfp4"),
    "mxfp8": dict(bits=8, group_size=32, mode="mxfp8"),
}
# mlx-lm has no defaults for these.
_REQUIRED = dict(tie_word_embeddings=False, attention_bias=False, rope_scaling=None)
_OWN = {
    "nemotron_h": dict(mamba_proj_bias=False, mlp_bias=False, use_bias=False),
    "glm4_moe": dict(use_qk_norm=True),
    "lfm2_moe": dict(conv_bias=False),
    "granitemoehybrid": dict(mamba_proj_bias=False),
    "gpt_oss": dict(swiglu_limit=7, rope_parameters=None, rope_scaling=dict(rope_type="linear", factor=2.0)),
    "gemma4": dict(vocab_size=tiny.VOCAB),
}
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


def matrix(case, settings):
    weights = mx.array(original()).astype(mx.float16 if case.endswith("f16") else mx.bfloat16)
    own = {"global_scale": mx.abs(weights).max().astype(mx.float32)} if case.endswith("global") else {}
    parts = mx.quantize(weights, **settings, **own)
    wide = [x.astype(mx.float32) if mx.issubdtype(x.dtype, mx.floating) else x for x in parts]
    values = np.array(mx.dequantize(*wide, **settings, **own, dtype=mx.float32))
    tensors = dict(zip(("weight", "scales", "biases"), parts, strict=False)) | own
    with tempfile.TemporaryDirectory() as root:
        mx.save_safetensors(f"{root}/model.safetensors", {f"{MODULE}.{name}": x for name, x in tensors.items()})
        return Stored({"config.json": {"quantization": settings}}, read_folder(Path(root))[1], values)


def complete(config):
    """As a published config.json, with 16 experts at most."""
    config, kind = copy.deepcopy(config), config["model_type"]
    text = config.get("text_config", config)
    defaults = {key: x for key, x in FAMILIES[kind].defaults.items() if key not in _EXPERTS}
    text.update(_REQUIRED | defaults | text | {key: min(text[key], 16) for key in _EXPERTS if key in text})
    return {key: x for key, x in (config | _OWN.get(kind, {})).items() if key != "quantization_config"}


def saved_by_mlx(config, **quantization):
    """A new model, as mlx-lm's `convert` would save it."""
    mx.random.seed(0)
    module = importlib.import_module(f"mlx_lm.models.{utils.MODEL_REMAPPING.get(*[config['model_type']] * 2)}")
    model = module.Model(module.ModelArgs.from_dict(copy.deepcopy(config)))
    model.set_dtype(mx.bfloat16)
    if quantization:
        model, config = utils.quantize_model(model, config, **quantization)
    with tempfile.TemporaryDirectory() as root:
        utils.save_model(root, model)
        utils.save_config(config, Path(root, "config.json"))
        return Stored(*read_folder(Path(root)), None)


def with_logits(stored):
    with tempfile.TemporaryDirectory() as root:
        model, _ = utils.load_model(stored.write_checkpoint(Path(root, "model"), "mlx"))
        model.set_dtype(mx.float32)
        stored.answer = np.array(model(mx.array([tiny.TOKENS])))[0][:, COLUMNS]
    return stored


def layout(config, **quantization):
    stored = saved_by_mlx(complete(config), **quantization)
    shapes = {name: (x.dtype.name, x.shape) for name, x in stored.tensors.items()}
    stored.tensors = {name: random_tensor(name, shapes) for name in shapes}
    return with_logits(stored)


def layouts():
    configs = {case.removesuffix("_real"): x for case, x in cases.CONFIGS.items() if case.endswith("_real")}
    configs |= {case: families.CONFIGS[case] for case in ("granitemoe", "mixtral", "olmoe", "gpt_oss")}
    configs["granitemoe"] = configs["granitemoe"] | {"intermediate_size": 64}  # mlx-lm gives it groups of 64.
    configs["granite_dense"] = configs["granitemoehybrid"] | dict(
        num_local_experts=0, num_experts_per_tok=0, intermediate_size=64
    )
    configs["gemma4_text"] = configs["gemma4"]["text_config"] | {"enable_moe_block": False}
    found = {case: layout(config, group_size=32, bits=4) for case, config in configs.items()}
    found |= {f"{case}_floats": layout(configs[case]) for case in ("qwen3_5_moe", "glm4_moe_lite", "gpt_oss")}
    return found | {"gpt_oss_mxfp4": layout(configs["gpt_oss"], group_size=32, bits=4, mode="mxfp4")}


def model():
    """With mlx-lm's own first weights and rounding, and a width of its own for one module."""
    config = complete(
        tiny.CONFIG | dict(hidden_size=64, intermediate_size=32, num_hidden_layers=1, num_local_experts=4)
    )

    def own_width(path, _module):
        return {"bits": 6, "group_size": 64} if path.endswith("v_proj") else True

    stored = with_logits(saved_by_mlx(config, group_size=32, bits=4, quant_predicate=own_width))
    stored.unquantized = with_logits(saved_by_mlx(config)).answer
    return stored


if __name__ == "__main__":
    found = {f"matrix/mlx_{case}": matrix(case, settings) for case, settings in MATRICES.items()}
    found |= {f"layout/{case}": stored for case, stored in layouts().items()} | {"model/mlx": model()}
    store("mlx", found, keeps_values=lambda case: not case.startswith("layout"))
