"""Each architecture's settings, as the config.json of the family that exports it would have them.

What a file does not state is as llama.cpp assumes it.
"""

from typing import Any

import numpy as np
from gguf import ExpertGatingFuncType as Gating

from ..errors import ModelError
from ..families.common import FULL, LINEAR, SLIDING
from ..quantized import Floats
from ..rotary import DIVISORS
from .settings import Settings

Values = dict[str, Any]

ROPE_TENSOR = "rope_freqs.weight"
_EXPERT_WIDTH, _SHARED_WIDTH = "expert_feed_forward_length", "expert_shared_feed_forward_length"
_KV_HEADS, _EPSILON = "attention.head_count_kv", "attention.layer_norm_rms_epsilon"
_STILL = 1e30  # The divisor of a frequency that Gemma sets to 0.


def llama(s: Settings) -> Values:
    values: Values = _decoder(s, "llama") | _attention(s) | {"mlp_bias": s.has(r"ffn_up\.bias")}
    if ROPE_TENSOR in s.header.tensors:
        values["rope_parameters"][DIVISORS] = _divisors(s, values["head_dim"])
    return values | (_experts(s) | {"model_type": "mixtral"} if s.count("expert_count", 0) else {})


def granite(s: Settings) -> Values:
    """The converter names a Granite 4 by what it has: Mamba-2, else experts, else neither."""
    values = _decoder(s, "granitemoehybrid") | _attention(s)
    kinds = [FULL if heads else LINEAR for heads in s.by_layer(_KV_HEADS, 1)]
    is_hybrid = LINEAR in kinds
    rotates, has_experts = s.flag("rope.scaling.finetuned", True), s.count("expert_count", 0) > 0
    if has_experts and not (is_hybrid or s.count(_SHARED_WIDTH, 0)) and rotates:
        values["model_type"] = "granitemoe"
    if is_hybrid:
        values |= _mamba(s) | {"mamba_expand": s.count("ssm.inner_size") // values["hidden_size"]}
    s.ignore("expert_used_count", *(f"ssm.{x}" for x in ("conv_kernel", "state_size", "group_count", "inner_size")))
    s.ignore("ssm.time_step_rank")
    return values | {
        **(_experts(s) if has_experts else {"num_local_experts": 0}),
        "layer_types": kinds,
        "position_embedding_type": "rope" if rotates else "nope",
        "shared_intermediate_size": s.count(_SHARED_WIDTH, 0) or values["intermediate_size"],
        "attention_multiplier": s.number("attention.scale", values["head_dim"] ** -0.5),
        "embedding_multiplier": s.number("embedding_scale", 1),
        "residual_multiplier": s.number("residual_scale", 1),
        "logits_scaling": s.number("logit_scale", 1),
    }


def olmoe(s: Settings) -> Values:
    return _decoder(s, "olmoe") | _attention(s) | _experts(s)


def qwen2_moe(s: Settings) -> Values:
    values = _decoder(s, "qwen2_moe") | _attention(s) | _experts(s) | _shared_expert(s)
    return values | {"qkv_bias": values["attention_bias"]}


def qwen3(s: Settings) -> Values:
    return _decoder(s, "qwen3") | _attention(s)


def qwen3_moe(s: Settings) -> Values:
    return _decoder(s, "qwen3_moe") | _attention(s) | _experts(s) | {"norm_topk_prob": True}


def qwen3_next(s: Settings) -> Values:
    """And Qwen3.5, from which it differs only in the layout of some tensors."""
    s.ignore("rope.dimension_sections")  # Text has one position on all axes.
    values, heads = _decoder(s, "qwen3_5_moe_text") | _attention(s), s.count("ssm.time_step_rank")
    interval, key = s.count("full_attention_interval", 4), "attention.recurrent_layers"
    recurs = s.by_layer(key) if s.get(key) is not None else [(index + 1) % interval for index in range(s.layers)]
    return values | {
        **_experts(s),
        **_shared_expert(s),
        "layer_types": [LINEAR if is_recurrent else FULL for is_recurrent in recurs],
        "linear_conv_kernel_dim": s.count("ssm.conv_kernel"),
        "linear_key_head_dim": s.count("ssm.state_size"),
        "linear_value_head_dim": _divided(s, "ssm.inner_size", heads),
        "linear_num_key_heads": s.count("ssm.group_count"),
        "linear_num_value_heads": heads,
    }


def gpt_oss(s: Settings) -> Values:
    values = _decoder(s, "gpt_oss") | _attention(s) | _experts(s)
    values["rope_parameters"].setdefault("truncate", False)  # Early files do not say.
    return values | {"intermediate_size": s.count(_EXPERT_WIDTH), "sliding_window": s.count("attention.sliding_window")}


def gemma4(s: Settings) -> Values:
    slides, kv_heads = s.by_layer("attention.sliding_window_pattern"), s.by_layer(_KV_HEADS)
    local_heads = {heads for heads, is_local in zip(kv_heads, slides, strict=True) if is_local} or {kv_heads[-1]}
    if slides[-1] or len(local_heads) > 1:
        raise s.wrong("attention.sliding_window_pattern", "false at the end, and true only for like layers")
    size, local_size = s.count("attention.key_length"), s.count("attention.key_length_swa")
    for key in ("attention.value_length", "rope.dimension_count"):
        s.require(key, size)
        s.require(f"{key}_swa", local_size)
    divisors = _divisors(s, size)
    if (divisors != np.where(np.arange(len(divisors)) < (divisors == 1).sum(), 1, np.float32(_STILL))).any():
        raise ModelError(f"{s.header.metadata.path}: tensor {ROPE_TENSOR} must have ones, then {_STILL:g}")
    full = {"rope_theta": s.number("rope.freq_base"), "partial_rotary_factor": ((divisors == 1).sum() * 2 + 0.5) / size}
    own_sizes = {str(i): {"head_dim": size, "num_key_value_heads": x} for i, x in enumerate(kv_heads) if not slides[i]}
    has_experts = s.count("expert_count", 0) > 0
    s.ignore("expert_used_count", _EXPERT_WIDTH)
    return _decoder(s, "gemma4_text") | {
        **(
            _experts(s) | {"enable_moe_block": True, "top_k_experts": s.count("expert_used_count")}
            if has_experts
            else {}
        ),
        "layer_types": [SLIDING if is_local else FULL for is_local in slides],
        "head_dim": local_size,
        "num_key_value_heads": min(local_heads),
        "per_layer_config": own_sizes,
        "attention_bias": s.has(r"attn_q(kv)?\.bias"),
        "attention_k_eq_v": not {f"blk.{s.layers - 1}.attn_{x}.weight" for x in ("v", "qkv")} & s.header.tensors.keys(),
        "sliding_window": s.count("attention.sliding_window"),
        "final_logit_softcapping": s.number("final_logit_softcapping", 0) or None,
        "hidden_size_per_layer_input": s.count("embedding_length_per_layer_input", 0),
        "rope_parameters": {
            FULL: {"rope_type": "proportional", **full},
            SLIDING: {"rope_theta": s.number("rope.freq_base_swa", 1e4)},
        },
    }


def nemotron_h(s: Settings) -> Values:
    epsilon, has_experts = s.number("attention.layer_norm_epsilon", 0), s.count("expert_count", 0) > 0
    values = _decoder(s, "nemotron_h", epsilon or None) | _attention(s) | _mamba(s)
    if has_experts:
        values |= _grouped_experts(s) | {"moe_latent_size": s.count("moe_latent_size", 0) or None}
        values["moe_shared_expert_intermediate_size"] = s.count(_SHARED_WIDTH)
    layers = zip(s.by_layer("feed_forward_length"), s.by_layer(_KV_HEADS), strict=True)
    return values | {
        "hybrid_override_pattern": "".join("-E"[has_experts] if width else "M*"[heads > 0] for width, heads in layers),
        "layer_norm_epsilon": values["rms_norm_eps"],
        "mamba_num_heads": values["mamba_n_heads"],
        "mamba_head_dim": values["mamba_d_head"],
        "ssm_state_size": values["mamba_d_state"],
        "use_bias": values["mamba_proj_bias"],
        "mlp_bias": s.has(r"ffn_up(_shexp)?\.bias"),
    }


def glm4_moe(s: Settings) -> Values:
    return (
        _decoder(s, "glm4_moe") | _attention(s) | _grouped_experts(s) | {"use_qk_norm": s.has(r"attn_q_norm\.weight")}
    )


def deepseek2(s: Settings) -> Values:
    """DeepSeek-V2 and V3, and GLM-4.7-Flash, whose files may show their sigmoid only by the router's bias."""
    is_v3 = s.count("expert_gating_func", 1 + s.has(r"exp_probs_b\.bias")) == Gating.SIGMOID
    values = _decoder(s, "deepseek_v3" if is_v3 else "deepseek_v2")
    values |= _grouped_experts(s, Gating.SIGMOID if is_v3 else Gating.SOFTMAX)
    if not is_v3 and values["n_group"] > 1:
        values["topk_method"] = "group_limited_greedy"
    rope, rope_size = _rope(s), s.count("rope.dimension_count")
    if growth := s.number("rope.scaling.yarn_log_multiplier", 0):
        rope |= dict.fromkeys(("mscale", "mscale_all_dim"), 10 * growth)
    # Since the converter splits attn_kv_b, the plain lengths are those of the cache.
    key_size, value_size = (
        s.count(f"attention.{x}_length_mla", s.count(f"attention.{x}_length")) for x in ("key", "value")
    )
    s.ignore(_KV_HEADS)
    return values | {
        "rope_parameters": rope,
        "q_lora_rank": s.count("attention.q_lora_rank", 0) or None,
        "kv_lora_rank": s.count("attention.kv_lora_rank"),
        "qk_rope_head_dim": rope_size,
        "qk_nope_head_dim": key_size - rope_size,
        "v_head_dim": value_size,
    }


def lfm2_moe(s: Settings) -> Values:
    values = _decoder(s, "lfm2_moe") | _attention(s) | _experts(s, Gating.SIGMOID)
    return values | {
        "norm_eps": values["rms_norm_eps"],
        "layer_types": [FULL if heads else "conv" for heads in s.by_layer(_KV_HEADS)],
        "num_dense_layers": s.count("leading_dense_block_count", 0),
        "conv_L_cache": s.count("shortconv.l_cache"),
        "conv_bias": s.has(r"shortconv\.conv\.bias"),
        "use_expert_bias": s.has(r"exp_probs_b\.bias"),
    }


def minimax_m2(s: Settings) -> Values:
    values = _decoder(s, "minimax_m2") | _attention(s) | _experts(s, Gating.SIGMOID)
    return values | {"intermediate_size": s.count(_EXPERT_WIDTH)}


def ernie4_5_moe(s: Settings) -> Values:
    values = _decoder(s, "ernie4_5_moe") | _attention(s) | _experts(s)
    s.ignore(_SHARED_WIDTH)  # The converter computes it from unrelated sizes.
    shared = s.rows(r"ffn_up_shexp\.weight") // s.count(_EXPERT_WIDTH)
    return values | {
        "moe_num_shared_experts": s.count("expert_shared_count", shared),
        "moe_layer_start_index": s.count("leading_dense_block_count", 0),
        "moe_layer_interval": s.count("interleave_moe_layer_step"),
    }


def _decoder(s: Settings, model_type: str, epsilon: float | None = None) -> Values:
    s.ignore("tensor_data_layout", "attention.layer_norm_epsilon")
    return {
        "model_type": model_type,
        "num_hidden_layers": s.layers,
        "hidden_size": s.count("embedding_length"),
        "intermediate_size": s.count("feed_forward_length", 0),
        "num_attention_heads": s.count("attention.head_count"),
        "max_position_embeddings": s.count("context_length"),
        "rms_norm_eps": s.number(_EPSILON, epsilon),
        "tie_word_embeddings": "output.weight" not in s.header.tensors,
    }


def _attention(s: Settings) -> Values:
    heads = s.count("attention.head_count")
    size = s.count("attention.key_length", 0) or _divided(s, "embedding_length", heads)
    s.require("attention.value_length", size)
    rotating = s.count("rope.dimension_count", size)
    part = 1 if rotating == size else (rotating + 0.5) / size  # So that the product is not rounded down to less.
    return {
        "num_key_value_heads": s.count(_KV_HEADS, heads),
        "head_dim": size,
        "attention_bias": s.has(r"attn_q(kv)?\.bias"),
        "rope_parameters": _rope(s) | {"partial_rotary_factor": part},
    }


def _rope(s: Settings) -> Values:
    s.ignore("rope.scaling.finetuned")
    kind, factor = (
        s.get("rope.scaling.type", "linear"),
        s.number("rope.scaling.factor", s.number("rope.scale_linear", 1)),
    )
    if kind not in ("none", "linear", "yarn"):
        raise s.wrong("rope.scaling.type", "none, linear or yarn")
    found = {
        "rope_type": "default" if kind == "none" else kind,
        "rope_theta": s.number("rope.freq_base", 1e4),
        "factor": factor,
        "original_max_position_embeddings": s.count("rope.scaling.original_context_length", s.count("context_length")),
    }
    stated = {key: s.get(f"rope.scaling.yarn_{key}") for key in ("beta_fast", "beta_slow", "truncate")}
    return found | {key: value for key, value in stated.items() if value is not None}


def _divisors(s: Settings, head_size: int) -> Floats:
    """Of each pair's frequency."""
    tensor = s.header.tensors.get(ROPE_TENSOR)
    if not tensor or (tensor.type_name, tensor.shape) != ("F32", [head_size // 2]) or tensor.read().min() <= 0:
        raise ModelError(f"{s.header.metadata.path}: tensor {ROPE_TENSOR} must be {head_size // 2} positive F32 values")
    return tensor.read()


def _experts(s: Settings, gating: Gating = Gating.SOFTMAX) -> Values:
    if s.count("expert_gating_func", gating) != gating:
        raise s.wrong("expert_gating_func", f"{gating.value}, for {gating.name.lower()}")
    return dict.fromkeys(("num_experts", "num_local_experts"), s.count("expert_count")) | {
        "num_experts_per_tok": s.count("expert_used_count"),
        "moe_intermediate_size": s.count(_EXPERT_WIDTH, s.rows(r"ffn_up_exps\.weight")),
    }


def _shared_expert(s: Settings) -> Values:
    return {"shared_expert_intermediate_size": s.count(_SHARED_WIDTH, s.rows(r"ffn_up_shexp\.weight"))}


def _grouped_experts(s: Settings, gating: Gating = Gating.SIGMOID) -> Values:
    return _experts(s, gating) | {
        "n_group": s.count("expert_group_count", 1),
        "topk_group": s.count("expert_group_used_count", 1),
        "n_shared_experts": s.count("expert_shared_count"),
        "norm_topk_prob": s.flag("expert_weights_norm"),
        "routed_scaling_factor": s.number("expert_weights_scale", 1),
        "first_k_dense_replace": s.count("leading_dense_block_count", 0),
    }


def _mamba(s: Settings) -> Values:
    return {
        "mamba_n_heads": (heads := s.count("ssm.time_step_rank")),
        "mamba_d_head": _divided(s, "ssm.inner_size", heads),
        "mamba_proj_bias": s.has(r"ssm_in\.bias"),
        "mamba_n_groups": s.count("ssm.group_count"),
        "mamba_d_state": s.count("ssm.state_size"),
        "mamba_d_conv": s.count("ssm.conv_kernel"),
        "mamba_conv_bias": s.has(r"ssm_conv1d\.bias"),
    }


def _divided(s: Settings, key: str, heads: int) -> int:
    if s.count(key) % heads:
        raise s.wrong(key, f"a multiple of {heads} heads")
    return s.count(key) // heads
