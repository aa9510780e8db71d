"""Qwen3-Next: Gated DeltaNet in most layers, gated attention in the others, and norms that multiply by 1 + weight."""

from collections.abc import Sequence

from ..architecture import Block, Decoder
from ..blocks.recurrent import GatedDelta
from ..config import MAX_HEAD_SIZE, Config
from . import common, qwen2_moe
from .common import FULL, LINEAR
from .family import Family


def describe(config: Config) -> Decoder:
    mixture = qwen2_moe.mixture(config, common.softmax_router(config, "num_experts"))
    return hybrid(config, qwen2_moe.sparse_or_dense(config, mixture), grouped_by_key_head=True)


def hybrid(config: Config, mlps: Sequence[Block], grouped_by_key_head: bool) -> Decoder:
    common.require_silu(config)
    common.require_silu(config, "output_gate_type")
    config.require("attn_output_gate", True)
    config.require("use_sliding_window", False)
    norms = common.qk_norms(config, offset=1)
    attention = common.attention(config, may_be_partial=True, qk_norms=norms, has_gate=True, **common.biases(config))
    key_heads = config.count("linear_num_key_heads")
    delta = GatedDelta(
        key_heads,
        config.count("linear_num_value_heads", multiple_of=key_heads),
        config.count("linear_key_head_dim", at_most=MAX_HEAD_SIZE),
        config.count("linear_value_head_dim", at_most=MAX_HEAD_SIZE),
        common.taps(config, "linear_conv_kernel_dim"),
        config.number("rms_norm_eps"),
        grouped_by_key_head,
    )
    interval = config.count("full_attention_interval")
    kinds = common.layer_types(
        config, (LINEAR, FULL), [LINEAR if (i + 1) % interval else FULL for i in range(len(mlps))]
    )
    mixers: list[Block] = [attention if kind == FULL else delta for kind in kinds]
    layers = [common.layer(config, *blocks, offset=1) for blocks in zip(mixers, mlps, strict=True)]
    return common.decoder(config, "decoder", layers, final_norm=common.norm(config, "norm", offset=1))


# fmt: off
FAMILY = Family(
    describe,
    dict(
        vocab_size=151936, hidden_size=2048, intermediate_size=5632, num_hidden_layers=48, num_attention_heads=16,
        num_key_value_heads=2, head_dim=256, max_position_embeddings=32768, rms_norm_eps=1e-6, rope_theta=1e4,
        partial_rotary_factor=0.25, full_attention_interval=4, linear_conv_kernel_dim=4, linear_key_head_dim=128,
        linear_value_head_dim=128, linear_num_key_heads=16, linear_num_value_heads=32, decoder_sparse_step=1,
        moe_intermediate_size=512, shared_expert_intermediate_size=512, num_experts=512, num_experts_per_tok=10,
        norm_topk_prob=True,
    ),
    skipped=("mtp.",),
)
