"""Qwen1.5-MoE and Qwen2-MoE, with the shared expert that later Qwens keep."""

from dataclasses import replace

from ..architecture import Block, Decoder
from ..blocks.mixture import Experts, Mixture
from ..blocks.mlp import Mlp
from ..blocks.routers import Router
from ..config import Config
from ..errors import ModelError
from . import common
from .common import FULL, SLIDING
from .family import Family


def describe(config: Config) -> Decoder:
    common.require_silu(config)
    attention = common.attention(config, qkv_bias=config.flag("qkv_bias"))
    slides, end = config.flag("use_sliding_window"), config.count_or_zero("max_window_layers")
    default = [SLIDING if slides and i % 2 == 0 and i < end else FULL for i in range(common.layer_count(config))]
    kinds = common.layer_types(config, (SLIDING, FULL) if slides else (FULL,), default)
    mixers = [replace(attention, window=common.window(config)) if kind == SLIDING else attention for kind in kinds]
    mlps = sparse_or_dense(config, mixture(config, common.softmax_router(config, "num_experts")))
    return common.decoder(config, "qwen2", [common.layer(config, *blocks) for blocks in zip(mixers, mlps, strict=True)])


def mixture(config: Config, router: Router) -> Mixture:
    shared = Mlp("mlp.shared_expert", common.width(config, "shared_expert_intermediate_size"))
    experts = Experts(common.width(config, "moe_intermediate_size"))
    return Mixture("mlp", router, experts, shared=shared, shared_gate="shared_expert_gate")


def sparse_or_dense(config: Config, sparse: Mixture) -> list[Block]:
    """For each layer."""
    dense, step = config.values.get("mlp_only_layers") or [], config.count("decoder_sparse_step")
    if not isinstance(dense, list):
        raise ModelError(f"{config.path}: mlp_only_layers must be a list, and is {dense!r}")
    layers = range(common.layer_count(config))
    return [common.dense_mlp(config) if index in dense or (index + 1) % step else sparse for index in layers]


# fmt: off
FAMILY = Family(describe, dict(
    vocab_size=151936, hidden_size=2048, intermediate_size=5632, num_hidden_layers=24, num_attention_heads=16,
    num_key_value_heads=16, max_position_embeddings=32768, rms_norm_eps=1e-6, rope_theta=1e4, sliding_window=4096,
    max_window_layers=28, decoder_sparse_step=1, moe_intermediate_size=1408, shared_expert_intermediate_size=5632,
    num_experts=60, num_experts_per_tok=4, qkv_bias=True,
))
