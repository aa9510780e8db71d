"""Turns each supported family's config.json into `Settings`."""

from collections.abc import Callable
from dataclasses import replace

from .architecture import Settings, SwiGlu
from .config import Config
from .errors import ModelError
from .quantize import BLOCK_SIZE
from .rotary import read_rotary


def _shared(config: Config, genai_type: str, width_key: str = "intermediate_size") -> Settings:
    config.require("hidden_act", "silu")
    config = config.with_defaults(num_key_value_heads=config.count("num_attention_heads"))
    kv_heads = config.count("num_key_value_heads")
    heads = config.count("num_attention_heads", multiple_of=kv_heads)
    # GroupQueryAttention's rotary embedding takes heads whose size is a multiple of 16.
    if config.has("head_dim"):
        head_size = config.count("head_dim", multiple_of=16 if heads % 2 == 0 else BLOCK_SIZE)
    else:
        head_size = config.count("hidden_size", multiple_of=16 * heads) // heads
    experts = config.count("num_experts" if config.has("num_experts") else "num_local_experts")
    if (experts_per_token := config.count("num_experts_per_tok")) > experts:
        raise ModelError(f"{config.path}: num_experts_per_tok is {experts_per_token}, of only {experts} experts")
    rotary = read_rotary(config, head_size)
    return Settings(
        genai_type=genai_type,
        layers=config.count("num_hidden_layers"),
        hidden_size=config.count("hidden_size", multiple_of=BLOCK_SIZE),
        vocab_size=config.count("vocab_size"),
        context_length=rotary.positions,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        experts=experts,
        experts_per_token=experts_per_token,
        expert_width=config.count(width_key, multiple_of=BLOCK_SIZE),
        norm_epsilon=config.number("rms_norm_eps"),
        rotary=rotary,
        tied_embedding=config.flag("tie_word_embeddings"),
        attention_scale=head_size**-0.5,
        attention_bias=config.flag("attention_bias"),
    )


def _window(config: Config) -> int | None:
    return config.count("sliding_window") if config.has("sliding_window") else None


def _granite(config: Config) -> Settings:
    return replace(
        _shared(config, "granite"),
        attention_scale=config.number("attention_multiplier"),
        embedding_scale=config.number("embedding_multiplier"),
        residual_scale=config.number("residual_multiplier"),
        logits_scale=1 / config.number("logits_scaling"),
    )


def _qwen3(config: Config) -> Settings:
    # Either would make some layers dense.
    config.require("decoder_sparse_step", 1)
    config.require("mlp_only_layers", [])
    return replace(
        _shared(config, "qwen3", "moe_intermediate_size"),
        qk_norm="head",
        window=config.count("sliding_window") if config.flag("use_sliding_window") else None,
        normalize_routing=config.flag("norm_topk_prob"),
    )


def _mixtral(config: Config) -> Settings:
    return replace(_shared(config, "mistral"), window=_window(config))


def _olmoe(config: Config) -> Settings:
    return replace(
        _shared(config, "olmo"),
        qk_norm="whole",
        qkv_limit=config.number("clip_qkv") if config.has("clip_qkv") else None,
        normalize_routing=config.flag("norm_topk_prob"),
    )


def _gpt_oss(config: Config) -> Settings:
    config = config.with_defaults(attention_bias=True, swiglu_alpha=1.702, swiglu_limit=7.0)
    if not config.has("rope_scaling"):
        config.section("rope_parameters")  # With neither, transformers scales positions and `read_rotary` would not.
    settings = _shared(config, "gptoss")
    known = ("sliding_attention", "full_attention")
    kinds = config.values.get("layer_types") or [known[index % 2] for index in range(settings.layers)]
    if not isinstance(kinds, list) or len(kinds) != settings.layers or any(kind not in known for kind in kinds):
        raise ModelError(f"{config.path}: layer_types must give {' or '.join(known)} for {settings.layers} layers")
    return replace(
        settings,
        attention_sinks=True,
        window=config.count("sliding_window") if "sliding_attention" in kinds else None,
        full_attention_layers=frozenset(index for index, kind in enumerate(kinds) if kind == "full_attention"),
        moe_bias=True,
        activation=SwiGlu(config.number("swiglu_alpha"), 1.0, config.number("swiglu_limit")),
    )


# By the `model_type` of config.json.
FAMILIES: dict[str, Callable[[Config], Settings]] = {
    "granitemoe": _granite,
    "qwen3_moe": _qwen3,
    "mixtral": _mixtral,
    "olmoe": _olmoe,
    "gpt_oss": _gpt_oss,
}
