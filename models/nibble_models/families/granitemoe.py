"""Granite 3's mixtures."""

from typing import Any

from ..architecture import Decoder
from ..blocks.mixture import Experts, Mixture
from ..blocks.routers import Router
from ..config import Config
from . import common, mixtral
from .family import Family


def describe(config: Config) -> Decoder:
    common.require_silu(config)
    attention = common.attention(config, scale=config.number("attention_multiplier"), **common.biases(config))
    layer = common.layer(config, attention, mixture(config), config.number("residual_multiplier"))
    return common.decoder(config, "granite", [layer] * common.layer_count(config), **scales(config))


def mixture(config: Config) -> Mixture:
    router = Router(*common.choice_of(config, "num_local_experts"), module="router")
    return Mixture("block_sparse_moe", router, Experts(common.width(config, "intermediate_size")))


def scales(config: Config) -> dict[str, Any]:
    return {
        "embedding_scale": config.number("embedding_multiplier"),
        "logits_scale": 1 / config.number("logits_scaling"),
    }


# fmt: off
FAMILY = Family(
    describe,
    dict(
        vocab_size=32000, hidden_size=4096, intermediate_size=11008, num_hidden_layers=32, num_attention_heads=32,
        num_local_experts=8, num_experts_per_tok=2, max_position_embeddings=2048, rms_norm_eps=1e-6, rope_theta=1e4,
        attention_multiplier=1, embedding_multiplier=1, residual_multiplier=1, logits_scaling=1,
        bos_token_id=1, eos_token_id=2,
    ),
    renames={
        r"(?<=block_sparse_moe\.)input_linear\.weight$": "experts.gate_up_proj",
        r"(?<=block_sparse_moe\.)output_linear\.weight$": "experts.down_proj",
        r"(?<=block_sparse_moe\.router\.)layer\.": "",
    } | mixtral.spelling("block_sparse_moe", "router"),
)
