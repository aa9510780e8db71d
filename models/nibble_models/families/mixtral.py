"""Mixtral."""

from ..architecture import Decoder
from ..blocks import mlp
from ..blocks.mixture import Experts, Mixture
from ..blocks.routers import Router
from ..config import Config
from . import common
from .family import Family

PROJECTIONS = ("w1", "w3", "w2")
# llm-compressor and ModelOpt give every family's experts the usual names.
EXPERT_RENAMES = {
    rf"(\.experts\.\d+)\.{usual}\.": rf"\1.{own}." for own, usual in zip(PROJECTIONS, mlp.PROJECTIONS, strict=True)
}


def spelling(mixture: str, router: str) -> dict[str, str]:
    """The renames that let another family, which has these modules, take a mixture's tensors by Mixtral's names."""
    experts = {
        rf"block_sparse_moe(\.experts\.\d+)\.{own}\.": rf"{mixture}\1.{new}."
        for own, new in zip(PROJECTIONS, mlp.PROJECTIONS, strict=True)
    }
    return experts | {r"block_sparse_moe\.gate\.": f"{mixture}.{router}."}


def describe(config: Config) -> Decoder:
    common.require_silu(config)
    attention = common.attention(config, window=common.window(config) if config.has("sliding_window") else None)
    router = Router(*common.choice_of(config, "num_experts", "num_local_experts"))
    experts = Experts(common.width(config, "intermediate_size"), projections=PROJECTIONS)
    layer = common.layer(config, attention, Mixture("block_sparse_moe", router, experts))
    return common.decoder(config, "mistral", [layer] * common.layer_count(config))


# fmt: off
FAMILY = Family(
    describe,
    dict(
        vocab_size=32000, hidden_size=4096, intermediate_size=14336, num_hidden_layers=32, num_attention_heads=32,
        num_key_value_heads=8, num_local_experts=8, num_experts_per_tok=2, max_position_embeddings=131072,
        rms_norm_eps=1e-5, rope_theta=1e6, bos_token_id=1, eos_token_id=2,
    ),
    renames={r"\.mlp\.": ".block_sparse_moe."} | EXPERT_RENAMES,
)
