"""GLM-4.5 to GLM-4.7: DeepSeek-V3's experts, with plain attention that rotates half of each head."""

from ..architecture import Decoder
from ..config import Config
from . import common, deepseek_v3
from .family import Family


def describe(config: Config) -> Decoder:
    norms = common.qk_norms(config) if config.flag("use_qk_norm") else None
    attention = common.attention(config, may_be_partial=True, qkv_bias=config.flag("attention_bias"), qk_norms=norms)
    mixture = deepseek_v3.mixture(config, common.group_router(config))
    return common.decoder(config, "decoder", deepseek_v3.layers(config, attention, mixture))


# fmt: off
FAMILY = Family(
    describe,
    dict(
        vocab_size=151552, hidden_size=4096, intermediate_size=10944, moe_intermediate_size=1408, num_hidden_layers=46,
        num_attention_heads=96, num_key_value_heads=8, n_shared_experts=1, n_routed_experts=128, num_experts_per_tok=8,
        routed_scaling_factor=1, n_group=1, topk_group=1, first_k_dense_replace=1, norm_topk_prob=True,
        max_position_embeddings=131072, rms_norm_eps=1e-5, rope_theta=1e4, partial_rotary_factor=0.5,
    ),
    prediction_layer_mark="enorm.weight",
)
