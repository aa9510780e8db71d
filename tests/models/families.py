"""A tiny random checkpoint of each family, with the names and settings that its real checkpoints have.

As in `tiny`, every matrix is exact in the form that it is exported to, so logits must match to rounding error.
"""

import ml_dtypes
import numpy as np

from . import tiny
from .tiny import EXPERTS, HIDDEN, LAYERS, VOCAB, WIDTH

GROUP = 64  # Of the case "grouped", from which the GPTQ and AWQ checkpoints are made.
_SHARED = {key: x for key, x in tiny.CONFIG.items() if not key.endswith(("multiplier", "scaling", "local_experts"))}
_SHARED |= {"max_position_embeddings": 64, "tie_word_embeddings": False}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
_QWEN = _SHARED | {
    "model_type": "qwen3_moe",
    "head_dim": 48,
    "intermediate_size": 160,
    "moe_intermediate_size": WIDTH,
    "num_experts": EXPERTS,
    "norm_topk_prob": True,
    "sliding_window": 3,
    "use_sliding_window": False,
    "mlp_only_layers": [],
}
_MIXTRAL = _SHARED | {"model_type": "mixtral", "num_local_experts": EXPERTS, "sliding_window": None}
_OLMOE = _SHARED | {"model_type": "olmoe", "num_experts": EXPERTS, "norm_topk_prob": False, "clip_qkv": None}
_GPT_OSS = _SHARED | {
    "model_type": "gpt_oss",
    "head_dim": 48,
    "num_local_experts": EXPERTS,
    "attention_bias": True,
    "sliding_window": 4,
    "layer_types": ["sliding_attention", "full_attention"],
    "swiglu_limit": 1.5,
    "rope_scaling": _YARN | {"beta_fast": 2.0, "beta_slow": 0.25, "truncate": False},
}
CONFIGS = {
    "granitemoe": tiny.CONFIG,
    "qwen3_moe": _QWEN,
    "qwen3_moe_options": _QWEN
    | {"norm_topk_prob": False, "use_sliding_window": True, "attention_bias": True, "rope_scaling": _YARN},
    "mixtral": _MIXTRAL,
    "mixtral_options": _MIXTRAL | {"sliding_window": 5, "rope_scaling": {"type": "linear", "factor": 2.0}},
    "olmoe": _OLMOE,
    "olmoe_options": _OLMOE | {"norm_topk_prob": True, "clip_qkv": 1.0},
    "gpt_oss": _GPT_OSS | {"quantization_config": {"quant_method": "mxfp4"}},
    "gpt_oss_floats": _GPT_OSS,
}
GROUPED_CONFIG = _QWEN | {"moe_intermediate_size": 192}


def answer_file(case):
    """transformers' logits for `tiny.TOKENS`; write_answers.py writes it."""
    return tiny.ANSWER_FILE.with_stem(case)


def write_checkpoint(folder, case, weights=None, **changes):
    return tiny.write_checkpoint(folder, tensors(case) if weights is None else weights, CONFIGS[case], **changes)


def tensors(case):
    return tiny.tensors() if case == "granitemoe" else tensors_of(CONFIGS[case])


def tensors_of(config):
    random = np.random.RandomState(1)  # NumPy keeps this generator's stream fixed, which the answers rely on.
    found = {f"{name}.weight": tiny.exact_matrix(random, VOCAB, HIDDEN) for name in ("model.embed_tokens", "lm_head")}
    found["model.norm.weight"] = random.uniform(0.5, 1.5, HIDDEN)
    for index in range(LAYERS):
        layer = {f"{x}_layernorm.weight": random.uniform(0.5, 1.5, HIDDEN) for x in ("input", "post_attention")}
        layer |= {f"self_attn.{name}": tensor for name, tensor in _attention(random, config).items()}
        layer |= (_gpt_oss_mixture if config["model_type"] == "gpt_oss" else _mixture)(random, config)
        found |= {f"model.layers.{index}.{name}": tensor for name, tensor in layer.items()}
    return {name: x if x.dtype == np.uint8 else x.astype(ml_dtypes.bfloat16, order="C") for name, x in found.items()}


def _attention(random, config):
    head, found = config.get("head_dim", HIDDEN // 4), {}
    shapes = {"q": (4 * head, HIDDEN), "k": (2 * head, HIDDEN), "v": (2 * head, HIDDEN), "o": (HIDDEN, 4 * head)}
    for name, shape in shapes.items():
        found[f"{name}_proj.weight"] = tiny.exact_matrix(random, *shape)
        if config.get("attention_bias"):
            found[f"{name}_proj.bias"] = random.normal(0, 0.5, shape[0])
    spans = {"qwen3_moe": {"q": head, "k": head}, "olmoe": {"q": 4 * head, "k": 2 * head}}
    for name, span in spans.get(config["model_type"], {}).items():
        found[f"{name}_norm.weight"] = random.uniform(0.5, 1.5, span)
    if config["model_type"] == "gpt_oss":
        found["sinks"] = random.normal(1, 1, 4)
    return found


def _mixture(random, config):
    mixtral, width = config["model_type"] == "mixtral", config.get("moe_intermediate_size", WIDTH)
    parent, names = ("block_sparse_moe", "w1 w3 w2") if mixtral else ("mlp", "gate_proj up_proj down_proj")
    found = {f"{parent}.gate.weight": random.normal(0, 0.1, (EXPERTS, HIDDEN))}
    for expert in range(EXPERTS):
        for name, shape in zip(names.split(), [(width, HIDDEN), (width, HIDDEN), (HIDDEN, width)], strict=True):
            found[f"{parent}.experts.{expert}.{name}.weight"] = tiny.exact_matrix(random, *shape)
    return found


def _gpt_oss_mixture(random, config):
    found = {"router.weight": random.normal(0, 0.1, (EXPERTS, HIDDEN)), "router.bias": random.normal(0, 0.5, EXPERTS)}
    for name, (n, k) in {"experts.gate_up_proj": (2 * WIDTH, HIDDEN), "experts.down_proj": (HIDDEN, WIDTH)}.items():
        found[f"{name}_bias"] = random.normal(0, 0.5, (EXPERTS, n))
        if "quantization_config" in config:
            found[f"{name}_blocks"] = random.randint(0, 256, (EXPERTS, n, k // 32, 16)).astype(np.uint8)
            found[f"{name}_scales"] = random.randint(120, 124, (EXPERTS, n, k // 32)).astype(np.uint8)
        else:
            found[name] = tiny.exact_matrix(random, EXPERTS, n, k).swapaxes(1, 2)
    return {f"mlp.{name}": tensor for name, tensor in found.items()}


def grouped():
    """A Qwen3-MoE's tensors as floats, and the codes, zero points and scales that its projections come from."""
    random, floats, modules = np.random.RandomState(2), tensors_of(GROUPED_CONFIG), {}
    for name in [name for name in floats if name.endswith("_proj.weight")]:
        n, k = floats[name].shape
        codes, zeros = random.randint(0, 16, (n, k)), random.randint(5, 11, (n, k // GROUP))
        scales = random.uniform(0.01, 0.03, zeros.shape).astype(np.float16)
        modules[name.removesuffix(".weight")] = codes, zeros, scales
        floats[name] = dequantized(codes, zeros, scales, GROUP)
    return floats, modules


def dequantized(codes, zeros, scales, group_size):
    group = np.arange(codes.shape[1]) // group_size
    return ((codes - zeros[:, group]) * scales[:, group].astype(float)).astype(np.float32, order="C")
