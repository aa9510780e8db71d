"""OLMoE."""

from ..architecture import Decoder
from ..blocks.mixture import Experts, Mixture
from ..config import Config
from . import common, mixtral
from .family import Family


def describe(config: Config) -> Decoder:
    common.require_silu(config)
    limit = config.number("clip_qkv") if config.has("clip_qkv") else None
    norms = common.qk_norms(config)
    attention = common.attention(
        config, qk_norms=norms, norms_span_heads=True, qkv_limit=limit, **common.biases(config)
    )
    router = common.softmax_router(config, "num_local_experts", "num_experts")
    mixture = Mixture("mlp", router, Experts(common.width(config, "intermediate_size")))
    return common.decoder(config, "olmo", [common.layer(config, attention, mixture)] * common.layer_count(config))


# fmt: off
FAMILY = Family(describe, dict(
    vocab_size=50304, hidden_size=2048, intermediate_size=2048, num_hidden_layers=16, num_attention_heads=16,
    num_experts=64, num_experts_per_tok=8, max_position_embeddings=4096, rms_norm_eps=1e-5, rope_theta=1e4,
    eos_token_id=50279, pad_token_id=1,
), renames=mixtral.spelling("mlp", "gate"))
