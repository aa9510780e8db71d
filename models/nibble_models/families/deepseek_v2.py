"""DeepSeek-V2: as V3, with a softmax router whose weights are not normalized."""

from ..architecture import Decoder
from ..blocks.routers import GroupRouter, Router, Routing
from ..config import Config
from ..scope import Scope
from . import common, deepseek_v3
from .family import Family


class _GroupLimited(GroupRouter):
    """A group counts by its best expert. The sigmoid ranks them as the softmax does."""

    def choose(self, scope: Scope, logits: str) -> Routing:
        return Routing(self.scores(scope, logits), Router.choose(self, scope, logits).weights)


def describe(config: Config) -> Decoder:
    config.require("scoring_func", "softmax")
    config.require("norm_topk_prob", False)  # transformers ignores it, and the model's own code does not.
    sizes, bias = common.choice_of(config, "num_experts", "n_routed_experts"), config.flag("mlp_bias")
    router = Router(*sizes, normalize=False)
    if config.choice("topk_method", ("greedy", "group_limited_greedy")) != "greedy":
        groups = common.groups_of(config, *sizes)
        router = _GroupLimited(*sizes, normalize=False, choice_bias=None, best_of_group=1, **groups)
    attention, mixture = deepseek_v3.latent_attention(config, True), deepseek_v3.mixture(config, router, bias)
    return common.decoder(config, "decoder", deepseek_v3.layers(config, attention, mixture, bias))


# fmt: off
FAMILY = Family(describe, dict(
    vocab_size=102400, hidden_size=4096, intermediate_size=11008, moe_intermediate_size=1407, num_hidden_layers=32,
    num_attention_heads=32, n_shared_experts=2, n_routed_experts=64, routed_scaling_factor=1, kv_lora_rank=512,
    q_lora_rank=1536, qk_rope_head_dim=64, v_head_dim=128, qk_nope_head_dim=128, topk_method="greedy",
    max_position_embeddings=2048, rms_norm_eps=1e-6, rope_theta=1e4, bos_token_id=1, eos_token_id=2,
))
