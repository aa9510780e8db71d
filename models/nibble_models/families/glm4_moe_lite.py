"""GLM-4.7-Flash: DeepSeek-V3's blocks, with the dense layers listed."""

from ..architecture import Decoder
from ..config import Config
from . import common, deepseek_v3
from .family import Family


def describe(config: Config) -> Decoder:
    common.require_silu(config)
    config = config.with_aliases({"head_dim": "qk_rope_head_dim"})
    attention = deepseek_v3.latent_attention(config, config.flag("rope_interleave"))
    dense, sparse = common.dense_mlp(config), deepseek_v3.mixture(config, common.group_router(config))
    default = ["dense"] + ["sparse"] * (common.layer_count(config) - 1)
    kinds = common.layer_types(config, ("dense", "sparse"), default, "mlp_layer_types")
    layers = [common.layer(config, attention, dense if kind == "dense" else sparse) for kind in kinds]
    return common.decoder(config, "decoder", layers)


# fmt: off
FAMILY = Family(
    describe,
    dict(
        vocab_size=154880, hidden_size=2048, intermediate_size=10240, moe_intermediate_size=1536, num_hidden_layers=47,
        num_attention_heads=20, n_shared_experts=1, n_routed_experts=64, routed_scaling_factor=1.8, kv_lora_rank=512,
        q_lora_rank=768, qk_rope_head_dim=64, v_head_dim=256, qk_nope_head_dim=192, n_group=1, topk_group=1,
        num_experts_per_tok=4, norm_topk_prob=True, max_position_embeddings=202752, rms_norm_eps=1e-5, rope_theta=1e4,
        rope_interleave=True, bos_token_id=0, eos_token_id=1,
    ),
    prediction_layer_mark="enorm.weight",
)
