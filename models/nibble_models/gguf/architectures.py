"""llama.cpp's architectures that can be exported, and the names that their tensors have in a checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass, field

from . import configs
from .settings import Settings

_PARTS = ("gate", "up", "down")
_ENDS = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}


@dataclass(frozen=True)
class Architecture:
    config: Callable[[Settings], configs.Values]
    # In a layer. One without .weight or .bias stands for both, if it is a module.
    names: dict[str, str]
    ends: dict[str, str] = field(default_factory=dict)
    pairs_neighbours: bool = False  # The converter has reordered each query and key head, for its kind of rotation.
    divides_frequencies: bool = False  # Its settings include a tensor, of the rotary frequencies' divisors.
    tiles_value_heads: bool = False  # It has put each key head's first value head first, then each one's second.

    @property
    def end_names(self) -> dict[str, str]:
        return _ENDS | self.ends


def _attention(module: str = "self_attn") -> dict[str, str]:
    names = {f"attn_{x}": f"{x}_proj" for x in ("q", "k", "v", "qkv")} | {"attn_output": "o_proj"}
    return _under(module, names | {"attn_q_norm": "q_norm", "attn_k_norm": "k_norm"})


def _mlp(module: str, suffix: str = "") -> dict[str, str]:
    return _under(module, {f"ffn_{x}{suffix}": f"{x}_proj" for x in _PARTS})


def _mixture(module: str, router: str = "gate", bias: str = "gate.e_score_correction_bias") -> dict[str, str]:
    experts = {f"ffn_{x}_exps": f"experts.{x}_proj" for x in (*_PARTS, "gate_up")}
    return _under(module, experts | {"ffn_gate_inp": router, "exp_probs_b.bias": bias})


def _recurrent(module: str) -> dict[str, str]:
    names = {"ssm_in": "in_proj", "ssm_out": "out_proj", "ssm_conv1d": "conv1d", "ssm_norm": "norm"}
    return _under(module, names | {"ssm_a": "A_log", "ssm_d": "D", "ssm_dt.bias": "dt_bias"})


def _under(module: str, names: dict[str, str]) -> dict[str, str]:
    return {key: f"{module}.{name}" if module else name for key, name in names.items()}


# fmt: off
_BASE = {"attn_norm": "input_layernorm", **_attention(), **_mlp("mlp"), **_mixture("mlp")}
_USUAL = _BASE | {"ffn_norm": "post_attention_layernorm"}
_OTHER_NORM = _BASE | {"post_attention_norm": "post_attention_layernorm"}
_DEEPSEEK_SHARED = _mlp("mlp.shared_experts", "_shexp")
_QWEN_SHARED = _mlp("mlp.shared_expert", "_shexp") | {"ffn_gate_inp_shexp": "mlp.shared_expert_gate"}
_MIXTRAL = _USUAL | _mixture("block_sparse_moe", bias="e_score_correction_bias")
_GRANITE = _USUAL | _mixture("block_sparse_moe", "router") | _recurrent("mamba")
_GRANITE |= _mlp("shared_mlp") | _mlp("shared_mlp", "_shexp")
_GRANITE |= dict.fromkeys(("ffn_down", "ffn_down_shexp"), "shared_mlp.output_linear")
_DELTA = _OTHER_NORM | _QWEN_SHARED | _recurrent("linear_attn") | _under("linear_attn", {
    "attn_gate": "in_proj_z", "ssm_alpha": "in_proj_a", "ssm_beta": "in_proj_b", "ssm_in": "in_proj_qkvz",
    "ssm_ba": "in_proj_ba",
})
_GPT_OSS = _OTHER_NORM | _mixture("mlp", "router") | {"attn_sinks.weight": "self_attn.sinks"}
_GEMMA = _OTHER_NORM | _mixture("", "router.proj") | {
    "ffn_norm": "pre_feedforward_layernorm", "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    **{f"post_ffw_norm{x}": f"post_feedforward_layernorm{x}" for x in ("", "_1", "_2")},
    "ffn_gate_inp.scale": "router.scale", "ffn_down_exps.scale": "router.per_expert_scale",
    "layer_output_scale.weight": "layer_scalar",
}
_NEMOTRON = _attention("mixer") | _recurrent("mixer") | _mlp("mixer") | _mixture("mixer") | {
    "attn_norm": "norm", "ffn_latent_down": "mixer.fc1_latent_proj", "ffn_latent_up": "mixer.fc2_latent_proj",
    **_mlp("mixer.shared_experts", "_shexp"),
}
_LATENT = _USUAL | _DEEPSEEK_SHARED | _under("self_attn", {
    "attn_q_a": "q_a_proj", "attn_q_a_norm": "q_a_layernorm", "attn_q_b": "q_b_proj",
    "attn_kv_a_mqa": "kv_a_proj_with_mqa", "attn_kv_a_norm": "kv_a_layernorm", "attn_kv_b": "kv_b_proj",
    "attn_k_b": "embed_q", "attn_v_b": "unembed_out",
})
_LFM = _attention() | _mixture("feed_forward", bias="expert_bias") | {
    "attn_norm": "operator_norm", "ffn_norm": "ffn_norm", "attn_output": "self_attn.out_proj",
    "attn_q_norm": "self_attn.q_layernorm", "attn_k_norm": "self_attn.k_layernorm",
    "ffn_gate": "feed_forward.w1", "ffn_up": "feed_forward.w3", "ffn_down": "feed_forward.w2",
    **{f"shortconv.{x}": f"conv.{x}" for x in ("conv", "in_proj", "out_proj")},
}
_ERNIE = _USUAL | _DEEPSEEK_SHARED | _mixture("mlp", bias="moe_statics.e_score_correction_bias")
# fmt: on
_GRANITES = Architecture(configs.granite, _GRANITE, pairs_neighbours=True)
# Its heads are reordered too, which changes nothing where nothing rotates.
_NEMOTRONS = Architecture(
    configs.nemotron_h, _NEMOTRON, {"token_embd": "model.embeddings", "output_norm": "model.norm_f"}
)

# By `general.architecture`.
ARCHITECTURES = {
    "deepseek2": Architecture(configs.deepseek2, _LATENT),
    "ernie4_5-moe": Architecture(configs.ernie4_5_moe, _ERNIE),
    "gemma4": Architecture(configs.gemma4, _GEMMA, divides_frequencies=True),
    "glm4moe": Architecture(configs.glm4_moe, _OTHER_NORM | _DEEPSEEK_SHARED),
    "gpt-oss": Architecture(configs.gpt_oss, _GPT_OSS),
    "granite": _GRANITES,
    "granitehybrid": _GRANITES,
    "granitemoe": _GRANITES,
    "lfm2moe": Architecture(configs.lfm2_moe, _LFM, {"token_embd_norm": "model.embedding_norm"}),
    "llama": Architecture(configs.llama, _MIXTRAL, pairs_neighbours=True, divides_frequencies=True),
    "minimax-m2": Architecture(configs.minimax_m2, _MIXTRAL),
    "nemotron_h": _NEMOTRONS,
    "nemotron_h_moe": _NEMOTRONS,
    "olmoe": Architecture(configs.olmoe, _USUAL),
    "qwen2moe": Architecture(configs.qwen2_moe, _USUAL | _QWEN_SHARED),
    "qwen3": Architecture(configs.qwen3, _USUAL),
    "qwen35moe": Architecture(configs.qwen3_next, _DELTA, tiles_value_heads=True),
    "qwen3moe": Architecture(configs.qwen3_moe, _USUAL),
    "qwen3next": Architecture(configs.qwen3_next, _DELTA),
}
