"""DeepSeek-V3: latent attention, a sigmoid router with groups, shared experts, and dense first layers."""

import math

from ..architecture import Block, Decoder, Step
from ..blocks.latent import LatentAttention
from ..blocks.mixture import Experts, Mixture
from ..blocks.mlp import Mlp
from ..blocks.routers import Router
from ..config import MAX_HEAD_SIZE, Config
from ..rotary import read_rotary, rope_settings
from . import common
from .family import Family


def describe(config: Config) -> Decoder:
    attention = latent_attention(config, config.flag("rope_interleave"))
    return common.decoder(config, "decoder", layers(config, attention, mixture(config, common.group_router(config))))


def layers(config: Config, attention: Block, sparse: Mixture, bias: bool = False) -> list[list[Step]]:
    common.require_silu(config)
    config.require("moe_layer_freq", 1)
    dense, first_sparse = common.dense_mlp(config, bias=bias), config.count_or_zero("first_k_dense_replace")
    return [
        common.layer(config, attention, dense if i < first_sparse else sparse)
        for i in range(common.layer_count(config))
    ]


def mixture(config: Config, router: Router, bias: bool = False) -> Mixture:
    width = common.width(config, "moe_intermediate_size")
    shared = Mlp("mlp.shared_experts", width * config.count("n_shared_experts"), bias=bias)
    return Mixture("mlp", router, Experts(width), config.number("routed_scaling_factor"), shared)


def latent_attention(config: Config, interleaved: bool) -> LatentAttention:
    heads, rank = (
        config.count("num_attention_heads"),
        common.width(config, "q_lora_rank") if config.has("q_lora_rank") else None,
    )
    if rank is None:
        config.require("attention_bias", False)
    rope_size, plain_size = config.count("qk_rope_head_dim", at_most=MAX_HEAD_SIZE), config.count("qk_nope_head_dim")
    rotary, rope, scale = read_rotary(config, rope_size), rope_settings(config), (rope_size + plain_size) ** -0.5
    if rope.values["rope_type"] != "default" and rope.values.get("mscale_all_dim"):
        scale *= (1 + 0.1 * rope.number("mscale_all_dim") * math.log(max(rope.number("factor"), 1))) ** 2
    return LatentAttention(
        heads,
        rank,
        config.count("kv_lora_rank", multiple_of=16, at_most=MAX_HEAD_SIZE - rope_size),
        plain_size,
        config.count("v_head_dim"),
        scale,
        rotary.interleaved() if interleaved else rotary,
        config.flag("attention_bias"),
    )


# fmt: off
FAMILY = Family(
    describe,
    dict(
        vocab_size=129280, hidden_size=7168, intermediate_size=18432, moe_intermediate_size=2048, num_hidden_layers=61,
        num_attention_heads=128, n_shared_experts=1, n_routed_experts=256, routed_scaling_factor=2.5, kv_lora_rank=512,
        q_lora_rank=1536, qk_rope_head_dim=64, v_head_dim=128, qk_nope_head_dim=128, n_group=8, topk_group=4,
        num_experts_per_tok=8, first_k_dense_replace=3, norm_topk_prob=True, max_position_embeddings=4096,
        rms_norm_eps=1e-6, rope_theta=1e4, rope_interleave=True, bos_token_id=0, eos_token_id=1,
    ),
    prediction_layer_mark="enorm.weight",
)
