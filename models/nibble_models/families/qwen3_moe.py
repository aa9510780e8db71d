"""Qwen3's mixtures."""

from ..architecture import Decoder
from ..blocks.mixture import Experts, Mixture
from ..config import Config
from . import common, mixtral, qwen2_moe
from .family import Family


def describe(config: Config) -> Decoder:
    common.require_silu(config)
    window = common.window(config) if config.flag("use_sliding_window") and config.has("sliding_window") else None
    attention = common.attention(config, qk_norms=common.qk_norms(config), window=window, **common.biases(config))
    router = common.softmax_router(config, "num_local_experts", "num_experts")
    mixture = Mixture("mlp", router, Experts(common.width(config, "moe_intermediate_size")))
    mlps = qwen2_moe.sparse_or_dense(config, mixture)
    return common.decoder(config, "qwen3", [common.layer(config, attention, mlp) for mlp in mlps])


# fmt: off
FAMILY = Family(describe, dict(
    vocab_size=151936, hidden_size=2048, intermediate_size=6144, moe_intermediate_size=768, num_hidden_layers=24,
    num_attention_heads=32, num_key_value_heads=4, num_experts=128, num_experts_per_tok=8, decoder_sparse_step=1,
    max_position_embeddings=32768, rms_norm_eps=1e-6, rope_theta=1e4, sliding_window=4096,
), renames=mixtral.spelling("mlp", "gate"))
