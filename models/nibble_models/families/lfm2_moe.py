"""LFM2's mixtures: a short convolution in most layers, and a sigmoid router."""

from ..architecture import Decoder, Norm, Residual
from ..blocks.mixture import Experts, Mixture
from ..blocks.recurrent import ShortConvolution
from ..blocks.routers import GroupRouter
from ..config import Config
from . import common
from .common import FULL
from .family import Family
from .mixtral import EXPERT_RENAMES, PROJECTIONS


def describe(config: Config) -> Decoder:
    config = config.with_aliases({"tie_embedding": "tie_word_embeddings"})
    epsilon = config.number("norm_eps")
    norms = Norm("q_layernorm", epsilon), Norm("k_layernorm", epsilon)
    attention = common.attention(config, out_module="out_proj", qk_norms=norms)
    convolution = ShortConvolution(common.taps(config, "conv_L_cache"), config.flag("conv_bias"))
    router = GroupRouter(
        *common.choice_of(config, "num_experts"),
        normalize=config.flag("norm_topk_prob"),
        choice_bias="expert_bias" if config.flag("use_expert_bias") else None,
    )
    experts = Experts(common.width(config, "moe_intermediate_size"), projections=PROJECTIONS)
    mixture = Mixture("feed_forward", router, experts, config.number("routed_scaling_factor"))
    dense = common.dense_mlp(config, module="feed_forward", projections=PROJECTIONS)
    layers = [
        [
            Residual(Norm("operator_norm", epsilon), attention if kind == FULL else convolution),
            Residual(Norm("ffn_norm", epsilon), dense if index < config.count_or_zero("num_dense_layers") else mixture),
        ]
        for index, kind in enumerate(common.layer_types(config, ("conv", FULL), []))
    ]
    return common.decoder(config, "lfm2_moe", layers, final_norm=Norm("embedding_norm", epsilon))


# fmt: off
FAMILY = Family(describe, dict(
    vocab_size=65536, hidden_size=2048, intermediate_size=7168, moe_intermediate_size=1792, num_hidden_layers=32,
    num_attention_heads=32, num_key_value_heads=8, max_position_embeddings=128000, norm_eps=1e-5, rope_theta=1e6,
    conv_L_cache=3, num_dense_layers=2, num_experts=32, num_experts_per_tok=4, use_expert_bias=True,
    routed_scaling_factor=1, norm_topk_prob=True, tie_word_embeddings=True,
    pad_token_id=0, bos_token_id=1, eos_token_id=2,
), renames=EXPERT_RENAMES)
