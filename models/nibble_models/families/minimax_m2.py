"""MiniMax-M2: Mixtral with a sigmoid router, and one norm over all query heads and one over all key heads."""

from ..architecture import Decoder
from ..blocks.mixture import Experts, Mixture
from ..blocks.routers import GroupRouter
from ..config import Config
from . import common, mixtral
from .family import Family

# Published configs have these, and transformers assumes these values.
_FIXED = {"use_qk_norm": True, "qk_norm_type": "per_layer", "scoring_func": "sigmoid", "use_routing_bias": True}
_FIXED |= {"shared_intermediate_size": 0, "sliding_window": None}


def describe(config: Config) -> Decoder:
    common.require_silu(config)
    layers = common.layer_count(config)
    for key, value in (_FIXED | {"attn_type_list": [1] * layers}).items():
        config.require(key, value)
    if config.has("rotary_dim"):
        config = config.with_defaults(partial_rotary_factor=config.count("rotary_dim") / config.count("head_dim"))
    attention = common.attention(config, may_be_partial=True, qk_norms=common.qk_norms(config), norms_span_heads=True)
    sizes = common.choice_of(config, "num_experts", "num_local_experts")
    experts = Experts(common.width(config, "intermediate_size"), projections=mixtral.PROJECTIONS)
    mixture = Mixture("block_sparse_moe", GroupRouter(*sizes, choice_bias="e_score_correction_bias"), experts)
    return common.decoder(config, "decoder", [common.layer(config, attention, mixture)] * layers)


# fmt: off
FAMILY = Family(
    describe,
    dict(
        vocab_size=200064, hidden_size=3072, intermediate_size=1536, num_hidden_layers=62, num_attention_heads=48,
        num_key_value_heads=8, head_dim=128, num_local_experts=256, num_experts_per_tok=8,
        max_position_embeddings=196608, rms_norm_eps=1e-6, rope_theta=5e6, bos_token_id=200034, eos_token_id=200020,
    ),
    renames=mixtral.FAMILY.renames,
)
