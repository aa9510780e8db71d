"""Reads the settings that most families spell alike."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..architecture import Block, Decoder, Norm, Residual, Step
from ..blocks.attention import Attention
from ..blocks.mixture import Mixture
from ..blocks.mlp import Mlp
from ..blocks.routers import GroupRouter, Router
from ..config import MAX_HEAD_SIZE, MAX_LAYERS, MAX_POSITIONS, Config
from ..errors import ModelError
from ..quantize import BLOCK_SIZE
from ..rotary import read_rotary

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
_EARLIER_LAYER_TYPES = {"attention": FULL, "mamba": LINEAR}
_MAX_WINDOW = 2**31 - 1
_MAX_TAPS = 64


def decoder(config: Config, genai_type: str, layers: Sequence[Sequence[Step]], **changes: Any) -> Decoder:
    config.require("per_layer_config", {})
    config.require("is_causal", True)
    blocks = [getattr(step, "block", None) for steps in layers for step in steps]
    rotaries = [rotary for block in blocks if (rotary := getattr(block, "rotary", None))]
    positions = config.count("max_position_embeddings", at_most=MAX_POSITIONS)
    found = Decoder(
        genai_type,
        hidden_size=width(config, "hidden_size"),
        vocab_size=config.count("vocab_size"),
        context_length=min((rotary.positions for rotary in rotaries), default=positions),
        layers=layers,
        final_norm=changes.pop("final_norm", None) or norm(config, "norm"),
        tied_embedding=config.flag("tie_word_embeddings"),
        has_experts=any(isinstance(block, Mixture) for block in blocks),
    )
    return replace(found, **changes)


def layer(config: Config, mixer: Block, mlp: Block, factor: float = 1.0, offset: float = 0.0) -> list[Step]:
    return [
        Residual(norm(config, "input_layernorm", offset), mixer, factor),
        Residual(norm(config, "post_attention_layernorm", offset), mlp, factor),
    ]


def layer_count(config: Config) -> int:
    return config.count("num_hidden_layers", at_most=MAX_LAYERS)


def layer_types(config: Config, known: Sequence[str], default: Sequence[str], key: str = "layer_types") -> list[str]:
    kinds, layers = config.values.get(key) or list(default), layer_count(config)
    if isinstance(kinds, list):
        kinds = [_EARLIER_LAYER_TYPES.get(str(kind), kind) for kind in kinds]
    if not isinstance(kinds, list) or len(kinds) != layers or any(kind not in known for kind in kinds):
        raise ModelError(f"{config.path}: {key} must give {' or '.join(known)} for {layers} layers")
    return kinds


def norm(config: Config, module: str, offset: float = 0.0) -> Norm:
    return Norm(module, config.number("rms_norm_eps"), offset)


def qk_norms(config: Config, offset: float = 0.0) -> tuple[Norm, Norm]:
    return norm(config, "q_norm", offset), norm(config, "k_norm", offset)


def width(config: Config, key: str) -> int:
    """Of a matrix's rows."""
    return config.count(key, multiple_of=BLOCK_SIZE)


def window(config: Config) -> int:
    return config.count("sliding_window", at_most=_MAX_WINDOW)


def taps(config: Config, key: str) -> int:
    if (found := config.count(key, at_most=_MAX_TAPS)) < 2:
        raise ModelError(f"{config.path}: {key} must be at least 2, and is {found}")
    return found


def require_silu(config: Config, key: str = "hidden_act") -> None:
    config.with_defaults(**{key: "silu"}).choice(key, ("silu", "swish"))


def require_free_time_step(config: Config, key: str = "time_step_limit") -> None:
    if config.values.get(key) != [0, {"__float__": "Infinity"}]:  # That is how transformers writes it.
        config.require(key, [0, float("inf")])


def attention(config: Config, rotates: bool = True, may_be_partial: bool = False, **changes: Any) -> Attention:
    config = config.with_defaults(num_key_value_heads=config.count("num_attention_heads"))
    kv_heads = config.count("num_key_value_heads")
    heads = config.count("num_attention_heads", multiple_of=kv_heads)
    if not config.has("head_dim"):
        hidden_size = width(config, "hidden_size")
        if hidden_size % (16 * heads) or hidden_size // heads > MAX_HEAD_SIZE:
            raise ModelError(
                f"{config.path}: hidden_size / num_attention_heads must be a multiple of 16 up to {MAX_HEAD_SIZE}, "
                f"and is {hidden_size} / {heads}"
            )
        config = config.with_defaults(head_dim=hidden_size // heads)
    # GroupQueryAttention's rotary embedding takes heads whose size is a multiple of 16.
    size = config.count("head_dim", multiple_of=16 if heads % 2 == 0 else BLOCK_SIZE, at_most=MAX_HEAD_SIZE)
    rotary = read_rotary(config, size, may_be_partial) if rotates else None
    return replace(Attention(heads, kv_heads, size, size**-0.5, rotary), **changes)


def biases(config: Config, key: str = "attention_bias") -> dict[str, Any]:
    """For attention whose four projections all have one, or none."""
    return {"qkv_bias": config.flag(key), "out_bias": config.flag(key)}


def dense_mlp(config: Config, **changes: Any) -> Mlp:
    return replace(Mlp("mlp", width(config, "intermediate_size")), **changes)


def choice_of(config: Config, *experts_keys: str, chosen_key: str = "num_experts_per_tok") -> tuple[int, int]:
    """How many experts there are, by the first of the keys that the config has, and how many a token takes."""
    experts = config.count(next(filter(config.has, experts_keys), experts_keys[0]))
    if (chosen := config.count(chosen_key)) > experts:
        raise ModelError(f"{config.path}: {chosen_key} is {chosen}, of only {experts} experts")
    return experts, chosen


def softmax_router(config: Config, *experts_keys: str) -> Router:
    return Router(*choice_of(config, *experts_keys), normalize=config.flag("norm_topk_prob"))


def groups_of(config: Config, experts: int, chosen: int) -> dict[str, Any]:
    groups = config.count("n_group")
    chosen_groups = config.count("topk_group", at_most=groups)
    if experts % groups or chosen_groups * (experts // groups) < chosen:
        raise ModelError(f"{config.path}: n_group and topk_group do not allow {chosen} of {experts} experts")
    return {"groups": groups, "chosen_groups": chosen_groups}


def group_router(config: Config) -> GroupRouter:
    """DeepSeek-V3's, which others have adopted."""
    config.require("scoring_func", "sigmoid")
    config.require("topk_method", "noaux_tc")
    sizes = choice_of(config, "num_local_experts", "n_routed_experts")
    return GroupRouter(*sizes, normalize=config.flag("norm_topk_prob"), **groups_of(config, *sizes))
