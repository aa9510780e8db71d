"""Turns each supported family's config.json into `Settings`, with the defaults and the aliases of transformers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from .architecture import Settings, SwiGlu
from .config import MAX_HEAD_SIZE, MAX_LAYERS, Config
from .errors import ModelError
from .quantize import BLOCK_SIZE
from .rotary import read_rotary

# A null in these has a meaning of its own. In any other key it stands for the default.
_NULLABLE = ("num_key_value_heads", "head_dim", "sliding_window", "bos_token_id", "eos_token_id", "pad_token_id")
_MAX_WINDOW = 2**31 - 1


@dataclass(frozen=True)
class Family:
    read: Callable[[Config], Settings]
    defaults: dict[str, Any]

    def complete(self, config: Config) -> Config:
        """With the keys that it leaves out."""
        defaults = {
            key: value for key, value in self.defaults.items() if not (key in _NULLABLE and config.is_null(key))
        }
        heads = config.with_defaults(**defaults).count("num_attention_heads")
        if heads % defaults.get("num_key_value_heads", 1):  # No model can have that default, so each head has its own.
            defaults["num_key_value_heads"] = heads
        return config.with_defaults(**defaults)

    def settings(self, config: Config) -> Settings:
        return self.read(self.complete(config))


def _shared(
    config: Config, genai_type: str, experts_keys: tuple[str, ...], width_key: str = "intermediate_size"
) -> Settings:
    """Of `experts_keys`, the first that the config has counts."""
    config.require("per_layer_config", {})
    config = config.with_defaults(num_key_value_heads=config.count("num_attention_heads"))
    kv_heads = config.count("num_key_value_heads")
    heads = config.count("num_attention_heads", multiple_of=kv_heads)
    hidden_size = config.count("hidden_size", multiple_of=BLOCK_SIZE)
    if not config.has("head_dim"):
        if hidden_size % (16 * heads) or hidden_size // heads > MAX_HEAD_SIZE:
            raise ModelError(
                f"{config.path}: hidden_size / num_attention_heads must be a multiple of 16 up to {MAX_HEAD_SIZE}, "
                f"and is {hidden_size} / {heads}"
            )
        config = config.with_defaults(head_dim=hidden_size // heads)
    # GroupQueryAttention's rotary embedding takes heads whose size is a multiple of 16.
    head_size = config.count("head_dim", multiple_of=16 if heads % 2 == 0 else BLOCK_SIZE, at_most=MAX_HEAD_SIZE)
    experts = config.count(next(filter(config.has, experts_keys)))
    if (experts_per_token := config.count("num_experts_per_tok")) > experts:
        raise ModelError(f"{config.path}: num_experts_per_tok is {experts_per_token}, of only {experts} experts")
    rotary = read_rotary(config, head_size)
    return Settings(
        genai_type=genai_type,
        layers=config.count("num_hidden_layers", at_most=MAX_LAYERS),
        hidden_size=hidden_size,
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


def _require_silu(config: Config) -> None:
    config.with_defaults(hidden_act="silu").choice("hidden_act", ("silu", "swish"))


def _window(config: Config) -> int | None:
    return config.count("sliding_window", at_most=_MAX_WINDOW) if config.has("sliding_window") else None


def _granite(config: Config) -> Settings:
    _require_silu(config)
    return replace(
        _shared(config, "granite", ("num_local_experts",)),
        attention_scale=config.number("attention_multiplier"),
        embedding_scale=config.number("embedding_multiplier"),
        residual_scale=config.number("residual_multiplier"),
        logits_scale=1 / config.number("logits_scaling"),
    )


def _qwen3(config: Config) -> Settings:
    _require_silu(config)
    # Either would make some layers dense.
    config.require("decoder_sparse_step", 1)
    config.require("mlp_only_layers", [])
    return replace(
        _shared(config, "qwen3", ("num_local_experts", "num_experts"), "moe_intermediate_size"),
        qk_norm="head",
        window=_window(config) if config.flag("use_sliding_window") else None,
        normalize_routing=config.flag("norm_topk_prob"),
    )


def _mixtral(config: Config) -> Settings:
    _require_silu(config)
    settings = _shared(config, "mistral", ("num_experts", "num_local_experts"))
    return replace(settings, window=_window(config), attention_bias=False)


def _olmoe(config: Config) -> Settings:
    _require_silu(config)
    return replace(
        _shared(config, "olmo", ("num_local_experts", "num_experts")),
        qk_norm="whole",
        qkv_limit=config.number("clip_qkv") if config.has("clip_qkv") else None,
        normalize_routing=config.flag("norm_topk_prob"),
    )


def _gpt_oss(config: Config) -> Settings:
    settings = _shared(config, "gptoss", ("num_experts", "num_local_experts"))
    known = ("sliding_attention", "full_attention")
    kinds = config.values.get("layer_types") or [known[index % 2] for index in range(settings.layers)]
    if not isinstance(kinds, list) or len(kinds) != settings.layers or any(kind not in known for kind in kinds):
        raise ModelError(f"{config.path}: layer_types must give {' or '.join(known)} for {settings.layers} layers")
    return replace(
        settings,
        attention_sinks=True,
        window=config.count("sliding_window", at_most=_MAX_WINDOW) if "sliding_attention" in kinds else None,
        full_attention_layers=frozenset(index for index, kind in enumerate(kinds) if kind == "full_attention"),
        moe_bias=True,
        activation=SwiGlu(config.number("swiglu_alpha"), 1.0, config.number("swiglu_limit")),
    )


# fmt: off
# By the `model_type` of config.json.
FAMILIES = {
    "granitemoe": Family(_granite, dict(
        vocab_size=32000, hidden_size=4096, intermediate_size=11008, num_hidden_layers=32, num_attention_heads=32,
        num_local_experts=8, num_experts_per_tok=2, max_position_embeddings=2048, rms_norm_eps=1e-6, rope_theta=1e4,
        attention_multiplier=1, embedding_multiplier=1, residual_multiplier=1, logits_scaling=1,
        bos_token_id=1, eos_token_id=2,
    )),
    "qwen3_moe": Family(_qwen3, dict(
        vocab_size=151936, hidden_size=2048, moe_intermediate_size=768, num_hidden_layers=24, num_attention_heads=32,
        num_key_value_heads=4, num_experts=128, num_experts_per_tok=8, max_position_embeddings=32768, rms_norm_eps=1e-6,
        rope_theta=1e4, sliding_window=4096,
    )),
    "mixtral": Family(_mixtral, dict(
        vocab_size=32000, hidden_size=4096, intermediate_size=14336, num_hidden_layers=32, num_attention_heads=32,
        num_key_value_heads=8, num_local_experts=8, num_experts_per_tok=2, max_position_embeddings=131072,
        rms_norm_eps=1e-5, rope_theta=1e6, bos_token_id=1, eos_token_id=2,
    )),
    "olmoe": Family(_olmoe, dict(
        vocab_size=50304, hidden_size=2048, intermediate_size=2048, num_hidden_layers=16, num_attention_heads=16,
        num_experts=64, num_experts_per_tok=8, max_position_embeddings=4096, rms_norm_eps=1e-5, rope_theta=1e4,
        eos_token_id=50279, pad_token_id=1,
    )),
    "gpt_oss": Family(_gpt_oss, dict(
        vocab_size=201088, hidden_size=2880, intermediate_size=2880, num_hidden_layers=36, num_attention_heads=64,
        num_key_value_heads=8, head_dim=64, num_local_experts=128, num_experts_per_tok=4,
        max_position_embeddings=131072, rms_norm_eps=1e-5, rope_theta=15e4, sliding_window=128, attention_bias=True,
        swiglu_alpha=1.702, swiglu_limit=7,
        rope_parameters=dict(rope_type="yarn", factor=32, truncate=False, original_max_position_embeddings=4096),
    )),
}
# fmt: on


def family_of(config: Config) -> Family:
    model_type = str(config.values.get("model_type"))
    if model_type not in FAMILIES:
        raise ModelError(f"{config.path}: cannot export model_type {model_type}, only {', '.join(FAMILIES)}")
    return FAMILIES[model_type]
